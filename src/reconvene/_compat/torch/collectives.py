"""Where torch's collectives pass through Python, and how its backends count them. It imports no torch."""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from reconvene._compat import available

LOST = "unequal collectives may not be named as a failure's cause"
# A rank that has run out of data under `DistributedDataParallel.join` does there what its peers do in C++.
STANDS_IN_FOR_DDP = "_match_unused_params_allreduce"


class Signature(NamedTuple):
    """A collective, and the places among its method's arguments of what all ranks must agree on."""

    name: str
    tensor_at: int | None
    options_at: int | None = None
    """It is given only if the options have a root."""
    is_even_on: tuple[str, ...] | None = None
    """The types of device on which the tensor's size must be the same on all ranks. None is for all."""


_ALL_GATHER_INTO, _REDUCE_SCATTER_FROM = Signature("all_gather", 1), Signature("reduce_scatter", 0)
_ALL_TO_ALL = Signature("all_to_all", 1, is_even_on=())
# By the names of ProcessGroup's methods. No release has them all.
METHODS = {
    "allreduce": Signature("all_reduce", 0),
    "broadcast": Signature("broadcast", 0, 1),
    "reduce": Signature("reduce", 0, 1),
    "gather": Signature("gather", 1, 2),
    "scatter": Signature("scatter", 0, 2),
    "barrier": Signature("barrier", None),
    "allgather": Signature("all_gather", 1, is_even_on=("cpu",)),
    "reduce_scatter": Signature("reduce_scatter", 0, is_even_on=("cpu",)),
    "_allgather_base": _ALL_GATHER_INTO,
    "all_gather_single": _ALL_GATHER_INTO,
    "_reduce_scatter_base": _REDUCE_SCATTER_FROM,
    "reduce_scatter_single": _REDUCE_SCATTER_FROM,
    "alltoall": _ALL_TO_ALL,
    "alltoall_base": _ALL_TO_ALL,
    "all_to_all_single": _ALL_TO_ALL,
    "allreduce_coalesced": Signature("all_reduce_coalesced", 0),
}
# Functions of torch.distributed that take a group and tensors, and make their collectives in C++.
FUNCTIONS = {
    "_broadcast_coalesced": Signature("DistributedDataParallel's broadcast", 0, is_even_on=()),
    "_verify_params_across_processes": Signature("DistributedDataParallel()", 0, is_even_on=()),
}
# A backend may count what these do, which differs by rank. The first argument is a tensor or a device.
UNEVEN_METHODS = (
    "send",
    "recv",
    "recv_anysource",
    "monitored_barrier",
    "_start_coalescing",
    "_end_coalescing",
)

Hook = Callable[[Any, tuple[Any, ...], dict[str, Any]], None]

_reducers: weakref.WeakKeyDictionary[object, tuple[weakref.ref[Any], Any]] = weakref.WeakKeyDictionary()
_unseen_by_compiler: list[Callable[..., Any]] = []


def can_watch() -> bool:
    """Tells whether this release has all that the functions below use, and says so if not."""
    dist = sys.modules["torch.distributed"]
    return available(
        dist,
        "ProcessGroup._get_backend",
        "ProcessGroup._get_sequence_number_for_group",
        "Reducer.prepare_for_backward",
        "distributed_c10d._world.pg_group_ranks",
        "distributed_c10d._unregister_all_process_groups",
        otherwise=LOST,
    )


def backend_of(group: Any, device: Any) -> Any:
    """Returns the group's backend for this device. Raises RuntimeError if it has none."""
    return group._get_backend(device)


def operations_so_far(backend: Any) -> int:
    """Returns how many operations a backend has been given, also from C++."""
    count: int = backend._get_sequence_number_for_group()
    return count


def ranks_of(group: Any) -> list[int]:
    """Returns a group's global ranks in its own order. Raises KeyError if torch has not made that group."""
    return list(sys.modules["torch.distributed"].distributed_c10d._world.pg_group_ranks[group])


def hook_method(name: str, before: Hook, after: Hook | None = None) -> None:
    """Shows the hooks the group and the arguments of each call of this method, if ProcessGroup has it."""
    _hook(sys.modules["torch.distributed"].ProcessGroup, name, before, after)


def hook_function(name: str, before: Hook) -> None:
    """Does the same for one of `FUNCTIONS`."""
    _hook(sys.modules["torch.distributed"], name, before)


def hook_backward(before: Callable[[Any, Any], None]) -> None:
    """Shows the hook the group and device of a DistributedDataParallel that expects a backward pass."""
    dist = sys.modules["torch.distributed"]

    def note_group(reducer: object, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        given = (*arguments, *keywords.values())
        group = next((each for each in given if isinstance(each, dist.ProcessGroup)), None)
        if group is not None and isinstance(given[0], list) and given[0]:
            _reducers[reducer] = weakref.ref(group), given[0][0].device

    def prepare(reducer: object, *_: object) -> None:
        if found := _reducers.get(reducer):
            before(found[0](), found[1])

    _hook(dist.Reducer, "__init__", note_group)
    _hook(dist.Reducer, "prepare_for_backward", prepare)


def hook_destruction(before: Callable[[], None]) -> None:
    """Calls the hook when `destroy_process_group` ends all groups."""
    module = sys.modules["torch.distributed"].distributed_c10d
    real = module._unregister_all_process_groups

    def unregister() -> None:
        before()
        real()

    module._unregister_all_process_groups = unregister


def hide_from_compiler() -> None:
    """Keeps torch.compile from tracing the hooks, when it runs a collective eagerly."""
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    for function in _unseen_by_compiler:
        if hasattr(frames, "skip_code"):
            frames.skip_code(function.__code__)
        elif available(frames, "set_code_exec_strategy", otherwise="torch.compile may warn at collectives"):
            skip = frames._FrameAction.SKIP
            frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def _hook(owner: Any, name: str, before: Hook, after: Hook | None = None) -> None:
    if (real := getattr(owner, name, None)) is None:
        return

    def call(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        before(self, arguments, keywords)
        if after is None:
            return real(self, *arguments, **keywords)
        try:
            return real(self, *arguments, **keywords)
        finally:
            after(self, arguments, keywords)

    # By this name pybind11 knows a subclass's call of its base. Under another, it would call us again.
    call.__code__ = call.__code__.replace(co_name=name)
    _unseen_by_compiler.extend(filter(None, (call, before, after)))
    setattr(owner, name, functools.wraps(real)(call))
