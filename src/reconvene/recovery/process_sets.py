"""`rc.ProcessSet`, a subset of the workers that outlives a generation."""

import operator
import pickle
from collections.abc import Hashable, Iterable

import torch.distributed as dist

from reconvene.recovery import placeholder_group, set_table
from reconvene.recovery.errors import RecoveryError
from reconvene.recovery.members import Member
from reconvene.recovery.runtime import current as current_runtime
from reconvene.recovery.set_table import Definition, Rule


def same_host(member: Member) -> Hashable:
    """Labels a member by its host. Checkpoints hold this function's name, in the names of parts."""
    return member.host


class ProcessSet:
    """A subgroup of the workers that survives recoveries. Every rank declares it at the same point.

    A set names slots, so it shrinks to its survivors, and a replacement or a new node inherits the vacant
    places. Declaring the same slots again gives the same set. A set can be stored in the State. Sets that are
    declared or removed inside the elastic function are committed and rolled back with the State.

    Args:
        slots: The members' slots, which at the job's start are their ranks.

    Raises:
        ValueError: `slots` is not one or more different numbers from 0 up.
    """

    def __init__(self, slots: Iterable[int]) -> None:
        given = sorted(map(operator.index, slots))
        if not given or given[0] < 0 or len(set(given)) < len(given):
            raise ValueError(f"a process set needs one or more different slots, from 0 up; got {given}")
        self._declare(tuple(given))

    @classmethod
    def by(cls, rule: Rule) -> "ProcessSet":
        """Declares one set for each label that `rule(member)` returns, and returns the calling rank's.

        Args:
            rule: A top-level function that takes an `rc.Member`. A member whose label is None is in no set.

        Raises:
            TypeError: The rule cannot be pickled.
        """
        try:
            pickle.dumps(rule)
        except (pickle.PicklingError, AttributeError):
            raise TypeError("a process set's rule must be a function at the top level of a module") from None
        made = cls.__new__(cls)
        made._declare(rule)  # noqa: SLF001
        return made

    @classmethod
    def per_host(cls) -> "ProcessSet":
        """Declares one set for each host, and returns the calling rank's."""
        return cls.by(same_host)

    @property
    def ranks(self) -> list[int]:
        """Returns the ranks of the set's living members, in the default group."""
        runtime = current_runtime()
        if self._definition not in runtime.sets.definitions:
            return []
        ours = set_table.label(self._definition, runtime.me) if callable(self._definition) else ""
        return set_table.ranks_by_label(self._definition, runtime.members).get(ours, [])

    @property
    def active(self) -> bool:
        """Tells whether the set has not been removed, and has a living member."""
        return bool(self.ranks)

    @property
    def group(self) -> dist.ProcessGroup:
        """Returns the set's group in this generation, or on other ranks torch's marker for a non-member.

        Raises RecoveryError if the set is removed or inactive, or if this worker has no peers yet.
        """
        runtime = current_runtime()
        if runtime.has_placeholder_group:
            placeholder_group.refuse(f"{self}.group")
        if self._definition not in runtime.sets.definitions:
            raise RecoveryError(f"{self} has been removed")
        if not (callable(self._definition) or self.active):
            raise RecoveryError(f"{self} is inactive: none of its slots has a worker; check .active first")
        return runtime.sets.groups.get(self._definition) or dist.GroupMember.NON_GROUP_MEMBER  # type: ignore[return-value]

    def size(self) -> int:
        """Returns the number of the set's living members."""
        return len(self.ranks)

    def included(self) -> bool:
        """Tells whether this worker is in the set."""
        return dist.get_rank() in self.ranks

    def rank(self) -> int:
        """Returns this worker's rank within the set. Raises ValueError if it is no member."""
        if not self.included():
            raise ValueError(f"rank {dist.get_rank()} is not in {self}; check .included() first")
        return self.ranks.index(dist.get_rank())

    def remove(self) -> None:
        """Removes the set, if that has not been done. Every rank calls it at the same point."""
        if self._definition in (sets := current_runtime().sets).definitions:
            sets.remove(self._definition)

    def _declare(self, definition: Definition) -> None:
        self._definition = definition  # Checkpoints hold this attribute by its name.
        runtime = current_runtime()
        runtime.sets.add([definition])
        if not runtime.has_placeholder_group:
            with runtime.surviving_outside():
                runtime.make_sets_groups()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ProcessSet) and other._definition == self._definition

    def __hash__(self) -> int:
        return hash(self._definition)

    def __repr__(self) -> str:
        if callable(self._definition):
            return f"ProcessSet.by({getattr(self._definition, '__name__', self._definition)})"
        return f"ProcessSet({list(self._definition)})"


def name_of_part(process_set: ProcessSet, member: Member) -> str | None:
    """Returns the name, in all processes and runs, of the part that a member shares with a set, if any."""
    definition = process_set._definition  # noqa: SLF001
    if (label := set_table.label(definition, member)) is None:
        return None
    return f"{process_set}[{label}]" if callable(definition) else repr(process_set)
