"""Saves the last commit that the nodes' memory holds, with no collective and with no worker's help.

Every node that ends runs this. The savers settle on one commit, each writes the records that it has, mirrors
stand in for a node that is lost, and they publish one ordinary checkpoint.
"""

import errno
import functools
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from reconvene import log
from reconvene.console import say
from reconvene.recovery.checkpoint import catalog, ownership
from reconvene.recovery.checkpoint.catalog import Checkpoint
from reconvene.recovery.checkpoint.folder import Diverged, Folder, SaveContents
from reconvene.recovery.checkpoint.lease import LeaseFiles, LeaseLost, Owner, Tenure
from reconvene.recovery.checkpoint.meeting import Meeting
from reconvene.recovery.checkpoint.planning import RankValues
from reconvene.recovery.checkpoint.storage import FULL, Storage, pauses
from reconvene.recovery.checkpoint.writer import Reporter
from reconvene.recovery.memory import choice, files
from reconvene.recovery.memory.choice import HeldCommit, Holding
from reconvene.recovery.memory.commits import run_number
from reconvene.recovery.memory.files import NodeFiles, Record
from reconvene.recovery.memory.headers import Version
from reconvene.recovery.sharing import SHARED
from reconvene.text import rank_list


class Waits(NamedTuple):
    """The seconds after the last offer for which the savers wait for those that they have not heard from."""

    grace: float = 3.0  # If they could save without those.
    patience: float = 30.0


class Destination(NamedTuple):
    """What a saver has to know of a run's folder, apart from how to reach it."""

    keep: int
    owner: Owner
    tenure: Tenure
    oldest: Version  # Earlier records are another State's.


class _Assignment(NamedTuple):
    """One saver's share in one checkpoint."""

    version: Version
    world_size: int
    parts: list[str]
    ranks: list[int]
    continues: str


