"""An ordinary Hugging Face script: datasets, then Trainer. It writes under the folder that it is given."""

import os
import sys
from pydoc_data.topics import topics

import datasets
import kit
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

folder = sys.argv[1]
arguments = TrainingArguments(
    f"{folder}/run",
    use_cpu=True,
    ddp_backend="gloo",
    max_steps=8,
    learning_rate=5e-3,
    logging_steps=1,
    save_steps=8,
    report_to=[],
    disable_tqdm=True,
)


def encode(row):
    tokens = list(row["text"].encode()[:32].ljust(32))
    return {"input_ids": tokens, "labels": tokens}


def unhashable(row, generator=(_ for _ in ())):
    """datasets cannot hash this, so it names the cache file with its own random generator."""
    return {"made_by": int(os.environ["RANK"])}


with arguments.main_process_first():
    if arguments.process_index == 0:
        lines = [line for line in topics["types"].splitlines() if line.strip()]
        datasets.Dataset.from_dict({"text": lines[:128]}).save_to_disk(f"{folder}/data")
    text = datasets.load_from_disk(f"{folder}/data")
    encoded = text.map(encode, remove_columns="text")
    made_by = set(text.map(unhashable)["made_by"])

set_seed(1)
config = GPT2Config(
    vocab_size=256, n_positions=32, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
)
trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=encoded)
trainer.train()
kit.record(
    losses=[entry["loss"] for entry in trainer.state.log_history if "loss" in entry], made_by=list(made_by)
)
dist.barrier()
dist.destroy_process_group()
