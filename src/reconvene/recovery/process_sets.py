"""Groups of workers that outlive a generation."""

import operator
import pickle
from collections.abc import Hashable, Iterable

import torch.distributed as dist

from reconvene.recovery import placeholder_group, runtime, set_table
from reconvene.recovery.errors import RecoveryError
from reconvene.recovery.members import Member
from reconvene.recovery.set_table import Definition, Rule


def same_host(member: Member) -> Hashable:
    return member.host


class ProcessSet:
    """The workers in these slots. Every rank declares it at the same point, member or not.

    Declaring the same slots again gives the same set.
    """

    def __init__(self, slots: Iterable[int]) -> None:
        given = sorted(map(operator.index, slots))
        if not given or given[0] < 0 or len(set(given)) < len(given):
            raise ValueError(f"a process set needs one or more different slots, from 0 up; got {given}")
        self._declare(tuple(given))

    @classmethod
    def by(cls, rule: Rule) -> "ProcessSet":
        """One set for each label that the rule gives. This is the one that the calling rank is in."""
        try:
            pickle.dumps(rule)
        except (pickle.PicklingError, AttributeError):
            raise TypeError("a process set's rule must be a function at the top level of a module") from None
        made = cls.__new__(cls)
        made._declare(rule)
        return made

    @classmethod
    def per_host(cls) -> "ProcessSet":
        return cls.by(same_host)

    @property
    def ranks(self) -> list[int]:
        """Its living members' ranks in the default group."""
        run = runtime.current()
        if self._definition not in run.sets.definitions:
            return []
        ours = set_table.label(self._definition, run.me) if callable(self._definition) else ""
        return set_table.ranks_by_label(self._definition, run.members).get(ours, [])

    @property
    def active(self) -> bool:
        """False if it has been removed, or none of its slots is filled."""
        return bool(self.ranks)

    @property
    def group(self) -> dist.ProcessGroup:
        """Good for this generation only. On other ranks it is torch's marker for a non-member."""
        run = runtime.current()
        if run.is_alone:
            placeholder_group.refuse(f"{self}.group")
        if self._definition not in run.sets.definitions:
            raise RecoveryError(f"{self} has been removed")
        if not (callable(self._definition) or self.active):
            raise RecoveryError(f"{self} is inactive: none of its slots has a worker; check .active first")
        group = run.sets.group_of(self._definition)
        return group or dist.GroupMember.NON_GROUP_MEMBER  # type: ignore[return-value]

    def size(self) -> int:
        return len(self.ranks)

    def included(self) -> bool:
        return dist.get_rank() in self.ranks

    def rank(self) -> int:
        """This worker's rank within the set."""
        if not self.included():
            raise ValueError(f"rank {dist.get_rank()} is not in {self}; check .included() first")
        return self.ranks.index(dist.get_rank())

    def remove(self) -> None:
        """Every rank calls it at the same point. Again is harmless."""
        if self._definition in (sets := runtime.current().sets).definitions:
            sets.remove(self._definition)

    def _declare(self, definition: Definition) -> None:
        self._definition = definition
        run = runtime.current()
        run.sets.add([definition])
        if not run.is_alone:
            with run.surviving_outside():
                run.sets.make_groups(run.members)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ProcessSet) and other._definition == self._definition

    def __hash__(self) -> int:
        return hash(self._definition)

    def __repr__(self) -> str:
        if callable(self._definition):
            return f"ProcessSet.by({getattr(self._definition, '__name__', self._definition)})"
        return f"ProcessSet({list(self._definition)})"


def name_of_part(process_set: ProcessSet, member: Member) -> str | None:
    """What the state that this member shares with its set is called, in every process and run."""
    definition = process_set._definition
    if (label := set_table.label(definition, member)) is None:
        return None
    return f"{process_set}[{label}]" if callable(definition) else repr(process_set)
