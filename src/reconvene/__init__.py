"""Groups of training processes that form, survive and end cleanly."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reconvene.recovery.api import (
        ElasticLoader,
        Member,
        ProcessSet,
        RecoveryError,
        State,
        elastic,
        generation,
        init,
        slot,
    )

__version__ = "0.1.0"
__all__ = [
    "ElasticLoader",
    "Member",
    "ProcessSet",
    "RecoveryError",
    "State",
    "elastic",
    "generation",
    "init",
    "slot",
]


def __getattr__(name: str) -> Any:
    """These need torch, which the agent must not import."""
    if name in __all__:
        globals()[name] = getattr(importlib.import_module("reconvene.recovery.api"), name)
        return globals()[name]
    raise AttributeError(f"module 'reconvene' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
