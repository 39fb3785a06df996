"""The private steps of Hugging Face's Trainer, between which a training is committed and resumed."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

from reconvene._compat import attributes, available

# Our name for each method that the callback wraps, and Trainer's.
_METHODS = {
    "count_steps": "set_initial_training_values",
    "make_state": "_init_training_state",
    "prepare": "_prepare_for_training",
    "run_epoch": "_run_epoch",
    "get_batches": "get_batch_samples",
    "skip_batches": "get_resumed_dataloader",
    "finalize": "_finalize_training",
    "save_random_states": "_save_rng_state",
    "load_random_states": "_load_rng_state",
}
_OF_AN_EPOCH = {
    "epoch",
    "train_dataloader",
    "steps_in_epoch",
    "num_update_steps_per_epoch",
    "trial",
    "resume_from_checkpoint",
    "epochs_trained",
    "steps_trained_in_current_epoch",
}
_FOR_THE_LOG = ("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step", "current_flos")


def has_known_loop(trainer_class: Any) -> bool:
    """Tells whether this release's Trainer trains in the steps that `wrapped` knows. If not, it says so."""
    otherwise = "a failure costs the steps since the last checkpoint"
    return available(trainer_class, *_METHODS.values(), otherwise=otherwise) and all(
        name in inspect.signature(trainer_class._run_epoch).parameters
        or available(trainer_class, f"_run_epoch({name})", otherwise=otherwise)
        for name in _OF_AN_EPOCH
    )


def wrapped(trainer: Any, **wrappers: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Has a trainer call these functions in place of its methods, each with the real method first."""
    return attributes.wrapped(trainer, _METHODS, wrappers)


def load_random_states(trainer: Any, checkpoint: str) -> None:
    """Sets the global generators from a checkpoint, whether or not that step is wrapped."""
    type(trainer)._load_rng_state(trainer, checkpoint)


def save_checkpoint(trainer: Any, trial: object) -> None:
    """Has Trainer save `checkpoint-N`, as it does between two steps."""
    trainer._save_checkpoint(trainer.model_wrapped, trial)
    trainer.control = trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)


def read_loss_sums(trainer: Any) -> dict[str, float]:
    """Returns what Trainer has added up for the losses that it logs."""
    return {name: getattr(trainer, name) for name in _FOR_THE_LOG} | {"_tr_loss": trainer._tr_loss.item()}


def restore_loss_sums(trainer: Any, saved: dict[str, float]) -> None:
    """Sets Trainer's sums of losses to what `read_loss_sums` has returned, so that its log goes on."""
    vars(trainer).update({name: saved[name] for name in _FOR_THE_LOG})
    trainer._tr_loss.fill_(saved["_tr_loss"])
