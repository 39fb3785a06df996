"""Lists the checkpoints in a folder, and tells which is the latest, which are damaged, and which can go.

Checkpoints are ranked by the lease's epoch and the run's generation before their commit. Each run and each
generation starts from the highest-ranked one, so that order follows the line that training really took.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import msgspec

from reconvene import log
from reconvene._compat.torch.checkpoint import METADATA
from reconvene.recovery.checkpoint.storage import Storage
from reconvene.recovery.checkpoint.streams import Digest, digest_of
from reconvene.recovery.errors import CheckpointError
from reconvene.recovery.sharing import SHARED

FORMAT = 3
MANIFEST = "reconvene.json"
# A number is added while another directory has the plain name. A kill can leave a checkpoint under its hidden
# name, or in format 1 with ".replaced".
DIRECTORY = re.compile(r"\.?commit-([0-9]+)(\.[0-9]+|\.replaced)?")
MARKER = re.compile(r"\.unfinished-([0-9]+)-([0-9]+)-\w+")

Era = tuple[int, int]  # The epoch of the folder's lease, and the generation of the run that held it.


class _Version(msgspec.Struct, frozen=True):
    """The field that a manifest of any format has."""

    format: int


class Manifest(_Version, frozen=True):
    """The file that publishes a checkpoint. In format 1 it ends with `files`."""

    commit: int
    parts: list[str]
    files: dict[str, Digest]
    epoch: int = 0
    generation: int = 0
    serial: int = 0  # It counts the saves of one commit.
    run: str = ""
    writer: str = ""  # It describes the run for people.
    written: str = ""
    continues: str = ""  # The `identity` of the checkpoint that the run last resumed from or wrote.

    @property
    def identity(self) -> str:
        """Returns the name by which a later manifest refers to this one."""
        return f"{self.run}/{self.generation}/{self.commit}" if self.run else str(self.commit)


@dataclass(frozen=True)
class Checkpoint:
    """A published checkpoint in the directory `name`."""

    name: str
    manifest: Manifest

    @property
    def commit(self) -> int:
        """Returns the commit that it holds."""
        return self.manifest.commit

    @property
    def parts(self) -> set[str]:
        """Returns the names of the parts that it holds."""
        return set(self.manifest.parts)

    @property
    def era(self) -> Era:
        """Returns the epoch and the generation in which it was written."""
        return self.manifest.epoch, self.manifest.generation


@dataclass
class Catalog:
    """A folder's directories, by their kind."""

    checkpoints: list[Checkpoint] = field(default_factory=list)  # The published ones, the latest first.
    unfinished: dict[str, Era] = field(default_factory=dict)  # Saves and removals, and when they began.
    damaged: dict[str, str] = field(default_factory=dict)  # Those with no usable manifest, and what is wrong.
    empty: list[str] = field(default_factory=list)

    @property
    def names(self) -> set[str]:
        """Returns the names of the directories of all kinds."""
        return {each.name for each in self.checkpoints} | self.unfinished.keys() | self.damaged.keys()

    def at(self, era: Era, commit: int) -> list[Checkpoint]:
        """Returns the checkpoints that one generation has saved of one commit."""
        return [each for each in self.checkpoints if (each.era, each.commit) == (era, commit)]

    def parts_at(self, era: Era, commit: int) -> set[str]:
        """Returns the parts that one generation has saved of one commit, in however many checkpoints."""
        return {part for each in self.at(era, commit) for part in each.parts}

    def candidates(self) -> list[Checkpoint]:
        """Returns the checkpoints that a job could resume from, the best first."""
        found = [each for each in self.checkpoints if SHARED in each.parts]
        if len(found) > 1 and (found[1].era, found[1].commit + 1) == (found[0].era, found[0].commit):
            # When a job ends, one process set may be a commit behind the others. All have the commit before.
            newer, older = (self.parts_at(each.era, each.commit) for each in found[:2])
            if len(older) > len(newer):
                return found[1:]
        return found


def read(storage: Storage, discarded: Collection[int] = ()) -> Catalog:
    """Lists a folder. The checkpoints of the `discarded` epochs are ranked below all others."""
    catalog = Catalog()
    for name in storage.list().directories:
        if DIRECTORY.fullmatch(name):
            add(catalog, storage, name)

    def rank(checkpoint: Checkpoint) -> tuple[object, ...]:
        is_kept = checkpoint.manifest.epoch not in discarded
        return is_kept, checkpoint.era, checkpoint.commit, checkpoint.manifest.serial, -len(checkpoint.name)

    catalog.checkpoints.sort(key=rank, reverse=True)
    return catalog


