"""A DeepSpeedEngine in a State. Importing DeepSpeed is slow, so each job has engines of many kinds."""

import pytest
import torch

from tests.recovery.test_parallel import ENDLESS, LOGGED, MIRRORED, lost_steps, trains
from tests.support import SCRIPTS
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
    job = launch(
        "--nproc-per-node=2",
        "--max-restarts=2",
        "--max-backoff=0",
        WITH_ENGINES,
        env={"STEPS": "8", "KILLS": "1 6"},
    ).ends_with(0)
    assert lost_steps(job) == [1, 1] and "in memory; " in job.err
    assert len(ends := job.events("end")) == 2
    for end in ends:
        assert end["engines"] == end["undisturbed"]
        assert end["seen"][0] == end["seen"][1]
        assert all(0 < each["skipped"] < 6 for name, each in end["engines"].items() if "fp16" in name), end


def test_a_checkpoint_is_resharded_and_exported(launch, tmp_path):
    env = {"CHECKPOINTS": "1"}
    first = launch("--nproc-per-node=3", WITH_ENGINES, env=env | {"STEPS": "4"}).ends_with(0)
    second = launch("--nproc-per-node=2", WITH_ENGINES, env=env | {"STEPS": "5"}).ends_with(0)
    assert [each["steps"] for each in second.events("enter")] == [4, 4]
    assert_each_entry_has_what_was_committed(first, second)
    launch("export", "saved", "exported.pt", "--name=zero3_fp16.module", launcher=COMMAND).ends_with(0)
    exported, weights = torch.load(tmp_path / "exported.pt"), torch.load(tmp_path / "weights0.pt")["3_fp16"]
    assert exported.keys() == {*weights, "head.weight", "seen"}
    assert all(exported[name].equal(each) for name, each in weights.items())


def test_engines_are_resharded_in_memory_when_a_node_is_lost(fleet):
    fleet.configure("1:2", *ENDLESS)
    env = {"KINDS": "0_fp16 2_bf16 3", "PAUSE": "0.05", **LOGGED}
    jobs = [fleet.start("A", "--nproc-per-node=2", command=[WITH_ENGINES], env=env)]
    trains(jobs[0], 2)
    jobs.append(fleet.start("B", command=[WITH_ENGINES], env=env))
    trains(jobs[0], 3)
    fleet.kill("B")
    trains(jobs[0], 2)
    fleet.finish()
    assert all(each["steps"] for each in jobs[0].events("enter") if each["generation"] > 1)
    assert "with the mirror of rank 2" in jobs[0].err
    assert_each_entry_has_what_was_committed(*jobs)


def test_rollbacks_other_libraries_objects_and_refusals(launch):
    job = launch("--nproc-per-node=2", SCRIPTS / "engine_cases.py").ends_with(0)
    assert len(job.events("passed")) == 2 * 7
