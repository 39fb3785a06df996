"""The nodes that are the job, and the few of them that one node deals with."""

from msgspec import Struct

from reconvene.membership.model import Node

# Up to this many members all watch each other. In a larger job each watches a few, and tells what it sees.
LARGEST_SMALL_JOB = 16
WATCHED_IN_A_LARGE_JOB = 4
STANDBYS = 3


class JobMember(Struct, frozen=True, array_like=True, gc=False):
    """A node with its place in the job."""

    node: Node
    address: str
    node_rank: int
    slots: tuple[int, ...] = ()  # Each worker's slot, by local rank. Empty while every slot equals its rank.


class Neighbours(Struct, frozen=True, array_like=True):
    """All that a follower needs of the member list. The coordinator sends it, so the list stays packed."""

    size: int = 0  # How many members there are.
    position: int | None = None  # The node's own in the succession, if it is a member.
    watched: tuple[JobMember, ...] = ()
    standbys: tuple[JobMember, ...] = ()  # In a large job, the first successors that come before this node.

    @property
    def is_small(self) -> bool:
        """Tells whether the job is so small that all its members may call each other at once."""
        return self.size <= LARGEST_SMALL_JOB


class MemberList(Struct, frozen=True):
    """Lists the job's members, with what later nodes are checked against before they may join."""

    members: tuple[JobMember, ...] = ()  # In the order of succession: the first reachable one coordinates.
    commands: tuple[str, ...] = ()  # What the job's nodes have run, which tells a latecomer from another job.
    shares_home: bool | None = None  # Whether the run's nodes had one home key when they first were several.

    def by_rank(self) -> list[JobMember]:
        """Returns the members in the order of their node ranks."""
        return sorted(self.members, key=lambda member: member.node_rank)

    def includes(self, node_id: str) -> bool:
        """Tells whether the node with this id is a member."""
        return any(member.node.id == node_id for member in self.members)

    def neighbours(self, position: int | None) -> Neighbours:
        """Returns those of the node at this position in the succession, or with None those of a spare."""
        members, size = self.members, len(self.members)
        if position is None:
            return Neighbours(size)
        is_small = Neighbours(size).is_small
        count = size - 1 if is_small else min(WATCHED_IN_A_LARGE_JOB, size - 1)
        # So the coordinator is watched by its first successors, which are also the first to connect.
        watched = tuple(members[position - step] for step in range(1, count + 1))
        return Neighbours(
            size, position, watched, () if is_small else members[1 : min(position, STANDBYS + 1)]
        )


def in_succession(members: list[JobMember], first: str) -> tuple[JobMember, ...]:
    """Returns the members in their order of succession, which begins with the node of this id."""
    # Ids are random, so the loss of a rack does not take all the first successors.
    return tuple(sorted(members, key=lambda member: (member.node.id != first, member.node.id)))
