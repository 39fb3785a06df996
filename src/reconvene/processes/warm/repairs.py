"""Libraries that cache the rank at import, and how each would have read it in the worker."""

import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

REPAIRS: dict[str, Callable[[Any], int]] = {
    "lightning.fabric.utilities.rank_zero": lambda module: module._get_rank() or 0,
    "lightning_fabric.utilities.rank_zero": lambda module: module._get_rank() or 0,
    "torchmetrics.utilities.prints": lambda module: int(os.environ["LOCAL_RANK"]),
}


def repair(readers: Iterable[str]) -> None:
    for name in readers:
        module: Any = sys.modules[name]
        module.rank_zero_only.rank = REPAIRS[name](module)
