"""`rc.Shards`, which describes a stream, and the one order in which a shard's samples come in an epoch."""

import dataclasses
import os
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, Generic, Protocol, TypeVar

from reconvene.recovery.data import seeds

# A shard's samples are shuffled through a buffer of this many.
SHUFFLE_BUFFER = 1000

File = TypeVar("File")


class Shards(Generic[File]):
    """A stream for `rc.ElasticLoader`, whose samples are in files of any length.

    Each file is read by one rank, or by one of its DataLoader workers. A rank whose files have run out gets
    samples from the others. Shuffling changes the order of the files, and passes each file's samples through
    a buffer of 1000. A recovery does not reopen finished files, but reads the ones in progress again up to
    their position. The batches are those of an undisturbed run if the world size and `num_workers` stay the
    same. Otherwise the remaining samples are grouped into other batches.

    The ranks exchange their progress about every 16 steps, so all must read the stream together and roll back
    together, inside the elastic function. A rank buffers about 18 of its shares, its workers as many again,
    and each worker 3 more. With few files left, it may hold two global batches for each reader.

    The loader has no `len`. Resuming in the middle of an epoch with other files raises ValueError.

    Args:
        files: Paths, URLs or anything else that `read` takes, in the same order on every rank.
        read: Yields the samples of one file, the same ones each time. They must be picklable. It runs in the
            DataLoader workers, so decode and augment here. It may draw from the global generators.

    Raises:
        TypeError: `files` is one path or has no order, or `read` is not a function.
        ValueError: There are no files.
    """

    def __init__(self, files: Iterable[File], read: Callable[[File], Iterable[Any]]) -> None:
        if isinstance(files, str | bytes | os.PathLike | Set) or not isinstance(files, Iterable):
            raise TypeError(f"rc.Shards needs a list of files, not a {type(files).__name__}")
        if not callable(read):
            raise TypeError(f"rc.Shards needs a function that yields a file's samples, not {read!r}")
        self.files = tuple(files)
        self.read = read
        if not self.files:
            raise ValueError("rc.Shards needs at least one file")


class ShardedStream(Protocol):
    """Numbered shards, each of which can only be read from its beginning."""

    count: int
    identity: object
    """What the stream's order depends on, as far as that is the same on any node."""

    def open(self, shard: int, epoch: int) -> Iterable[Any]:
        """Returns the samples of one shard."""


class FileStream:
    """The stream that an `rc.Shards` describes."""

    def __init__(self, shards: Shards[Any]) -> None:
        self._shards = shards
        self.count = len(shards.files)
        self.identity: object = names_of(shards.files)

    def open(self, shard: int, epoch: int) -> Iterable[Any]:
        """Yields what the user's `read` gives for one file, and names that file in any error."""
        file = self._shards.files[shard]
        try:
            yield from self._shards.read(file)
        except Exception as error:
            error.add_note(f"while reading the shard {file!r:.200}")
            raise


def samples_of(
    stream: ShardedStream, shard: int, seed: int, epoch: int, shuffle: bool
) -> Iterator[tuple[int, Any]]:
    """Yields a shard's samples in this epoch's order, each with its number in the shard.

    It seeds the global generators once. As a shard is always read from its beginning, that fixes what each
    sample draws, if nothing else draws in between.
    """
    seeds.seed_globals("shard", seed, epoch, shard)
    numbered = enumerate(stream.open(shard, epoch))
    if not shuffle:
        yield from numbered
        return
    generator = random.Random(seeds.mix("buffer", seed, epoch, shard))
    buffer: list[tuple[int, Any]] = []
    for sample in numbered:
        if len(buffer) < SHUFFLE_BUFFER:
            buffer.append(sample)
        else:
            chosen = generator.randrange(SHUFFLE_BUFFER)
            yield buffer[chosen]
            buffer[chosen] = sample
    generator.shuffle(buffer)
    while buffer:
        yield buffer.pop()


def names_of(files: Sequence[object]) -> list[str]:
    """Returns what identifies each file, without as much of its folder as may differ by node."""
    paths = list(map(_path, files))
    if len(set(names := list(map(os.path.basename, paths)))) == len(set(paths)):
        return names
    # Their folders tell them apart, as in `*/part-0.parquet`.
    steps = [path.split("/") for path in paths]
    shared = next((at for at, column in enumerate(zip(*steps, strict=False)) if len(set(column)) > 1), 0)
    return ["/".join(each[shared:]) for each in steps]


def _path(file: object) -> str:
    """Returns a file as text, without a URL's signature. It is empty for an object of an unknown kind."""
    if isinstance(file, str | bytes | os.PathLike):
        return os.fsdecode(file).partition("?")[0]
    if dataclasses.is_dataclass(file):
        file = [getattr(file, field.name) for field in dataclasses.fields(file)]
    if isinstance(file, Mapping):
        file = [file[key] for key in sorted(file, key=str)]
    if isinstance(file, tuple | list):  # Such as a path and a range of rows.
        return " ".join(os.path.basename(_path(item)) for item in file)
    return str(file) if isinstance(file, int | range) else ""
