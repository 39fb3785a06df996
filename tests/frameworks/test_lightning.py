"""With the callback, Lightning ends as it does undisturbed and without the callback."""

import pytest

from tests.support import SCRIPTS, until

pytestmark = pytest.mark.slow

SCRIPT = "lightning_cases.py"


def test_kills_cost_at_most_one_step_with_any_loader_and_under_ddp_fsdp2_and_zero(trainings):
    loaders = ("ddp", "stream", "elastic-stream", "workers", "stateful", "two-loaders", "reloading")
    cases = (*loaders, "callbacks", "manual", "tuned", "fsdp2", "zero-2")
    job = trainings.run(SCRIPT, "checkpoint", "second", *cases)
    for case in cases:
        trainings.check_undisturbed(case)
    assert trainings.results("callbacks")[0]["steps"] < 45  # It has stopped early.
    assert "cost the steps" not in job.err

    # Its commit does not fit the later workers. Its checkpoint is from the middle of the second epoch.
    assert "going back from commit 8 to commit 7" in job.err
    assert "going back from commit 12 to commit 10: all workers have started again, as the failure" in job.err
    for case in ("checkpoint", "second"):
        disturbed, undisturbed = trainings.results(case)
        assert disturbed == undisturbed, case


def test_a_job_that_loses_a_node_uses_each_sample_once(trainings, fleet):
    trainings.check_shrunk("shrink", trainings.shrink(fleet, SCRIPT, "shrink"))


def test_a_node_that_joins_takes_the_scaler_and_the_average_and_counts_no_sample_twice(trainings, fleet):
    fleet.configure("1:2", "--rdzv-conf=last_call_timeout=0.1")
    job = fleet.start("A", command=(SCRIPTS / SCRIPT, "grow"))
    until(lambda: fleet.has("grow-disturbed/batches") or not job.running, fleet.__repr__)
    fleet.start("B", command=(SCRIPTS / SCRIPT, "grow"))
    job.wait_for("joined")
    fleet.tell("joined")
    fleet.ends_with(0)

    assert "with 2 workers the global batch stays 8 samples, by an accumulation of 2" in job.err
    numbers = [number for each in trainings.batches("grow") for number in each["numbers"]]
    assert sorted(numbers[:96]) == sorted(numbers[96:]) == list(range(96))
    disturbed, undisturbed = trainings.results("grow")
    assert disturbed["weights"] == pytest.approx(undisturbed["weights"], abs=1e-4)
    assert disturbed["buffers"]["totals"] == pytest.approx(undisturbed["buffers"]["totals"], abs=1e-4)
    assert disturbed["buffers"]["totals"][0] == 2 * 96


def test_a_new_job_of_another_size_goes_on_from_the_checkpoints_place(trainings):
    trainings.check_shrunk("shrink", trainings.resume_alone(SCRIPT, "shrink"))
