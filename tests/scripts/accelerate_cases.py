"""An accelerate loop with a State, in the cases of tests/frameworks/test_accelerate.py."""

import deepspeed  # noqa: F401  accelerate would import it in each worker.
import torch
from accelerate import Accelerator, DeepSpeedPlugin
from accelerate.utils import set_seed
from torch.utils.data import DataLoader

import reconvene as rc

# isort: split
import trainings  # Preloading ends in it, and each worker would import what follows.


def train(run):
    is_shrinking = run.case == "shrink"
    plugin = None
    if run.case.startswith("zero"):
        trainings.pass_cpus_off_as_gpus()
        plugin = DeepSpeedPlugin(
            hf_ds_config=trainings.deepspeed_settings(int(run.case[5])), zero3_init_flag=False
        )
    accelerator = Accelerator(
        cpu=not plugin,
        deepspeed_plugin=plugin if run.is_disturbed else None,  # A second one takes the first one's.
        gradient_accumulation_steps=4 if is_shrinking and not run.is_disturbed else 2,
        step_scheduler_with_optimizer=not is_shrinking,
    )
    set_seed(0)
    # An epoch has 5 steps of 8 samples, of which the last is short.
    loader, run.kills = DataLoader(trainings.Samples(36, noisy=True), 2, shuffle=True), (0, 3, 4, 5, 12)
    if run.case == "stream":
        loader, run.kills = DataLoader(trainings.Stream(36), 2), (3, 5, 8)
    elif plugin:
        run.kills = (3, 8)
    elif is_shrinking:
        loader, run.kills = DataLoader(trainings.Samples(96), 2, shuffle=True), ()
    model = trainings.network(0 if is_shrinking else 0.2)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, 30)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    values = {"model": model, "optimizer": optimizer, "loader": loader, "scheduler": scheduler}
    # A State gives a lone rank the order that accelerate gives several.
    state = rc.State(**values if run.is_disturbed or is_shrinking else {}, epoch=0, steps=0)

    def fit(state):
        while state.epoch < (2 if is_shrinking else 3):
            for batch in loader:
                with accelerator.accumulate(model):
                    run.note(state.steps, batch["number"])
                    accelerator.backward(trainings.loss_of(model, batch["inputs"]))
                    optimizer.step()
                    if accelerator.sync_gradients:
                        scheduler.step()
                    optimizer.zero_grad()
                state.steps += accelerator.sync_gradients
                state.commit()
            state.epoch += 1

    if run.is_disturbed:
        assert state.loader is loader and state.optimizer is optimizer
        rc.init()
        if is_shrinking:
            state.checkpoint_to(f"{run.folder}/checkpoints", every_commits=5)
        fit = rc.elastic(fit)
    fit(state)
    return {"weights": trainings.weights_of(model), "steps": state.steps}


trainings.main(train)
