"""Chooses the commit to go on from, among all that the nodes hold. It is pure."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from reconvene.constants import SHARED
from reconvene.recovery.memory.headers import Header, Version

if TYPE_CHECKING:  # It needs torch, which the simulator does without.
    from reconvene.recovery.memory.files import Record

# Repeating dropout's draws exactly is worth going back so far, and no further.
MOST_COMMITS_FOR_RANDOMNESS = 1000


class Holding(NamedTuple):
    """Says that a node has one worker's values at one commit, as its own or as a mirror."""

    node: str
    header: Header
    is_mirror: bool
    parts: tuple[str, ...]


class Seat(NamedTuple):
    """Gives the slot, the node and the parts of the state of one rank in the new generation."""

    slot: int
    node: str
    parts: tuple[str, ...]


def holding(node: str, record: "Record") -> Holding:
    """Describes a record for other nodes."""
    return Holding(node, record.header, record.file.is_mirror, record.index.parts)


@dataclass
class HeldCommit:
    """Lists where in the job's memory each worker's values of one commit are."""

    version: Version
    world_size: int
    holdings: list[Holding] = field(default_factory=list)

    @property
    def is_whole(self) -> bool:
        """Tells whether every rank's record is somewhere."""
        return len({each.header.rank for each in self.holdings}) == self.world_size

    @property
    def is_mirrored(self) -> bool:
        """Tells whether every rank's record is both on its node and on another."""
        return len({(each.header.rank, each.is_mirror) for each in self.holdings}) == 2 * self.world_size

    @property
    def is_per_rank(self) -> bool:
        """Tells whether no rank's record can stand in for another's."""
        return any(each.header.is_per_rank for each in self.holdings)

    @property
    def is_sliced(self) -> bool:
        """Tells whether some values are kept once a node."""
        return any(each.header.slices for each in self.holdings)

    def includes(self, record: "Record") -> bool:
        """Tells whether a record is of this commit. One that an earlier run has left may have its version."""
        return (record.header.version, record.header.run) == (self.version, self.holdings[0].header.run)

    def nodes_with_all_slices(self) -> set[str]:
        """Returns the nodes that have the replicated values whole, unless those have proved to differ."""
        if len({each.header.sample for each in self.holdings}) > 1:
            return set()
        counts: dict[tuple[str, int], int] = {}
        for each in self.holdings:
            if not each.is_mirror:
                place = each.node, each.header.slices
                counts[place] = counts.get(place, 0) + 1
        return {node for (node, slices), count in counts.items() if count >= slices}

    def has(self, part: str) -> bool:
        """Tells whether some rank's values of this part can be put together."""
        if part == SHARED and self.is_sliced:
            return bool(self.nodes_with_all_slices())
        return any(part in each.parts for each in self.holdings)


def by_version(holdings: Iterable[Holding]) -> list[HeldCommit]:
    """Returns the commits that these records belong to, the latest first. An evicted node's come last."""
    commits: dict[Version, HeldCommit] = {}
    for each in holdings:
        version = each.header.version
        commits.setdefault(version, HeldCommit(version, each.header.world_size)).holdings.append(each)
    return sorted(commits.values(), key=lambda commit: commit.version, reverse=True)


def choose(
    commits: Sequence[HeldCommit], parts: Iterable[str], world_size: int, *, is_per_rank: bool = False
) -> dict[str, HeldCommit]:
    """Returns the commit for each part that memory can give.

    That is the latest whole one, if it costs at most one step, or if the result would otherwise depend on the
    failure. Else it is the latest that anyone has, and that rank's values stand in for the missing ones.
    """
    usable = [commit for commit in commits if commit.has(SHARED)]
    if not usable:
        return {}
    latest, whole = usable[0], next((commit for commit in usable if commit.is_whole), None)
    if not (is_per_rank or any(commit.is_per_rank for commit in commits)):
        is_random = any(each.header.uses_randomness for each in latest.holdings)
        most = MOST_COMMITS_FOR_RANDOMNESS if is_random and whole and whole.world_size == world_size else 1
        if not (whole and 0 <= latest.version.commit - whole.version.commit <= most):
            return _latest_of_each(commits, parts)
    return {part: whole for part in parts if whole and whole.has(part)}


def _latest_of_each(commits: Sequence[HeldCommit], parts: Iterable[str]) -> dict[str, HeldCommit]:
    """Returns each part's latest commit, or the one before if that is what all parts have."""
    held = {part: found for part in parts if (found := [commit for commit in commits if commit.has(part)])}
    highest = max(found[0].version.commit for found in held.values())
    for commit in held[SHARED]:
        if commit.version.commit >= highest - 1 and all(commit in found for found in held.values()):
            return dict.fromkeys(held, commit)
    return {part: found[0] for part, found in held.items()}


def is_in_place(chosen: Mapping[str, HeldCommit], seats: Sequence[Seat]) -> bool:
    """Tells whether all ranks are where they were at the chosen commit, and have all of it on their nodes."""
    commit = chosen[SHARED]
    were = {
        each.header.rank: Seat(each.header.slot, each.node, each.parts)
        for each in commit.holdings
        if not each.is_mirror
    }
    is_one_commit = all(each is commit for each in chosen.values())
    return is_one_commit and commit.world_size == len(seats) and were == dict(enumerate(seats))


def to_keep(commits: Sequence[HeldCommit], chosen: HeldCommit) -> Version:
    """Returns the commit to keep until the new generation has mirrored one: the last mirrored, if any is."""
    mirrored = (each.version for each in commits if each.is_mirrored and each.version <= chosen.version)
    return next(mirrored, chosen.version)


def ranks_on(node: str, commits: Sequence[HeldCommit], version: Version | None) -> tuple[int, ...]:
    """Returns the ranks whose records of one commit are on a node."""
    holdings = (each for commit in commits if commit.version == version for each in commit.holdings)
    return tuple(sorted({each.header.rank for each in holdings if each.node == node}))


def heirs(stored: Iterable[int], present: Sequence[int], *, is_same_size: bool) -> dict[int, int]:
    """Returns the stored slot that each present slot goes on from: itself, or at one size a vacated one."""
    vacated = sorted(set(stored).difference(present))
    found = {slot: slot for slot in set(stored).intersection(present)}
    new = [slot for slot in present if slot not in found]
    return found | dict(zip(new, vacated, strict=False)) if is_same_size else found
