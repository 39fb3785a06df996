"""Each benchmark runs reconvene beside its peer and prints the ratio."""

import os
import sys
from pathlib import Path

BIN = Path(sys.executable).parent
LAUNCHERS = {"torchrun": [str(BIN / "torchrun")], "reconvene": [str(BIN / "reconvene"), "run"]}
WORKER = str(Path(__file__).with_name("ddp_worker.py"))
ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1"}


def verdict(name: str, value: float, limit: float, unit: str = "") -> bool:
    print(
        f"{name}: {value:.3g}{unit} (target: at most {limit:g}{unit}) {'met' if value <= limit else 'MISSED'}"
    )
    return value <= limit
