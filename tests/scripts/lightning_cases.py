"""Lightning, in the cases of tests/frameworks/test_lightning.py."""

import contextlib
import os
import random
import time

import lightning
import torch
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    EarlyStopping,
    GradientAccumulationScheduler,
    ModelCheckpoint,
    WeightAveraging,
)
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, ModelParallelStrategy
from lightning.pytorch.tuner import Tuner
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from torchmetrics import MeanMetric, MetricCollection
from torchmetrics.classification import BinaryAUROC, BinaryPrecision, BinaryRecall

import reconvene as rc
from reconvene.frameworks.lightning import ReconveneCallback, last_checkpoint
from reconvene.frameworks.training import Training
from reconvene.recovery.memory import worker_memory
from reconvene.recovery.runtime import current

# isort: split
import trainings  # Preloading ends in it, and each worker would import what follows.

SIZE = trainings.SIZE


class Model(lightning.LightningModule):
    def __init__(self, run, dropout):
        super().__init__()
        self.run, self.net = run, trainings.network(dropout)

    def configure_model(self):
        if self.run.case.startswith("fsdp2"):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def on_train_epoch_start(self):
        self.run.strike(f"epoch {self.current_epoch}")

    def on_train_end(self):
        self.weights = trainings.weights_of(self)

    def train_dataloader(self):
        numbers = random.sample(range(100 * self.current_epoch + 100), 36)
        return DataLoader(torch.utils.data.Subset(trainings.Samples(1000), numbers), 2)

    def training_step(self, batch):
        batches = batch if isinstance(batch, list) else [batch]
        if self.run.case != "tuned" or hasattr(self, "is_tuned"):
            # An engine's steps run across the ends of epochs, and Lightning's do not.
            engine = getattr(self.trainer.strategy, "deepspeed_engine", None)
            self.run.note(engine.global_steps if engine else self.global_step, batches[0]["number"])
        return sum(trainings.loss_of(self.net, each["inputs"]) for each in batches)

    def validation_step(self, batch):
        self.run.strike(f"validation after {self.global_step}")
        self.log("loss", trainings.loss_of(self.net, batch["inputs"]), sync_dist=True, batch_size=2)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        steps = 30 if self.run.case.endswith("stream") else self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def has_agreed_to_stop():
    agreement = current()._on_stop.__self__._stop_agreement
    return agreement and agreement._commit


class LosesCommit(Model):
    """Its commits are gone once the training has been set up for one, and before that is loaded."""

    def configure_optimizers(self):
        if self.run.is_disturbed:
            for record in worker_memory.of(current()).files.records():
                record.end_training()
        return super().configure_optimizers()


class Measured(Model):
    """Adds up its epochs' metrics in a buffer. Another buffer differs by rank."""

    def __init__(self, run, dropout):
        super().__init__(run, dropout)
        self.mean = MeanMetric()
        self.scores = MetricCollection([BinaryPrecision(), BinaryRecall(), BinaryAUROC()])
        self.register_buffer("totals", torch.zeros(6))
        self.register_buffer("last", torch.zeros(2))

    def training_step(self, batch):
        if self.run.case == "grow" and self.run.is_disturbed and (SIZE, self.global_step) == (1, 2):
            while not has_agreed_to_stop():  # The second node has yet to join.
                time.sleep(0.02)
        loss, inputs = super().training_step(batch), batch["inputs"]
        self.last = batch["number"].float()
        self.mean(inputs)
        self.scores.update(inputs[:, 0].sigmoid(), inputs[:, 1] > 0)
        self.log("train", loss, on_epoch=True, sync_dist=True, batch_size=2)
        self.log("samples", 2.0, on_epoch=True, sync_dist=True, reduce_fx="sum")
        self.log("mean", self.mean, on_epoch=True)
        return loss

    def on_train_epoch_end(self):
        logged = [self.trainer.callback_metrics[name] for name in ("samples", "train", "mean")]
        self.totals += torch.stack([*logged, *self.scores.compute().values()])
        self.scores.reset()


