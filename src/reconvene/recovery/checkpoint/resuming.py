"""Loads a checkpoint into every rank's values, at the world size that wrote it or at another.

Storage is the bottleneck, so a part's first rank reads what all need, and sends it on. The others read only
their shards, and their own values if those are large.
"""

import contextlib
import io
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec
import torch
from torch import Tensor

from reconvene import log
from reconvene.console import say
from reconvene.recovery import replication, transfer
from reconvene.recovery.checkpoint import catalog, layout
from reconvene.recovery.checkpoint.catalog import Catalog, Checkpoint
from reconvene.recovery.checkpoint.layout import Outline, StoredValue
from reconvene.recovery.checkpoint.ranks import Ranks
from reconvene.recovery.checkpoint.reading import StoredPart
from reconvene.recovery.checkpoint.storage import Storage
from reconvene.recovery.errors import CheckpointError
from reconvene.recovery.flat_values import FlatValue
from reconvene.recovery.partitioned_state import PartitionedState
from reconvene.recovery.partitions import STATEFUL, Partition, describe
from reconvene.recovery.pickles import opcodes, verifier
from reconvene.recovery.pickles.call_guard import CallGuard
from reconvene.recovery.pickles.opcodes import MalformedPickle
from reconvene.recovery.replication import WrongSize
from reconvene.recovery.sharing import Sharing
from reconvene.text import printable, short_list


def load(
    ranks: Ranks,
    storage: Storage,
    latest: Checkpoint,
    found: Catalog,
    state: PartitionedState,
    parts: Mapping[str, Partition],
) -> dict[str, Checkpoint]:
    """Loads these parts of this rank, and returns the checkpoint of each that has one. All ranks call it.

    Raises WrongSize or CheckpointError on all ranks, before it has changed anything.
    """
    held = ranks.gather(list(parts))
    members = {name: [rank for rank, each in enumerate(held) if name in each] for name in sorted(parts)}
    opened: dict[str, StoredPart] = {}

    def open_parts() -> dict[str, str]:
        for name in (name for name in members if members[name][0] == ranks.rank):
            if checkpoint := _last_with(name, storage, latest, found):
                opened[name] = StoredPart(storage, checkpoint, name)
        return {name: each.checkpoint.name for name, each in opened.items()}

    by_name = {each.name: each for each in found.checkpoints}
    origins = {name: by_name[its] for each in ranks.each(open_parts) for name, its in each.items()}
    loads = []
    for name in (name for name in members if name in origins):
        encoded = (
            {name: FlatValue(msgspec.msgpack.encode(opened[name].outline), [])} if name in opened else {}
        )
        encoded = transfer.broadcast(encoded, members[name][:1], members[name][1:], ranks.group)
        outline = msgspec.msgpack.decode(encoded[name].treespec, type=Outline)
        stored = opened.get(name) or StoredPart(storage, origins[name], name, outline)
        loads.append(_PartLoad(ranks, stored, name, parts[name], members[name]))
    findings = [finding for each in ranks.gather([load.examine(state) for load in loads]) for finding in each]
    _check(findings, ranks.size)

    def read_parts() -> None:
        for each in loads:
            each.read()

    def verify_parts() -> None:
        for each in loads:
            each.verify()

    ranks.own(read_parts)
    for load in loads:
        load.pass_on({name for each in findings if each.part == load.name for name in each.unlike})
    ranks.own(verify_parts)
    for load in loads:
        load.finish()
    return {load.name: origins[load.name] for load in loads}


def _last_with(part: str, storage: Storage, latest: Checkpoint, found: Catalog) -> Checkpoint | None:
    """Returns the last checkpoint that has a part, as its set may have been inactive since."""
    for checkpoint in found.checkpoints:
        if part in checkpoint.parts and checkpoint.commit <= latest.commit:
            if checkpoint == latest or not (problem := catalog.damage(storage, checkpoint)):
                return checkpoint
            say(f"skipping {storage}/{checkpoint.name} for {part}, as it is damaged ({problem})")
    return None


class _Finding(NamedTuple):
    """How one rank's part fits what is stored."""

    part: str
    world_size: int  # The one that it was saved at.
    has_heirs: bool  # Whether each rank that was saved has one that goes on from it, and no rank is new.
    per_rank: list[str]
    unlike: list[str]  # The values that this rank's script makes otherwise than the only stored rank's did.


def _check(findings: list[_Finding], world_size: int) -> None:
    for finding in findings:
        if finding.per_rank and not (finding.has_heirs and finding.world_size == world_size):
            keys = [(finding.part, name) for name in finding.per_rank]
            reason = replication.size_reason(dict.fromkeys(keys, Sharing.PER_RANK), ())
            if finding.world_size != world_size:
                raise WrongSize(finding.world_size, reason)
            raise CheckpointError(f"{finding.part} has other members than in the checkpoint, but {reason}")


