"""Trains a small GPT-2 in Trainer or Lightning, in turns without and with the callback.

Prints `loop HAS_CALLBACK SECONDS` with each loop's mean time for a step. Only a worker's first training is
committed, so the workers are started again for each turn.
"""

import os
import sys
import time

import lightning
import torch
import transformers

from reconvene.frameworks import lightning as for_lightning
from reconvene.frameworks import transformers as for_transformers

TURNS, STEPS, WARM_UP = 8, 24, 4
WORDS, CONTEXT, BATCH = 2048, 128, 8

torch.manual_seed(0)
sizes = {"vocab_size": WORDS, "n_positions": CONTEXT, "n_embd": 192, "n_layer": 3, "n_head": 4}
config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes)
texts = [{"input_ids": each, "labels": each} for each in torch.randint(WORDS, (2048, CONTEXT))]
times = []


class Timed(transformers.TrainerCallback):
    def on_step_begin(self, *_, **__):
        times.append(time.monotonic())


class LanguageModel(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = transformers.GPT2LMHeadModel(config)

    def training_step(self, batch):
        times.append(time.monotonic())
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def with_trainer(folder, has_callback):
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        use_cpu=True,
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
    )
    callbacks = [Timed(), for_transformers.ReconveneCallback()] if has_callback else [Timed()]
    model = transformers.GPT2LMHeadModel(config)
    trainer = transformers.Trainer(model, arguments, train_dataset=texts, callbacks=callbacks)
    trainer.train(resume_from_checkpoint=for_transformers.last_checkpoint(folder) if has_callback else None)


def with_lightning(folder, has_callback):
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        strategy="ddp",
        max_steps=STEPS,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        callbacks=[for_lightning.ReconveneCallback(folder)] if has_callback else [],
    )
    checkpoint = for_lightning.last_checkpoint(folder) if has_callback else None
    trainer.fit(LanguageModel(), torch.utils.data.DataLoader(texts, BATCH), ckpt_path=checkpoint)


train = {"Trainer": with_trainer, "Lightning": with_lightning}[sys.argv[1]]
turn = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
has_callback = turn % 4 in (1, 2)
train(f"checkpoints-{turn}", has_callback)
torch.distributed.barrier()
if os.environ["RANK"] == "0":
    step = (times[-1] - times[WARM_UP]) / (len(times) - 1 - WARM_UP)
    os.write(1, f"loop {int(has_callback)} {step}\n".encode())
    sys.exit(turn + 1 < 2 * TURNS)
