"""Each framework's example goes on after a kill, and saves before it is stopped."""

import json
import os
import re
import shutil
import signal
from pathlib import Path

import pytest

from tests.scripts import living
from tests.support import ROOT, until

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples"
FOREVER = "--steps=100000000"
# Has rank 1 kill itself in its first life, just before this optimizer step. It goes below the imports.
SABOTEUR = """
def strike(*_, steps=iter(range(1, 10**9)), os=__import__("os")):
    is_doomed = os.environ["RANK"] == "1" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    if next(steps) == int(os.environ["KILL_AT"]) and is_doomed:
        os.kill(os.getpid(), 9)
__import__("torch.optim.optimizer", fromlist=["_"]).register_optimizer_step_pre_hook(strike)
parser = """


@pytest.fixture
def killed_once(launch, write):
    def run(example, at, *arguments):
        script = write(example, (EXAMPLES / example).read_text().replace("\nparser = ", SABOTEUR))
        job = launch("--nproc-per-node=2", "--max-restarts=1", script, *arguments, env={"KILL_AT": str(at)})
        job.ends_with(0)
        assert ("was killed by SIGKILL; restart 1 of 1" in job.err) == bool(at), str(job)
        return re.findall(r"^(?:starting|ended) .*", job.out, re.MULTILINE)

    return run


@pytest.mark.plain_python
def test_an_unmodified_loop_ends_with_the_weights_of_an_undisturbed_run(killed_once, tmp_path):
    _, undisturbed = killed_once("fsdp2.py", 0, "--steps=200")
    shutil.rmtree(tmp_path / "checkpoints")
    said = killed_once("fsdp2.py", 150, "--steps=200")
    assert said == ["starting at step 0", "starting at step 100", undisturbed]


@pytest.mark.plain_python
def test_the_accelerate_loop_goes_on_from_its_last_step(killed_once):
    *starts, end = killed_once("accelerate_loop.py", 150, "--epochs=2")
    assert starts == ["starting at step 0", "starting at step 149"] and end.startswith("ended with")


@pytest.mark.plain_python
def test_lightning_goes_on_from_its_last_step(killed_once):
    starts = [f"starting at step {step} with 2 workers" for step in (0, 149)]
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


@pytest.fixture
def tiny_gpt2(tmp_path, distilgpt2):
    """It has no weights, so that transformers draws them."""
    folder = shutil.copytree(distilgpt2, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads(Path(distilgpt2, "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"n_embd": 12, "n_layer": 1}))
    header = json.dumps({"__metadata__": {"format": "pt"}}).encode()
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    return folder


def test_trainer_goes_on_through_a_kill_a_torn_save_and_preemption(killed_once, launch, tmp_path, tiny_gpt2):
    said = killed_once("hf_trainer.py", 4, f"--model={tiny_gpt2}", "--steps=4", "--save-steps=2")
    assert said == ["ended at step 4"]

    os.truncate(tmp_path / "checkpoints/checkpoint-4/optimizer.pt", 100_000)
    (tmp_path / "checkpoints/checkpoint-6").mkdir()
    words = (EXAMPLES / "hf_trainer.py", f"--model={tiny_gpt2}", FOREVER, "--save-steps=1000")
    job = launch("--nproc-per-node=2", "--checkpoint-signal=USR1", "--shutdown-timeout=150", *words)
    job.wait_for("'loss'")
    job.signal(signal.SIGUSR1)
    steps = 2 + job.ends_with(138).out.count("'loss'")
    assert "checkpoint-4, as optimizer.pt is not whole" in job.err
    state = json.loads((tmp_path / f"checkpoints/checkpoint-{steps}/trainer_state.json").read_text())
    assert state["global_step"] == steps


@pytest.mark.parametrize(
    ("signum", "to_all"), [(signal.SIGINT, False), (signal.SIGTERM, True)], ids=["Ctrl-C", "TERM to all"]
)
def test_lightning_saves_however_it_is_stopped(launch, tmp_path, signum, to_all):
    job = launch("--nproc-per-node=2", EXAMPLES / "lightning_trainer.py", FOREVER)
    until(lambda: list(tmp_path.glob("checkpoints/*.ckpt")), job.__str__)
    living.each_of(job.processes() if to_all else [job.process], lambda each: each.send_signal(signum))
    job.ends_with(128 + signum)
    assert len(list(tmp_path.glob("checkpoints/stopped-step=*.ckpt"))) == 1
