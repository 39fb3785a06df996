"""Horovod's PyTorch interface, on torch.distributed. Under `reconvene horovodrun` its name is `horovod`."""

import importlib
import os
from typing import Any

# The release whose interface this is. Libraries compare it.
__version__ = "0.28.1"

# It tells workers the value of --max-np.
MOST_WORKERS_VARIABLE = "RECONVENE_MAX_NP"
SHIM = os.path.join(os.path.dirname(__file__), "shim")
CALL_RUNNER = os.path.join(SHIM, "reconvene_horovod_call.py")


def __getattr__(name: str) -> Any:
    """Loads `run`, or a name of `horovod.torch`, on first use, as the launcher must not import torch."""
    if name.startswith("_") or name in ("torch", "common", "core", "runner", "plan", "call"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = "runner" if name == "run" else "torch"
    return getattr(importlib.import_module(f"{__name__}.{home}"), name)
