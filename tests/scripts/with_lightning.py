"""An ordinary Lightning script. It writes under the folder that it is given."""

import sys

import kit
import lightning
import torch
import torchmetrics
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.data import DataLoader, TensorDataset


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout(0.1), torch.nn.Linear(16, 1))
        self.error = torchmetrics.MeanAbsoluteError()
        self.losses = []

    def training_step(self, batch, index):
        guess = self.net(batch[0])
        loss = torch.nn.functional.mse_loss(guess, batch[1])
        self.log("error", self.error(guess, batch[1]))
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


ran_here = [only(lambda: True)() for only in (rank_zero_only, torchmetrics.utilities.prints.rank_zero_only)]
lightning.seed_everything(1)
inputs = torch.randn(128, 8)
model = Regression()
lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_epochs=2,
    log_every_n_steps=1,
    logger=CSVLogger(sys.argv[1]),
    enable_progress_bar=False,
).fit(model, DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=8, num_workers=1))
kit.record(losses=model.losses, ran_here=ran_here)
