"""The rank that Lightning and torchmetrics cache as they are imported. Importing this imports neither."""

import os
import sys
from collections.abc import Set

from reconvene._compat import require

_TORCHMETRICS = "torchmetrics.utilities.prints"
MODULES_WITH_RANK = (
    "lightning.fabric.utilities.rank_zero",
    "lightning_fabric.utilities.rank_zero",
    _TORCHMETRICS,
)


def probe(names: Set[str]) -> None:
    """Raises UnsupportedRelease unless `refresh_rank` works for these of `MODULES_WITH_RANK`."""
    for name in names & sys.modules.keys():
        require(sys.modules[name], "rank_zero_only.rank", feature="preloading it")
        if name != _TORCHMETRICS:
            require(sys.modules[name], "_get_rank", feature="preloading it")


def refresh_rank(names: Set[str]) -> None:
    """Gives these modules the rank that they would have found in this process's variables."""
    for name in MODULES_WITH_RANK:
        if name in names and (module := sys.modules.get(name)):
            rank = int(os.environ["LOCAL_RANK"]) if name == _TORCHMETRICS else module._get_rank()
            module.rank_zero_only.rank = rank or 0
