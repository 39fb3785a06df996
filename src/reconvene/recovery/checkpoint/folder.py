"""Changes a folder of checkpoints, so that a kill or an error at any step leaves the latest one whole.

A directory gets a marker before anything else is written to it or removed from it, and its manifest is the
last file to come and the first to go. So a directory with a manifest is a checkpoint, one with only a marker
can be cleared away, and one with neither has been damaged.
"""

import datetime
import errno
import functools
import itertools
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec

from reconvene import log
from reconvene._compat.torch.checkpoint import METADATA
from reconvene.console import say
from reconvene.recovery.checkpoint import catalog, planning, shares
from reconvene.recovery.checkpoint.catalog import MANIFEST, Catalog, Checkpoint, Era, Manifest
from reconvene.recovery.checkpoint.lease import Owner, Tenure
from reconvene.recovery.checkpoint.planning import Plan, RankSummary, RankValues, WriteTask
from reconvene.recovery.checkpoint.ranks import Ranks, Team
from reconvene.recovery.checkpoint.shares import Share
from reconvene.recovery.checkpoint.storage import FULL, Storage
from reconvene.recovery.checkpoint.streams import Digest
from reconvene.recovery.errors import CheckpointError
from reconvene.recovery.sharing import Key

logger = log.get_logger(__name__)

CLEAN_UP_TIMEOUT = 5.0  # It is for clearing up after a failure, which the next save does too.


class SaveContents(NamedTuple):
    """What one process has to save of one commit."""

    generation: int
    commit: int
    world_size: int
    ranks: Sequence[RankValues]
    continues: str
    on_checked: Callable[[set[Key]], None] = lambda _: None  # It hears which values differ by rank.
    on_written: Callable[[], None] = lambda: None  # It raises OSError if the values have changed meanwhile.


class Diverged(Exception):
    """A value has turned out to differ by rank, and some rank's is not at hand. Nothing has been written."""


class Unfinished(NamedTuple):
    """The directory that a save has marked as its own, and has not published yet."""

    name: str
    final_name: str
    marker: str
    serial: int


