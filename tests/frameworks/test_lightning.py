"""With the callback, Lightning ends as it does undisturbed and without the callback."""

import pytest

from tests.support import SCRIPTS, until

pytestmark = pytest.mark.slow

SCRIPT = "lightning_cases.py"


def test_kills_cost_at_most_one_step_with_any_loader_and_under_ddp_fsdp2_and_zero(trainings):
    loaders = ("ddp", "stream", "elastic-stream", "workers", "stateful", "two-loaders", "reloading")
    cases = (*loaders, "callbacks", "manual", "tuned", "fsdp2", "zero-2")
    job = trainings.run(SCRIPT, "checkpoint", "second", "commit-is-gone", *cases)
    for case in cases:
        trainings.check_undisturbed(case)
    assert trainings.results("callbacks")[0]["steps"] < 45  # It has stopped early.
    assert "cost the steps" not in job.err

    # Its commit does not fit the later workers. Its checkpoint is from the middle of the second epoch.
    assert "going back from commit 8 to commit 7" in job.err
    assert "going back from commit 12 to commit 10: all workers have started again, as the failure" in job.err
    assert "commit 9 cannot be loaded, so the job goes back to its checkpoint" in job.err
    for case in ("checkpoint", "second", "commit-is-gone"):
        disturbed, undisturbed = trainings.results(case)
        assert disturbed == undisturbed, case


def test_a_job_that_gains_a_node_and_loses_it_uses_each_sample_once(trainings, fleet):
    """The new rank needs the scaler, and the averaged model's buffers must not fix the size."""
    fleet.configure("1:2", "--max-restarts=1", "--rdzv-conf=last_call_timeout=0.1")
    options = {"command": (SCRIPTS / SCRIPT, "grow"), "env": {"PAUSE_AT": "10 of 2"}}
    job = fleet.start("A", **options)
    until(lambda: fleet.has("grow-disturbed/batches") or not job.running, fleet.__repr__)
    fleet.start("B", **options)
    until(lambda: all(map(fleet.has, ("paused-0", "paused-1"))) or not job.running, fleet.__repr__)
    fleet.kill("B")
    job.ends_with(0)
    assert "with 2 workers the global batch stays 8 samples, by an accumulation of 2" in job.err
    assert "with 1 worker the global batch stays 8 samples, by an accumulation of 4" in job.err

    batches = trainings.batches("grow")
    alone = {each["step"] for each in batches if each["size"] == 1}
    kept = [each for each in batches if each["size"] == 1 or each["step"] not in alone]
    assert _uses(kept) == _uses(trainings.batches("grow", "undisturbed"))
    disturbed, undisturbed = trainings.results("grow")
    assert disturbed["weights"] == pytest.approx(undisturbed["weights"], abs=1e-4)
    # The averaged model has the first epoch's count of samples, which lacks only the lost rank's.
    assert disturbed["buffers"]["totals"][0] == 96 - 2 * sum(each["rank"] for each in kept) < 96


def test_a_sharded_job_that_loses_a_node_uses_each_sample_once(trainings, fleet):
    trainings.check_shrunk("fsdp2-shrink", trainings.shrink(fleet, SCRIPT, "fsdp2-shrink"))


def test_a_new_job_of_another_size_goes_on_from_the_checkpoints_place(trainings):
    trainings.check_shrunk("shrink", trainings.resume_alone(SCRIPT, "shrink"))
    trainings.check_account()


def _uses(batches):
    return sorted((each["step"], number) for each in batches for number in each["numbers"])
