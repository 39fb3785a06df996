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
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from reconvene import log
from reconvene.console import say
from reconvene.recovery.checkpoint import catalog, layout, manifest
from reconvene.recovery.checkpoint.catalog import Catalog, Checkpoint
from reconvene.recovery.checkpoint.lease import Owner, Tenure
from reconvene.recovery.checkpoint.manifest import Manifest
from reconvene.recovery.checkpoint.ranks import Ranks
from reconvene.recovery.checkpoint.storage import Storage
from reconvene.recovery.checkpoint.streams import Digest
from reconvene.recovery.errors import CheckpointError
from reconvene.recovery.flat_values import FlatValue

# For clearing up after a failure, which the next save does too.
CLEAN_UP_TIMEOUT = 5.0
FULL = (errno.ENOSPC, errno.EDQUOT)


@dataclass(frozen=True)
class Contents:
    """What one rank has to save of one commit."""

    generation: int
    commit: int
    records: Mapping[tuple[str, str], FlatValue]
    """The values to save, by their part and their name."""
    parts: Collection[str]
    """Those that this rank writes. Of any other, it writes only its shards."""
    continues: str


class Draft(NamedTuple):
    """The directory that a save has claimed."""

    name: str
    final_name: str
    marker: str
    serial: int


class Folder:
    """The checkpoints in a storage, as the run that holds its lease sees them."""

    def __init__(self, storage: Storage, keep: int, owner: Owner, confirm: Callable[[], Tenure]) -> None:
        """`confirm` raises CheckpointError if the lease is no longer this run's."""
        self.storage = storage
        self._keep = keep
        self._owner = owner
        self._confirm = confirm

    def find(self, ranks: Ranks) -> tuple[Checkpoint | None, Catalog]:
        """Returns the latest checkpoint that is whole, and the catalog. The ranks share the reading.

        Damaged ones are set aside, but only once a whole one is found.
        """
        found = ranks.first(lambda: catalog.read(self.storage, self._confirm().discarded))
        for checkpoint in found.candidates():
            problems = ranks.each(
                functools.partial(catalog.damage, self.storage, checkpoint, ranks.rank, ranks.size)
            )
            if not (problem := next(filter(None, problems), None)):
                ranks.first(lambda: self._set_aside(found.damaged))
                return checkpoint, found
            found.checkpoints.remove(checkpoint)
            found.damaged[checkpoint.name] = problem
        if found.damaged:
            listed = "; ".join(f"{name}: {problem}" for name, problem in found.damaged.items())
            raise CheckpointError(
                f"every checkpoint in {self.storage} is damaged ({listed}); move them away to start anew"
            )
        return None, found

    def write(self, contents: Contents, ranks: Ranks) -> Checkpoint:
        """Saves and publishes a checkpoint. If the storage is full, older ones make room."""
        while True:
            try:
                return self._write(contents, ranks)
            except OSError as error:
                if error.errno not in FULL or not ranks.first(lambda: self.make_room(contents.generation)):
                    raise

    def prune(self, latest: Checkpoint) -> None:
        """Removes the checkpoints that `latest` has made surplus, and gives it its commit's plain name."""
        found = catalog.read(self.storage, self._confirm().discarded)
        if latest not in found.checkpoints:
            return
        names = found.names
        for checkpoint in catalog.surplus(found.checkpoints[found.checkpoints.index(latest) :], self._keep):
            self._confirm()
            self._remove(checkpoint.name, latest.era)
            names.remove(checkpoint.name)
        if (plain := _plain_name(latest.commit)) not in names:
            self._move(latest.name, plain, latest.era)

    def _write(self, contents: Contents, ranks: Ranks) -> Checkpoint:
        draft = ranks.first(lambda: self._begin(contents))
        try:
            own = layout.save(self.storage, draft.name, contents.records, contents.parts, ranks.group)
            written = ranks.gather((own, list(contents.parts)))
            files = {file: digest for each, _ in written for file, digest in each.items()}
            parts = sorted(part for _, each in written for part in each)
            return ranks.first(lambda: self._publish(draft, contents, parts, files))
        except OSError:
            if ranks.rank == 0:
                self._give_up(draft)
            raise

    def _begin(self, contents: Contents) -> Draft:
        """Clears unfinished saves away, and claims a directory."""
        tenure = self._confirm()
        era = (tenure.epoch, contents.generation)
        found = catalog.read(self.storage, tenure.discarded)
        for name in [name for name, begun_in in found.drafts.items() if begun_in <= era]:
            self._remove(name, era)
            del found.drafts[name]
        plain = _plain_name(contents.commit)
        names = itertools.chain([plain], (f"{plain}.{number}" for number in itertools.count(1)))
        final_name = next(each for each in names if each not in found.names)
        # Where renaming is cheap, a program that watches the folder never sees half a checkpoint.
        name = f".{plain}.{secrets.randbelow(10**9)}" if self.storage.is_local else final_name
        serials = (each.manifest.serial for each in found.checkpoints if each.commit == contents.commit)
        return Draft(name, final_name, self._mark(name, era), max(serials, default=-1) + 1)

    def _publish(
        self, draft: Draft, contents: Contents, parts: list[str], files: dict[str, Digest]
    ) -> Checkpoint:
        name = draft.name
        described = Manifest(
            format=manifest.FORMAT,
            commit=contents.commit,
            parts=parts,
            files=files,
            epoch=self._confirm().epoch,
            generation=contents.generation,
            serial=draft.serial,
            run=self._owner.run,
            writer=self._owner.description,
            written=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            continues=contents.continues,
        )
        checkpoint = Checkpoint(name, described)
        if problem := catalog.missing_bytes(self.storage, checkpoint):
            raise OSError(errno.EIO, f"{problem} in {name}")
        self.storage.write(f"{name}/{manifest.NAME}", described.encode(), exclusive=True)
        with log.suppress(OSError):  # It is published, with a marker and under any name.
            self.storage.remove(f"{name}/{draft.marker}")
            if name != draft.final_name:
                self._move(name, draft.final_name, checkpoint.era)
                return replace(checkpoint, name=draft.final_name)
        return checkpoint

    def _give_up(self, draft: Draft) -> None:
        """Frees the space of a save that has failed, unless the directory has become another's."""
        storage = replace(self.storage, timeout=min(self.storage.timeout, CLEAN_UP_TIMEOUT))
        with log.suppress(OSError):
            if draft.marker in storage.list(draft.name).sizes:
                _empty(storage, draft.name)

    def make_room(self, generation: int) -> bool:
        """Removes the oldest checkpoint that later ones can stand in for. Returns whether there was one."""
        tenure = self._confirm()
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

    def _move(self, name: str, target: str, era: tuple[int, int]) -> None:
        storage = self.storage
        if storage.is_local:
            storage.call(f"renaming {name}", lambda: os.rename(storage.path(name), storage.path(target)))
            return
        marker = self._mark(target, era)
        for file in sorted(storage.list(name).sizes, key=lambda file: file == manifest.NAME):
            if not catalog.MARKER.fullmatch(file):
                storage.copy(f"{name}/{file}", f"{target}/{file}")
        storage.remove(f"{target}/{marker}")
        self._remove(name, era)

    def _remove(self, name: str, era: tuple[int, int]) -> None:
        path = self.storage.path(name)
        if self.storage.is_local and self.storage.call(f"looking at {name}", lambda: os.path.islink(path)):
            self.storage.remove(name)  # What it points to belongs to another folder.
            return
        try:
            self._mark(name, era)
        except OSError as error:
            if error.errno not in FULL:
                raise
        _empty(self.storage, name)

    def _mark(self, name: str, era: tuple[int, int]) -> str:
        marker = f".unfinished-{era[0]}-{era[1]}-{secrets.token_hex(4)}"
        self.storage.write(f"{name}/{marker}", b"")
        return marker


def _empty(storage: Storage, name: str) -> None:
    """Removes a marked directory: its manifest first, and its markers last."""

    def turn(file: str) -> tuple[bool, bool, bool]:
        return bool(catalog.MARKER.fullmatch(file)), file != manifest.NAME, file != manifest.METADATA

    for file in sorted(storage.list(name).sizes, key=turn):
        storage.remove(f"{name}/{file}")
    storage.remove_directory(name)


def _plain_name(commit: int) -> str:
    return f"commit-{commit:09}"
