"""What a LightningModule and its callbacks add to a checkpoint in `on_save_checkpoint`, as one value."""

from collections.abc import Iterator
from typing import Any

import lightning
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from reconvene.recovery import flat_values, stateful


class CheckpointHooks(stateful.BufferHolder):
    """Calls the hooks at each commit. One without `on_load_checkpoint` restores nothing, and is left out."""

    def __init__(self, trainer: Trainer, callbacks: list[Callback]) -> None:
        self._trainer = trainer
        self._module = trainer.lightning_module
        self._callbacks = [each for each in callbacks if _has_both(each, Callback)]
        self._has_module_hooks = _has_both(self._module, LightningModule)
        self._buffers: list[Tensor] = []

    def __bool__(self) -> bool:
        return bool(self._callbacks) or self._has_module_hooks

    def state_dict(self) -> dict[str, Any]:
        """Returns the entries that the hooks add or replace, and the keys that they add to the model's."""
        checkpoint = dict(plain := self._plain_checkpoint())
        weights, known = plain["state_dict"], set(plain["state_dict"])
        for callback in self._callbacks:
            callback.on_save_checkpoint(self._trainer, self._module, checkpoint)
        if self._has_module_hooks:
            self._module.on_save_checkpoint(checkpoint)
        entries = {key: value for key, value in checkpoint.items() if value is not plain.get(key)}
        saved = {
            "entries": {key: value for key, value in entries.items() if value is not weights},
            # WeightAveraging moves the model's entry, which is committed already.
            "moved": [key for key, value in entries.items() if value is weights],
            "weights": {key: value for key, value in weights.items() if key not in known},
        }
        names = {name.rpartition(".")[2] for name, _ in self._module.named_buffers()}
        tensors = flat_values.leaves(saved, Tensor) if names else ()
        self._buffers = [each for path, each in tensors if str(path[-1]).rpartition(".")[2] in names]
        return saved

    def buffers(self) -> Iterator[Tensor]:
        """Yields the tensors that the hooks have saved under a buffer's name, as in an averaged model."""
        return iter(self._buffers)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Shows the hooks a checkpoint with what they have added. The model has been loaded by then."""
        checkpoint = self._plain_checkpoint()
        checkpoint["state_dict"].update(saved["weights"])
        checkpoint |= dict.fromkeys(saved["moved"], checkpoint["state_dict"]) | saved["entries"]
        if self._has_module_hooks:
            self._module.on_load_checkpoint(checkpoint)
        for callback in self._callbacks:
            callback.on_load_checkpoint(self._trainer, self._module, checkpoint)

    def _plain_checkpoint(self) -> dict[str, Any]:
        """Returns the usual entries, without the copies and collectives that Lightning's own would take."""
        trainer, module = self._trainer, self._module
        return {
            "epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
            "pytorch-lightning_version": lightning.__version__,
            "state_dict": stateful.read(module, {}),
            "optimizer_states": [{"state": {}, "param_groups": []} for _ in trainer.optimizers],
            "lr_schedulers": [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs],
            "callbacks": {},
            "loops": {},
            "hyper_parameters": dict(module.hparams),
        }


def _has_both(owner: object, parent: type) -> bool:
    return all(is_overridden(name, owner, parent) for name in ("on_save_checkpoint", "on_load_checkpoint"))
