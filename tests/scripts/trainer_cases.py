"""Hugging Face's Trainer, in the cases of tests/frameworks/test_trainer.py."""

import os

import deepspeed  # noqa: F401  accelerate would import it in each worker.
import torch
import trainings
from torchdata.stateful_dataloader import StatefulDataLoader
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments, set_seed

from reconvene.frameworks.transformers import ReconveneCallback, last_checkpoint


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


def train(run):
    set_seed(0)
    # An epoch has 5 steps of 8 samples, of which the last is short.
    data, callbacks, dropout = trainings.Samples(36, noisy=True), [StrikesBetweenEpochs(run)], 0.2
    settings = {"num_train_epochs": 3, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    run.kills, folder = (0, 3, 4, "epoch 2", 12), run.folder
    match run.case:
        case "stream":
            data, run.kills = trainings.Stream(36), (3, 5, 8)
            settings["max_steps"] = 12
        case "workers":
            data, run.kills = trainings.Samples(36), (8,)
            settings |= {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
        case "early-stopping":
            run.kills = (5, "evaluation after 6")
            callbacks.append(EarlyStoppingCallback(4, early_stopping_threshold=100))
            settings |= {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss"}
            settings |= {"eval_on_start": True, "save_steps": 4}
        case "stateful":
            run.kills, settings["num_train_epochs"] = (8,), 2.2
        case "other-folder":
            run.kills, folder = (3,), f"{run.folder}/{os.environ['TORCHELASTIC_RESTART_COUNT']}"
        case "searching":
            run.kills, settings["auto_find_batch_size"] = (8,), True
        case "checkpoint":
            run.kills = (8,)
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
    trainer = Trainer(
        model, arguments, train_dataset=data, eval_dataset=trainings.Samples(4), callbacks=callbacks
    )
    if run.case == "stateful":
        trainer.get_train_dataloader = lambda: StatefulDataLoader(trainings.Samples(18), 2, shuffle=True)
    trainer.train(resume_from_checkpoint=last_checkpoint(folder))
    history = [
        {name: entry[name] for name in entry.keys() & {"step", "epoch", "loss", "eval_loss", "train_loss"}}
        for entry in trainer.state.log_history
    ]
    return {"weights": trainings.weights_of(model), "steps": trainer.state.global_step, "history": history}


trainings.main(train)
