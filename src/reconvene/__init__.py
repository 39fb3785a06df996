"""Groups of training processes that form, survive and end cleanly.

PYTEST_DONT_REWRITE: else pytest warns wherever this is imported before its plugins are.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reconvene.launching.api import launch
    from reconvene.launching.errors import GroupError, GroupTimeout
    from reconvene.launching.torch_api import LaunchConfig, elastic_launch, launch_agent
    from reconvene.recovery.api import (
        ElasticLoader,
        Member,
        ProcessSet,
        RecoveryError,
        Shards,
        State,
        elastic,
        generation,
        init,
        slot,
    )
    from reconvene.worker.heartbeat import heartbeat

__version__ = "0.1.0"
__all__ = [
    "ElasticLoader",
    "GroupError",
    "GroupTimeout",
    "LaunchConfig",
    "Member",
    "ProcessSet",
    "RecoveryError",
    "Shards",
    "State",
    "elastic",
    "elastic_launch",
    "generation",
    "heartbeat",
    "init",
    "launch",
    "launch_agent",
    "slot",
]
_HOMES = {
    "heartbeat": "worker.heartbeat",
    "launch": "launching.api",
    **dict.fromkeys(["GroupError", "GroupTimeout"], "launching.errors"),
    **dict.fromkeys(["LaunchConfig", "elastic_launch", "launch_agent"], "launching.torch_api"),
}


def __getattr__(name: str) -> Any:
    """Imports a public name at its first use, as neither the agent nor a caller should import torch."""
    if name in __all__:
        home = importlib.import_module(f"{__name__}.{_HOMES.get(name, 'recovery.api')}")
        globals()[name] = getattr(home, name)
        return globals()[name]
    raise AttributeError(f"module 'reconvene' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
