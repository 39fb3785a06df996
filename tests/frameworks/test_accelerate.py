"""An accelerate loop whose prepared objects are in a State ends as it does undisturbed and without one."""

import pytest

pytestmark = pytest.mark.slow

SCRIPT = "accelerate_cases.py"


def test_kills_cost_at_most_one_step(trainings):
    cases = ("ddp", "stream", "zero-2")
    trainings.run(SCRIPT, *cases)
    for case in cases:
        trainings.check_undisturbed(case)


def test_a_job_that_loses_a_node_keeps_its_global_batch(trainings, fleet):
    trainings.check_shrunk("shrink", trainings.shrink(fleet, SCRIPT, "shrink"))


def test_a_new_job_of_another_size_goes_on_from_the_checkpoints_place(trainings):
    trainings.check_shrunk("shrink", trainings.resume_alone(SCRIPT, "shrink"))