class Finetuned(Measured):
    """Begins with a frozen layer, which `Unfreeze` gives to the optimizer later."""

    def __init__(self, run, dropout):
        super().__init__(run, dropout)
        self.net.insert(0, torch.nn.BatchNorm1d(8))

    def on_after_backward(self):
        for parameter in filter(lambda each: each.requires_grad, self.net[0].parameters()):
            parameter.grad = self.trainer.strategy.reduce(parameter.grad)  # DDP has left it out.

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.net[1:].parameters(), lr=0.01)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
        monitor = "loss" if self.run.case == "callbacks" else "train"
        return [optimizer], [{"scheduler": plateau, "monitor": monitor}]


class Unfreeze(BaseFinetuning):
    def __init__(self, epoch):
        super().__init__()
        self.epoch = epoch

    def freeze_before_training(self, module):
        self.freeze(module.net[0], train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == self.epoch:
            self.unfreeze_and_add_param_group(module.net[0], optimizer)


class Manual(Model):
    """One optimizer steps at each batch and the other at every third, where Lightning does not count them."""

    def training_step(self, batch, batch_idx):
        self.run.note(9 * self.current_epoch + batch_idx, batch["number"])
        self.manual_backward(trainings.loss_of(self.net, batch["inputs"]))
        for optimizer in self.optimizers(use_pl_optimizer=False)[: 1 + (batch_idx % 3 == 2)]:
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.Adam(layer.parameters(), lr=0.01) for layer in (self.net[0], self.net[-1])]


class ScaledOnly(MixedPrecision):
    """Scales without rounding to 16 bits, so that two sizes can be compared."""

    forward_context = contextlib.nullcontext


def deepspeed_on_cpus(stage):
    """Lightning's strategy insists on GPUs."""

    class OnCpus(DeepSpeedStrategy):
        setup_environment = DDPStrategy.setup_environment
        root_device = torch.device("cpu", 0)

        def setup_distributed(self):
            self.set_world_ranks()
            self._init_deepspeed_distributed()

    settings = {"zero_optimization": trainings.deepspeed_settings(stage)["zero_optimization"]}
    return OnCpus(config=settings | {"train_micro_batch_size_per_gpu": 2}, process_group_backend="gloo")


def train(run):
    if run.case == "second":  # After a kill the first is complete, and must not take the second's commit.
        first = trainings.Run("first", run.is_disturbed)
        return fit(first) | {"later": fit(run)}
    return fit(run)


