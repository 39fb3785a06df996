"""Train with Lightning, and go on after any failure or change of size.

reconvene run --nproc-per-node=2 --max-restarts=3 examples/lightning_trainer.py
"""

import argparse
import os

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset

from reconvene.frameworks.lightning import ReconveneCallback, last_checkpoint

GLOBAL_BATCH = 24


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))

    def on_train_start(self) -> None:
        self.print(f"starting at step {self.global_step} with {self.trainer.world_size} workers")

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=2000)
options = parser.parse_args()

lightning.seed_everything(0)
inputs = torch.randn(2400, 8)
trainer = lightning.Trainer(
    devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
    num_nodes=int(os.environ.get("GROUP_WORLD_SIZE", 1)),
    strategy="ddp",
    max_steps=options.steps,
    callbacks=[ModelCheckpoint("checkpoints"), ReconveneCallback("checkpoints")],
    logger=False,
    enable_progress_bar=False,
)
loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), GLOBAL_BATCH // trainer.world_size)
model = Regression()
trainer.fit(model, loader, ckpt_path=last_checkpoint("checkpoints"))
trainer.print(f"ended at step {trainer.global_step}")
