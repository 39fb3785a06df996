import collections
import json
import subprocess
import sys

import pytest

from tests.support import SCRIPTS, unavailable, until
from tests.support.goodput import report

ENVIRONMENT = {"DS_ACCELERATOR": "cpu", "HF_HUB_OFFLINE": "1"}  # TRL would report its use.


@pytest.fixture(scope="session")
def distilgpt2():
    fetch = (
        "import huggingface_hub as h; print(h.snapshot_download('distilbert/distilgpt2', allow_patterns=%r))"
    )
    files = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.json", "merges.txt"]
    done = subprocess.run([sys.executable, "-c", fetch % files], capture_output=True, text=True, timeout=300)
    if done.returncode:
        unavailable(f"distilgpt2 cannot be downloaded: {done.stderr[-300:]}")
    return done.stdout.strip()


class Trainings:
    """Runs a script that is built on scripts/trainings.py, and reads what its cases have left."""

    def __init__(self, launch, folder):
        self._launch, self._folder = launch, folder

    def run(self, script, *cases, env=None):
        flags = ("--nproc-per-node=2", "--max-restarts=99")
        job = self._launch(*flags, SCRIPTS / script, *cases, env=ENVIRONMENT | (env or {}))
        for case in cases:  # Each has a deadline of its own.
            done = self._folder / f"{case}.json"
            until(lambda: done.exists() or not job.running or "raised" in job.err, job.__str__)  # noqa: B023
            assert done.exists(), str(job)
        return job.ends_with(0)

    def shrink(self, fleet, script, case):
        """Loses one of two nodes in the middle of the first epoch, and returns the other's job."""
        fleet.configure("1:2", "--max-restarts=1", "--rdzv-conf=last_call_timeout=600")
        env = ENVIRONMENT | {"PAUSE_AT": "7 of 2", "LOGLEVEL": "DEBUG"}
        for name in "AB":
            fleet.start(name, command=(SCRIPTS / script, case), env=env)
        job = fleet.agents["A"]
        until(lambda: all(map(fleet.has, ("paused-0", "paused-1"))) or not job.running, fleet.__repr__)
        job.wait_for("commit 7 is stable")  # Until it is mirrored, the loss of shards would cost it.
        fleet.kill("B")
        assert "continuing from commit 7 in memory" in job.ends_with(0).err, str(job)
        return job

    def resume_alone(self, script, case, **options):
        """Ends a job of two workers just after step 8, and returns a new job of one."""
        killed = ENVIRONMENT | {"KILL_AT": "8"}
        self._launch("--nproc-per-node=2", SCRIPTS / script, case, env=killed).ends_with(137)
        return self._launch(SCRIPTS / script, case, env=ENVIRONMENT, **options).ends_with(0)

    def check_account(self):
        """Over both jobs of `resume_alone`, the framework's saves show, and the steps since one are lost."""
        overview = report(self._launch, *self._folder.glob(".state/reconvene/*.jsonl"))["overview"]
        assert overview["checkpoints"]["commit"] > 0 and overview["step"] == 24, overview
        assert all(overview["time"][kind] > 0 for kind in ("useful", "saving", "done_again")), overview

    def results(self, case):
        results = json.loads((self._folder / f"{case}.json").read_text())
        return results["disturbed"], results["undisturbed"]

    def batches(self, case, run="disturbed"):
        return list(map(json.loads, (self._folder / f"{case}-{run}/batches").read_text().splitlines()))

    def check_undisturbed(self, case):
        """The case has been killed, has redone at most one step for each kill, and has the same result."""
        disturbed, undisturbed = self.results(case)
        assert disturbed == undisturbed, case
        kills = len(list(self._folder.glob(f"{case}-disturbed/killed at *")))
        tries = dict.fromkeys(
            (each["step"], each["began"]) for each in self.batches(case) if each["rank"] == 1
        )
        steps = [step for step, _ in tries]
        assert kills > 0 and len(steps) - len(set(steps)) <= kills and steps == sorted(steps), (case, steps)

    def check_shrunk(self, case, job):
        """Each of 96 samples is used once in both epochs, in the same steps as on one node all along."""
        disturbed, undisturbed = self.results(case)
        assert "with 1 worker the global batch stays 8 samples, by an accumulation of 4" in job.err, str(job)
        batches = self.batches(case)
        resumed_at = min(each["step"] for each in batches if each["size"] == 1)
        assert 0 < resumed_at <= 8, str(job)
        kept = [each for each in batches if each["size"] == 1 or each["step"] < resumed_at]
        steps = _samples_by_step(kept)
        for epoch in (range(12), range(12, 24)):
            assert sorted(number for step in epoch for number in steps[step]) == list(range(96))
        assert steps == _samples_by_step(self.batches(case, "undisturbed"))
        assert disturbed["weights"] == pytest.approx(undisturbed["weights"], abs=1e-4)


def _samples_by_step(batches):
    steps = collections.defaultdict(list)
    for each in batches:
        steps[each["step"]] = sorted(steps[each["step"]] + each["numbers"])
    return steps


@pytest.fixture
def trainings(launch, tmp_path):
    return Trainings(launch, tmp_path)
