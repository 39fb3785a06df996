"""What a frame's file says about a worker."""

import os
import sysconfig

import reconvene

COLLECTIVES = (
    "torch/distributed/distributed_c10d.py",
    "torch/distributed/utils.py",
    "torch/nn/parallel/distributed.py",
    "horovod/core/groups.py",
    "reconvene/recovery/waits.py",
)
# DDP and FSDP wait for their peers inside `backward`.
_WAITS = (
    *COLLECTIVES,
    "torch/autograd/graph.py",
    "torch/distributed/rendezvous.py",
    "torch/distributed/_functional_collectives.py",
    "horovod/torch/handles.py",
    "horovod/core/engine.py",
)
_STANDARD_LIBRARY = os.path.join(sysconfig.get_path("stdlib"), "")
_LOCKS = ("/threading.py", "/concurrent/futures/_base.py", "/queue.py")


def is_library(file: str) -> bool:
    return "-packages/" in file or file.startswith(
        ("<frozen", _STANDARD_LIBRARY, reconvene.__path__[0] + "/")
    )


def waits_for_peers(files: list[str]) -> bool:
    """Of a stack, with its innermost frame first."""
    return next((file for file in files if not file.endswith(_LOCKS)), "").endswith(_WAITS)
