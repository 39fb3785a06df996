"""Keeps a DistributedDataParallel that outlives `destroy_process_group` from hanging its worker.

Freeing a Gloo group joins its threads, which may need the GIL. The group's Python object gives the GIL up for
that, but the model's reducer does not. So the Python object is kept until the reducer is gone.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

# The logger holds the reducer, which holds the group.
_TAKING_HOLD = (("Logger", "__init__"), ("Reducer", "__init__"), ("Reducer", "_update_process_group"))
# pybind11 clears an object's weak references after its C++ destructor has run.
_kept: weakref.WeakKeyDictionary[object, list[object]] = weakref.WeakKeyDictionary()


def keep_groups_until_freed() -> None:
    package: Any = sys.modules.get("torch.distributed")
    for class_name, name in _TAKING_HOLD:
        owner = getattr(package, class_name, None)
        if owner and (method := getattr(owner, name, None)):
            setattr(owner, name, _keeping(method, (package.ProcessGroup, package.Reducer)))


def _keeping(method: Callable[..., None], kinds: tuple[type, ...]) -> Callable[..., None]:
    @functools.wraps(method)
    def call(holder: object, *arguments: object, **keywords: object) -> None:
        method(holder, *arguments, **keywords)
        _kept[holder] = [each for each in (*arguments, *keywords.values()) if isinstance(each, kinds)]

    return call
