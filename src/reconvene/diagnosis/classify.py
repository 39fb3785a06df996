"""The error texts with which torch, Gloo and NCCL report that a peer is gone or late.

A worker goes by them to tell whether it can recover, and an agent to tell a consequence from a cause.
"""

import re

ABORTED = "an NCCL collective was aborted, as the job's workers have changed"
NCCL_FAILED = "an NCCL communicator has failed"
NCCL_TIMED_OUT = "an NCCL collective has timed out"
HOROVOD_STALLED = "Horovod has been shut down by its stall check"

LOST = re.compile(
    "|".join(
        [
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
            "workers have changed",
            NCCL_FAILED,
            HOROVOD_STALLED,
        ]
    )
)
TIMED_OUT = re.compile(
    "|".join(
        [
            r"Timed out waiting \d+ms for (send|recv)",
            "failed to pass monitoredBarrier",
            "DistStoreError: (wait timeout|Timed out)",
            "Watchdog caught collective operation timeout",
            "NCCL operation timed out",
            NCCL_TIMED_OUT,
            HOROVOD_STALLED,
        ]
    )
)
