"""`rc.launch`, which runs a function on a new group on this machine."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from reconvene.launching import group
from reconvene.launching.daemon_pool import CallerConsole
from reconvene.launching.faults import Fault
from reconvene.launching.options import GroupOptions
from reconvene.launching.payload import RankHooks, Work

T = TypeVar("T")


def launch(
    function: Callable[..., T],
    /,
    *arguments: Any,
    nproc: int,
    backend: str | None = None,
    timeout: float | None = None,
    max_restarts: int = 0,
    env: Mapping[str, str] | None = None,
    init: bool = True,
    faults: Sequence[Fault] = (),
) -> list[T]:
    """Runs a function in new processes that form torch's default group.

    Args:
        function: What each rank calls. It is copied with cloudpickle, as are its arguments and its result.
        *arguments: The function's arguments.
        nproc: The number of ranks.
        backend: As in `init_process_group`. The default is Gloo, plus NCCL if each rank has a GPU.
        timeout: Seconds from the start of the function, or None for no limit.
        max_restarts: How often the function may start again, or an elastic function recover.
        env: Environment variables to add.
        init: With False, the function forms the group itself.
        faults: Faults to inject, from `reconvene.testing`.

    Returns:
        The function's results, by rank.

    Raises:
        Exception: The first real error of a rank, with a `GroupError` as its cause.
        GroupError: A rank has exited, was killed, or has raised what cannot be pickled.
        GroupTimeout: The time has run out.
        TypeError: The function, an argument or a result cannot be copied.
    """
    options = GroupOptions(nproc, backend, timeout, max_restarts, faults, env, init)
    return group.run(Work(function, arguments), options, RankHooks(), CallerConsole(), options.variables())
