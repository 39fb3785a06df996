"""The private steps of Hugging Face's Trainer, between which a training is committed and resumed."""

import contextlib
import functools
import inspect
import re
import sys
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
    "save": "_save_checkpoint",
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
# TRL's attributes about this process: which weights its vLLM has, and the objects of the last generation.
_OF_THE_PROCESS = {
    "_last_loaded_step",
    "_last_vllm_sync_step",
    "_batch_environments",
    "environments",
    "_tool_dicts",
    "_sync_tool_dicts",
    "_async_tool_dicts",
}
# Their place in the data is in another process, and they read that only from a checkpoint.
_ASYNCHRONOUS = {"AsyncGRPOTrainer", "AsyncDistillationTrainer"}
# The methods in which a subclass can read its own state from a checkpoint.
_LOADERS = {"_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_rng_state", "_load_scaler"}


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
    return attributes.wrapped(trainer, _METHODS | {"begin": "callback_handler.on_train_begin"}, wrappers)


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


def added_attributes(trainer: Any) -> dict[str, Any]:
    """Returns the attributes that are not Trainer's own, less those that only this process can use."""
    own = _own_attributes()
    return {name: value for name, value in vars(trainer).items() if name not in own}


@functools.cache
def _own_attributes() -> frozenset[str]:
    """Returns every name that Trainer's code uses on itself, as each release has others."""
    source = inspect.getsource(sys.modules["transformers.trainer"])
    return frozenset(re.findall(r"\bself\.(\w+)", source)).union(_METHODS.values(), _OF_THE_PROCESS)


def generates_asynchronously(trainer: Any) -> bool:
    """Tells whether this is one of TRL's trainers whose samples come from a process that runs ahead."""
    return any(kind.__name__ in _ASYNCHRONOUS for kind in type(trainer).__mro__)


def buffers_generations(trainer: Any) -> bool:
    """Tells whether this is one of TRL's trainers that generate for several batches at once."""
    return hasattr(trainer, "_buffered_inputs")


def is_bounded(attribute: str) -> bool:
    """Tells whether an attribute holds one generation of TRL's, which may be large but does not grow."""
    return attribute in ("_buffered_inputs", "_logs")


def loads_own_state(trainer: Any) -> bool:
    """Tells whether a subclass reads more from a checkpoint. A commit holds what TRL's do."""
    kinds = (
        each for each in type(trainer).__mro__ if not each.__module__.startswith(("transformers.", "trl."))
    )
    return any(_LOADERS & vars(kind).keys() for kind in kinds)
