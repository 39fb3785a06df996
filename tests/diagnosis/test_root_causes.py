"""Injected faults, and the report with which each of three nodes ends. `--rounds N` repeats the table."""

import contextlib
import os
import pty
import re
import signal
from typing import NamedTuple

import pytest

from tests.support import SCRIPTS, need, until
from tests.support.memory import limited_to

FAULTY = SCRIPTS / "faulty.py"
HANG = ("--hang-timeout=4",)
IMPATIENT = {"PATIENCE": "4"}


class Case(NamedTuple):
    faults: str
    status: int
    headline: str
    """After the culprit's name."""
    then: str = ""
    flags: tuple = ()
    env: tuple = ()


CASES = {
    "an exception": Case("2=raises", 1, "raised ValueError: bad batch", r"step 2 of rank 2.*in raises"),
    "on the coordinator's node": Case("0=raises", 1, "raised ValueError: bad batch"),
    "from a cold start": Case(
        "2=raises_once_gloo_is_idle", 1, "raised ValueError: bad batch", "in raises", ("--no-warm",)
    ),
    "with a slow exit": Case(
        "2=raises_and_exits_slowly", 1, "raised ValueError: bad batch", "0-1 lost a peer"
    ),
    "with a slow `finally`": Case("1=raises_and_cleans_up_slowly", 1, "raised ValueError: bad batch"),
    "with a barrier in `finally`": Case(
        "1=raises_into_a_barrier", 203, "raised ValueError: bad batch", "", HANG
    ),
    "in a DataLoader": Case("2=has_a_bad_sample", 1, "raised KeyError: 'image'"),
    "about a server": Case("1=raises_about_a_server", 1, r"raised ConnectionResetError"),
    "a missing module": Case("1=lacks_a_module", 1, "raised ModuleNotFoundError", "try: check that B has"),
    "an exit code": Case("1=exits", 7, "exited with code 7", r"\| giving up"),
    "SIGKILL": Case("2=is_killed", 137, "was killed by SIGKILL\n", r"\| step 2 of rank 2.*try: `dmesg` on C"),
    "SIGTERM": Case("1=is_terminated", 143, "was killed by SIGTERM"),
    "a segfault": Case("2=crashes", 139, "crashed in native code, and was killed by SIGSEGV", "in crashes"),
    "an abort": Case("1=aborts", 134, "crashed in native code, and was killed by SIGABRT", "in aborts"),
    "an abort at exit": Case("2=aborts_at_exit", 134, "was killed by SIGABRT while Python exited"),
    "out of memory": Case("2=eats_memory", 137, "ran out of memory.* may use 900 MiB", "try: give the job"),
    "an early exit": Case("2=exits_early", 1, "exited with code 0, while rank", "waited.*all_reduce"),
    "a skipped collective": Case(
        "1=skips", 203, "is the odd one out", "finished.0.*ranks 0, 2: waiting", HANG
    ),
    "skipped, with a timeout": Case("1=skips", 1, "did not come", "finished.0.*Timed out", env=IMPATIENT),
    "another collective": Case("2=takes_another_collective", 203, "waits in a different", "dist.recv", HANG),
    "a sleep": Case("2=sleeps", 203, "is the odd one out", r"time.sleep\(999\).*ranks 0-1: waiting", HANG),
    "a sleep, cold": Case("0=sleeps", 203, "is the odd one out", "in sleeps", (*HANG, "--no-warm")),
    "the GIL": Case("1=holds_the_gil", 203, "holds the GIL", "in holds_the_gil", HANG),
    "a freeze": Case("2=freezes", 203, "is frozen, and the job made no progress for 4 s", "in freezes", HANG),
    "frozen, with a timeout": Case("2=freezes", 1, "is frozen, and rank . on . gave up", env=IMPATIENT),
    "an exception and no exit": Case(
        "1=raises_with_a_thread_left", 203, "raised ValueError", "bad batch", HANG
    ),
    "two sleep": Case(
        "1=sleeps 2=sleeps", 203, r"does not come to a collective \(likewise rank 2\)", "rank 0 on A", HANG
    ),
    "an exception and an early exit": Case("2=raises 1=exits_early", 1, "raised ValueError"),
    "a crash and a sleep": Case("1=crashes 0=sleeps", 139, "crashed in native code"),
}
# One for each way in which a culprit goes through Python's end, as its peers fail meanwhile.
WITH_PLAIN_PYTHON = ("an exception", "from a cold start", "an exit code", "an early exit")


