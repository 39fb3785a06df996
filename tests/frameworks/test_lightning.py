"""With the callback, Lightning ends as it does undisturbed and without the callback."""

import pytest

pytestmark = pytest.mark.slow

SCRIPT = "lightning_cases.py"


def test_kills_cost_at_most_one_step_with_any_loader_and_under_ddp_fsdp2_and_zero(trainings):
    loaders = ("ddp", "stream", "elastic-stream", "workers", "stateful", "two-loaders", "reloading")
    cases = (*loaders, "callbacks", "tuned", "fsdp2", "zero-2")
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


def test_a_new_job_of_another_size_goes_on_from_the_checkpoints_place(trainings):
    trainings.check_shrunk("shrink", trainings.resume_alone(SCRIPT, "shrink"))
