"""A folder of checkpoints: each is published by one rename, and checked before it is read."""

import contextlib
import json
import os
import re
import secrets
import shutil
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from reconvene.processes.console import say
from reconvene.recovery import checkpoint_format, exchange
from reconvene.recovery.errors import RecoveryError
from reconvene.recovery.parts import Part
from reconvene.recovery.records import Record

T = TypeVar("T")
Gather = Callable[[Any], list[Any]]

FORMAT = 1
MANIFEST = "reconvene.json"
REPLACED = ".replaced"
CHUNK = 8 * 1024 * 1024
_PUBLISHED = re.compile(r"commit-([0-9]+)")
_LEFTOVER = re.compile(r"\.(draft|old)-[0-9a-f]{16}")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    commit: int

    @property
    def parts(self) -> set[str]:
        try:
            return set(json.loads((self.path / MANIFEST).read_bytes())["parts"])
        except (OSError, ValueError, KeyError, TypeError):
            return set()


class CheckpointFolder:
    def __init__(self, path: str | os.PathLike[str], keep: int) -> None:
        self.path = Path(path).absolute()
        self._keep = keep
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            why = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise RecoveryError(f"cannot keep checkpoints in {self.path}: {why}") from None
        if not os.access(self.path, os.W_OK):
            raise RecoveryError(f"cannot keep checkpoints in {self.path}: it is not writable")

    def find(self, gather: Gather) -> Checkpoint | None:
        """The ranks share the reading. Damaged ones are set aside only once a whole one is found."""
        rank, size = dist.get_rank(), dist.get_world_size()
        damaged: dict[Path, str] = {}
        published: list[Checkpoint] = gather(self._mended() if rank == 0 else None)[0]
        for checkpoint in reversed(published):
            if not all(gather(checkpoint.path.is_dir())):
                raise RecoveryError(f"not every rank can see {checkpoint.path}; the folder must be shared")
            if problem := next(filter(None, gather(_problem(checkpoint.path, rank, size))), None):
                damaged[checkpoint.path] = problem
                continue
            for path, problem in damaged.items() if rank == 0 else ():
                aside = path.with_name(f"{path.name}.damaged-{secrets.token_hex(2)}")
                say(f"the checkpoint {path} is damaged ({problem}); it is now {aside.name}")
                path.rename(aside)
            return checkpoint
        if damaged:
            listed = "; ".join(f"{path.name}: {problem}" for path, problem in damaged.items())
            raise RecoveryError(
                f"every checkpoint in {self.path} is damaged ({listed}); move them away to start anew"
            )
        return None

    def load(self, latest: Checkpoint, name: str, part: Part) -> Checkpoint | None:
        """From the last one that has this part, as a set may have been inactive since."""
        for checkpoint in reversed(self._published()):
            if (
                checkpoint.commit <= latest.commit
                and name in checkpoint.parts
                and (checkpoint == latest or not _problem(checkpoint.path, 0, 1))
            ):
                checkpoint_format.load(checkpoint.path, name, part)
                return checkpoint
        return None

    def write(
        self,
        commit: int,
        staged: Mapping[tuple[str, str], Record],
        parts: Collection[str],
        group: dist.ProcessGroup,
    ) -> None:
        """It fails on every rank or on none."""
        is_first = group.rank() == 0
        draft = self.path / _together(group, lambda: self._new_draft() if is_first else "")[0]
        try:
            _together(group, lambda: self._see(draft))
            checkpoint_format.save(draft, staged, parts, group)
            own = [*draft.glob(f"__{group.rank()}_*"), *[draft / ".metadata"] * is_first]
            digests = _together(group, lambda: ({path.name: _digest(path) for path in own}, list(parts)))
            files = {name: digest for each, _ in digests for name, digest in each.items()}
            names = sorted(name for _, each in digests for name in each)
            _together(group, lambda: self._publish(draft, commit, files, names) if is_first else None)
        finally:
            if is_first:
                shutil.rmtree(draft, ignore_errors=True)

    def _mended(self) -> list[Checkpoint]:
        """A kill may have come between the two renames that replace a checkpoint."""
        for replaced in self.path.glob(f"commit-*{REPLACED}"):
            original = replaced.with_suffix("")
            self._retire(replaced) if original.exists() else replaced.rename(original)
        return self._published()

    def _published(self) -> list[Checkpoint]:
        matches = filter(None, map(_PUBLISHED.fullmatch, os.listdir(self.path)))
        return sorted(
            (Checkpoint(self.path / m[0], int(m[1])) for m in matches), key=lambda each: each.commit
        )

    def _new_draft(self) -> str:
        self.path.mkdir(parents=True, exist_ok=True)
        for name in filter(_LEFTOVER.fullmatch, os.listdir(self.path)):
            shutil.rmtree(self.path / name, ignore_errors=True)
        (draft := self.path / f".draft-{secrets.token_hex(8)}").mkdir()
        return draft.name

    def _see(self, draft: Path) -> None:
        if not draft.is_dir():
            raise OSError(
                f"rank {dist.get_rank()} does not see what rank 0 writes there; the folder must be shared"
            )

    def _publish(self, draft: Path, commit: int, files: dict[str, dict[str, int]], parts: list[str]) -> None:
        with open(draft / MANIFEST, "w") as file:
            json.dump({"format": FORMAT, "commit": commit, "parts": parts, "files": files}, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        _sync(draft)
        final = self.path / f"commit-{commit:09}"
        # A commit is saved twice if it is the last, or after a rollback.
        replaced = [final.rename(final.with_suffix(REPLACED))] if final.exists() else []
        draft.rename(final)
        _sync(self.path)
        for path in (*replaced, *self._surplus(commit)):
            shutil.rmtree(self._retire(path), ignore_errors=True)

    def _surplus(self, commit: int) -> Iterator[Path]:
        """Beyond the last few, as many again are kept for parts that no later one has."""
        covered: set[str] = set()
        spared = 0
        for age, checkpoint in enumerate(each for each in self._published()[::-1] if each.commit <= commit):
            parts = checkpoint.parts
            if age >= self._keep and (parts <= covered or (spared := spared + 1) > self._keep):
                yield checkpoint.path
            covered |= parts

    def _retire(self, path: Path) -> Path:
        """So that a kill cannot leave half of it under its name."""
        return path.rename(self.path / f".old-{secrets.token_hex(8)}")


def _together(group: dist.ProcessGroup, step: Callable[[], T]) -> list[T]:
    """Each rank's result, or on all ranks the first one's error."""
    outcome: T | OSError
    try:
        outcome = step()
    except OSError as error:
        outcome = error
    outcomes = exchange.gather(outcome, group)
    if failure := next((each for each in outcomes if isinstance(each, OSError)), None):
        raise failure
    return outcomes


def _problem(path: Path, rank: int, size: int) -> str | None:
    name = MANIFEST
    try:
        manifest = json.loads((path / name).read_bytes())
        if manifest["format"] > FORMAT:
            raise RecoveryError(
                f"{path} has format {manifest['format']}, from a newer reconvene; this one reads {FORMAT}"
            )
        if (
            f"commit-{manifest['commit']:09}" != path.name
            or ".metadata" not in manifest["files"]
            or "" not in manifest["parts"]
        ):
            return f"{name} is not this checkpoint's"
        for name, digest in sorted(manifest["files"].items())[rank::size]:
            if (found := _digest(path / name)) != digest:
                short = found["size"] != digest["size"]
                return (
                    f"{name} has {found['size']} of {digest['size']} bytes"
                    if short
                    else f"{name} has changed"
                )
    except FileNotFoundError:
        return f"{name} is missing"
    except OSError as error:
        if isinstance(error, PermissionError):
            raise RecoveryError(f"cannot read {path / name}: {error.strerror}") from None
        return f"{name}: {error.strerror}"
    except (ValueError, KeyError, TypeError, AttributeError):
        return f"{MANIFEST} cannot be understood"
    return None


def _digest(path: Path) -> dict[str, int]:
    size = crc = 0
    with open(path, "rb") as file:
        while chunk := file.read(CHUNK):
            size, crc = size + len(chunk), zlib.crc32(chunk, crc)
    return {"size": size, "crc32": crc}


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    with contextlib.suppress(OSError):  # Some file systems cannot.
        os.fsync(descriptor)
    os.close(descriptor)