class _PartLoad:
    """One rank's steps in loading one part."""

    def __init__(
        self, ranks: Ranks, stored: StoredPart, name: str, part: Partition, members: list[int]
    ) -> None:
        self.name = name
        self._ranks = ranks
        self._stored = stored
        self._part = part
        self._members = members
        outline = stored.outline
        # A stateful value that the script no longer has is left out.
        self._dropped = {
            n for n, each in outline.values.items() if n not in part.values and _is_stateful(each)
        }
        wanted = [name for name in outline.values if name not in self._dropped]
        sharded = {name for name in part.values if part.sharing(name) is Sharing.SHARDED}
        sharded |= {name for name in wanted if sharded and outline.values[name].is_sharded}
        self._sharded = [name for name in wanted if name in sharded and name not in outline.differing]
        self._whole = [name for name in wanted if name not in self._sharded]
        self._heirs = {rank: rank for rank in members if rank in outline.ranks}
        if (outline.world_size, len(outline.ranks)) == (ranks.size, len(members)):
            self._heirs = dict(zip(members, sorted(outline.ranks), strict=True))
        self._values: dict[str, FlatValue] = {}
        self._numbers: dict[str, list[int]] = {}  # For the tensors of a share, those in the stored value.
        self._ranges: dict[int, Tensor] = {}
        self._guards: dict[str, CallGuard] = {}

    def examine(self, state: PartitionedState) -> _Finding:
        """Compares this rank's part with the outline."""
        outline, unlike = self._stored.outline, []
        # One rank shows nothing, but those that join it may start out unlike it.
        if outline.first_digests and len(self._members) > 1:
            if not state.generation:
                state.note_first_digests(Sharing.OWN)
            for name, digest in outline.first_digests.items():
                if state.first_digests.get((self.name, name), digest) != digest:
                    unlike.append(name)
        per_rank = [name for name in outline.per_rank if name not in self._dropped]
        per_rank += [name for name in unlike if self._part.sharing(name) is not Sharing.RANDOM]
        has_heirs = len(self._heirs) == len(self._members) == len(outline.ranks)
        return _Finding(self.name, outline.world_size, has_heirs, per_rank, unlike)

    def read(self) -> None:
        """Reads all that this rank takes from the storage."""
        rank, stored = self._ranks.rank, self._stored
        if rank == self._members[0]:
            self._values = stored.read(self._whole)
        for name in self._sharded:
            self._verify(name, stored.outline.values[name].treespec)
            with self._loading(name):
                self._values[name], self._numbers[name] = stored.read_share(name, self._part)
        self._ranges = stored.read_ranges(
            old for new, old in self._heirs.items() if self._reader(new) == rank
        )

    def pass_on(self, unlike: set[str]) -> None:
        """Sends what has been read for others, and puts this rank's values together."""
        rank, group, members = self._ranks.rank, self._ranks.group, self._members
        own_names = {*self._stored.outline.differing, *unlike, *self._sharded}
        common = {name: value for name, value in self._values.items() if name not in own_names}
        values = self._values | transfer.broadcast(common, members[:1], members[1:], group)
        for new, old in self._heirs.items():
            if (reader := self._reader(new)) == rank != new:
                transfer.send({old: FlatValue(b"", [self._ranges[old]])}, new, group)
            elif new == rank != reader:
                (self._ranges[old],) = transfer.receive(reader, group)[old].tensors
        nothing = torch.empty(0, device="cpu")
        own = layout.decode_own(self._ranges[self._heirs[rank]] if rank in self._heirs else nothing)
        for name in own.buffers.keys() & values.keys():
            tensors = values[name].tensors
            for index, number in enumerate(self._numbers.get(name, range(len(tensors)))):
                tensors[index] = own.buffers[name].get(number, tensors[index])
        values |= {
            n: each for n, each in own.values.items() if n in self._part.values or not _is_stateful(each)
        }
        self._values = values

    def verify(self) -> None:
        """Raises CheckpointError unless this rank's values are safe to unpickle."""
        for name, value in self._values.items():
            self._verify(name, value.treespec)

    def finish(self) -> None:
        """Sets this rank's values."""
        self._part.restore(self._values, from_disk=True, guard=self._loading)

    def _verify(self, name: str, treespec: bytes) -> None:
        assert self._part.allowlist
        with self._naming_refusals(name):
            self._guards[name] = verifier.verify(treespec, self._part.allowlist)

    @contextlib.contextmanager
    def _loading(self, name: str) -> Iterator[None]:
        """Guards the block that loads a verified value."""
        with self._naming_refusals(name), self._guards[name]:
            yield

    @contextlib.contextmanager
    def _naming_refusals(self, name: str) -> Iterator[None]:
        failure = printable(f"cannot resume {describe(name)} from {self._stored.place}")
        try:
            yield
        except verifier.UnsafePickle as error:
            if missing := [each for each in error.refused if each.is_missing]:
                raise CheckpointError(f"{failure}, as {short_list(missing)} no longer exists") from None
            raise CheckpointError(
                f"{failure}, as its pickle uses {error}, which is not known to be safe; if you trust whoever "
                f"can write to that directory, {error.advice}"
            ) from None
        except MalformedPickle as error:
            raise CheckpointError(f"{failure}, as {error}") from None

    def _reader(self, heir: int) -> int:
        """Returns the rank that reads the range which this one goes on from."""
        _, size = self._stored.outline.ranks[self._heirs[heir]]
        return self._members[0] if 0 < size < layout.SMALL else heir


def _is_stateful(value: StoredValue | FlatValue) -> bool:
    """Reads a value's kind, which is the first string in its treespec, without unpickling anything."""
    with log.suppress(MalformedPickle):  # It is named when it is verified.
        arguments = (argument for _, argument in opcodes.read(io.BytesIO(value.treespec)))
        return next((each for each in arguments if isinstance(each, str)), None) == STATEFUL
    return False