@dataclass
class LastCommit:
    """One saver. It reports what goes wrong, and raises nothing, as the job has its own cause of ending."""

    storage: Storage
    destination: Destination
    node: NodeFiles
    reporter: Reporter
    occasion: str
    only_helps: bool = False  # Whether it saves only if another node wants to, as the job may go on.
    waits: Waits = Waits()  # noqa: RUF009

    def __post_init__(self) -> None:
        self._is_per_rank = False

    def save(self) -> None:
        """Saves unless the folder has as late a commit, and tries again for the storage's timeout."""
        give_up, failure = time.monotonic() + self.storage.timeout, "cannot save the last commit"
        try:
            for pause in pauses():
                if not (records := self.records()):
                    return None
                newest = max(record.header.version for record in records)
                failure = f"cannot save commit {newest.commit} in {self.storage}"
                try:
                    return self._try(records, newest, give_up)
                except OSError as error:
                    if time.monotonic() + pause >= give_up:
                        raise
                    plan = f"trying again for up to {self.storage.timeout:g} s"
                    self.reporter.trouble(f"{failure}: {error.strerror}; {plan}", ("last", error.errno))
                time.sleep(pause)
        except Exception as error:
            reason = getattr(error, "strerror", None) or error
            reason = (
                f"the directory has been taken over by {error}" if isinstance(error, LeaseLost) else reason
            )
            self.reporter.trouble(f"{failure}: {reason}; it is lost", "lost")

    def release(self) -> None:
        """Lets the next run have the folder at once. If this fails, the lease runs out by itself."""
        storage = replace(self.storage, timeout=min(self.storage.timeout, ownership.RELEASE_TIMEOUT))
        lease = LeaseFiles(storage, ownership.DIRECTORY, self.destination.owner)
        with log.suppress(OSError, LeaseLost):
            lease.renew(self.destination.tenure, release=True)

    def records(self) -> list[Record]:
        """Returns this node's records of the State."""
        run, oldest = run_number(self.destination.owner.run), self.destination.oldest
        return [
            each for each in self.node.records() if each.header.run == run and each.header.version >= oldest
        ]

    def _try(self, records: list[Record], newest: Version, give_up: float) -> None:
        def on_slow(text: str) -> None:
            self.reporter.trouble(f"saving the last commit is held up: {text}", "slow")

        storage = replace(self.storage, timeout=max(1, round(give_up - time.monotonic())), on_trouble=on_slow)
        lease, tenure = (
            LeaseFiles(storage, ownership.DIRECTORY, self.destination.owner),
            self.destination.tenure,
        )
        folder = Folder(
            storage, self.destination.keep, lease.owner, lambda: lease.confirm(tenure, reclaim=False).tenure
        )
        if not _lacks(folder, newest)[0]:
            return
        meeting = Meeting(storage, folder.confirm_lease().epoch, lease.owner, give_up)
        offer = [choice.holding(self.node.id, record) for record in records]
        try:
            with meeting.offering(offer, functools.partial(lease.renew, tenure), only_helps=self.only_helps):
                if (offers := self._meet(meeting, folder, newest)) is not None:
                    self._save_together(meeting, folder, offers, records)
        except OSError as error:
            if error.errno in FULL and meeting.rank == 0:  # Even the savers' own files need room.
                folder.make_room(newest.generation)
            raise

    def _meet(self, meeting: Meeting, folder: Folder, newest: Version) -> list[list[Holding]] | None:
        """Forms a team. Returns the offers on its first member, or None if this saver is not needed."""
        began = time.monotonic()
        while not meeting.is_invited():
            if self.only_helps:
                if time.monotonic() > began + self.waits.grace + (
                    self.waits.patience if meeting.has_leader() else 0
                ):
                    return None
            elif meeting.takes_turn():
                if not _lacks(folder, newest)[0]:  # The saver before has seen to it.
                    return None
                offers = self._gather_offers(meeting, folder)
                meeting.invite(offers)
                return list(offers.values())
            meeting.pause()
        return []

    def _gather_offers(self, meeting: Meeting, folder: Folder) -> dict[str, list[Holding]]:
        known: set[str] = set()
        until = 0.0
        while True:
            offers = meeting.offers()
            if not known.issuperset(offers):
                known |= offers.keys()
                commits = _commits(offers.values())
                newest = commits[0]
                heard = {
                    each.header.rank
                    for commit in commits
                    for each in commit.holdings
                    if commit.version.generation == newest.version.generation and not each.is_mirror
                }
                if len(heard) == newest.world_size:
                    return offers
                could_save = self._choose(commits) or not _lacks(folder, _before(newest.version))[0]
                until = time.monotonic() + (self.waits.grace if could_save else self.waits.patience)
            if time.monotonic() > until:
                return offers
            meeting.pause()

    def _choose(self, commits: Sequence[HeldCommit]) -> dict[str, HeldCommit]:
        parts = {part for commit in commits for each in commit.holdings for part in each.parts}
        return choice.choose(commits, sorted(parts), commits[0].world_size, is_per_rank=self._is_per_rank)

    def _save_together(
        self, meeting: Meeting, folder: Folder, offers: list[list[Holding]], records: list[Record]
    ) -> None:
        try:
            for assignment in meeting.consult(lambda: None, lambda _: self._assign(folder, offers)):
                self._write(meeting, folder, assignment, records)
        except Diverged:
            if self._is_per_rank:
                raise
            self._is_per_rank = True  # The records have shown what no check had yet.
            self._save_together(meeting, folder, offers, records)

    def _assign(self, folder: Folder, offers: list[list[Holding]]) -> list[list[_Assignment]]:
        """Returns each saver's shares. Process sets with no commit in common take several checkpoints."""
        commits = _commits(offers)
        chosen, newest = self._choose(commits), commits[0]
        if not chosen and _lacks(folder, _before(newest.version))[0]:
            missing = set(range(newest.world_size)) - {each.header.rank for each in newest.holdings}
            cause = (
                f"that of {rank_list(sorted(missing))} is missing"
                if missing
                else "their models have diverged"
            )
            text = f"no commit of all ranks is within reach, as {cause}; it is lost"
            self.reporter.trouble(
                f"cannot save commit {newest.version.commit} in {folder.storage}: {text}", "lost"
            )
        assignments: list[list[_Assignment]] = [[] for _ in offers]
        for commit in reversed(commits):
            parts, version = [part for part, its in chosen.items() if its is commit], commit.version
            is_lacking, latest = _lacks(folder, version) if parts else (False, None)
            if is_lacking:
                what = (
                    f"commit {version.commit}"
                    if SHARED in parts
                    else f"{', '.join(parts)} of commit {version.commit}"
                )
                say(f"saving {what} in {folder.storage}, {self.occasion}")
                writers, continues = (
                    _writers(offers, version, parts),
                    latest.manifest.identity if latest else "",
                )
                for number, own in enumerate(assignments):
                    ranks = sorted(rank for rank, writer in writers.items() if writer == number)
                    own.append(_Assignment(version, commit.world_size, parts, ranks, continues))
        return assignments

    def _write(
        self, meeting: Meeting, folder: Folder, assignment: _Assignment, records: list[Record]
    ) -> None:
        version = assignment.version
        held = [record for record in records if record.header.version == version]
        by_rank = {record.header.rank: record for record in reversed(held)}  # Own ones come first.
        slices = [record for record in held if not record.file.is_mirror]
        slices = slices if slices and len(slices) >= slices[0].header.slices else []
        used = [by_rank[rank] for rank in assignment.ranks]

        def check_intact() -> None:
            if not all(record.is_intact for record in (*used, *slices)):
                raise OSError(errno.EAGAIN, "a worker has gone on committing")

        ranks = [_values_of(record, assignment.parts, slices) for record in used]
        contents = SaveContents(
            version.generation, version.commit, assignment.world_size, ranks, assignment.continues
        )
        checkpoint = folder.write(contents._replace(on_written=check_intact), meeting)
        if SHARED in assignment.parts:
            self.reporter.saved(checkpoint)
        if meeting.rank == 0 and SHARED in assignment.parts:
            with log.suppress(OSError):  # The commit is safe, and the next run prunes.
                folder.prune(checkpoint)


