"""Tells from outside whether one worker makes progress.

Once a worker has committed or beaten, only that counts. For any other, the signs are tried from the cheapest
on: what its main thread reads and writes, what torch's threads move for it, and then its stack. Its other
threads and its children count only while it waits for them, since trackers and loaders stay busy in a hang.
"""

import statistics
from collections import deque

import psutil

from reconvene import log
from reconvene.agent.worker import Worker
from reconvene.diagnosis import usage
from reconvene.diagnosis.stack_dump import Awaited, StackDump
from reconvene.diagnosis.usage import TorchThreads, Usage
from reconvene.ipc.worker_protocol import WorkerPhase, WorkerRole

# The share of one core above which a thread computes. One that only polls uses less.
COMPUTING = 0.1
# The bytes a second above which other threads and children move data, and not just logs.
MOVING_DATA = 1024 * 1024
# The bytes a second above which a main thread reads data, and does not just poll a file.
READING_DATA = 16 * 1024
RECENT_STEPS = 15


class WorkerProgress:
    """The signs of progress of one worker in one generation."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.idle = 0.0
        """The seconds since its last progress."""
        self.age = 0.0
        """The seconds since it has started, or entered the generation."""
        self._heartbeats = worker.status_file.heartbeats
        self._has_beaten = False
        self._steps: deque[float] = deque(maxlen=RECENT_STEPS)
        self._phase: object = None
        self._main: Usage | None = None
        self._asleep = 0.0  # For how long its main thread has not run at all.
        self._torch = TorchThreads()
        self._torch_read_at = 0.0
        self._dump: StackDump | None = None
        self._at_dump = (0.0, Usage(), Usage())  # The age, and the totals of the main thread and the tree.
        self._children_at_dump = Usage()
        self._is_dump_stale = True  # A cheaper sign has shown progress since.
        self._script_pid = 0  # It differs from the worker's under a shell.

    @property
    def usual_step(self) -> float:
        """Returns the usual seconds between two commits or heartbeats, or 0 if it makes none."""
        return statistics.median_low(self._steps or [0.0])

    @property
    def is_done(self) -> bool:
        """Tells whether it has done its part, and only waits for its peers or for its caller."""
        status = self.worker.status
        if status and status.departure and status.phase is not WorkerPhase.OUTSIDE:
            return True
        return bool(self._dump and not self._is_dump_stale and self._dump.awaits is Awaited.CALLER)

    def count(self, elapsed: float) -> None:
        """Lets this much time pass, and reads the cheapest signs."""
        self.idle, self.age = self.idle + elapsed, self.age + elapsed
        status = self.worker.status
        phase = status and (status.phase, status.waits_for_storage)
        # The storage has its own deadline and message. But a last save also waits for all ranks to come.
        is_saving = status and status.waits_for_storage and not status.departure
        has_beaten = self._read_heartbeats()
        has_written = not self._goes_by_heartbeats and self._read_main_thread(elapsed)
        if has_beaten or has_written or is_saving or phase != self._phase:
            self.idle, self._is_dump_stale = 0.0, True
        self._phase = phase

    def sample_torch_threads(self, interval: float) -> None:
        """Reads torch's threads once in each interval without a sign.

        Their totals do not say when they last worked. If they were read only at the limit, a main thread that
        polls, as for a DataLoader, would have work from before its hang taken for recent.
        """
        if min(self.idle, self.age - self._torch_read_at) >= interval and not self._goes_by_heartbeats:
            self._read_torch_threads()

    def needs_stack(self) -> bool:
        """Reads the signs that come before the stack, and tells whether that has to be read too."""
        if self._goes_by_heartbeats or self._read_torch_threads():
            return False
        if self._dump and self._main and not self._is_dump_stale and self._main == self._at_dump[1]:
            self.take(self._dump)  # Its main thread has not run, so it stands where it stood.
            return False
        return True

    def take(self, dump: StackDump) -> None:
        """Compares a stack, and the work done meanwhile, with the last one."""
        earlier, (age, main, tree) = self._dump, self._at_dump
        if dump.pid not in (0, self._pid):
            self._script_pid, self._main, earlier = dump.pid, usage.of_thread(dump.pid, dump.pid), None
        is_comparable = earlier and not self._is_dump_stale
        totals, children = _usage_of_tree(self.worker.child.pid), _usage_of_tree(self._pid, with_root=False)
        by_children, self._children_at_dump = _since(self._children_at_dump, children), children
        self._dump, self._is_dump_stale = dump, False
        self._at_dump = (self.age, self._main or totals, totals)
        if not (earlier and is_comparable):
            return
        elapsed, by_main = self.age - age, _since(main, self._at_dump[1])
        has_read = by_main.bytes_moved != 0 and not dump.is_waiting and dump.awaits is not Awaited.CLOCK
        if self._has_helpers_at_work(dump, _since(tree, totals), by_children, elapsed):
            self.idle = 0.0
        elif has_read or dump.has_moved_from(earlier) or self._computes(dump, by_main, elapsed):
            self.idle = min(self.idle, self._asleep)

    @property
    def _pid(self) -> int:
        return self._script_pid or self.worker.pid

    @property
    def _goes_by_heartbeats(self) -> bool:
        """Tells whether it beats. After its training it may evaluate, or unload torch, and cannot do so."""
        status = self.worker.status
        has_trained = status and status.finishes and status.phase is WorkerPhase.OUTSIDE
        return bool(self._heartbeats.beats and not (has_trained or self.worker.status_file.has_ended))

    def _read_heartbeats(self) -> bool:
        earlier, self._heartbeats = self._heartbeats, (now := self.worker.status_file.heartbeats)
        if (beats := now.beats - earlier.beats) <= 0:
            return False
        if self._has_beaten:
            self._steps.append((now.last - earlier.last) / beats)
        else:  # Until there is a second, the time up to the first is all that is known of a step.
            self._steps.append((now.last - now.first) / (beats - 1) if beats > 1 else self.age)
        self._has_beaten = True
        return True

    def _read_main_thread(self, elapsed: float) -> bool:
        """Tells whether it has read much, or written anything but a complaint about waiting for peers."""
        earlier, self._main = self._main, usage.of_thread(self._pid, self._pid)
        if not (earlier and self._main):
            self._asleep, self._script_pid = 0.0, self._script_pid if self._main else 0
            return False
        self._asleep = self._asleep + elapsed if self._main == earlier else 0.0
        was_waiting = self._dump and not self._is_dump_stale and self._dump.awaits is Awaited.PEERS_IN_PYTHON
        done = _since(earlier, self._main)
        return bool(done.bytes_written or done.bytes_moved > READING_DATA * elapsed) and not was_waiting

    def _read_torch_threads(self) -> bool:
        """Tells whether they have moved any data since the last reading, and counts that as progress."""
        earlier, self._torch, self._torch_read_at = self._torch, usage.of_torch_threads(self._pid), self.age
        if has_moved := self._torch.bytes_moved != earlier.bytes_moved:
            self.idle, self._is_dump_stale = min(self.idle, self._asleep), True
        return has_moved

    def _has_helpers_at_work(self, dump: StackDump, done: Usage, by_children: Usage, elapsed: float) -> bool:
        is_dasks = self.worker.role in (WorkerRole.LEADER, WorkerRole.HELPER)  # Its threads do all its work.
        if dump.error or dump.awaits is Awaited.HELPERS or is_dasks:
            return _is_work(done, elapsed)
        if dump.awaits is Awaited.CHILDREN and _is_work(by_children, elapsed):
            return True
        # Whoever only logs meanwhile is a tracker, or tries a read again and again.
        if dump.awaits is Awaited.ITEM and done.cpu_time > COMPUTING * elapsed:
            return True
        return not dump.is_waiting and done.bytes_moved > MOVING_DATA * elapsed

    def _computes(self, dump: StackDump, done: Usage, elapsed: float) -> bool:
        """Tells whether the main thread's CPU time is work. An endless loop and a wait for a GPU spin."""
        if done.cpu_time <= COMPUTING * elapsed or dump.holds_gil:
            return False
        if dump.is_waiting:
            return done.sleeps > 0
        return dump.is_running and bool(done.sleeps or done.page_faults or not self._torch.uses_cuda)


def _is_work(done: Usage, elapsed: float) -> bool:
    return done.bytes_moved != 0 or done.cpu_time > COMPUTING * elapsed


def _usage_of_tree(pid: int, *, with_root: bool = True) -> Usage:
    """Returns the bytes and the CPU time of a process's descendants, by default with its own."""
    moved, cpu_time = 0, 0.0
    with log.suppress(psutil.Error):
        process = psutil.Process(pid)
        for each in ([process] if with_root else []) + process.children(recursive=True):
            with log.suppress(psutil.Error, AttributeError):  # Only Linux counts bytes.
                cpu_time += sum(each.cpu_times()[:4])
                counters = each.io_counters()
                moved += counters.read_chars + counters.write_chars
    return Usage(moved, cpu_time)


def _since(earlier: Usage, now: Usage) -> Usage:
    return Usage(*(after - before for before, after in zip(earlier, now, strict=True)))  # type: ignore[arg-type]
