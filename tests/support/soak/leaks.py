"""Watches what a soak's processes hold, and looks at what they leave behind."""

import collections
import os
import re
import subprocess
import sys
from pathlib import Path

import psutil

from reconvene.ipc.worker_protocol import MIRROR_FILES, OWN_FILES
from tests.scripts import living
from tests.support import DEADLINE


class Leaks:
    def __init__(self, job):
        self._job = job
        self._samples = collections.defaultdict(list)
        """By process. One that was forked ahead counts anew once it is the worker."""
        # A coordinator, a store and a worker's groups have connections to every host.
        self._slack = {
            "descriptors": 3 * len(job.fleet.hosts),
            "threads": 4,
            "megabytes": 16,
            "descendants": 2,
            "megabytes of commits": 1,
        }

    def sample(self, members):
        """Measures these hosts' agents and all their descendants, and fails if one has kept growing."""
        children = collections.defaultdict(list)
        for process, parent in living.each_of(psutil.process_iter(), lambda each: (each, each.ppid())):
            children[parent].append(process)

        def family(process):
            return [process, *(each for child in children[process.pid] for each in family(child))]

        def measure(process):
            return process, usage_of(process) | {"descendants": len(family(process)) - 1}

        for name in members:
            agent = psutil.Process(self._job.fleet.agents[name].pid)
            assert len(commit_files(agent)) == OWN_FILES + MIRROR_FILES, f"{name} has {commit_files(agent)}"
            for process, usage in living.each_of(family(agent), measure):
                is_worker = process.pid == self._job.history.workers[name]
                (samples := self._samples[process, is_worker]).append(usage)
                role = "agent" if process == agent else "worker" if is_worker else "helper"
                self._job.note(f"{name} {role} {process.pid} {usage}", "usage")
                for what, slack in self._slack.items():
                    # The least of three passes over what is held only for a moment.
                    counts = [each[what] for each in samples]
                    limit = min(counts[1:4] or counts) + slack
                    assert min(counts[-3:]) <= limit, (
                        f"the {what} of {process} on {name} grow: {counts}\n{stacks_of(process)}"
                    )

    def growth(self):
        """The most by which any process has grown, and the most samples of one."""
        lives = [samples for samples in self._samples.values() if len(samples) > 1]
        growth = {
            what: max(
                min(each[what] for each in life[-3:]) - min(each[what] for each in life[1:4])
                for life in lives
            )
            for what in self._slack
        }
        return growth | {"samples": max(map(len, lives))}

    def assert_nothing_is_left(self):
        """The fixture `launch` looks for processes, which alone can hold commit files."""
        saved = self._job.folder / "saved"
        names = sorted(path.name for path in saved.iterdir() if path.name != ".lease")
        assert len(names) <= 3 and all(re.fullmatch(r"commit-\d+", name) for name in names), names
        assert int(names[-1].removeprefix("commit-")) == self._job.history.ends[0]["steps"], names
        assert not list(saved.glob("*/.unfinished*"))
        assert len(leases := list((saved / ".lease").iterdir())) == 1, leases
        assert not (left := list((self._job.folder / "t").glob("reconvene*"))), left


def commit_files(process):
    """The sizes of those that it has open."""
    sizes = {}
    for path in Path(f"/proc/{process.pid}/fd").iterdir():
        try:
            if "reconvene-commit" in (name := os.readlink(path)):
                sizes[name] = path.stat().st_size
        except FileNotFoundError:  # It has just been closed.
            continue
    return sizes


def stacks_of(process):
    command = [Path(sys.executable).with_name("py-spy"), "dump", "--native", f"--pid={process.pid}"]
    return subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE).stdout


def usage_of(process):
    try:
        commits = sum(commit_files(process).values())
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        raise psutil.NoSuchProcess(process.pid) from None
    memory = process.memory_info()
    return {
        "descriptors": process.num_fds(),
        "threads": process.num_threads(),
        "megabytes": (memory.rss - memory.shared) >> 20,
        "megabytes of commits": commits >> 20,
    }
