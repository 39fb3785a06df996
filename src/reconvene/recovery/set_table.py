"""The job's process sets, in the order in which their groups are made."""

from collections.abc import Callable, Hashable, Iterable, Sequence

import torch.distributed as dist

from reconvene.recovery.members import Member

Rule = Callable[[Member], Hashable]
# Slots, or a rule. Equal definitions are the same set.
Definition = tuple[int, ...] | Rule


def label(definition: Definition, member: Member) -> Hashable:
    """Members with one label share a group. None is in no group."""
    return definition(member) if callable(definition) else ("" if member.slot in definition else None)


def ranks_by_label(definition: Definition, members: Sequence[Member]) -> dict[Hashable, list[int]]:
    found: dict[Hashable, list[int]] = {}
    for member in members:
        if (name := label(definition, member)) is not None:
            found.setdefault(name, []).append(member.rank)
    return found


class SetTable:
    def __init__(self) -> None:
        self.definitions: list[Definition] = []
        self._groups: dict[Definition, dist.ProcessGroup | None] = {}

    def group_of(self, definition: Definition) -> dist.ProcessGroup | None:
        return self._groups.get(definition)

    def add(self, definitions: Iterable[Definition]) -> None:
        self.definitions += [each for each in definitions if each not in self.definitions]

    def remove(self, definition: Definition) -> None:
        self.definitions.remove(definition)
        if group := self._groups.pop(definition, None):
            dist.destroy_process_group(group)

    def make_groups(self, members: Sequence[Member]) -> None:
        """Those that are missing. Every rank must do so at the same point."""
        for definition in self.definitions:
            if definition not in self._groups:
                ours = None
                for ranks in ranks_by_label(definition, members).values():
                    group = dist.new_group(ranks)
                    ours = group if dist.get_rank() in ranks else ours
                self._groups[definition] = ours

    def forget_groups(self) -> None:
        self._groups.clear()
