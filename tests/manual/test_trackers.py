"""The manual's recipes for trackers, through kills. wandb has a stand-in for its server, and no route out."""

import json
import re
import sys

import pytest

from tests.support import SCRIPTS
from tests.support.manual import blocks

pytestmark = pytest.mark.slow

OWN_LOOP, FOR_FRAMEWORKS = blocks("docs/guides/recipes.md", "python")[3:]
# It waits for the server to have each point, so that none is lost to the kill.
KILL_ONCE = """
def kill_once(rank, step):
    import pathlib, time
    if int(os.environ["RANK"]) == rank and not os.path.exists(f"killed.{step}"):
        while f'step": {step}' not in pathlib.Path("history").read_text():
            time.sleep(0.02)
        pathlib.Path(f"killed.{step}").touch()
        os.kill(os.getpid(), 9)
"""
TRAINER = """
import os, sys
import torch, kit
from datasets import Dataset
from tokenizers import Tokenizer, models
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast, TrainerCallback
from trl import SFTConfig, SFTTrainer
from reconvene.frameworks.transformers import last_checkpoint
before = set(sys.modules)
{recipe}
{kill_once}
class Kill(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 3:
            kill_once(0, 3)

arguments = SFTConfig(
    "out", max_steps=5, save_steps=2, logging_steps=1, use_cpu=True, bf16=False, disable_tqdm=True,
    report_to=["wandb", "tensorboard"], gradient_checkpointing=False,
)
words = Tokenizer(models.WordLevel({{str(n): n for n in range(8)}}, unk_token="0"))
trainer = SFTTrainer(
    GPT2LMHeadModel(GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)),
    arguments,
    train_dataset=Dataset.from_dict({{"input_ids": [[1, 2, 3]] * 64}}),
    processing_class=PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0", pad_token="0"),
    callbacks=[Kill()],
)
trainer.train(resume_from_checkpoint=last_checkpoint("out"))
kit.record(id=job, late=sorted(set(sys.modules) - before))
import wandb
wandb.finish()
os._exit(0)
"""
READ_BOARD = """
    import sys
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    events = EventAccumulator(sys.argv[1], tensor_size_guidance={"scalars": 0}).Reload()
    print([event.step for event in events.Tensors(sys.argv[2])])
"""


@pytest.fixture
def track(launch, write, network, tmp_path):
    """Runs a script to its end. Returns the job, and the one wandb run's id and history."""
    host = network.host("A")
    serve = ["sh", "-c", 'exec "$0" "$1" 8080 > history', sys.executable, SCRIPTS / "wandb_server.py"]
    launch(*serve, launcher=(), on=host)
    env = {
        "HOME": str(tmp_path),
        "HF_HUB_OFFLINE": "1",
        "WANDB_MODE": "online",
        "WANDB_BASE_URL": "http://127.0.0.1:8080",
        "WANDB_API_KEY": "local-" + "0" * 40,
        "WANDB_ERROR_REPORTING": "false",
        "WANDB__DISABLE_STATS": "true",
        "WANDB__DISABLE_MACHINE_INFO": "true",
        "WANDB__FILE_STREAM_TRANSMIT_INTERVAL": "1",
    }

    def run(text, *flags):
        in_folder = ["env", "-C", str(tmp_path)]  # By the host's own mounts, or safetensors cannot rename.
        script = write("train.py", text)
        job = launch("--max-restarts=2", *flags, script, on=host, env=env, prefix=in_folder).ends_with(0)
        assert "warm start" not in job.err and "even SIGKILL" not in job.err
        updates = list(map(json.loads, (tmp_path / "history").read_text().splitlines()[1:]))
        (name,) = {update["run"] for update in updates}
        assert [path.name for path in tmp_path.glob("runs/*")] == [name]
        return job, name, updates[-1]["history"]

    return run


@pytest.fixture
def board(launch, write):
    """Returns the steps that TensorBoard shows for a run's tag."""
    return lambda run, tag: json.loads(
        launch(write("read.py", READ_BOARD), f"runs/{run}", tag, launcher=[sys.executable]).ends_with(0).out
    )


def test_a_loop_of_ones_own_is_one_run_through_the_death_of_either_rank(track, board):
    kills = "if state.steps in (10, 20):\n                    kill_once(state.steps // 20, state.steps)\n"
    script = OWN_LOOP.replace("state.steps += 1", f"{kills}                state.steps += 1")
    job, name, history = track(
        script.replace("rc.init()\n", f"{KILL_ONCE}\nrc.init()\n"), "--nproc-per-node=2"
    )
    steps = [row["step"] for row in history]
    assert steps == sorted(steps) and set(steps) == set(range(30)) and steps.count(10) == 2
    assert board(name, "loss") == list(range(30))
    counts = [int(count) for count in re.findall(r"\| (\d+)/30 ", job.err)]
    assert counts[0] == 0 and 10 in counts and max(counts) == counts[-1] == 30


def test_trainer_is_one_run_through_a_restart_and_imports_little_late(track, board):
    job, name, history = track(TRAINER.format(recipe=FOR_FRAMEWORKS, kill_once=KILL_ONCE))
    (record,) = job.records()
    assert record["id"] == name
    assert [row["train/global_step"] for row in history if "train/loss" in row] == [1, 2, 3, 3, 4, 5]
    assert set(board(name, "train/loss")) == {1, 2, 3, 4, 5}
    assert len(record["late"]) < 40, " ".join(record["late"])
