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
    """Runs a function in new processes that form torch's default group, and returns their results.

    The ranks are never forks of the caller, so its threads and its use of CUDA do not matter. They get its
    environment variables, working directory, `sys.path` and `sys.argv` as of this call, and its resource
    limits, CPU affinity and standard input as of the first call. Their output goes to the caller's
    `sys.stdout` and `sys.stderr`. A rank ends like a `multiprocessing` child, which does not flush open
    files.

    No rank starts the function until all have formed the group, and none exits until all have returned. If
    forming fails or takes 60 s, it is tried up to three times in all. After a failure, the other ranks have 1
    s to fail too, then get SIGTERM, and SIGKILL 3 s later.

    A background process keeps the libraries loaded for the next call. It holds a few hundred megabytes, and
    ends with the caller or after 10 idle minutes. It loads them again if a package or an environment variable
    that they read has changed.

    Args:
        function: What each rank calls. It is copied with cloudpickle, as are its arguments and its result,
            and your other modules are imported again. A coroutine function is run with `asyncio.run`.
        *arguments: The function's arguments. For keywords, use `functools.partial`.
        nproc: The number of ranks. With more than one, `OMP_NUM_THREADS` is 1 unless it is set.
        backend: As in `init_process_group`. The default is Gloo, plus NCCL if each rank has a GPU, which then
            becomes its current device.
        timeout: Seconds from the start of the function, or None for no limit.
        max_restarts: How often the function may start again, or an elastic function recover.
        env: Environment variables to add.
        init: With False, the function calls `init_process_group` or `rc.init` itself.
        faults: Faults to inject, from `reconvene.testing`.

    Returns:
        The function's results, by rank.

    Raises:
        Exception: The first real error of a rank, with a `GroupError` as its cause.
        GroupError: A rank has exited, was killed or has raised what cannot be pickled, or the ranks'
            collectives do not match.
        GroupTimeout: The time has run out.
        TypeError: The function, an argument or a result cannot be copied.
    """
    options = GroupOptions(nproc, backend, timeout, max_restarts, faults, env, init)
    return group.run(Work(function, arguments), options, RankHooks(), CallerConsole(), options.variables())