@dataclass
class Folder:
    """The checkpoints in a storage, as the run that holds its lease sees them."""

    storage: Storage
    keep: int
    owner: Owner
    confirm_lease: Callable[[], Tenure]  # It raises CheckpointError if the lease is no longer this run's.

    def find(self, ranks: Ranks) -> tuple[Checkpoint | None, Catalog]:
        """Returns the latest checkpoint that is whole, and the catalog. The ranks share the reading.

        Damaged ones are set aside, but only once a whole one is found.
        """
        found = ranks.first(lambda: catalog.read(self.storage, self.confirm_lease().discarded))
        for checkpoint in found.candidates():
            check = functools.partial(catalog.damage, self.storage, checkpoint, ranks.rank, ranks.size)
            if not (problem := next(filter(None, ranks.each(check)), None)):
                ranks.first(lambda: self._set_aside(found.damaged))
                return checkpoint, found
            found.checkpoints.remove(checkpoint)
            found.damaged[checkpoint.name] = problem
        if found.damaged:
            listed = "; ".join(f"{name}: {problem}" for name, problem in found.damaged.items())
            raise CheckpointError(
                f"every checkpoint in {self.storage} is damaged ({listed}); move them away to start over"
            )
        return None, found

    def write(self, contents: SaveContents, team: Team) -> Checkpoint:
        """Saves and publishes a checkpoint. If the storage is full, older ones make room."""
        while True:
            try:
                return self._write(contents, team)
            except OSError as error:
                if error.errno not in FULL or not team.first(lambda: self.make_room(contents.generation)):
                    raise
                log.swallowed(error)

    def prune(self, latest: Checkpoint) -> None:
        """Removes the checkpoints that `latest` makes needless, and gives it its commit's plain name."""
        found = catalog.read(self.storage, self.confirm_lease().discarded)
        if latest not in found.checkpoints:
            return
        names = found.names
        for checkpoint in catalog.surplus(found.checkpoints[found.checkpoints.index(latest) :], self.keep):
            self.confirm_lease()
            self._remove(checkpoint.name, latest.era)
            names.remove(checkpoint.name)
        if (plain := _plain_name(latest.commit)) not in names:
            self._move(latest.name, plain, latest.era)

    def _write(self, contents: SaveContents, team: Team) -> Checkpoint:
        begun: list[tuple[Plan, Unfinished]] = []  # Only the team's first member has them.

        def assign(summaries: list[list[RankSummary]]) -> list[tuple[str, set[Key], list[WriteTask]]]:
            plan = Plan([summary for each in summaries for summary in each], contents.world_size)
            if plan.is_possible:
                begun.append((plan, self._begin(contents)))
            name = begun[0][1].name if begun else ""
            return [
                (name, plan.unequal, [plan.tasks[summary.rank] for summary in each]) for each in summaries
            ]

        def write() -> list[Share]:
            written = shares.write_all(self.storage, directory, contents.ranks, tasks)
            contents.on_written()
            return written

        def publish(written: list[list[Share]]) -> list[Checkpoint]:
            plan, target = begun[0]
            files = shares.finish(self.storage, target.name, plan, itertools.chain(*written))
            return [self._publish(target, contents, list(plan.outlines), files)] * team.size

        directory, unequal, tasks = team.consult(
            lambda: list(map(planning.summarize, contents.ranks)), assign
        )
        contents.on_checked(unequal)
        if not directory:
            raise Diverged("a value differs by rank, and not every rank's is at hand")
        try:
            return team.consult(write, publish)
        except OSError:
            if begun:
                self._give_up(begun[0][1])
            raise

    def _begin(self, contents: SaveContents) -> Unfinished:
        """Clears unfinished saves away, and marks a directory for this one."""
        tenure = self.confirm_lease()
        era = (tenure.epoch, contents.generation)
        found = catalog.read(self.storage, tenure.discarded)
        for name in [name for name, begun_in in found.unfinished.items() if begun_in <= era]:
            self._remove(name, era)
            del found.unfinished[name]
        for name in found.empty:
            self.storage.remove_directory(name)
        plain = _plain_name(contents.commit)
        names = itertools.chain([plain], (f"{plain}.{number}" for number in itertools.count(1)))
        final_name = next(each for each in names if each not in found.names)
        # Where renaming is cheap, a program that watches the folder never sees half a checkpoint.
        name = f".{plain}.{secrets.randbelow(10**9)}" if self.storage.is_local else final_name
        serials = (each.manifest.serial for each in found.checkpoints if each.commit == contents.commit)
        return Unfinished(name, final_name, self._mark(name, era), max(serials, default=-1) + 1)

    def _publish(
        self, target: Unfinished, contents: SaveContents, parts: list[str], files: dict[str, Digest]
    ) -> Checkpoint:
        name = target.name
        manifest = Manifest(
            format=catalog.FORMAT,
            commit=contents.commit,
            parts=parts,
            files=files,
            epoch=self.confirm_lease().epoch,
            generation=contents.generation,
            serial=target.serial,
            run=self.owner.run,
            writer=self.owner.description,
            written=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            continues=contents.continues,
        )
        checkpoint = Checkpoint(name, manifest)
        if problem := catalog.missing_bytes(self.storage, checkpoint):
            raise OSError(errno.EIO, f"{problem} in {name}")
        data = msgspec.json.format(msgspec.json.encode(manifest), indent=1)
        self.storage.write(f"{name}/{MANIFEST}", data, exclusive=True)
        with log.suppress(OSError):  # It is published, even with its marker or under another name.
            self.storage.remove(f"{name}/{target.marker}")
            if name != target.final_name:
                self._move(name, target.final_name, checkpoint.era)
                return replace(checkpoint, name=target.final_name)
        return checkpoint

    def _give_up(self, target: Unfinished) -> None:
        """Frees the space of a save that has failed, unless the directory has become another's."""
        storage = replace(self.storage, timeout=min(self.storage.timeout, CLEAN_UP_TIMEOUT))
        with log.suppress(OSError):
            if target.marker in storage.list(target.name).sizes:
                _empty(storage, target.name)

    def make_room(self, generation: int) -> bool:
        """Removes the oldest checkpoint that later ones can stand in for. Returns whether there was one."""
        tenure = self.confirm_lease()
        era = (tenure.epoch, generation)
        ours = [each for each in catalog.read(self.storage, tenure.discarded).checkpoints if each.era <= era]
        oldest = catalog.most_expendable(ours)
        if oldest is None or catalog.damage(self.storage, ours[0]):
            return False
        say(f"{self.storage} is full, so {oldest.name} makes room")
        self._remove(oldest.name, era)
        return True

    def _set_aside(self, damaged: Mapping[str, str]) -> None:
        for name, problem in damaged.items():
            aside = f"{name}.damaged-{secrets.token_hex(2)}"
            say(f"the checkpoint {self.storage}/{name} is damaged ({problem}); it is now {aside}")
            self._move(name, aside, (0, 0))

    def _move(self, name: str, target: str, era: Era) -> None:
        storage = self.storage
        if storage.is_local:
            storage.call(f"renaming {name}", lambda: os.rename(storage.path(name), storage.path(target)))
            return
        marker = self._mark(target, era)
        for file in sorted(storage.list(name).sizes, key=lambda file: file == MANIFEST):
            if not catalog.MARKER.fullmatch(file):
                storage.copy(f"{name}/{file}", f"{target}/{file}")
        storage.remove(f"{target}/{marker}")
        self._remove(name, era)

    def _remove(self, name: str, era: Era) -> None:
        logger.info("removing %s/%s", self.storage, name)
        path = self.storage.path(name)
        if self.storage.is_local and self.storage.call(f"looking at {name}", lambda: os.path.islink(path)):
            self.storage.remove(name)  # What it points to belongs to another folder.
            return
        try:
            self._mark(name, era)
        except OSError as error:
            if error.errno not in FULL:
                raise
            log.swallowed(error)
        _empty(self.storage, name)

    def _mark(self, name: str, era: Era) -> str:
        marker = f".unfinished-{era[0]}-{era[1]}-{secrets.token_hex(4)}"
        self.storage.write(f"{name}/{marker}", b"")
        return marker


def _empty(storage: Storage, name: str) -> None:
    """Removes a marked directory: its manifest first, and its markers last."""

    def order(file: str) -> tuple[bool, bool, bool]:
        return bool(catalog.MARKER.fullmatch(file)), file != MANIFEST, file != METADATA

    for file in sorted(storage.list(name).sizes, key=order):
        storage.remove(f"{name}/{file}")
    storage.remove_directory(name)


def _plain_name(commit: int) -> str:
    return f"commit-{commit:09}"
