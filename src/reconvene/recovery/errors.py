"""Recovery's exceptions, and how a peer's loss is told from the user's own error."""

import torch.distributed as dist

from reconvene.diagnosis import classify


class RecoveryError(RuntimeError):
    """The script asks for something that cannot work with recovery. The text says what to change."""


class FatalRecoveryError(RecoveryError):
    """A restart would not help, so the job ends without one."""


class CheckpointError(FatalRecoveryError):
    """The checkpoint folder cannot be used."""


class Interrupted(BaseException):
    """The generation has ended. Not an Exception, so that the user's handlers let it pass."""


class Aborted(RuntimeError):
    """What the GPU has computed may come from an NCCL collective that was aborted or has failed."""


def is_lost_connection(error: BaseException) -> bool:
    """Tells whether an error comes from a peer's loss, even if the user has wrapped it with `raise from`."""
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and not any(cause is each for each in seen):
        if isinstance(cause, dist.DistNetworkError | Interrupted | Aborted) or (
            isinstance(cause, RuntimeError) and classify.matches(str(cause), classify.ErrorKind.LOST_PEER)
        ):
            return True
        seen.append(cause)
        cause = cause.__cause__
    return False
