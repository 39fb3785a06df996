"""Keeps a commit or a restore from starting torchdata's `StatefulDataLoader` before the script does.

Its `state_dict` makes an iterator if there is none, and the next loop takes that one. It would have its order
from before the script's `set_epoch`.
"""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from reconvene._compat import require

_Guard = Callable[[], AbstractContextManager[None]]
_FEATURE = "a StatefulDataLoader in a State"


def start_loaders_lazily(keeping_random_states: _Guard) -> None:
    """Changes the class, if it is loaded, so that loaders inside the script's own objects are covered too.

    A loader resumes under `keeping_random_states`, as the seed that it then draws is one draw too many.
    """
    if module := sys.modules.get("torchdata.stateful_dataloader"):
        _patch(module.StatefulDataLoader, keeping_random_states)


@functools.cache
def _patch(loader_class: Any, keeping_random_states: _Guard) -> None:
    require(loader_class, "_get_iterator", feature=_FEATURE)
    real_state_dict, real_get_iterator = loader_class.state_dict, loader_class._get_iterator

    @functools.wraps(real_state_dict)
    def state_dict(loader: Any) -> Any:
        require(loader, "_iterator", "next_iter_state", feature=_FEATURE)
        if loader._iterator is not None:
            return real_state_dict(loader)
        if loader.next_iter_state is None:  # Loading drops the iterator that has told the first state.
            loader_class.load_state_dict(loader, real_state_dict(loader))
        return loader.next_iter_state

    @functools.wraps(real_get_iterator)
    def get_iterator(loader: Any) -> Any:
        if loader.next_iter_state is None:
            return real_get_iterator(loader)
        with keeping_random_states():
            iterator = real_get_iterator(loader)
            # A sampler that has not started would skip its saved place in the next epoch, which is all of it.
            if iterator._finished:
                next(iterator._sampler_iter, None)
        return iterator

    loader_class.state_dict, loader_class._get_iterator = state_dict, get_iterator
