"""Real launchers as child processes, with their output in files."""

import json
import os
import re
import subprocess
import sys
import uuid

import psutil

from tests.scripts import living
from tests.support import DEADLINE, SCRIPTS, until

COMMAND = (sys.executable, "-m", "reconvene")
RECONVENE = (*COMMAND, "run")
TORCHRUN = (sys.executable, "-m", "torch.distributed.run")
# A launcher's prefix, for a run without a warm start whose imports and exit are not what is tested.
RARE_GC = ("env", f"PYTHONPATH={SCRIPTS}/rare_gc:{SCRIPTS}")
MARK = "TEST_JOB_MARK"


class Job:
    def __init__(self, argv, folder, env, **popen):
        self.mark = uuid.uuid4().hex
        self.paths = [folder / f".{self.mark}.{name}" for name in ("out", "err")]
        with open(self.paths[0], "wb") as stdout, open(self.paths[1], "wb") as stderr:
            streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr, **popen}
            self.process = subprocess.Popen(argv, cwd=folder, env={**env, MARK: self.mark}, **streams)
        self.pid = self.process.pid

    @property
    def raw_out(self):
        return self.paths[0].read_bytes()

    @property
    def out(self):
        return self.raw_out.decode(errors="replace")

    @property
    def err(self):
        return self.paths[1].read_text(errors="replace")

    @property
    def running(self):
        return self.process.poll() is None

    def records(self):
        """The JSON objects that workers printed, one to a line."""
        return self.records_from(0)[0]

    def records_from(self, offset):
        """And the offset to go on from."""
        with open(self.paths[0], "rb") as file:
            file.seek(offset)
            whole, end, _ = file.read().rpartition(b"\n")
        lines = re.findall(rb'^\{"RANK".*\}$', whole, re.MULTILINE)
        return list(map(json.loads, lines)), offset + len(whole + end)

    def events(self, name):
        return [record for record in self.records() if record.get("event") == name]

    def by_rank(self):
        return sorted(self.records(), key=lambda record: int(record["RANK"]))

    def wait_for(self, pattern, times=1):
        def found():
            was_running = self.running
            matches = re.findall(pattern, self.out + self.err)
            assert was_running or len(matches) >= times, f"ended without {pattern!r}\n{self}"
            return matches if len(matches) >= times else None

        return until(found, lambda: f"{pattern!r}\n{self}")

    def wait(self):
        until(lambda: not self.running, lambda: f"the launcher to end\n{self}")
        return self.process.returncode

    def ends_with(self, status):
        assert self.wait() == status, str(self)
        return self

    def signal(self, signum):
        self.process.send_signal(signum)

    def processes(self):
        """All that this launcher started, wherever they have gone since."""
        return living.such_that(psutil.process_iter(), lambda each: each.environ().get(MARK) == self.mark)

    def __str__(self):
        return f"status {self.process.poll()}\n--- stdout\n{self.out[-5000:]}\n--- stderr\n{self.err[-8000:]}"


class Launcher:
    def __init__(self, folder):
        self._folder = folder
        self._jobs = []
        # Its name is short, as multiprocessing puts Unix sockets there, whose paths have 107 bytes at most.
        (folder / "t").mkdir()
        ambient = ("PET_", "TORCHELASTIC_", "RECONVENE_", "OMP_NUM_THREADS", "GLOO_", "NCCL_", "PYTEST_")
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(ambient)}
        self.env |= {"TMPDIR": str(folder / "t"), "PYTHONPATH": str(SCRIPTS)}
        self.env.pop("XDG_RUNTIME_DIR", None)  # The developer's own kept fork servers are there.
        self.env["XDG_STATE_HOME"] = str(folder / ".state")

    def __call__(self, *words, env=None, on=None, launcher=RECONVENE, prefix=(), **popen):
        argv = [*(on.prefix if on else ()), *prefix, *launcher, *map(str, words)]
        self._jobs.append(Job(argv, self._folder, {**self.env, **(env or {})}, **popen))
        return self._jobs[-1]

    def close(self):
        for job in self._jobs:
            job.process.kill()
            job.process.wait(DEADLINE)
        try:
            for job in self._jobs:
                until(lambda job=job: not job.processes(), lambda job=job: f"{job.processes()} to end", 30)
        finally:
            for job in self._jobs:
                living.each_of(job.processes(), psutil.Process.kill)
