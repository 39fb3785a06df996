"""Training on four hosts under every kind of blow. `make soak` plays 30 minutes of it."""

import collections
import contextlib
import json
import operator
import random
import signal
import time

import psutil
import pytest

from tests.scripts import living
from tests.support import SCRIPTS, until
from tests.support.jobs import COMMAND

HOSTS = "ABCD"
# Of descriptors, over the least that a process had.
SLACK = 12


class Soak:
    def __init__(self, fleet, launch, seed):
        self.fleet, self._launch, self.dice = fleet, launch, random.Random(seed)
        self._offsets = {}
        self.entries = collections.defaultdict(list)
        """By generation."""
        self.step = 0
        self.descriptors = collections.defaultdict(list)
        fleet.configure("2:4", "--max-restarts=100000", "--max-backoff=0")
        for name in HOSTS:
            self.start(name)

    def start(self, name):
        env = {"PAUSE": "0.05", "VERBOSE": "1"}
        self.fleet.start(name, command=[SCRIPTS / "regression.py"], env=env)

    def read(self):
        for name, job in self.fleet.agents.items():
            assert job.running, self.fleet
            records, self._offsets[job] = job.records_from(self._offsets.get(job, 0))
            for record in records:
                if record["event"] == "enter":
                    self.entries[record["generation"]].append({**record, "host": name})
                elif record["event"] == "step":
                    self.step = max(self.step, record["step"])

    def members(self):
        """Once the latest generation has made steps, so that each of them holds the state."""
        self.read()
        latest = self.entries[max(self.entries)] if self.entries else []
        is_whole = latest and len(latest) == latest[0]["size"]
        return (
            is_whole and self.step > latest[0]["steps"] + 1 and sorted(latest, key=lambda each: each["host"])
        )

    def settle(self):
        self.read()
        wanted = self.step + 10
        members = until(
            lambda: (found := self.members()) and self.step >= wanted and found, self._whereabouts
        )
        # Not of an agent that is still starting.
        for job in (self.fleet.agents[member["host"]] for member in members):
            self.descriptors[job.pid].append(psutil.Process(job.pid).num_fds())
        return members

    def _whereabouts(self):
        asked = self._launch("status", "--stacks", launcher=COMMAND, on=self.fleet.hosts["A"])
        asked.wait()
        return f"{self.fleet!r}\n{asked.out}"

    def kill_worker(self, member, signum=signal.SIGKILL):
        with contextlib.suppress(psutil.NoSuchProcess):  # Its node has just been benched.
            psutil.Process(member["pid"]).send_signal(signum)

    def freeze_worker(self, member):
        self.kill_worker(member, signal.SIGSTOP)

    def kill_node(self, member):
        self.fleet.kill(member["host"])
        self._a_while()
        self.start(member["host"])

    def kill_coordinator(self, member):
        asked = self._launch("status", "--json", launcher=COMMAND, on=self.fleet.hosts[member["host"]])
        self.kill_node(json.loads(asked.ends_with(0).out)[0])

    def freeze_node(self, member):
        processes = self.fleet.agents[member["host"]].processes()
        for signum in (signal.SIGSTOP, signal.SIGCONT):
            living.each_of(processes, operator.methodcaller("send_signal", signum))
            self._a_while()

    def cut_node(self, member):
        self.fleet.cut(member["host"])
        self._a_while()
        self.fleet.heal(member["host"])

    def _a_while(self):
        """As often shorter as longer than the silence that loses a node."""
        time.sleep(self.dice.uniform(0, 6))


BLOWS = ("kill_worker", "freeze_worker", "kill_node", "kill_coordinator", "freeze_node", "cut_node")


@pytest.mark.timeout(0)  # Each wait is bounded, and the length is the caller's choice.
@pytest.mark.slow
def test_no_hang_no_second_group_no_leak_and_the_same_weights(fleet, launch, request, assert_undisturbed):
    soak, dealt = Soak(fleet, launch, request.config.getoption("--soak-seed")), collections.Counter()
    end = time.monotonic() + 60 * request.config.getoption("--minutes")
    while not dealt or time.monotonic() < end:
        for blow in soak.dice.sample(BLOWS, len(BLOWS)):
            getattr(soak, blow)(soak.dice.choice(soak.settle()))
            dealt[blow] += 1
    last = soak.settle()
    fleet.tell("done")
    # An agent that has only just been started may be too late for the job.
    for member in last:
        fleet.agents[member["host"]].ends_with(0)
    print(dict(dealt), f"{max(soak.entries)} generations, {soak.step} steps")

    for generation, entries in soak.entries.items():
        assert len({each["RANK"] for each in entries}) == len(entries), (generation, entries)
        assert len({(each["size"], each["steps"]) for each in entries}) == 1, (generation, entries)
    starts = [entries[0]["steps"] for _, entries in sorted(soak.entries.items())]
    assert starts == sorted(starts), "the job began again"
    for counts in soak.descriptors.values():
        assert min(counts[-3:]) <= min(counts[1:4] or counts) + SLACK, counts
    assert_undisturbed(*(fleet.agents[member["host"]] for member in last))
