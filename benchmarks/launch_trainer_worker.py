"""Makes one step on a small GPT-2 with transformers' Trainer. Prints `step RANK PID WORLD_SIZE TIME`."""

import os
import tempfile
import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

WORDS, CONTEXT = 512, 64


class PrintSteps(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        os.write(
            1, f"step {args.process_index} {os.getpid()} {args.world_size} {time.monotonic()}\n".encode()
        )


arguments = TrainingArguments(
    tempfile.mkdtemp(),
    max_steps=1,
    save_strategy="no",
    per_device_train_batch_size=4,
    use_cpu=True,
    ddp_find_unused_parameters=False,
    report_to="none",
    disable_tqdm=True,
)
sizes = {"vocab_size": WORDS, "n_positions": CONTEXT, "n_embd": 128, "n_layer": 2, "n_head": 4}
model = GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, **sizes))
texts = [{"input_ids": each, "labels": each} for each in torch.randint(1, WORDS, (64, CONTEXT))]
Trainer(model, arguments, train_dataset=texts, callbacks=[PrintSteps()]).train()
