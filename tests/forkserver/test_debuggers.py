"""Debuggers attach to warm and to cold workers."""

import contextlib
import signal
import subprocess
import sys

import pytest

from tests.support.debugger import Debugger
from tests.support.jobs import COMMAND

EITHER_WAY = pytest.mark.parametrize("start", [[], ["--no-warm"]], ids=["warm", "cold"])
QUIET = {"PYDEVD_DISABLE_FILE_VALIDATION": "1"}


@pytest.fixture
def debugger(tmp_path):
    with contextlib.closing(Debugger(tmp_path / "w.py", 3, "rank")) as made:
        yield made


@pytest.fixture
def debug_launcher(launch, debugger, tmp_path):
    def run(*words):
        debugpy = [sys.executable, "-m", "debugpy", "--listen", "127.0.0.1:0", "--wait-for-client"]
        env = {**QUIET, "DEBUGPY_ADAPTER_ENDPOINTS": str(tmp_path / "endpoints")}
        job = launch(*words, launcher=[*debugpy, "-m", "reconvene", "run"], env=env)
        debugger.attach(tmp_path / "endpoints")
        return job

    return run


@EITHER_WAY
@pytest.mark.slow
def test_debugpy_follows_the_launcher_into_each_worker(debug_launcher, write, debugger, start):
    write("w.py", "import json, kit\nrank = kit.rank()\nkit.record()")
    job = debug_launcher("--nproc-per-node=2", *start, "w.py")
    assert len(job.ends_with(0).records()) == 2
    assert sorted(debugger.hits) == ["0", "1"]


@pytest.mark.slow
def test_reading_a_stack_opens_no_session_of_debugpy(debug_launcher, launch, write, debugger):
    job = debug_launcher("--no-warm", write("waits.py", "import signal, kit\nkit.record()\nsignal.pause()"))
    job.wait_for("RANK")
    assert "signal.pause()" in launch("status", "--stacks", launcher=COMMAND).ends_with(0).out
    assert debugger.sessions == 2  # The launcher's and the worker's.
    job.signal(signal.SIGTERM)
    job.ends_with(143)


@EITHER_WAY
@pytest.mark.slow
def test_a_script_listens_for_debugpy(launch, write, debugger, tmp_path, start):
    endpoints = "os.environ['DEBUGPY_ADAPTER_ENDPOINTS'] = f'endpoints{rank}'"
    listen = "debugpy.listen(('127.0.0.1', 0)); debugpy.wait_for_client()"
    write("w.py", f"import os, debugpy, kit\nrank = kit.rank(); {endpoints}; {listen}\nkit.record()")
    job = launch("--nproc-per-node=2", *start, "w.py", env=QUIET)
    for rank in (0, 1):
        debugger.attach(tmp_path / f"endpoints{rank}")
    assert len(job.ends_with(0).records()) == 2
    assert sorted(debugger.hits) == ["0", "1"]


@EITHER_WAY
def test_breakpoint_starts_pdb(launch, write, start):
    script = write(
        "w.py", "import json, kit\nanswer = 6\nif kit.rank() == 1:\n    breakpoint()\nkit.record()"
    )
    job = launch("--nproc-per-node=2", *start, script, stdin=subprocess.PIPE)
    job.process.communicate(b"p answer * 7\ncontinue\n")
    assert "42\n" in job.ends_with(0).out
