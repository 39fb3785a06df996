"""Makes torchdata's `StatefulDataLoader` fit a script that may be committed and restored at any point.

Its `state_dict` makes an iterator if there is none, and the next loop takes that one, with an order from
before the script's `set_epoch`. Its `load_state_dict` takes effect only at the next loop, and then undoes
that `set_epoch` in a dataset that saves its epoch. So between two passes a state is loaded at once, and
within a pass at the next loop.
"""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from reconvene._compat import require

_Guard = Callable[[], AbstractContextManager[None]]
_FEATURE = "a StatefulDataLoader in a State"
# Checkpoints hold these two keys of a loader's state. torchdata ignores them.
_NOT_BEGUN = "has_not_begun"
_RANDOM_STATE = "random_state_at_pass_start"

_states_read = 0


def patch_loaders(keeping_random_states: _Guard) -> None:
    """Changes the class, if it is loaded, so that loaders inside the script's own objects are covered too.

    A loader resumes under `keeping_random_states`, as all that it draws then has been drawn before.
    """
    if module := sys.modules.get("torchdata.stateful_dataloader"):
        _patch(module.StatefulDataLoader, keeping_random_states)


def reads_a_loader(function: Callable[[], object]) -> bool:
    """Tells whether a function asks some loader for its state. Without torchdata, it is not called."""
    before = _states_read
    if "torchdata.stateful_dataloader" in sys.modules:
        function()
    return _states_read != before


@functools.cache
def _patch(loader_class: Any, keeping_random_states: _Guard) -> None:
    require(loader_class, "_get_iterator", feature=_FEATURE)
    real_state_dict, real_load = loader_class.state_dict, loader_class.load_state_dict
    real_get_iterator = loader_class._get_iterator
    loader_class._state_before_first_pass = loader_class._random_state_at_pass_start = None

    @functools.wraps(real_state_dict)
    def state_dict(loader: Any) -> Any:
        global _states_read
        _states_read += 1
        require(loader, "_iterator", "next_iter_state", feature=_FEATURE)
        if loader._iterator is not None:
            return real_state_dict(loader) | {_RANDOM_STATE: loader._random_state_at_pass_start}
        if not (loader.next_iter_state or loader._state_before_first_pass):
            loader._state_before_first_pass = real_state_dict(loader) | {_NOT_BEGUN: True}
            real_load(loader, {})  # This drops the iterator.
        return loader.next_iter_state or loader._state_before_first_pass

    @functools.wraps(real_load)
    def load_state_dict(loader: Any, state: dict[str, Any]) -> None:
        if (held := loader._iterator) is not None:  # The script may hold it, and go on with it.
            held._next_data = lambda: next(iter(loader) if loader._iterator is None else loader._iterator)
        real_load(loader, state)
        loader._state_before_first_pass = state if state.get(_NOT_BEGUN) else None
        if state.get(_NOT_BEGUN):
            loader._get_iterator()
        elif state.get("_iterator_finished"):
            real_state_dict(loader)
            # A sampler that has not started would skip its saved place in the next pass, which is all of it.
            with keeping_random_states():
                next(loader._iterator._sampler_iter, None)

    @functools.wraps(real_get_iterator)
    def get_iterator(loader: Any) -> Any:
        if loader.next_iter_state is None:
            loader._random_state_at_pass_start = torch.get_rng_state()
            return real_get_iterator(loader)
        with keeping_random_states():
            # torch's own random samplers have no state. From the same random state, they draw the same order.
            loader._random_state_at_pass_start = random_state = loader.next_iter_state.get(_RANDOM_STATE)
            if random_state is not None:
                torch.set_rng_state(random_state)
            return real_get_iterator(loader)

    loader_class.state_dict, loader_class.load_state_dict = state_dict, load_state_dict
    loader_class._get_iterator = get_iterator
