"""A DeepSpeedEngine in a State. Importing DeepSpeed is slow, so each job has engines of many kinds."""

import pytest
import torch

from tests.recovery.test_parallel import LOGGED, MIRRORED, lost_steps, trains
from tests.support import SCRIPTS
from tests.support.fleet import WAIT_FOR_ALL
from tests.support.jobs import COMMAND

WITH_ENGINES = SCRIPTS / "with_engines.py"
pytestmark = pytest.mark.slow


def assert_each_entry_has_what_was_committed(*jobs):
    records = [each for job in jobs for each in job.records() if each.get("event") in ("enter", "step")]
    for entry in (each for each in records if each["event"] == "enter" and each["steps"]):
        steps = (each for each in records if each["event"] == "step" and each["steps"] == entry["steps"])
        before = [each for each in steps if each["size"] != entry["size"]]
        assert entry["engines"] in [each["engines"] for each in before], (entry, before)


def test_a_killed_worker_costs_every_kind_of_engine_one_step_and_no_bit(launch):
    flags = ["--nproc-per-node=2", "--max-restarts=1", "--max-backoff=0"]
    job = launch(*flags, WITH_ENGINES, env={"STEPS": "10", "KILL": "7"}).ends_with(0)
    assert lost_steps(job) == [1] and "in memory; " in job.err
    assert len(job.events("end")) == 2
    for end in job.events("end"):
        assert end["engines"] == end["undisturbed"]
        assert end["seen"][0] == end["seen"][1]
        skipped = [end["engines"][name]["skipped"] for name in ("2_fp16_offload", "3_fp16")]
        assert 0 < min(skipped) <= max(skipped) < 7


def test_engines_are_resharded_from_memory_and_from_a_checkpoint_and_exported(fleet, launch, tmp_path):
    fleet.configure("1:2", "--max-restarts=1", "--max-backoff=0", WAIT_FOR_ALL)
    first = fleet.start("A", "--nproc-per-node=2", command=[WITH_ENGINES], env=LOGGED)
    fleet.start("B", command=[WITH_ENGINES], env=LOGGED)
    trains(first, 3)
    first.wait_for(MIRRORED)
    fleet.kill("B")
    trains(first, 2)
    fleet.finish()
    assert "with the mirror of rank 2" in first.err

    launch("export", "saved", "exported.pt", "--name=zero3_fp16.module", launcher=COMMAND).ends_with(0)
    exported, weights = torch.load(tmp_path / "exported.pt"), torch.load(tmp_path / "weights0.pt")["3_fp16"]
    assert exported.keys() == {*weights, "head.weight", "seen"}
    assert all(exported[name].equal(each) for name, each in weights.items())

    (tmp_path / "done").unlink()
    steps = first.events("step")[-1]["steps"]
    second = launch("--nproc-per-node=3", WITH_ENGINES, env={"STEPS": str(steps + 1)}).ends_with(0)
    assert [each["steps"] for each in second.events("enter")] == [steps] * 3
    assert first.events("enter")[-1]["steps"] > 0
    assert_each_entry_has_what_was_committed(first, second)


def test_rollbacks_other_libraries_objects_and_refusals(launch):
    job = launch("--nproc-per-node=2", SCRIPTS / "engine_cases.py").ends_with(0)
    assert len(job.events("passed")) == 2 * 9