def pytest_generate_tests(metafunc):
    if "round" in metafunc.fixturenames:
        metafunc.parametrize("round", range(metafunc.config.getoption("--rounds")))


def report_of(job):
    _, found, report = job.err.rpartition("faulty.py FAILED: ")
    assert found, str(job)
    return report


def start(fleet, faults, *flags, env=(), **options_of_c):
    fleet.configure("3", *flags)
    for name in "ABC":
        options = options_of_c if name == "C" else {}
        fleet.start(name, command=(FAULTY, *faults.split()), env=dict(env), **options)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.plain_python if name in WITH_PLAIN_PYTHON else ())
        for name in CASES
    ],
)
@pytest.mark.slow
def test_every_node_ends_with_the_true_culprit(fleet, name, round):
    case = CASES[name]
    with limited_to(900) if name == "out of memory" else contextlib.nullcontext(()) as prefix:
        start(fleet, case.faults, *case.flags, env=case.env, prefix=prefix)
        fleet.ends_with(case.status)
    (report,) = set(map(report_of, fleet.agents.values()))
    rank = int(case.faults[0])
    assert re.match(rf"rank {rank} \(local rank 0 on {'ABC'[rank]}, pid \d+\) {case.headline}", report), (
        report
    )
    assert re.search(case.then, report, re.DOTALL), report
    assert len(report.splitlines()) < 40, report


@pytest.mark.slow
def test_of_two_failures_at_once_all_nodes_name_the_same_and_never_the_bystander(fleet, round):
    start(fleet, "1=raises 2=crashes")
    fleet.ends_with(fleet.agents["A"].wait())
    (report,) = set(map(report_of, fleet.agents.values()))
    assert re.match(r"rank 1 .* raised ValueError|rank 2 .* crashed", report), report


@pytest.mark.slow
def test_no_hosts_clock_has_a_say(fleet, round):
    need("faketime")  # Its shared memory makes the workers start cold.
    fleet.configure("3")
    for name, shift in zip("ABC", ("+0", "+15m", "+2h"), strict=True):
        fleet.start(
            name, command=(FAULTY, "2=raises_and_skips_finalization"), prefix=("faketime", "-f", shift)
        )
    fleet.ends_with(1)
    assert all(report_of(job).startswith("rank 2 ") for job in fleet.agents.values())


@pytest.mark.parametrize("loss", ["cut", "killed"])
@pytest.mark.slow
def test_a_lost_node_is_named_on_the_others(fleet, loss, round):
    fleet.configure("3", "--rdzv-conf=join_timeout=15")
    for name in "ABC":
        fleet.start(name, command=(FAULTY, "0=goes_on", "1=goes_on", "2=goes_on"))
    until(lambda: fleet.has("going"), fleet.__repr__)
    fleet.cut("C") if loss == "cut" else fleet.kill("C")
    for name in "AB":
        last_words = fleet.agents[name].ends_with(201).err.rpartition("reconvene: ")[2]
        assert re.search(r"(an answer from|lost) C \(pid \d+\).*\n  try: look at that node", last_words), (
            last_words
        )


@pytest.mark.slow
def test_a_traceback_that_went_to_a_terminal_reaches_the_other_nodes(fleet, round):
    ours, theirs = pty.openpty()
    try:
        start(fleet, "2=raises", stdout=theirs, stderr=theirs)
        assert "in raises" in report_of(fleet.agents["A"].ends_with(1))
        fleet.agents["C"].ends_with(1)
    finally:
        os.close(ours)
        os.close(theirs)


@pytest.mark.slow
def test_a_kill_in_a_limited_group_is_not_called_a_lack_of_memory(launch):
    with limited_to(900) as prefix:
        job = launch(FAULTY, "0=is_killed", prefix=prefix).ends_with(128 + signal.SIGKILL)
    assert "memory" not in job.err
