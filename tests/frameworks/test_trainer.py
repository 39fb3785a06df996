"""With the callback, Hugging Face's Trainer ends as it does undisturbed and without the callback."""

import re

import pytest
import torch

from tests.support.jobs import COMMAND

pytestmark = pytest.mark.slow

SCRIPT = "trainer_cases.py"


def test_kills_cost_at_most_one_step_under_ddp_fsdp2_and_zero(trainings):
    cases = ("ddp", "stream", "workers", "stateful", "early-stopping", "fsdp2", "zero-2", "zero-3")
    job = trainings.run(SCRIPT, "checkpoint", "searching", "other-folder", "opens-late", *cases)
    for case in cases:
        trainings.check_undisturbed(case)
    assert trainings.results("early-stopping")[0]["steps"] < 15
    assert set(re.findall(r"since the last checkpoint: (\S+)", job.err)) == {"auto_find_batch_size"}
    assert "going back from commit 8 to commit 7: this training makes no commits" in job.err
    assert job.err.count("skipping the commits in memory, as their training saved to") == 1
    assert (
        "cannot hold the trainer's is_hooked, logits, others, predictions, rows, so that is not restored"
        in job.err
    )

    # Its commit does not fit the later workers. Its checkpoint is from the middle of the second epoch.
    assert "commit 8 cannot be loaded, so the job goes back to its checkpoint" in job.err
    assert "going back from commit 8 to commit 7: no node's memory" in job.err
    # Later it goes on from memory, with what it has read there, and then it has what no commit can hold.
    assert re.search(r"commit 13 cannot be loaded, .*cannot hold the trainer's is_late", job.err)
    assert "commit 10 cannot be loaded" not in job.err
    assert job.err.count("its checkpoint: AttributeError: 'OpensLate' object has no attribute 'file'") == 1
    for disturbed, undisturbed in map(trainings.results, ("checkpoint", "opens-late")):
        assert disturbed["weights"] == undisturbed["weights"]


def test_trl_redoes_at_most_one_step_of_lora_on_distilgpt2_and_of_grpo(trainings, distilgpt2, tmp_path):
    job = trainings.run("trl_cases.py", "lora", "grpo", "other-base", env={"MODEL": distilgpt2})
    trainings.check_undisturbed("lora")
    trainings.check_undisturbed("grpo")
    assert "cannot hold" not in job.err
    # A job of another size goes by this. GRPO's loader gives the samples of two steps at once.
    assert torch.load(tmp_path / "grpo-disturbed/checkpoint-12/reconvene.pth")[0]["batch"]["samples"] == 2
    assert job.err.count("going back from commit 4 to commit 3") == 1
    assert "the script has made the frozen weights differently" in job.err


@pytest.mark.parametrize("case", ["shrink", "zero-3-shrink"])
def test_a_job_that_loses_a_node_uses_each_sample_once(trainings, fleet, case):
    trainings.check_shrunk(case, trainings.shrink(fleet, SCRIPT, case))


def test_a_new_job_of_another_size_goes_on_from_the_checkpoints_place(trainings):
    # accelerate's one process has no group, and none of torchrun's variables.
    job = trainings.resume_alone(SCRIPT, "shrink", launcher=(*COMMAND, "accelerate", "launch"))
    trainings.check_shrunk("shrink", job)
    trainings.check_account()
