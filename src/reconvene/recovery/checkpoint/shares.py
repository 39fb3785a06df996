"""Writes each rank's share of a checkpoint to a file of its own, and then the files that join those."""

import errno
import functools
import secrets
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec
from torch import Tensor

from reconvene._compat.torch import checkpoint as torch_checkpoint
from reconvene._compat.torch.checkpoint import Chunk, Sizes
from reconvene.recovery.checkpoint import layout
from reconvene.recovery.checkpoint.layout import Outline, OwnValues
from reconvene.recovery.checkpoint.planning import Plan, RankValues, WriteTask
from reconvene.recovery.checkpoint.ranks import side_by_side
from reconvene.recovery.checkpoint.storage import Storage
from reconvene.recovery.checkpoint.streams import CheckpointFiles, Digest


class Share(NamedTuple):
    """The files and chunks that one rank has written, which `finish` joins into a checkpoint."""

    rank: int
    files: dict[str, Digest]
    chunks: list[Chunk]  # Those of its ranges have no offsets yet.
    outlines: dict[str, Outline]  # For each part, that of the unsharded values that it has written.
    small_ranges: dict[str, bytes]  # These are left to `finish`, so that most ranks need no file.


def write_all(
    storage: Storage, directory: str, ranks: Sequence[RankValues], tasks: Sequence[WriteTask]
) -> list[Share]:
    """Carries out these ranks' tasks side by side. It raises only once all have ended."""
    jobs = [functools.partial(_write, storage, directory, *pair) for pair in zip(ranks, tasks, strict=True)]
    try:
        return side_by_side(jobs)
    except OSError:
        raise
    except Exception as error:
        raise OSError(errno.EIO, f"torch has raised {error!r}") from None


def _write(storage: Storage, directory: str, own: RankValues, task: WriteTask) -> Share:
    blocks = [(key, offsets, own.values[of].tensors[number]) for of, number, key, offsets in task.pieces]
    outlines, small_ranges = {}, {}
    for part in own.parts:
        if values := {name: own.values[part, name] for its_part, name in task.keyed if its_part == part}:
            keyed, outlines[part] = layout.lay_out(part, values)
            blocks += [(key, (0,) * tensor.ndim, tensor) for key, tensor in keyed.items()]
        data = layout.encode_own(_own_values(own, task, part))
        if len(data) == 1 and len(data[0]) < layout.SMALL:
            small_ranges[part] = layout.as_bytes(data[0])
        else:
            blocks += [(part + layout.RANKS, (0,), each) for each in data]
    files = CheckpointFiles(storage, directory, {})
    chunks = torch_checkpoint.write_chunks(blocks, _prefix(own.rank), files.create)
    return Share(own.rank, files.digests, chunks, outlines, small_ranges)


def finish(storage: Storage, directory: str, plan: Plan, shares: Iterable[Share]) -> dict[str, Digest]:
    """Writes the small ranges, the outlines and torch's metadata. Returns all of the checkpoint's files."""
    files, outlines = CheckpointFiles(storage, directory, {}), plan.outlines
    chunks: list[Chunk] = []
    blocks: list[tuple[str, Sizes, Tensor]] = []
    ends = dict.fromkeys(outlines, 0)
    parts = {part + layout.RANKS: part for part in outlines}

    def extend(part: str, rank: int, size: int) -> Sizes:
        offset, (_, length) = ends[part], outlines[part].ranks[rank]
        ends[part], outlines[part].ranks[rank] = offset + size, (offset - length, length + size)
        return (offset,)

    for share in shares:
        files.digests |= share.files
        for chunk in share.chunks:
            is_own = chunk.key in parts
            chunks.append(
                chunk._replace(offsets=extend(parts[chunk.key], share.rank, *chunk.shape))
                if is_own
                else chunk
            )
        for part, data in share.small_ranges.items():
            blocks.append((part + layout.RANKS, extend(part, share.rank, len(data)), layout.as_tensor(data)))
        for part, outline in share.outlines.items():
            outlines[part].values = outline.values | outlines[part].values
            outlines[part].packs = outline.packs
    for part, outline in outlines.items():
        blocks.append((part + layout.OUTLINE, (0,), layout.as_tensor(msgspec.msgpack.encode(outline))))
    chunks += torch_checkpoint.write_chunks(blocks, _prefix("all"), files.create)
    shapes = plan.shapes | {key: (ends[part],) for key, part in parts.items()}
    torch_checkpoint.write_metadata(chunks, shapes, files.write)
    return files.digests


def _own_values(own: RankValues, task: WriteTask, part: str) -> OwnValues:
    return OwnValues(
        {key[1]: own.values[key] for key in task.own if key[0] == part},
        {
            key[1]: {stored: own.values[key].tensors[number] for stored, number in numbers.items()}
            for key, numbers in task.buffers.items()
            if key[0] == part
        },
    )


def _prefix(writer: int | str) -> str:
    """Gives the files of each save their own names, so that an upload that arrives late replaces nothing."""
    return f"__{writer}_{secrets.token_hex(4)}_"
