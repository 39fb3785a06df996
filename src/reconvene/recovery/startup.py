"""`rc.init`, which makes this process's Runtime, and the functions with which a script reads that."""

from typing import Any

import torch.distributed as dist

from reconvene.recovery import prepared, runtime
from reconvene.recovery.adoption import AdoptedRuntime
from reconvene.recovery.errors import RecoveryError
from reconvene.recovery.runtime import Runtime


def init(backend: str | None = None, **options: Any) -> None:
    """Creates torch's default process group, in place of `init_process_group`.

    Without a launcher, the group is this process alone. A second call does nothing, unless all ranks have
    destroyed the group outside the elastic function, as a sweep does. They then get a new group.

    After `Accelerator()` or `deepspeed.initialize`, call it without arguments. It then adopts the group that
    the framework has made. A failure restarts all workers, and they continue from the last commit.

    Args:
        backend: The default is Gloo, plus NCCL if every rank can have a GPU of its own.
        **options: Other keywords of `init_process_group`. Its `timeout`, 30 minutes by default, also limits
            how long the job waits for a rank that is busy in its own code.

    Raises:
        TypeError: An option is one that the launcher decides, such as `rank`.
        RecoveryError: There are arguments although the default group exists, accelerate would have each
            worker train alone, this worker's agent cannot be reached, or a new group is asked for inside an
            elastic function.
        RuntimeError: The installed torch lacks something that recovery needs.
    """
    started = runtime.current() if runtime.is_started() else None
    if started and started.owns_groups and dist.is_initialized():
        return
    if ours := options.keys() & {"init_method", "store", "rank", "world_size"}:
        raise TypeError(f"rc.init() takes no {min(ours)}: that comes from the launcher")
    if started and started.owns_groups:
        started.start_again(backend, options)
    elif dist.is_initialized() and (backend or options) and not started:
        raise RecoveryError(
            "the default group exists already; call rc.init() in place of init_process_group(), or with no "
            "arguments"
        )
    elif started or dist.is_initialized() or prepared.is_in_use():
        prepared.refuse_training_apart()
        adopt("rc.init()")
    else:
        new = Runtime(backend, options)
        new.start()
        runtime.set_current(new)


def adopt(caller: str) -> AdoptedRuntime:
    """Returns the Runtime on a framework's default group. Raises RecoveryError if `rc.init` has made that."""
    if not runtime.is_started():
        runtime.set_current(AdoptedRuntime(caller))
    if not isinstance(adopted := runtime.current(), AdoptedRuntime):
        raise RecoveryError(f"{caller} cannot go with rc.init(), as the framework makes the group")
    adopted.adopt()
    return adopted


def generation() -> int:
    """Returns a number that is 1 at first, and rises whenever the job's workers change.

    It is 1 again in a new run, such as one that resumes from a checkpoint after all nodes were lost.

    Raises:
        RecoveryError: `rc.init` has not been called.
    """
    return runtime.current().generation


def slot() -> int:
    """Returns this worker's slot: its first rank, or the slot of the worker that it replaces.

    Ranks are renumbered when the job shrinks, but a slot stays the same.

    Raises:
        RecoveryError: `rc.init` has not been called.
    """
    return runtime.current().slot