def _lacks(folder: Folder, version: Version) -> tuple[bool, Checkpoint | None]:
    """Tells whether a commit is later than the folder's latest checkpoint, and returns that too."""
    tenure = folder.confirm_lease()
    latest = next(iter(catalog.read(folder.storage, tenure.discarded).candidates()), None)
    if latest is None:
        return version.commit > 0, None
    return latest.era <= (tenure.epoch, version.generation) and latest.commit < version.commit, latest


def _commits(offers: Iterable[Sequence[Holding]]) -> list[HeldCommit]:
    """Returns the commits in some offers, the latest first. Workers that save offer their node's alike."""
    return choice.by_version(dict.fromkeys(each for offer in offers for each in offer))


def _before(version: Version) -> Version:
    """Returns the commit before, which is as far as all ranks need have come."""
    return version._replace(commit=version.commit - 1)


def _writers(
    offers: Sequence[Sequence[Holding]], version: Version, parts: Sequence[str]
) -> Mapping[int, int]:
    """Returns the number of the saver that writes each rank's record: its node's, or else its mirror's."""
    writers: dict[int, int] = {}
    for is_mirror in (False, True):
        for number, offer in enumerate(offers):
            for each in offer:
                if (each.header.version, each.is_mirror) == (version, is_mirror) and {*parts} & {*each.parts}:
                    writers.setdefault(each.header.rank, number)
    return writers


def _values_of(record: Record, parts: Sequence[str], slices: Sequence[Record]) -> RankValues:
    """Returns views of a record's values. Those that its node keeps once are whole only with all `slices`."""
    layouts = {key: layout for key, layout in record.layouts.items() if key[0] in parts}
    sliced = [key for key, layout in layouts.items() if layout.is_sliced]
    return RankValues(
        record.header.rank,
        tuple(part for part in record.index.parts if part in parts),
        files.assemble(record, list(layouts), slices),
        {key: layout.sharing for key, layout in layouts.items()},
        dict.fromkeys(sliced, record.header.sample),
        () if slices else sliced,
        record.index.differing,
        record.index.first_digests,
    )
