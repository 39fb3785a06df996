"""The private parts of torch that the fork server preloads or patches. Importing this imports no torch."""

import functools
import sys
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from reconvene._compat import _say_once, available, linux
from reconvene._compat.torch.releases import GLOO_THREAD

# Every optimizer imports it.
COMPILER = "torch._dynamo"
# What an optimizer's first step and a first `torch.load` import, in the releases that have them.
MODULES_OF_FIRST_STEP = ("torch.profiler._cupti_monitor", "torch.utils.serialization")
# A new thread names itself once it first runs.
NAMING_DEADLINE = 2.0

_Hook = Callable[[], None]
# pybind11 clears an object's weak references after its C++ destructor has run.
_kept: weakref.WeakKeyDictionary[object, list[object]] = weakref.WeakKeyDictionary()


def operator_finalizers() -> list[Any]:
    """Returns the `weakref.finalize` objects with which torch unregisters its operators."""
    lost = "workers take longer to end"
    if "torch.library" not in sys.modules or not available(weakref.finalize, "_registry", otherwise=lost):
        return []
    registry = list(weakref.finalize._registry.items())  # type: ignore[attr-defined]
    found = [each for each, info in registry if getattr(info.func, "__module__", "") == "torch.library"]
    if not found:
        _say_once(f"torch.library has no finalizers, so {lost}")
    return found


def wrap(name: str, *, before: Sequence[_Hook], after: Sequence[_Hook] = (), otherwise: str) -> None:
    """Runs hooks before each call of this function of `torch.distributed`, and after each that returns."""
    package = sys.modules["torch.distributed"]
    if not available(package, name, otherwise=otherwise):
        return
    function = getattr(package, name)

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        for hook in before:
            hook()
        result = function(*arguments, **keywords)
        for hook in after:
            hook()
        return result

    for home in (package, sys.modules[function.__module__]):  # Pickle looks for it in the second.
        setattr(home, name, call)


def gloo_threads() -> list[linux.NativeThread]:
    """Returns the threads in which Gloo runs this process's collectives."""
    return [thread for thread in linux.threads() if thread.name == GLOO_THREAD]


def probe_gloo_threads() -> None:
    """Says so if the default group is Gloo's and `gloo_threads` finds none. Only a worker can tell."""
    dist = sys.modules["torch.distributed"]
    if dist.is_initialized() and dist.get_backend() == "gloo":
        _look_for_gloo_threads()


@functools.cache
def _look_for_gloo_threads() -> None:
    give_up = time.monotonic() + NAMING_DEADLINE
    while not gloo_threads():
        if time.monotonic() > give_up:
            _say_once(f"Gloo has no thread named {GLOO_THREAD}, so a worker may abort as it ends")
            return
        time.sleep(0.001)


def keep_groups_until_reducers_are_freed() -> None:
    """Keeps a DistributedDataParallel that outlives `destroy_process_group` from hanging its worker.

    Freeing a Gloo group joins its threads, which may need the GIL. The group's Python object gives the GIL up
    for that, but the model's reducer does not. So the Python object is kept until the reducer is gone.
    """
    dist = sys.modules["torch.distributed"]
    lost = "a worker may hang if it frees its model after destroy_process_group"
    # The logger holds the reducer, which holds the group.
    for path in ("Logger.__init__", "Reducer.__init__", "Reducer._update_process_group"):
        if available(dist, "Reducer", path, otherwise=lost):
            class_name, name = path.split(".")
            owner = getattr(dist, class_name)
            setattr(owner, name, _keeping(getattr(owner, name), (dist.ProcessGroup, dist.Reducer)))


def _keeping(method: Callable[..., None], kinds: tuple[type, ...]) -> Callable[..., None]:
    @functools.wraps(method)
    def call(holder: object, *arguments: object, **keywords: object) -> None:
        method(holder, *arguments, **keywords)
        _kept[holder] = [each for each in (*arguments, *keywords.values()) if isinstance(each, kinds)]

    return call
