"""Hugging Face's Trainer, in the cases of tests/frameworks/test_trainer.py."""

import collections
import copy
import os
import random

import deepspeed  # noqa: F401  accelerate would import it in each worker.
import numpy
import tokenizers
import torch
from torchdata.stateful_dataloader import StatefulDataLoader
from transformers import (
    DataCollatorForLanguageModeling,
    EarlyStoppingCallback,
    PreTrainedTokenizerFast,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)
from transformers.trainer_pt_utils import LengthGroupedSampler

from reconvene.frameworks.transformers import ReconveneCallback, last_checkpoint

# isort: split
import trainings  # Preloading ends in it, and each worker would import what follows.


class Model(torch.nn.Module):
    def __init__(self, note, dropout):
        super().__init__()
        self.net, self.note = trainings.network(dropout), note

    def forward(self, inputs, number, return_loss=True):
        self.note(self.training, number)
        return {"loss": trainings.loss_of(self.net, inputs)}


class StrikesBetweenEpochs(TrainerCallback):
    def __init__(self, run):
        self.run = run

    def on_epoch_begin(self, args, state, control, **_):
        self.run.strike(f"epoch {state.epoch:g}")


class Masks(DataCollatorForLanguageModeling):
    """It has a generator of its own, from which evaluations draw too."""

    def __init__(self):
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"mask": 0, "word": 1}, "word"))
        super().__init__(PreTrainedTokenizerFast(tokenizer_object=words, mask_token="mask"), seed=1)

    def torch_call(self, samples):
        batch = torch.utils.data.default_collate(samples)
        batch["inputs"] *= super().torch_call([[1] * 8] * len(samples))["labels"] < 0
        return batch


class Average:
    value = 0.0


class KeepsState(Trainer):
    """Its loss depends on each kind of state that a subclass may keep beside the model."""

    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.teacher = copy.deepcopy(self.model.net).eval().requires_grad_(False)
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.tuner = torch.optim.SGD([self.weight], 1e-3, momentum=0.9)
        self.recent = collections.defaultdict(lambda: collections.deque(maxlen=3))
        self.queue, self.average, self.coin, self.count = torch.zeros(100), Average(), random.Random(1), 0
        self.started_as, self.is_hooked, self.others = os.getpid(), False, iter(range(9))
        self.scores, self.window = self.shared = numpy.zeros(2), collections.deque(maxlen=2)
        self.rates = self.first_rates = [1.0]

    def _get_train_sampler(self, dataset):
        return LengthGroupedSampler(4, lengths=range(len(dataset)))

    def get_resumed_dataloader(self, *arguments):
        return super().get_resumed_dataloader(*arguments)

    def compute_loss(self, model, inputs, *_, **__):
        assert self.started_as == os.getpid()
        if not self.is_hooked:
            self.is_hooked = bool(self.teacher.register_forward_hook(lambda *passed: passed[-1] / 2))
        self.teacher.double()
        self.rates = [self.rates[0] * 0.9]
        self.scores += self.first_rates[0]
        self.window.append(self.rates[0])
        # Each would slow down every later step.
        self.predictions, self.logits, self.rows = numpy.empty(2**22), torch.empty(2**25), [{}] * 2000
        if self.count:
            self.tuner.step()
            self.tuner.zero_grad()
        for slow, fast in zip(self.teacher.parameters(), self.model.net.parameters(), strict=True):
            slow.data.lerp_(fast.data.double(), 0.1)
        loss, self.count = model(**inputs)["loss"], self.count + 1
        self.recent["losses"].append(loss.detach())
        self.queue[self.count] = self.coin.random()
        self.average.value += loss.item() / 100
        others = sum(self.recent["losses"]) + self.teacher(inputs["inputs"].double()).mean().float()
        others += self.average.value + sum(map(sum, self.shared))
        return loss * (self.weight + self.queue.mean() + others / 100)


class LoadsState(Trainer):
    """It gets back from a checkpoint what it has set early in the training."""

    scale = 1.0

    def _load_optimizer_and_scheduler(self, checkpoint):
        super()._load_optimizer_and_scheduler(checkpoint)
        self.scale = 0.5

    def compute_loss(self, model, inputs, *_, **__):
        if self.state.global_step == 2:
            self.scale = 0.5
        if self.state.global_step == 12:
            self.is_late = True
        return model(**inputs)["loss"] ** self.scale


