"""A job on namespace hosts whose workers print their steps, and the blows that a benchmark deals it."""

import contextlib
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.support.jobs import Job, Launcher
from tests.support.network import Network

LINE_LENGTH = 50


class Step(NamedTuple):
    rank: int
    pid: int
    size: int
    time: float
    number: int
    """Whatever the worker prints last: its generation, or its step."""


class Training(contextlib.ExitStack):
    def __init__(self, command: list[str], environment: dict[str, str], hosts: str = "ABC") -> None:
        super().__init__()
        folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.network = self.enter_context(contextlib.closing(Network(folder / "network")))
        self._launch = self.enter_context(contextlib.closing(Launcher(folder)))
        self.hosts = {name: self.network.host(name) for name in hosts}
        for host in self.hosts.values():
            for other in self.hosts.values():
                host.learn(other.name, other.address)
        # By the host's own mounts, or a rename between a relative and an absolute path fails.
        self._command = ["env", "-C", str(folder), *command]
        self._environment = environment
        self.jobs: dict[str, Job] = {}

    def start(self, name: str) -> None:
        job = self._launch(launcher=self._command, env=self._environment, on=self.hosts[name])
        self.jobs[name] = job
        self.callback(kill, job.processes)

    def steps(self, latest: int = 0) -> list[Step]:
        """All of them, or about so many of each node's latest, which takes less CPU from the job."""
        text = "".join(job.out[-LINE_LENGTH * latest :] for job in self.jobs.values())
        lines = re.findall(r"(?:^|>:)step (\d+) (\d+) (\d+) (\S+) ?(\d*)\n", text, re.M)
        return [
            Step(int(rank), int(pid), int(size), float(at), int(g or 0)) for rank, pid, size, at, g in lines
        ]

    def all_stepped(self, size: int, counts: Callable[[Step], bool] = bool, *, within: float) -> float | None:
        """When the slowest of `size` ranks made its first step that counts."""
        give_up = time.monotonic() + within
        while time.monotonic() < give_up and any(job.running for job in self.jobs.values()):
            time.sleep(0.25)
            steps = [step for step in self.steps() if step.size == size and counts(step)]
            firsts = {step.rank: step.time for step in sorted(steps, key=lambda step: -step.time)}
            if len(firsts) == size:
                return max(firsts.values())
        return None


def kill(processes: Callable[[], list[psutil.Process]]) -> float:
    """Returns when it began."""
    found, began = processes(), time.monotonic()
    for process in found:
        with contextlib.suppress(psutil.Error):
            process.kill()
    return began
