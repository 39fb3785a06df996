"""What schedulers such as srun and mpirun have in common: tasks, described by variables."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import psutil

from reconvene import log
from reconvene.errors import UsageError

RUN_ID = "TORCHELASTIC_RUN_ID"
# Of every scheduler, the variables that differ from one task to another.
_TASK_VARIABLES = (
    *("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_PROCID"),
    *("PMIX_NAMESPACE", "OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK", "PMI_RANK"),
)


@dataclass(frozen=True)
class Task:
    """One of the copies of a command that a scheduler has started."""

    number: int
    count: int
    local_number: int
    local_count: int
    shares_hosts: bool
    """Whether some host has several tasks, as far as the variables show."""
    first_host: str | None
    """Where the tasks can meet, if the variables show it."""
    job_id: str | None
    workers: int = 1
    has_own_devices: bool = False
    """Whether it sees other GPUs than its neighbours do, so its local ranks start at 0."""
    is_gpu_unknown: bool = False
    """Whether it sees the same GPUs as some neighbours, and nothing says which of them is its own."""


def belongs_to_another_launcher(variables: Mapping[str, str]) -> bool:
    """Tells whether another launcher's worker has started us, other than through srun or sbatch."""
    if RUN_ID not in variables:
        return False
    with log.suppress(psutil.Error):
        for ancestor in psutil.Process().parents():
            theirs = ancestor.environ()
            if any(theirs.get(name) != variables.get(name) for name in _TASK_VARIABLES):
                break
            if theirs.get(RUN_ID) != variables[RUN_ID]:
                return True
    return False


def number_in(variables: Mapping[str, str], name: str, below: int = 10**10) -> int:
    """Returns a variable as a whole number. Raises UsageError unless it is one below the limit."""
    text = variables.get(name, "").strip()
    if not re.fullmatch(r"[0-9]{1,10}", text) or int(text) >= below:
        raise UsageError(f"{name}={text[:200]!r}: expected a whole number below {below}")
    return int(text)
