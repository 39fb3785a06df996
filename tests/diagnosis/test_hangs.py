"""--hang-timeout, rc.heartbeat and stragglers."""

import json
import re
import sys

import pytest

from reconvene.constants import IN_A_COLLECTIVE
from reconvene.membership import stack_groups, stragglers
from reconvene.membership.stack_groups import RankActivity, StackGroup
from tests.support import SCRIPTS, until
from tests.support.jobs import COMMAND

BEATING = SCRIPTS / "beating.py"
# Long enough for a start on a busy machine, where workers are slow but never still.
TIMEOUT = "--hang-timeout=4"


@pytest.mark.slow
@pytest.mark.releases
def test_a_hung_job_recovers_and_only_the_odd_rank_is_replaced(launch, write, tmp_path):
    job = launch("--nproc-per-node=3", "--max-restarts=1", TIMEOUT, BEATING)
    until((tmp_path / "stepped").exists, job.__str__)
    write("hang.1", "")
    job.wait_for('"steps"', 6)
    write("done", "")
    first, again = job.ends_with(0).records()[:3], job.records()[3:]
    assert sorted(r["RANK"] for r in again if r["pid"] in {each["pid"] for each in first}) == ["0", "2"]
    assert len({record["steps"] for record in again}) == 1 and again[0]["steps"] > 0
    assert re.search(
        r"rank 1 .* no progress for 4 s; recovery 1 of 1\n(  \| .*\n)*.*time.sleep\(999\)", job.err
    )
    assert "ranks 0, 2: waiting in a collective" in job.err


@pytest.mark.slow
def test_a_worker_that_has_beaten_may_compute_for_longer_than_the_timeout_as_it_exits(launch, write):
    script = """
        import atexit, hashlib, time
        import reconvene as rc

        def like_unloading_torch():
            began, data = time.monotonic(), bytes(50_000_000)
            while time.monotonic() < began + 6:
                hashlib.sha256(data)

        atexit.register(like_unloading_torch)
        rc.heartbeat()
    """
    launch(TIMEOUT, write("w.py", script)).ends_with(0)


@pytest.mark.slow
def test_a_job_with_heartbeats_restarts_and_then_ends_with_its_own_status(launch, write):
    job = launch("--nproc-per-node=2", "--max-restarts=1", TIMEOUT, BEATING, env={"PLAIN": "1"})
    for starts in (2, 4):
        job.wait_for('"steps"', starts)
        write("hang.0", "")
    assert re.search(
        r"rank 0 .*; restart 1 of 1(.|\n)*FAILED: rank 0 .* after 1 restart", job.ends_with(203).err
    )


def test_once_a_worker_has_beaten_its_output_is_no_progress(launch, write):
    script = write(
        "job.py", "import time, reconvene\nreconvene.heartbeat()\nwhile not time.sleep(0.1): print(1)"
    )
    assert (
        ") is stuck, and the job made no progress for 1 s"
        in launch("--hang-timeout=1", script).ends_with(203).err
    )


@pytest.mark.parametrize(
    "work",
    [
        "rc.heartbeat() if kit.rank() else None",
        "print(1)",
        "time.sleep(0.3)\n    time.sleep(0.3)",
        "hashlib.pbkdf2_hmac('md5', b'', b'', 10**7)",
    ],
    ids=["one rank beats", "it writes", "its stack moves", "it computes"],
)
@pytest.mark.slow
def test_a_job_that_works_for_longer_than_the_timeout_is_left_alone(launch, write, work):
    loop = f"end = time.monotonic() + 7\nwhile time.monotonic() < end:\n    time.sleep(0.05)\n    {work}\n"
    script = write("job.py", f"import hashlib, time, kit, reconvene as rc\n{loop}")
    launch("--nproc-per-node=2", "--hang-timeout=3", script).ends_with(0)