def fit(run):
    lightning.seed_everything(0, verbose=False)
    # An epoch has 5 steps of 8 samples, of which the last is short.
    data, dropout = DataLoader(trainings.Samples(36, noisy=True), 2, shuffle=True), 0.2
    settings = {"max_epochs": 3, "accumulate_grad_batches": 2, "strategy": "ddp"}
    callbacks = [ModelCheckpoint(run.folder, every_n_train_steps=7)]
    run.kills, kind = (0, 3, 4, "epoch 2", 12), Model
    match run.case:
        case "stream":
            data, run.kills = DataLoader(trainings.Stream(36, (trainings.RANK, SIZE)), 2), (3, 4, 8)
        case "elastic-stream":
            shards = rc.Shards([0, 1, 2], lambda shard: trainings.Stream(36, (shard, 3)))
            data, run.kills = rc.ElasticLoader(shards, 4), (3, 4, 8)
        case "workers":
            data, run.kills = (
                DataLoader(trainings.Samples(36), 2, num_workers=1, persistent_workers=True),
                (8,),
            )
        case "stateful":
            data, run.kills = StatefulDataLoader(trainings.Samples(36), 2), (3, 5, 8)
        case "two-loaders":
            data, run.kills = [data, DataLoader(trainings.Samples(12, noisy=True), 2)], (2, 8)
        case "callbacks":
            callbacks += [
                EarlyStopping("loss", min_delta=100, patience=5),
                WeightAveraging(use_buffers=False),
                Unfreeze(2),
            ]
            settings |= {"max_epochs": 9, "val_check_interval": 4}
            run.kills, kind = ("validation after 4", 12), Finetuned
            # As after a lost node, the checkpoint is read too. Its optimizer has a group fewer.
            Training.needs_checkpoint = property(lambda _: True, lambda *_: None)
        case "commit-is-gone":
            run.kills, kind = (9,), LosesCommit
        case "manual":
            run.kills, kind, settings["accumulate_grad_batches"] = (13,), Manual, 1
        case "checkpoint":
            # Each rank has an order and a dropout of its own.
            lightning.seed_everything(trainings.RANK, verbose=False)
            data, run.kills = DataLoader(trainings.Stream(36, (trainings.RANK, SIZE), shuffles=True), 2), (8,)
            callbacks += [Unfreeze(1), GradientAccumulationScheduler({0: 2})]
            kind, settings["accumulate_grad_batches"] = Finetuned, 1
        case "reloading":
            data, settings["reload_dataloaders_every_n_epochs"], run.kills = None, 2, (7, "epoch 2", 12)
            callbacks += [ReconveneCallback(run.folder)] * run.is_disturbed  # It is given twice.
        case "first" | "second":
            lightning.seed_everything(len(run.case), verbose=False)
            callbacks, run.kills = [ModelCheckpoint(run.folder)], (7, 12) if run.case == "second" else ()
        case "tuned":
            run.kills = (3,)
        case "fsdp2":
            settings["strategy"], run.kills = ModelParallelStrategy(SIZE, 1), (3, 8)
        case "zero-2" | "zero-3":
            settings["strategy"], run.kills = deepspeed_on_cpus(int(run.case[5])), (3, 8)
        case "shrink" | "fsdp2-shrink" | "grow":
            data, dropout, run.kills = DataLoader(trainings.Samples(96), 2, shuffle=True), 0, ()
            settings |= {"max_epochs": 2, "accumulate_grad_batches": 2 if run.is_disturbed else 4}
            if run.case == "fsdp2-shrink":
                settings["strategy"] = ModelParallelStrategy(SIZE, 1)
            if run.case == "grow":
                kind, callbacks = Measured, [*callbacks, WeightAveraging(use_buffers=False)]
                scaler = torch.amp.GradScaler("cpu", init_scale=1, growth_interval=1)
                settings["plugins"] = ScaledOnly("16-mixed", "cpu", scaler)
                settings["accumulate_grad_batches"] = 4
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
        callbacks=callbacks + [ReconveneCallback(run.folder)] * run.is_disturbed,
        logger=False,
        enable_model_summary=False,
        enable_progress_bar=run.case == "callbacks",
        **settings,
    )
    model = kind(run, dropout)
    model.automatic_optimization = kind is not Manual
    if run.case == "checkpoint" and not os.path.exists(f"{run.folder}/killed at 8"):
        model.register_buffer(
            "stray", torch.ones(1)
        )  # Later workers lack it, so they cannot load the commit.
    model.strict_loading = False
    if run.case == "tuned":
        model.lr = 0.01
        Tuner(trainer).lr_find(model, data, num_training=3, update_attr=False)
        model.is_tuned = True
    trainer.fit(model, data, DataLoader(trainings.Samples(4), 2), ckpt_path=last_checkpoint(run.folder))
    weights = getattr(model, "weights", None) or trainings.weights_of(model)
    loss = None if run.case == "first" else trainer.callback_metrics["loss"].item()
    buffers = {name: each.tolist() for name, each in model.named_buffers() if name != "stray"}
    return {"weights": weights, "steps": trainer.global_step, "loss": loss, "buffers": buffers}


trainings.main(train)
