"""Seeded errors and kills in the storage. `--storage-seed` chooses others."""

import json
import sys

import pytest

from tests.support import SCRIPTS, until
from tests.support.checkpoints import commits
from tests.support.jobs import RARE_GC

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("strikes", ["kills", "errors"])
@pytest.mark.parametrize("kind", ["local", "objects"])
def test_a_fault_at_any_step_of_a_resume_a_save_or_a_prune_costs_no_checkpoint(
    launch, request, kind, strikes
):
    seed = request.config.getoption("--storage-seed")
    job = launch(
        SCRIPTS / "storage_faults.py",
        kind,
        strikes,
        seed,
        launcher=[sys.executable],
        env={"OMP_NUM_THREADS": "1"},
        prefix=RARE_GC,
    )
    until(lambda: not job.running, job.__str__, 390)
    trials = list(map(json.loads, job.ends_with(0).out.splitlines()))
    steps = {trial["doing"].split(" ")[0] for trial in trials}
    assert {
        "listing",
        "reading",
        "writing",
        "removing",
        "renaming" if kind == "local" else "copying",
    } <= steps
    for trial in trials:
        assert trial["is_right"] and trial["resumed"] == trial["newest"] >= 3 and not trial["damaged"], trial
        if trial["fault"] == "kill":
            assert trial["outcome"] == "killed", trial
        elif trial["fault"] == "errors from here on":
            assert trial["outcome"] == "ok" or trial["outcome"].startswith("CheckpointError: cannot"), trial
        else:
            assert trial["outcome"] == "ok", trial


FLAKY = """
import os, random, runpy, sys, threading
import reconvene.recovery.checkpoint.storage as storage

dice = random.Random(" ".join(os.environ[name] for name in ("SEED", "RANK", "TORCHELASTIC_RESTART_COUNT")))
storage.FIRST_PAUSE, storage.LONGEST_PAUSE, real = 0.001, 0.01, storage.Storage._call_once

def call_once(self, doing, work, give_up):
    luck = dice.random()
    if luck < 0.012 and int(os.environ["TORCHELASTIC_RESTART_COUNT"]) < 25 and ".lease" not in doing:
        os.kill(os.getpid(), 9)
    def failing():
        dice.random() < 0.5 and work()
        raise OSError(5, "Input/output error")
    return real(self, doing, failing if luck > 0.98 else work, give_up)

storage.Storage._call_once = call_once
runpy.run_path(sys.argv[1], run_name="__main__")
"""


def test_a_job_with_flaky_storage_and_kills_ends_with_the_undisturbed_weights(
    launch, write, request, saved, assert_undisturbed
):
    flags = ("--nproc-per-node=3", "--max-restarts=99", "--max-backoff=0", "--preload=torch._dynamo")
    env = {"SEED": str(request.config.getoption("--storage-seed")), "CHECKPOINTS": "saved", "EVERY": "3"}
    jobs = [
        launch(
            *flags, write("flaky.py", FLAKY), SCRIPTS / "regression.py", env=env | {"STEPS": steps}
        ).ends_with(0)
        for steps in ("40", "80")
    ]
    said = "".join(job.err for job in jobs)
    assert "Input/output error" in said and "killed by SIGKILL" in said and "damaged" not in said
    assert min(record["steps"] for record in jobs[1].events("enter")) == 40 and max(commits(saved)) == 80
    assert_undisturbed(jobs[1])
