"""Keeps the definitions of the job's process sets, and their groups in this generation."""

import datetime
from collections.abc import Callable, Hashable, Iterable, Sequence

import torch.distributed as dist

from reconvene.recovery.members import Member

Rule = Callable[[Member], Hashable]
# A set is defined by its slots or by a rule. Equal definitions are the same set.
Definition = tuple[int, ...] | Rule


def label(definition: Definition, member: Member) -> Hashable:
    """Returns a member's label in a set, or None if it is not in it. Members with one label share a group."""
    if callable(definition):
        return definition(member)
    return "" if member.slot in definition else None


def ranks_by_label(definition: Definition, members: Sequence[Member]) -> dict[Hashable, list[int]]:
    """Returns the ranks in each of the groups that a definition gives."""
    found: dict[Hashable, list[int]] = {}
    for member in members:
        if (name := label(definition, member)) is not None:
            found.setdefault(name, []).append(member.rank)
    return found


class SetTable:
    """The job's process sets, in the order in which every rank makes their groups."""

    def __init__(self) -> None:
        self.definitions: list[Definition] = []
        self.groups: dict[Definition, dist.ProcessGroup | None] = {}  # None where this rank is no member.

    def add(self, definitions: Iterable[Definition]) -> None:
        """Appends the definitions that are new."""
        self.definitions += [each for each in definitions if each not in self.definitions]

    def remove(self, definition: Definition) -> None:
        """Removes a set, and destroys its group."""
        self.definitions.remove(definition)
        if group := self.groups.pop(definition, None):
            dist.destroy_process_group(group)

    def make_groups(self, members: Sequence[Member], timeout: datetime.timedelta | None) -> None:
        """Makes the groups that are missing. Every rank must call it at the same point."""
        for definition in self.definitions:
            if definition not in self.groups:
                ours = None
                for ranks in ranks_by_label(definition, members).values():
                    group = dist.new_group(ranks, timeout)
                    ours = group if dist.get_rank() in ranks else ours
                self.groups[definition] = ours