HELPED = """
    import multiprocessing, queue, subprocess, sys, threading, time

    def work(give=int):
        end = time.monotonic() + 5
        while time.monotonic() < end:
            pass
        return give(0)

    if sys.argv[1:]:
        sys.exit(work())
    import torch
    multiprocessing.set_start_method("fork")
    threading.Thread(target=work, args=[(items := queue.Queue()).put]).start()
    items.get()
    multiprocessing.Process(target=work, args=[(items := multiprocessing.Queue()).put]).start()
    items.get()
    list(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=lambda _: work()))
    subprocess.Popen([sys.executable, __file__, "child"], stdout=subprocess.PIPE).stdout.read()
"""


@pytest.mark.slow
def test_a_wait_for_an_item_that_takes_longer_than_the_timeout_to_compute_is_left_alone(launch, write):
    launch("--hang-timeout=3", "--preload=torch", write("job.py", HELPED)).ends_with(0)


@pytest.mark.slow
def test_when_all_stand_at_one_place_none_is_blamed(launch, write):
    job = launch("--nproc-per-node=3", "--hang-timeout=1", write("job.py", "import signal\nsignal.pause()"))
    assert "and no rank stands out\n  ranks 0-2: not in a collective\n    job.py:2" in job.ends_with(203).err


@pytest.mark.slow
def test_stacks_are_found_under_a_shell_and_a_program_that_has_none_hangs_too(launch, write):
    script = write("job.py", "import signal\nsignal.pause()")
    wrapped = launch("--hang-timeout=2", "--no-python", "sh", "-c", f"{sys.executable} {script}; true")
    assert "signal.pause()" in wrapped.ends_with(203).err
    assert (
        "not a Python process" in launch("--hang-timeout=1", "--no-python", "sleep", "999").ends_with(203).err
    )


def test_a_heartbeat_needs_neither_a_launcher_nor_torch(launch):
    code = "import sys, reconvene; reconvene.heartbeat(); assert 'torch' not in sys.modules"
    launch("-c", code, launcher=[sys.executable]).ends_with(0)


@pytest.mark.slow
def test_a_persistent_straggler_is_named_on_every_node_and_in_the_status(fleet, launch):
    fleet.configure("3")
    for name in "ABC":
        fleet.start(name, command=[BEATING], env={"SLOW": "1"})
    for job in fleet.agents.values():
        job.wait_for(
            r"rank 1 on B is a straggler: the others wait for it \d+%.* at beating.py:\d+ in load_batch"
        )
    (status,) = json.loads(launch("status", "--json", launcher=COMMAND, on=fleet.hosts["C"]).ends_with(0).out)
    assert status["straggler"].startswith("rank 1 on B")
    fleet.finish()


@pytest.mark.parametrize(
    ("profiles", "slow"),
    [
        ([{"load": 90, IN_A_COLLECTIVE: 10}, {"load": 10, IN_A_COLLECTIVE: 90}], [0]),
        ([{"item": 80, "load": 20}] * 3 + [{"item": 5, "load": 95}], [3]),
        ([{"work": 60, IN_A_COLLECTIVE: 40}, {"work": 50, IN_A_COLLECTIVE: 50}] * 2, []),
        ([{"work": 90}] * 3 + [{"work": 10, IN_A_COLLECTIVE: 90}], []),
        ([{"a": 100}, {"b": 100}], []),
        ([{"work": 100}], []),
    ],
    ids=["of two", "others wait at .item()", "noise", "one is fast", "two roles", "alone"],
)
def test_who_is_a_straggler(profiles, slow):
    assert list(stragglers.find(dict(enumerate(profiles)))) == slow


@pytest.mark.parametrize(
    ("ranks", "odd"),
    [
        ("waiting busy", (1,)),
        ("waiting busy busy busy", (1, 2, 3)),
        ("exited exited busy", (2,)),
        ("busy busy exited", (2,)),
        ("waiting exited", (1,)),
        ("busy frozen frozen", (1, 2)),
        ("waiting waiting waiting:barrier", (2,)),
        ("waiting waiting:barrier", None),
        ("busy busy unseen", None),
    ],
)
def test_who_is_the_odd_one_out(ranks, odd):
    seen = (
        StackGroup((rank,), RankActivity(word.partition(":")[0]), word, "h", 0, 1)
        for rank, word in enumerate(ranks.split())
    )
    found = stack_groups.odd_one_out(stack_groups.fold(seen))
    assert (found and found.ranks) == odd
