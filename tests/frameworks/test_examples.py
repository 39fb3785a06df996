"""Each framework's example resumes from its own checkpoint."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest

from tests.scripts import living
from tests.support import ROOT, unavailable, until

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples"
FOREVER = "--steps=100000000"
# Has rank 1 kill itself in its first life, just before this optimizer step. Workers run it unawares.
SABOTEUR = """
    import os, runpy, sys
    from torch.optim.optimizer import register_optimizer_step_pre_hook
    steps = iter(range(1, 10**9))
    def strike(*_):
        is_doomed = os.environ["RANK"] == "1" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
        if next(steps) == int(os.environ["KILL_AT"]) and is_doomed:
            os.kill(os.getpid(), 9)
    register_optimizer_step_pre_hook(strike)
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture
def killed_once(launch, write):
    def run(example, at, *arguments):
        flags = ("--nproc-per-node=2", "--max-restarts=1", "--preload=torch._dynamo")
        job = launch(
            *flags, write("saboteur.py", SABOTEUR), EXAMPLES / example, *arguments, env={"KILL_AT": str(at)}
        )
        job.ends_with(0)
        assert ("was killed by SIGKILL; restart 1 of 1" in job.err) == bool(at), str(job)
        return re.findall(r"^(?:starting|ended) .*", job.out, re.MULTILINE)

    return run


@pytest.mark.parametrize("example", ["accelerate_loop.py", "fsdp2.py"])
@pytest.mark.plain_python
def test_an_unmodified_loop_ends_with_the_weights_of_an_undisturbed_run(killed_once, tmp_path, example):
    _, undisturbed = killed_once(example, 0, "--steps=200")
    shutil.rmtree(tmp_path / "checkpoints")
    assert killed_once(example, 150, "--steps=200") == [
        "starting at step 0",
        "starting at step 100",
        undisturbed,
    ]


@pytest.mark.plain_python
def test_lightning_resumes(killed_once):
    starts = [f"starting at step {step} with 2 workers" for step in (0, 100)]
    assert killed_once("lightning_trainer.py", 150, "--steps=200") == [*starts, "ended at step 200"]


def test_lightning_saves_before_a_node_joins_and_before_it_is_preempted(fleet, tmp_path):
    command = (EXAMPLES / "lightning_trainer.py", FOREVER)
    fleet.configure("1:2", "--rdzv-conf=last_call_timeout=0")

    def saved_steps(kind):
        return [int(path.stem.rpartition("=")[2]) for path in tmp_path.glob(f"checkpoints/{kind}*.ckpt")]

    first = fleet.start("A", command=command)
    first.wait_for("starting at step 0 with 1 workers")
    fleet.start("B", command=command)
    joined_at = int(first.wait_for(r"starting at step (\d+) with 2 workers")[0])
    assert joined_at > 0 and saved_steps("stopped") == [joined_at]
    # That line is rank 0's alone. Until B's rank trains too, B has nothing to save, and leaves at once.
    until(lambda: max(saved_steps("epoch"), default=0) > joined_at, fleet.__repr__)
    fleet.agents["B"].signal(signal.SIGTERM)
    left_at = int(first.wait_for(r"starting at step ([1-9]\d*) with 1 workers")[0])
    assert left_at > joined_at and saved_steps("stopped") == [left_at]
    assert "killing" not in fleet.agents["B"].ends_with(143).err


def test_trainer_fine_tunes_distilgpt2_through_a_kill_a_torn_save_and_preemption(
    killed_once, launch, tmp_path, distilgpt2
):
    said = killed_once("hf_trainer.py", 3, f"--model={distilgpt2}", "--steps=4", "--save-steps=2")
    assert said == ["starting from None", "starting from checkpoints/checkpoint-2", "ended at step 4"]

    os.truncate(tmp_path / "checkpoints/checkpoint-4/optimizer.pt", 1_000_000)
    (tmp_path / "checkpoints/checkpoint-6").mkdir()
    words = (EXAMPLES / "hf_trainer.py", f"--model={distilgpt2}", FOREVER, "--save-steps=1000")
    job = launch("--nproc-per-node=2", "--checkpoint-signal=USR1", "--shutdown-timeout=150", *words)
    job.wait_for("starting from checkpoints/checkpoint-2")
    job.wait_for("'loss'")
    job.signal(signal.SIGUSR1)
    steps = 2 + job.ends_with(138).out.count("'loss'")
    state = json.loads((tmp_path / f"checkpoints/checkpoint-{steps}/trainer_state.json").read_text())
    assert state["global_step"] == steps
    shutil.rmtree(tmp_path / "checkpoints")  # Two gigabytes.


@pytest.mark.parametrize(
    ("signum", "to_all"), [(signal.SIGINT, False), (signal.SIGTERM, True)], ids=["Ctrl-C", "TERM to all"]
)
def test_lightning_saves_however_it_is_stopped(launch, tmp_path, signum, to_all):
    job = launch("--nproc-per-node=2", EXAMPLES / "lightning_trainer.py", FOREVER)
    until(lambda: list(tmp_path.glob("checkpoints/*.ckpt")), job.__str__)
    living.each_of(job.processes() if to_all else [job.process], lambda each: each.send_signal(signum))
    job.ends_with(128 + signum)
    assert len(list(tmp_path.glob("checkpoints/stopped-step=*.ckpt"))) == 1
