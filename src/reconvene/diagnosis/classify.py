"""The one table of the error texts that reconvene recognises.

A worker goes by it to tell whether it can recover, an agent to tell a consequence from a cause, and a report
to give advice. An error often reaches them only as text, from another process or from a C++ abort.
"""

import enum
import re

# reconvene's own errors for a lost peer.
WORKERS_CHANGED = "workers have changed"
ABORTED = f"an NCCL collective was aborted, as the job's {WORKERS_CHANGED}"
NCCL_FAILED = "an NCCL communicator has failed"
NCCL_TIMED_OUT = "an NCCL collective has timed out"
HOROVOD_STALLED = "Horovod has been shut down by its stall check"


class ErrorKind(enum.Enum):
    """What an error's text shows, if one of these regular expressions is found in it. Several may fit."""

    LOST_PEER = (
        # Gloo.
        "gloo/transport",
        "gloo::IoException",
        "Gloo connectFullMesh failed",
        "Application timeout caused pair closure",
        r"Connection closed by peer \[",
        # The store, also as NCCL words it while a communicator forms.
        "DistNetworkError",
        "Connection was likely closed",
        "is setting up NCCL communicators? and retrieving ncclUniqueId",
        # NCCL.
        "NCCL communicator was aborted",
        "nccl(Remote|System|Internal)Error",
        "remote process exit",
        r"Connection closed by remote peer \S+<\d+>",
        # Our own.
        WORKERS_CHANGED,
        NCCL_FAILED,
        HOROVOD_STALLED,
    )
    PEER_TIMEOUT = (
        r"Timed out waiting \d+ms for (send|recv)",
        "failed to pass monitoredBarrier",
        "DistStoreError: (wait timeout|Timed out)",
        "Watchdog caught collective operation timeout",
        "NCCL operation timed out",
        NCCL_TIMED_OUT,
        HOROVOD_STALLED,
    )
    # Gloo aborts the rank that gets a larger message than it has room for.
    UNEQUAL_SIZES = r"op\.preamble\.length <= op\.nbytes"
    # DistributedDataParallel's, on a rank whose last step has left parameters out.
    UNUSED_PARAMETERS = "Expected to have finished reduction in the prior iteration"
    # The other end may be a peer, or any server that the script uses.
    BROKEN_CONNECTION = ("Connection reset by (remote )?peer", "Broken pipe")
    # As a DataLoader or a process pool says it.
    CHILD_KILLED = ("killed by signal: Killed", "exited unexpectedly", "BrokenProcessPool")
    OUT_OF_GPU_MEMORY = ("(CUDA|HIP|XPU) out of memory", "OutOfMemoryError")
    OUT_OF_MEMORY = ("^MemoryError", "can't allocate memory")
    OUT_OF_DESCRIPTORS = "Too many open files"
    OUT_OF_SHARED_MEMORY = (
        "out of shared memory",
        "insufficient shared memory",
        "unable to (allocate|write to).*(shm|/torch_)",
    )
    DISK_FULL = ("No space left on device", "Disk quota exceeded")
    MISSING_MODULE = "^(ModuleNotFound|Import)Error"
    MISSING_FILE = ("^FileNotFoundError", "can't open file")
    MISSING_GPU = "invalid device ordinal"
    FAULTY_GPU = "uncorrectable (ECC|NVLink)"

    def __init__(self, *patterns: str) -> None:
        self.pattern = "|".join(patterns)


def matches(text: str, *kinds: ErrorKind) -> bool:
    """Tells whether an error's text is of any of these kinds."""
    return any(re.search(kind.pattern, text) for kind in kinds)


def is_symptom(text: str) -> bool:
    """Tells whether this is how a collective fails when a peer is gone or late."""
    return matches(text, ErrorKind.LOST_PEER, ErrorKind.PEER_TIMEOUT)
