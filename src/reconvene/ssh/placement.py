"""Which agents to start and to retire, so that those that run match the hosts that are listed."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from reconvene.ssh.hosts import Hosts
from reconvene.ssh.protocol import Progress


class Post(Protocol):
    host: str
    slots: int | None
    first_local_rank: int
    progress: Progress
    is_retiring: bool


class Opening(NamedTuple):
    host: str
    slots: int | None
    first_local_rank: int


@dataclass(frozen=True)
class Limits:
    least_nodes: int = 1
    least_slots: int = 0
    first_slots: int = 0
    most_slots: int | None = None

    def are_met_by(self, slots: Collection[int | None], *, at_first: bool = False) -> bool:
        needed = max(self.least_slots, self.first_slots * at_first)
        return len(slots) >= self.least_nodes and sum(each or 0 for each in slots) >= needed


def openings(listed: Hosts, posts: Sequence[Post], limits: Limits, resting: Collection[str]) -> list[Opening]:
    """A host whose slots have grown gets one more agent, so that no worker is disturbed."""
    unwanted = list(_unwanted(listed, posts))
    # One that the job cannot spare yet has its heirs started beside it, if they will be enough.
    has_heirs = limits.are_met_by(listed.values())
    replaced = [post for post, can_go in to_retire(listed, posts, limits) if has_heirs and not can_go]
    room = limits.most_slots
    room = None if room is None else room - _slots(post for post in posts if post not in replaced)
    found = []
    for host, slots in listed.items():
        there = [post for post in posts if post.host == host and post not in replaced]
        if host in resting or any(post in unwanted for post in there) or (there and slots is None):
            continue
        if slots is None:
            found.append(Opening(host, None, 0))
            continue
        first, count = _lowest_gap(there, slots)
        if (count := count if room is None else min(count, room)) > 0:
            found.append(Opening(host, count, first))
            room = None if room is None else room - count
    return found


def to_retire(listed: Hosts, posts: Sequence[Post], limits: Limits) -> Iterator[tuple[Post, bool]]:
    """Each that is no longer wanted, and whether the job can spare it yet."""
    staying = [post for post in posts if not post.is_retiring]
    for post in [post for post in _unwanted(listed, posts) if not post.is_retiring]:
        others = [each for each in staying if each is not post and each.progress >= Progress.JOINED]
        has_heir = any(each.progress >= post.progress for each in others)
        can_go = post.progress < Progress.JOINED or (
            has_heir and limits.are_met_by([o.slots for o in others])
        )
        if can_go:
            staying.remove(post)
        yield post, can_go


def _unwanted(listed: Hosts, posts: Sequence[Post]) -> Iterator[Post]:
    for post in posts:
        slots = listed.get(post.host, 0)
        if post.is_retiring or (slots is not None and post.first_local_rank + (post.slots or 1) > slots):
            yield post


def _slots(posts: Iterable[Post]) -> int:
    return sum(post.slots or 0 for post in posts)


def _lowest_gap(there: Sequence[Post], slots: int) -> tuple[int, int]:
    """The first local rank that no agent has, and how many follow it."""
    first = 0
    for post in sorted(there, key=lambda post: post.first_local_rank):
        if post.first_local_rank > first:
            return first, post.first_local_rank - first
        first += post.slots or slots
    return first, slots - first