class OpensLate(Trainer):
    """With its counter from a commit, it would never open its file."""

    count = 0

    def compute_loss(self, model, inputs, *_, **__):
        if not self.count and self.is_world_process_zero():
            self.file = open(os.devnull, "w")  # noqa: SIM115
        self.count += 1
        if self.is_world_process_zero():
            print(self.count, file=self.file)
        return model(**inputs)["loss"]


def train(run):
    set_seed(0)
    # An epoch has 5 steps of 8 samples, of which the last is short.
    data, callbacks, dropout = trainings.Samples(36, noisy=True), [StrikesBetweenEpochs(run)], 0.2
    settings = {"num_train_epochs": 3, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    run.kills, folder = (0, 3, 4, "epoch 2", 12), run.folder
    kind, collator = Trainer, None
    match run.case:
        case "ddp":
            kind = KeepsState
        case "stream":
            data, run.kills = trainings.Stream(36, shuffles=True), (3, 5, 8)
            settings["max_steps"] = 12
        case "workers":
            data, run.kills = trainings.Samples(36), (8,)
            settings |= {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
            settings["ignore_data_skip"] = True
        case "early-stopping":
            run.kills, collator = (5, "evaluation after 6"), Masks()
            callbacks.append(EarlyStoppingCallback(4, early_stopping_threshold=100))
            settings |= {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss"}
            settings |= {"eval_on_start": True, "save_steps": 4}
            settings["lr_scheduler_type"] = "reduce_lr_on_plateau"
            settings["lr_scheduler_kwargs"] = {"patience": 1, "threshold": 0.9}
        case "stateful":
            run.kills, settings["num_train_epochs"] = (8,), 2.2
        case "other-folder":
            run.kills, folder = (3,), f"{run.folder}/{os.environ['TORCHELASTIC_RESTART_COUNT']}"
        case "searching":
            run.kills, settings["auto_find_batch_size"] = (8,), True
        case "checkpoint":
            run.kills, kind = (8, 10, 13), LoadsState
        case "opens-late":
            run.kills, kind = (8,), OpensLate
        case "zero-2" | "zero-3" | "fsdp2":
            run.kills = (3, 8)
        case "shrink" | "zero-3-shrink":
            data, dropout, run.kills = trainings.Samples(96), 0, ()
            settings |= {"num_train_epochs": 2, "gradient_accumulation_steps": 2 if run.is_disturbed else 4}
    if run.case.startswith("zero"):
        settings |= {"deepspeed": trainings.deepspeed_settings(int(run.case[5])), "use_cpu": False}
    elif run.case == "fsdp2":
        settings |= {"fsdp": True, "fsdp_config": {"version": 2}, "use_cpu": False}
    if "use_cpu" in settings:
        trainings.pass_cpus_off_as_gpus()
    arguments = TrainingArguments(
        folder,
        **{"save_steps": 7, "learning_rate": 0.01, "warmup_steps": 2, "logging_steps": 3, "use_cpu": True}
        | settings,
        disable_tqdm=True,
        report_to=[],
        ddp_find_unused_parameters=False,
        remove_unused_columns=False,
    )

    def note(is_training, numbers):
        step = trainer.state.global_step
        run.note(step, numbers) if is_training else run.strike(f"evaluation after {step}")

    if run.is_disturbed:
        callbacks.append(ReconveneCallback())
    model = Model(note, dropout)
    if run.case == "checkpoint" and not os.path.exists(f"{run.folder}/killed at 8"):
        # Later workers lack it, so they cannot load the commit. Trainer's own load passes over it.
        model.register_buffer("stray", torch.ones(1))
    trainer = kind(model, arguments, collator, data, trainings.Samples(4), callbacks=callbacks)
    if run.case == "stream" and os.path.exists(f"{run.folder}/killed at 8"):
        trainer.get_resumed_dataloader = lambda *given: Trainer.get_resumed_dataloader(trainer, *given)
    if run.case == "stateful":
        trainer.get_train_dataloader = lambda: StatefulDataLoader(trainings.Samples(18), 2, shuffle=True)
        trainer.get_resumed_dataloader = lambda loader, _: loader
    trainer.train(resume_from_checkpoint=last_checkpoint(folder))
    history = [
        {name: entry[name] for name in entry.keys() & {"step", "epoch", "loss", "eval_loss", "train_loss"}}
        for entry in trainer.state.log_history
    ]
    return {"weights": trainings.weights_of(model), "steps": trainer.state.global_step, "history": history}


trainings.main(train)
