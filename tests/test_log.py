"""The debug log, which LOGLEVEL turns on."""

import re
import subprocess
import sys

import pytest

SWALLOWING = """
import logging
logging.basicConfig(level=logging.DEBUG, format="script's handler: %(message)s")
from reconvene import log
with log.suppress(KeyError):
    {}["missing"]
log.get_logger("reconvene.example").info("two\\nlines")
"""


@pytest.mark.parametrize(
    ("level", "expected"),
    [
        ("", []),
        ("WARNING", []),
        ("nonsense", []),
        ("INFO", [r"INFO <string>:7 two\nlines"]),
        ("debug", ["DEBUG <string>:5 swallowed KeyError from <string>:6", r"INFO <string>:7 two\nlines"]),
    ],
)
def test_the_variable_alone_decides_what_is_logged(level, expected):
    command = [sys.executable, "-c", SWALLOWING]
    done = subprocess.run(command, env={"LOGLEVEL": level}, capture_output=True, text=True, check=True)
    assert [line.split(" ", 3)[3] for line in done.stderr.splitlines()] == expected


def test_a_job_logs_its_orders_and_no_secret_and_its_report_has_no_line_of_the_log(launch, write):
    script = write(
        "w.py",
        """
        import os, sys, reconvene as rc
        rc.init()
        print("last words", file=sys.stderr, flush=True)
        rc.heartbeat()
        os._exit(3)
        """,
    )
    job = launch(script, env={"LOGLEVEL": "DEBUG", "RECONVENE_TOKEN": "hunter2"}).ends_with(3)
    assert (
        "order: Start" in job.err
        and "job state 2 of run" in job.err
        and "generation 1" in job.err
        and "IDLE -> ASSIGNED" in job.err
        and "swallowed" in job.err
    )
    assert len(set(re.findall(r"^reconvene\[(\d+)\]", job.err, re.MULTILINE))) > 1
    assert "hunter2" not in job.err
    assert re.findall(r"^  \| (.*)", job.err, re.MULTILINE) == ["last words"]


def test_a_password_in_a_bad_endpoint_is_not_logged(launch, write):
    flags = ("--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=root:hunter2@127.0.0.1:1")
    job = launch(*flags, write("w.py", ""), env={"LOGLEVEL": "DEBUG"}).ends_with(2)
    assert "swallowed ValueError" in job.err and "hunter2" not in job.err
