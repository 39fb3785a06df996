"""The job of a soak: an agent with one worker on each host."""

import collections
import json
import os
import re
import time

from reconvene.membership.policy.backoff import MAX_COOL_DOWN
from tests.support import DEADLINE, SCRIPTS, until
from tests.support.fleet import Fleet
from tests.support.jobs import COMMAND
from tests.support.soak.history import History

# A generation has settled once it has made so many steps.
SETTLING_STEPS = 3


class SoakedJob:
    """Leaves in `logs` each agent's output, a journal of what the test has done, and the processes' usage."""

    def __init__(self, network, launch, folder, hosts, kind):
        self.fleet = Fleet(network, launch, folder, [f"n{number}" for number in range(1, hosts + 1)])
        self.folder, self.kind, self.history = folder, kind, History()
        self._launch, self._offsets, self._lives = launch, {}, collections.Counter()
        self._logs = folder / "logs"
        self._logs.mkdir()
        self.fleet.configure(f"{hosts // 2}:{hosts}", "--max-restarts=100000")
        for name in self.fleet.hosts:
            self.start(name)

    def start(self, name):
        """Starts an agent as on a new machine.

        Under its old name it would keep its strikes, and in a long run most hosts would be cooling down.
        """
        self._lives[name] += 1
        machine = f"{name}-{self._lives[name]}"
        self.fleet.hosts[name].run(f"hostname {machine}")
        command = [SCRIPTS / "soak_worker.py", self.kind]
        # The kernel shares the cores out by session, and hosts' agents do not have to share one's part.
        agent = self.fleet.start(name, command=command, env={"LOGLEVEL": "INFO"}, start_new_session=True)
        for path in agent.paths:
            (self._logs / f"{machine}{path.suffix}").symlink_to(path)

    def kill(self, *names):
        """Kills these agents at once. All that they have started must end by itself."""
        self.read()
        agents = {name: self.fleet.agents.pop(name) for name in names}
        for agent in agents.values():
            agent.process.kill()
        for name, agent in agents.items():
            agent.wait()
            self.wait(lambda agent=agent: not agent.processes(), f"the processes of {name} to end")
            self._read(name, agent)

    def note(self, text, file="journal"):
        """The load tells a starved job from a stuck one."""
        when = f"{time.strftime('%T')} generation {self.history.generation}, load {os.getloadavg()[0]:.0f}"
        with open(self._logs / file, "a") as journal:
            print(f"{when}: {text}", file=journal)

    def read(self):
        for name, agent in self.fleet.agents.items():
            self._read(name, agent)

    def _read(self, name, agent):
        records, self._offsets[agent] = agent.records_from(self._offsets.get(agent, 0))
        for record in records:
            self.history.add(name, record)

    def wait(self, condition, what, deadline=DEADLINE):
        """Waits while no agent may end."""

        def holds():
            for name, agent in self.fleet.agents.items():
                assert agent.running, f"the agent of {name} has ended; see {self._logs}\n{agent}"
            self.read()
            return condition()

        return until(holds, lambda: f"{what}\n{self._whereabouts()}", deadline)

    def settle(self, what="the job to train", condition=lambda members: True, deadline=DEADLINE):
        """Waits until a generation makes steps from now on, and returns its hosts by rank."""
        now = time.monotonic()

        def members():
            found = self.history.members()
            return found and condition(found) and self.history.steps_since(now) >= SETTLING_STEPS and found

        found = self.wait(members, what, deadline)
        self.note(f"{len(found)} hosts train after {time.monotonic() - now:.1f} s: {' '.join(found)}")
        return found

    def settle_on_at_least(self, hosts, deadline=MAX_COOL_DOWN + DEADLINE):
        return self.settle(f"{hosts} hosts to train", lambda found: len(found) >= hosts, deadline)

    def coordinator(self, asked):
        """The host whose agent coordinates, as that of `asked` has it."""
        answer = self._launch("status", "--json", launcher=COMMAND, on=self.fleet.hosts[asked])
        pid = json.loads(answer.ends_with(0).out)[0]["pid"]
        return next(name for name, agent in self.fleet.agents.items() if agent.pid == pid)

    def lines(self, pattern):
        """Those that match in the standard error of any agent that there has been, after the file's name."""
        return [
            f"{path.name}: {line}"
            for path in sorted(self._logs.glob("*.err"))
            for line in path.read_text(errors="replace").splitlines()
            if re.search(pattern, line)
        ]

    def finish(self):
        self.fleet.tell("done")
        agents = self.fleet.agents.values()
        until(lambda: not any(each.running for each in agents), lambda: f"the end\n{self._whereabouts()}")
        self.fleet.ends_with(0)
        self.read()

    def _whereabouts(self):
        """Has every agent write down how it sees the job, and where the ranks stand."""
        for name in self.fleet.agents:
            asked = self._launch("status", "--stacks", launcher=COMMAND, on=self.fleet.hosts[name])
            asked.wait()
            (self._logs / f"{name}.status").write_text(asked.out + asked.err)
        journal = (self._logs / "journal").read_text() if self.history.generation else ""
        return f"see {self._logs}, whose journal ends with\n{journal[-2000:]}"
