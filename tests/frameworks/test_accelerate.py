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


WITH_A_SCHEDULER = """
    import os, sys
    import accelerate, torch
    import reconvene as rc

    accelerator = accelerate.Accelerator(cpu="cpu" in sys.argv)
    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=1)
    optimizer, scheduler = accelerator.prepare(optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5))
    rc.init()

    @rc.elastic
    def train(state):
        while state.commits < 4:
            optimizer.step(), scheduler.step(), state.commit()
            if (state.commits, rc.generation()) == (2, 1):
                os.kill(os.getpid(), 9)

    train(rc.State(optimizer=optimizer, scheduler=scheduler))
    print(scheduler.get_last_lr())
"""


def test_one_worker_recovers_although_its_scheduler_keeps_the_jobs_size(launch, write):
    assert launch("--max-restarts=1", write("s.py", WITH_A_SCHEDULER), "cpu").ends_with(0).out == "[0.0625]\n"


def test_workers_that_would_each_train_alone_are_refused(launch, write):
    job = launch("--nproc-per-node=2", write("s.py", WITH_A_SCHEDULER), env={"CUDA_VISIBLE_DEVICES": ""})
    assert "the 2 workers, so each would train alone" in job.ends_with(1).err


MADE_AFTER_INIT = """
    import sys
    import accelerate
    import reconvene as rc

    rc.init()
    if "before" in sys.argv:
        accelerate.Accelerator()

    @rc.elastic
    def train(state):
        if "inside" in sys.argv:
            accelerate.Accelerator()
        state.commit()
        print("committed")

    train(rc.State(step=0))
"""


@pytest.mark.parametrize("place", ["before", "inside"])
def test_so_are_those_whose_accelerator_is_made_after_init(launch, write, place):
    job = launch(
        "--nproc-per-node=2", write("s.py", MADE_AFTER_INIT), place, env={"CUDA_VISIBLE_DEVICES": ""}
    )
    assert "the 2 workers, so each would train alone" in job.ends_with(1).err and not job.out
