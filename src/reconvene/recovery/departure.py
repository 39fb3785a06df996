"""Notes how this rank leaves the elastic function, and whether it still needs a rank that has left."""

import contextlib
import linecache
import os
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Iterator
from types import CodeType, FrameType

import torch.distributed as dist

from reconvene import log
from reconvene._compat import cpython
from reconvene._compat.torch import c10d
from reconvene._compat.torch.frames import BACKWARD
from reconvene._compat.torch.nccl import count_collectives
from reconvene.diagnosis import frames, usage
from reconvene.ipc.worker_protocol import Departure, PeerHasLeft
from reconvene.membership.leaving import LeavingWay, Need
from reconvene.recovery import interruption, nccl, waits
from reconvene.recovery.runtime import Runtime
from reconvene.recovery.state_store import StateStore
from reconvene.text import encodable, exception_summary

# A rank is blocked once it has stood still for so many looks, which are half a second apart.
LOOKS = 4
# A rank may make one more commit than its peers, after it has evaluated.
SPARE_COMMITS = 1
MAX_GROUPS = 64
MAX_STACK = 4096
MAX_HOW = 400


class DepartureWatch:
    """The part of one entry of the elastic function that is about leaving it."""

    def __init__(self, runtime: Runtime, state_store: StateStore, code: object) -> None:
        self._runtime = runtime
        self._state_store = state_store
        self._code = code
        self._thread = threading.current_thread()
        self._entry = runtime.entries = runtime.entries + 1
        self._frame: FrameType | None = None
        self._commits_at_entry = state_store.commits
        self._commits_at_news: int | None = None
        self._position: object = None
        self._looks = self._still_for = 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Tells the agent how the block ends, unless the generation's end has ended it."""
        runtime, agent = self._runtime, self._runtime.agent
        if not agent:
            yield
            return
        self._commits_at_entry = self._state_store.commits
        try:
            with agent.minding_leavers_with(self._need_of):
                yield
        except BaseException as error:
            is_failing = isinstance(error, SystemExit) and error.code  # Its status is going to be the job's.
            if not (is_failing or runtime.has_ended or runtime.transports.have_caused(error)):
                self._tell(*_way_of(error))
            raise
        else:
            self._tell(LeavingWay.RETURNED, "returned", self._line_of_return())
        finally:
            self._frame = None  # It holds the function's locals, and so the groups.

    def waiting_at_end(self) -> contextlib.AbstractContextManager[None]:
        """Returns the block in which this rank has returned, and waits for all others to do so."""
        agent, self._looks = self._runtime.agent, 0
        return agent.minding_leavers_with(self._need_at_end) if agent else contextlib.nullcontext()

    def note_frame(self) -> None:
        """Keeps the frame of the script's function, which shows its last line even after it has returned."""
        if self._frame is None and self._runtime.agent:
            for frame, _ in traceback.walk_stack(cpython.current_frames()[threading.get_ident()]):
                if frame.f_code is interruption.call.__code__:
                    break
                if frame.f_code is self._code or not frames.is_library(frame.f_code.co_filename):
                    self._frame = frame

    def _line_of_return(self) -> list[traceback.FrameSummary]:
        if self._frame:
            code, line = self._frame.f_code, self._frame.f_lineno
        elif isinstance(self._code, CodeType):
            code, line = self._code, self._code.co_firstlineno
        else:
            return []
        return [traceback.FrameSummary(code.co_filename, line, code.co_name)]

    def _tell(self, way: LeavingWay, how: str, stack: list[traceback.FrameSummary]) -> None:
        own = [frame for frame in stack if not frames.is_library(frame.filename)] or stack[-1:]
        places = [f"{os.path.basename(frame.filename)}:{frame.lineno}" for frame in own]
        if way is LeavingWay.RETURNED and not self._frame:
            how = f"{how} before its first commit" + (f" from the function at {places[-1]}" if places else "")
        elif places:
            how = f"{how} at {places[-1]}"
        lines = (
            f"{place} in {frame.name}: {linecache.getline(frame.filename, frame.lineno or 0).strip()}"
            for place, frame in zip(places, own, strict=True)
        )
        text = encodable("\n".join(lines))[-MAX_STACK:]
        commits = self._state_store.commits - self._commits_at_entry
        departure = Departure(self._entry, way, encodable(how)[-MAX_HOW:], text, commits, _nccl_collectives())
        self._runtime.update_status(departure=departure)

    def _need_of(self, leaver: PeerHasLeft) -> Need:
        """Looks once at what the script does about a rank that has left. It runs in the client's thread."""
        if not self._is_of_this_entry(leaver):
            return Need.UNKNOWN
        commits = self._state_store.commits - self._commits_at_entry
        if self._commits_at_news is None:
            self._commits_at_news = commits
        earlier, self._position = self._position, self._position_if_blocked(leaver)
        self._still_for = self._still_for + 1 if self._position and self._position == earlier else 0
        self._looks += 1
        # After a join the counts differ, so only commits that were made since the news count.
        commits_on = commits > max(leaver.commits, self._commits_at_news) + SPARE_COMMITS
        if commits_on and self._looks >= LOOKS:  # By then an exception that ends the other rank is known.
            return Need.COMMITS_ON
        return Need.IS_BLOCKED if self._still_for >= LOOKS else Need.UNKNOWN

    def _need_at_end(self, leaver: PeerHasLeft) -> Need:
        if leaver.has_returned or not self._is_of_this_entry(leaver):
            return Need.UNKNOWN
        self._looks += 1
        return Need.WAITS_AT_END if self._looks >= LOOKS else Need.UNKNOWN

    def _is_of_this_entry(self, leaver: PeerHasLeft) -> bool:
        return (leaver.generation, leaver.entry) == (self._runtime.generation, self._entry)

    def _position_if_blocked(self, leaver: PeerHasLeft) -> object:
        """Returns something that stays the same while the script waits for a collective that cannot end."""
        innermost = cpython.current_frames().get(self._thread.ident or 0)
        stack = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(innermost)]
        ours = _nccl_collectives()
        # Such a collective returns at once, and the script spins wherever it next needs the GPU.
        if any(ours.get(group, 0) > theirs for group, theirs in leaver.collectives.items()):
            return stack
        if not (innermost and frames.waits_for_peers([file for file, _ in stack])):
            return None
        if waits.is_on_future(innermost.f_code):
            return None  # Anything may complete that, such as a thread that writes a file.
        if self._runtime.transports.uses_nccl and stack[0][0].endswith(BACKWARD):
            return None  # It may only wait for its GPU.
        used = usage.of_thread(os.getpid(), self._thread.native_id or 0)
        return stack, used and used.cpu_time, usage.of_torch_threads(os.getpid()).bytes_moved


def _way_of(error: BaseException) -> tuple[LeavingWay, str, list[traceback.FrameSummary]]:
    stack = list(traceback.extract_tb(error.__traceback__))
    if isinstance(error, SystemExit):
        return LeavingWay.EXITED, "called sys.exit(0)", stack
    summary = exception_summary("".join(traceback.format_exception(error)))
    return LeavingWay.RAISED, f"raised {summary}", stack


def _nccl_collectives() -> dict[str, int]:
    """Returns how many collectives this rank has queued in each of its NCCL groups."""
    counts: dict[str, int] = {}
    seen = Counter[int]()
    with log.suppress(RuntimeError, ValueError, KeyError):  # The groups may be on their way out.
        for group in c10d.all_groups()[:MAX_GROUPS] if dist.is_initialized() else ():
            if (backend := nccl.backend_of(group)) and (count := count_collectives(backend)) < sys.maxsize:
                # All members make the groups that have the same ranks in the same order.
                seen[members := hash(tuple(dist.get_process_group_ranks(group)))] += 1
                counts[f"{members} {seen[members]}"] = int(count)
    return counts
