"""`rc.launch`."""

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
    """Runs the function in `nproc` new processes that form torch's default group. Returns results by rank.

    Raises the first real error, with a `GroupError` that has the rank and its traceback as the cause. With
    `init=False` the function forms the group itself.
    """
    options = GroupOptions(nproc, backend, timeout, max_restarts, faults, env, init)
    return group.run(Work(function, arguments), options, RankHooks(), CallerConsole(), options.variables())