def add(catalog: Catalog, storage: Storage, name: str) -> None:
    """Looks at one directory, and enters it in the catalog."""
    files, found = storage.list(name).sizes, None
    if MANIFEST in files:
        try:
            found = _decode(storage.read(f"{name}/{MANIFEST}"), f"{storage}/{name}")
        except FileNotFoundError as error:  # It is being removed.
            log.swallowed(error)
            return
    named = DIRECTORY.fullmatch(name)
    if found and METADATA in found.files and not (named and int(named[1]) != found.commit):
        catalog.checkpoints.append(Checkpoint(name, found))
    elif markers := [match for match in map(MARKER.fullmatch, files) if match]:
        catalog.unfinished[name] = max((int(match[1]), int(match[2])) for match in markers)
    elif MANIFEST in files:
        problem = "is not this checkpoint's" if found else "cannot be understood"
        catalog.damaged[name] = f"{MANIFEST} {problem}"
    elif not all(file.endswith(".distcp") for file in files):
        catalog.damaged[name] = f"{MANIFEST} is missing"
    elif files:  # An upload that was given up has arrived after all.
        catalog.unfinished[name] = (0, 0)
    else:  # A kill or an error has come before its marker was written, or after that was removed.
        catalog.empty.append(name)


def _decode(data: bytes, where: str) -> Manifest | None:
    """Returns None for a manifest that is damaged, and raises CheckpointError for one that is too new."""
    with log.suppress(msgspec.DecodeError, UnicodeDecodeError):
        if (version := msgspec.json.decode(data, type=_Version).format) <= FORMAT:
            return msgspec.json.decode(data, type=Manifest)
        raise CheckpointError(
            f"{where} has format {version}, from a newer reconvene; this one reads {FORMAT}"
        )
    return None


def missing_bytes(storage: Storage, checkpoint: Checkpoint) -> str | None:
    """Says which file is missing or has the wrong size, if one does, without reading any."""
    sizes = storage.list(checkpoint.name).sizes
    for name, digest in sorted(checkpoint.manifest.files.items()):
        if name not in sizes:
            return f"{name} is missing"
        if sizes[name] != digest.size:
            return f"{name} has {sizes[name]} of {digest.size} bytes"
    return None


def damage(storage: Storage, checkpoint: Checkpoint, rank: int = 0, size: int = 1) -> str | None:
    """Says what is wrong with this rank's share of the files. A failure to read them is not damage."""

    def look() -> str | None:
        if problem := missing_bytes(storage, checkpoint):
            return problem
        for name, digest in sorted(checkpoint.manifest.files.items())[rank::size]:
            if digest_of(storage, f"{checkpoint.name}/{name}", digest.size) != digest:
                return f"{name} has changed"
        return None

    return look() and look()  # One bad read must not condemn a checkpoint.


def surplus(checkpoints: Sequence[Checkpoint], keep: int) -> Iterator[Checkpoint]:
    """Yields duplicates, and checkpoints beyond the latest `keep` commits.

    Up to `keep` older ones stay too if each has the last copy of a part, as of a set that is inactive.
    """
    commits: set[int] = set()
    saved: set[tuple[int, str]] = set()
    spared = 0
    for checkpoint in checkpoints:
        held = {(checkpoint.commit, part) for part in checkpoint.parts}
        if len(commits) < keep:
            commits.add(checkpoint.commit)
        if held <= saved:
            yield checkpoint
        elif checkpoint.commit not in commits:
            has_last_copy = bool(checkpoint.parts - {part for _, part in saved})
            spared += has_last_copy
            if not has_last_copy or spared > keep:
                yield checkpoint
        saved |= held


def most_expendable(checkpoints: Sequence[Checkpoint]) -> Checkpoint | None:
    """Returns the oldest checkpoint whose parts are all in later ones."""
    covered: set[str] = set()
    oldest = None
    for checkpoint in checkpoints:
        if checkpoint.parts <= covered:
            oldest = checkpoint
        covered |= checkpoint.parts
    return oldest
