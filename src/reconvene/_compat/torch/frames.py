"""The files and threads in which torch waits for peers. Importing this does not import torch."""

import functools
import importlib.util
from pathlib import Path

from reconvene import log
from reconvene.console import say

# A thread whose innermost frame is in one of these files is in a collective. Each has a sample of its code.
COLLECTIVES = {
    "torch/distributed/distributed_c10d.py": b"def all_reduce(",
    "torch/distributed/utils.py": b"def _sync_params_and_buffers(",
    "torch/nn/parallel/distributed.py": b"class DistributedDataParallel(",
}
# DDP and FSDP wait for their peers inside `backward`.
BACKWARD = "torch/autograd/graph.py"
OTHER_WAITS = {
    BACKWARD: b"def _engine_run_backward(",
    "torch/distributed/rendezvous.py": b"def rendezvous(",
    "torch/distributed/_functional_collectives.py": b"def wait_tensor(",
}
OPERATORS = "torch/_ops.py"
# The files that have the loop of a DataLoader's worker process.
LOADER_WORKERS = ("torch/utils/data/_utils/worker.py", "torchdata/stateful_dataloader/worker.py")
# It starts the names of the threads that run `backward` on a device, while its caller sleeps.
AUTOGRAD_THREAD = b"pt_autograd"


@functools.cache
def probe() -> None:
    """Says which of these files no longer holds its sample, if torch is installed."""
    with log.suppress(OSError, ValueError):
        spec = importlib.util.find_spec("torch")
        if not (spec and spec.origin):
            return
        for name, sample in {**COLLECTIVES, **OTHER_WAITS, OPERATORS: b"class OpOverload("}.items():
            file = Path(spec.origin).parent / name.removeprefix("torch/")
            if not (file.exists() and sample in file.read_bytes()):
                say(f"{name} has moved in this release, so a rank that waits for its peers may pass for busy")
