"""Each benchmark runs reconvene beside its peer in `rows`. `python -m benchmarks` runs them."""

import os
import sys
from pathlib import Path

BIN = Path(sys.executable).parent
LAUNCHERS = {"torchrun": [str(BIN / "torchrun")], "reconvene": [str(BIN / "reconvene"), "run"]}
WORKER = str(Path(__file__).with_name("ddp_worker.py"))
ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1"}
