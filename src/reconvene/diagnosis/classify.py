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
    """What an error's text shows. One text can be of several kinds."""

    LOST_PEER = enum.auto()
    PEER_TIMEOUT = enum.auto()
    BROKEN_CONNECTION = enum.auto()
    """To a peer, or as well to a server that is none."""
    CHILD_KILLED = enum.auto()
    OUT_OF_GPU_MEMORY = enum.auto()
    OUT_OF_MEMORY = enum.auto()
    OUT_OF_DESCRIPTORS = enum.auto()
    OUT_OF_SHARED_MEMORY = enum.auto()
    DISK_FULL = enum.auto()
    MISSING_MODULE = enum.auto()
    MISSING_FILE = enum.auto()
    MISSING_GPU = enum.auto()
    FAULTY_GPU = enum.auto()


# Regular expressions, of which one has to be found in the text.
_TEXTS = {
    ErrorKind.LOST_PEER: [
        # Gloo.
        "gloo/transport",
        "gloo::IoException",
        "Gloo connectFullMesh failed",
        "Application timeout caused pair closure",
        "Connection closed by (remote )?peer",
        # The store, also as NCCL words it while a communicator forms.
        "DistNetworkError",
        "Connection was likely closed",
        "is setting up NCCL communicators? and retrieving ncclUniqueId",
        # NCCL.
        "NCCL communicator was aborted",
        "nccl(Remote|System|Internal)Error",
        "remote process exit",
        # Our own.
        WORKERS_CHANGED,
        NCCL_FAILED,
        HOROVOD_STALLED,
    ],
    ErrorKind.PEER_TIMEOUT: [
        r"Timed out waiting \d+ms for (send|recv)",
        "failed to pass monitoredBarrier",
        "DistStoreError: (wait timeout|Timed out)",
        "Watchdog caught collective operation timeout",
        "NCCL operation timed out",
        NCCL_TIMED_OUT,
        HOROVOD_STALLED,
    ],
    ErrorKind.BROKEN_CONNECTION: ["Connection reset by (remote )?peer", "Broken pipe"],
    # As a DataLoader or a process pool says it.
    ErrorKind.CHILD_KILLED: ["killed by signal: Killed", "exited unexpectedly", "BrokenProcessPool"],
    ErrorKind.OUT_OF_GPU_MEMORY: ["(CUDA|HIP|XPU) out of memory", "OutOfMemoryError"],
    ErrorKind.OUT_OF_MEMORY: ["^MemoryError", "can't allocate memory"],
    ErrorKind.OUT_OF_DESCRIPTORS: ["Too many open files"],
    ErrorKind.OUT_OF_SHARED_MEMORY: [
        "out of shared memory",
        "insufficient shared memory",
        "unable to (allocate|write to).*(shm|/torch_)",
    ],
    ErrorKind.DISK_FULL: ["No space left on device", "Disk quota exceeded"],
    ErrorKind.MISSING_MODULE: ["^(ModuleNotFound|Import)Error"],
    ErrorKind.MISSING_FILE: ["^FileNotFoundError", "can't open file"],
    ErrorKind.MISSING_GPU: ["invalid device ordinal"],
    ErrorKind.FAULTY_GPU: ["uncorrectable (ECC|NVLink)"],
}


def matches(text: str, *kinds: ErrorKind) -> bool:
    """Tells whether an error's text is of any of these kinds."""
    return any(re.search("|".join(_TEXTS[kind]), text) for kind in kinds)


def is_symptom(text: str) -> bool:
    """Tells whether this is how a collective fails when a peer is gone or late."""
    return matches(text, ErrorKind.LOST_PEER, ErrorKind.PEER_TIMEOUT)
