"""Telling a peer's loss from the user's own error."""

import re

import torch.distributed as dist

_TRANSPORT = re.compile(
    r"gloo/transport|Gloo connectFullMesh failed|Application timeout caused pair closure"
    r"|NCCL communicator was aborted|ncclRemoteError|ncclSystemError"
)


class RecoveryError(RuntimeError):
    """The script asks for something that cannot work with recovery. The text says what to change."""


class CheckpointError(RecoveryError):
    """The checkpoint folder cannot be used. A restart would not help, so the job ends without one."""


class Interrupted(BaseException):
    """The generation has ended. Not an Exception, so that the user's handlers let it pass."""


def is_lost_connection(error: BaseException) -> bool:
    """One that the user has wrapped with `raise ... from` still is."""
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and not any(cause is each for each in seen):
        if isinstance(cause, dist.DistNetworkError | Interrupted) or (
            isinstance(cause, RuntimeError) and _TRANSPORT.search(str(cause))
        ):
            return True
        seen.append(cause)
        cause = cause.__cause__
    return False
