"""One of the copies of a command that srun or mpirun has started."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from reconvene.errors import UsageError


@dataclass(frozen=True)
class Task:
    number: int
    count: int
    local_number: int
    local_count: int
    first_host: str | None
    """Where the tasks can meet, if the variables show it."""
    job_id: str | None
    workers: int = 1
    has_own_devices: bool = False
    """It sees other GPUs than its neighbours do, so its local ranks start at 0."""


def number_in(variables: Mapping[str, str], name: str, below: int = 10**10) -> int:
    text = variables.get(name, "").strip()
    if not re.fullmatch(r"[0-9]{1,10}", text) or int(text) >= below:
        raise UsageError(f"{name}={text[:200]!r}: expected a whole number below {below}")
    return int(text)
