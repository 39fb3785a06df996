"""Horovod's stall check: what a rank does about an operation that the others do not ask for."""

import math
import os
from dataclasses import dataclass

from reconvene import log
from reconvene.console import say

_DISABLE = "HOROVOD_STALL_CHECK_DISABLE"
_WARNING_TIME = "HOROVOD_STALL_CHECK_TIME_SECONDS"
_SHUTDOWN_TIME = "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS"


@dataclass(frozen=True)
class StallCheck:
    """Holds the seconds between warnings, and those until Horovod shuts down. Infinity means never."""

    warn_every: float = math.inf
    shut_down_after: float = math.inf


def from_environment() -> StallCheck:
    """Reads Horovod's variables, and raises ValueError if one is not a number."""
    if os.environ.get(_DISABLE, "").lower() not in ("", "0", "false"):
        return StallCheck()
    warn_every, shut_down_after = max(1, _number(_WARNING_TIME, 60)), _number(_SHUTDOWN_TIME, 0) or math.inf
    if shut_down_after < warn_every:
        say(f"{_SHUTDOWN_TIME} has no effect, as in Horovod, since it is less than {_WARNING_TIME}")
        return StallCheck(warn_every)
    return StallCheck(warn_every, shut_down_after)


def _number(name: str, default: float) -> float:
    with log.suppress(ValueError):
        if (number := float(os.environ.get(name) or default)) >= 0:
            return number
    raise ValueError(f"{name}={os.environ[name]!r}: expected a number, 0 or more")
