"""How a group is to be run, checked before anything starts."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from reconvene.launching.faults import Fault

_SET_BY_AGENT = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True)
class GroupOptions:
    """The keywords of `rc.launch`."""

    nproc: int
    backend: str | None = None
    timeout: float | None = None
    max_restarts: int = 0
    faults: Sequence[Fault] = ()
    env: Mapping[str, str] | None = None
    init: bool = True

    def __post_init__(self) -> None:
        if type(self.nproc) is not int or self.nproc < 1:
            raise ValueError(f"a group needs a whole number of ranks, 1 or more, not {self.nproc!r}")
        if type(self.max_restarts) is not int or self.max_restarts < 0:
            raise ValueError(f"max_restarts={self.max_restarts!r}: expected a whole number")
        if self.timeout is not None and not (isinstance(self.timeout, int | float) and self.timeout > 0):
            raise ValueError(f"timeout={self.timeout!r}: expected a positive number of seconds, or None")
        if not isinstance(self.backend, str | None):
            raise TypeError(f"backend={self.backend!r}: expected a name, such as 'gloo'")
        if not isinstance(self.faults, Sequence) or not all(isinstance(each, Fault) for each in self.faults):
            raise TypeError("faults= takes a list of kill(), freeze() and delay() from reconvene.testing")
        for fault in self.faults:
            if fault.rank not in range(self.nproc):
                raise ValueError(f"{fault} cannot strike: the ranks are 0 to {self.nproc - 1}")
        for name, value in (self.env or {}).items():
            if not (isinstance(name, str) and isinstance(value, str)):
                raise TypeError(f"env= takes strings, not {name!r}: {value!r}")
            if name in _SET_BY_AGENT:
                raise ValueError(f"env= cannot set {name}, which each rank gets from its group")
            if not name or "=" in name or "\0" in name + value:
                raise ValueError(f"env= cannot set {name!r} to {value!r}")

    def variables(self) -> dict[str, str]:
        """Returns the environment variables that the ranks inherit."""
        threads = {"OMP_NUM_THREADS": "1"} if self.nproc > 1 else {}
        return {**threads, **os.environ, **(self.env or {})}
