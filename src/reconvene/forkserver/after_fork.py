"""What was cached in the fork server, and how the worker would have found it."""

import os
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

# Libraries that read the rank at import.
REPAIRS: dict[str, Callable[[Any], int]] = {
    "lightning.fabric.utilities.rank_zero": lambda module: module._get_rank() or 0,
    "lightning_fabric.utilities.rank_zero": lambda module: module._get_rank() or 0,
    "torchmetrics.utilities.prints": lambda module: int(os.environ["LOCAL_RANK"]),
}


def repair(readers: Iterable[str]) -> None:
    vars(threading.main_thread())["_native_id"] = threading.get_native_id()
    for name in readers:
        module: Any = sys.modules[name]
        module.rank_zero_only.rank = REPAIRS[name](module)
