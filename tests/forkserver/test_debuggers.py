"""Debuggers attach to warm and to cold workers."""

import contextlib
import subprocess
import sys

import pytest

from tests.support.debugger import Debugger

EITHER_WAY = pytest.mark.parametrize("start", [[], ["--no-warm"]], ids=["warm", "cold"])
QUIET = {"PYDEVD_DISABLE_FILE_VALIDATION": "1"}


@pytest.fixture
def debugger(tmp_path):
    with contextlib.closing(Debugger(tmp_path / "w.py", 3, "rank")) as made:
        yield made


@EITHER_WAY
@pytest.mark.slow
def test_debugpy_follows_the_launcher_into_each_worker(launch, write, debugger, port, start):
    write("w.py", "import json, kit\nrank = kit.rank()\nkit.record()")
    debugpy = [sys.executable, "-m", "debugpy", "--listen", f"127.0.0.1:{port}", "--wait-for-client"]
    launcher = [*debugpy, "-m", "reconvene", "run"]
    job = launch("--nproc-per-node=2", *start, "w.py", launcher=launcher, env=QUIET)
    debugger.attach(port)
    assert len(job.ends_with(0).records()) == 2
    assert sorted(debugger.hits) == ["0", "1"]


@EITHER_WAY
@pytest.mark.slow
def test_a_script_listens_for_debugpy(launch, write, debugger, reserve_port, start):
    ports = [reserve_port(), reserve_port()]
    listen = f"debugpy.listen(('127.0.0.1', {ports}[rank])); debugpy.wait_for_client()"
    write("w.py", f"import debugpy, kit\nrank = kit.rank(); {listen}\nkit.record()")
    job = launch("--nproc-per-node=2", *start, "w.py", env=QUIET)
    for port in ports:
        debugger.attach(port)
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
