"""The faults of a soak. Each is a context manager, which fails unless the fault has taken effect."""

import collections
import contextlib
import itertools
import json
import operator
import random
import signal
import time

import psutil

from tests.scripts import living
from tests.support.jobs import MARK

KINDS = {
    "kills": ("kill_worker", "kill_node", "kill_coordinator", "kill_node_and_mirror"),
    "freezes": ("freeze_worker", "freeze_node", "freeze_node"),
    "cuts": ("cut_node",),
    "rejecting firewalls": ("reject_node",),
    "storage errors": ("fail_storage",),
}
# These ask who coordinates or mirrors, which only a settled job can say.
COME_FIRST = ("kill_coordinator", "kill_node_and_mirror")
REJECTIONS = ("tcp reset", "icmpx type port-unreachable", "icmpx type admin-prohibited")
STORAGE_MANNERS = ("error", "error after the call has worked", "full", "stall")
# The seconds for which faults last, on either side of the 3 s of silence that lose a node.
SHORT, LONG = (0.3, 2.0), (3.5, 6.0)
LONGEST_OUTAGE = 20.0


def hosts_struck_by(faults):
    return sum({"fail_storage": 0, "kill_node_and_mirror": 2}.get(each, 1) for each in faults)


class Faults:
    """Deals faults in rounds of one to three, which overlap. The job settles after each round."""

    def __init__(self, job, seed):
        self.job, self.dice = job, random.Random(seed)
        self.dealt, self.rounds = collections.Counter(), collections.Counter()
        self._members, self._struck = [], []
        self._decks = {kind: self._shuffled_for_ever(faults) for kind, faults in KINDS.items()}
        self._manners = self._shuffled_for_ever(STORAGE_MANNERS)

    def by_kind(self):
        return {kind: sum(self.dealt[each] for each in set(faults)) for kind, faults in KINDS.items()}

    def one_of_each_kind(self):
        return [next(deck) for deck in self._decks.values()]

    def in_rounds(self, faults):
        left = self.dice.sample(faults, len(faults))
        while left:
            faults = [left.pop() for _ in range(min(len(left), self.dice.choice((1, 1, 2, 2, 3))))]
            # Half are struck at most, and only one fault can come first.
            while len(faults) > 1 and not self._fit_together(faults):
                left.append(faults.pop())
            # The storage fails from before the others until after them, so that their recovery meets it.
            yield sorted(faults, key=lambda fault: (fault != "fail_storage", fault not in COME_FIRST))

    def deal(self, faults, members):
        """Plays one round against a job that has settled on these hosts."""
        # Hosts that cool down are no members, and to kill all members would end the run.
        if len(members) < (needed := 2 * hosts_struck_by(faults)):
            members = self.job.settle_on_at_least(needed)
        self._members, self._struck = members, []
        with contextlib.ExitStack() as in_force:
            for fault in faults:
                starts = self.job.history.starts
                if self._struck:
                    self._let_the_recovery_begin(starts)
                in_force.enter_context(getattr(self, fault)())
            self._hold(faults)
        self.job.note("the faults are over")
        self.dealt.update(faults)
        self.rounds["overlapping" if len(faults) > 1 else "single"] += 1
        return self._struck

    def _fit_together(self, faults):
        hosts = hosts_struck_by(faults)
        return hosts <= len(self.job.fleet.hosts) // 2 and sum(each in COME_FIRST for each in faults) < 2

    def _shuffled_for_ever(self, items):
        return itertools.chain.from_iterable(self.dice.sample(items, len(items)) for _ in itertools.count())

    def _let_the_recovery_begin(self, starts):
        """Returns at any point from the fault before to shortly after a new worker has started."""
        latest = time.monotonic() + self.dice.uniform(0, 6)
        self.job.wait(lambda: self.job.history.starts > starts or time.monotonic() > latest, "a new worker")
        if self.job.history.starts > starts:
            self.rounds["faults in a recovery"] += 1
            time.sleep(self.dice.uniform(0, 1.5))

    def _hold(self, faults):
        length = self.dice.choice(("short", "long", "until the job goes on"))
        has_majority = 2 * len(self._struck) < len(self._members)
        if length == "until the job goes on" and has_majority and "fail_storage" not in faults:
            self.job.settle("the job to go on while the faults last")
        else:
            length = "short" if length == "short" else "long"
            time.sleep(self.dice.uniform(*(SHORT if length == "short" else LONG)))
        self.rounds[length] += 1

    def _strike(self, fault, *names):
        self._struck += names
        self.job.note(f"{fault}: {' '.join(names)}")

    def _unharmed(self):
        """The members that no fault of this round has struck, or else the spares."""
        members = [name for name in self._members if name not in self._struck]
        return members or [name for name in self.job.fleet.agents if name not in self._struck]

    def _strike_node(self, fault):
        self._strike(fault, name := self.dice.choice(self._unharmed()))
        return name

    def _signal_worker(self, fault, signum):
        """Returns the worker, for which it may have to wait during a restart."""
        names = self.dice.sample(self._unharmed(), len(self._unharmed()))

        def signalled():
            for name in names:
                with contextlib.suppress(psutil.NoSuchProcess):
                    worker = psutil.Process(self.job.history.workers[name])
                    if worker.environ().get(MARK) == self.job.fleet.agents[name].mark:
                        worker.send_signal(signum)
                        self._strike(f"{fault} {worker.pid}", name)
                        return worker
            return None

        return self.job.wait(signalled, f"a worker on one of {names}")

    def _wait_until_stopped(self, processes):
        def is_stopped(process):
            return process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)

        self.job.wait(lambda: all(living.each_of(processes, is_stopped)), f"{processes} to stop")

    @contextlib.contextmanager
    def kill_worker(self):
        worker = self._signal_worker("kill_worker", signal.SIGKILL)
        self.job.wait(lambda: living.has_ended(worker), f"{worker} to die")
        yield

    @contextlib.contextmanager
    def _kill_nodes(self, *names):
        self.job.kill(*names)
        yield
        for name in names:
            self.job.start(name)

    def kill_node(self):
        return self._kill_nodes(self._strike_node("kill_node"))

    def kill_coordinator(self):
        self._strike("kill_coordinator", name := self.job.coordinator(self._members[0]))
        return self._kill_nodes(name)

    def kill_node_and_mirror(self):
        rank = self.dice.randrange(len(self._members))
        names = self._members[rank], self._members[(rank + 1) % len(self._members)]
        self._strike("kill_node_and_mirror", *names)
        return self._kill_nodes(*names)

    @contextlib.contextmanager
    def freeze_worker(self):
        """Its agent kills it if this lasts."""
        worker = self._signal_worker("freeze_worker", signal.SIGSTOP)
        self._wait_until_stopped([worker])
        yield
        living.each_of([worker], psutil.Process.resume)

    @contextlib.contextmanager
    def freeze_node(self):
        agent, frozen = self.job.fleet.agents[self._strike_node("freeze_node")], set()
        try:
            while new := set(agent.processes()) - frozen:  # One may have forked meanwhile.
                frozen |= new
                living.each_of(new, psutil.Process.suspend)
                self._wait_until_stopped(new)
            assert agent.pid in map(operator.attrgetter("pid"), frozen)
            yield
        finally:
            living.each_of(frozen, psutil.Process.resume)

    @contextlib.contextmanager
    def cut_node(self):
        network, host = self.job.fleet.network, self.job.fleet.hosts[self._strike_node("cut_node")]
        network.cut(host)
        yield
        self.job.wait(lambda: network.packets_dropped(host), f"the cut of {host.name} to drop a packet")
        network.heal(host)

    @contextlib.contextmanager
    def reject_node(self):
        answer = self.dice.choice(REJECTIONS)
        host = self.job.fleet.hosts[self._strike_node(f"reject_node with {answer}")]
        host.reject(answer)
        yield
        self.job.wait(host.packets_rejected, f"the firewall of {host.name} to reject a packet")
        host.admit()

    @contextlib.contextmanager
    def fail_storage(self):
        """Lasts until a save or a resume has met it, once the other faults are over."""
        number, manner = self.dealt["fail_storage"], next(self._manners)
        orders = {"number": number, "manner": manner, "share": self.dice.choice((0.1, 0.3, 1))}
        self._strike(f"fail_storage {orders}")
        self.job.fleet.tell("storage-fault", json.dumps(orders))
        yield
        if self._struck and self.dice.random() < 0.5:
            # Nodes come back into the outage. A job that needs its checkpoint rightly waits for the end.
            latest, everyone = time.monotonic() + LONGEST_OUTAGE, len(self._members)
            history, generation = self.job.history, self.job.history.generation
            self.job.wait(
                lambda: (
                    time.monotonic() > latest
                    or (history.generation > generation and len(history.members()) >= everyone)
                ),
                "the job to grow again",
            )
        self.job.read()
        met = self.job.history.storage_faults
        # No call follows one that stalls.
        before = met[number] if self._struck and manner != "stall" else 0
        self.job.wait(lambda: met[number] > before, f"a save or a resume to meet {orders}")
        (self.job.folder / "storage-fault").unlink()
