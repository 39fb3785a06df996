"""Loads a commit from the nodes' memory into every rank's values. All ranks do it together."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from reconvene.recovery import replication, transfer
from reconvene.recovery.errors import RecoveryError
from reconvene.recovery.flat_values import FlatValue
from reconvene.recovery.memory import choice, files, shard_exchange
from reconvene.recovery.memory.choice import HeldCommit, Seat
from reconvene.recovery.memory.files import NodeFiles, Record
from reconvene.recovery.memory.headers import Version
from reconvene.recovery.memory.inbox import Inbox
from reconvene.recovery.memory.mirroring import digests_of
from reconvene.recovery.partitioned_state import PartitionedState
from reconvene.recovery.replication import WrongSize
from reconvene.recovery.runtime import Runtime
from reconvene.recovery.sharing import SHARED, Key, Sharing


class RecordSummary(NamedTuple):
    """What all ranks learn of a record, from the rank that can read it."""

    sharings: dict[Key, Sharing]
    digests: dict[Key, int]
    differing: frozenset[Key]
    first_digests: dict[Key, int]
    sharded: dict[Key, FlatValue]  # They have no tensors.


class NotWhole(Exception):
    """The commit lacks a rank's record, and no other can stand in for it."""


def load_in_place(state: PartitionedState, node: NodeFiles, commit: HeldCommit) -> None:
    """Loads this rank's own record, which needs nothing of other nodes."""
    records = [each for each in node.records() if commit.includes(each) and not each.file.is_mirror]
    record = next(each for each in records if each.header.rank == dist.get_rank())
    state.restore(files.assemble(record, list(record.layouts), records))
    state.differing = record.index.differing


class Relocation:
    """Loads commits into ranks that are not all where they were."""

    def __init__(
        self,
        runtime: Runtime,
        state: PartitionedState,
        node: NodeFiles,
        inbox: Inbox,
        chosen: Mapping[str, HeldCommit],
        seats: Sequence[Seat],
    ) -> None:
        self._runtime = runtime
        self._state = state
        self._inbox = inbox
        self._chosen = chosen
        self._seats = seats
        self._rank = dist.get_rank()
        self._records = {  # Own records come last, and so take the place of mirrors.
            (each.header.version, each.header.slot): each
            for each in reversed(node.records())
            if any(commit.includes(each) for commit in chosen.values())
        }
        self._readers = {commit.version: self._choose_readers(commit) for commit in chosen.values()}
        self._summaries: dict[tuple[Version, int], RecordSummary] = {}
        self._first_digests: list[dict[Key, int]] = []

    def load(self) -> None:
        """Loads all parts. Raises NotWhole or WrongSize on all ranks, before it has changed anything."""
        ours = {
            (version, slot): _summarize(self._records[version, slot], is_compared=len(readers) > 1)
            for version, readers in self._readers.items()
            for slot, reader in readers.items()
            if reader == self._rank
        }
        has_grown_from_one = self._chosen[SHARED].world_size == 1 and not self._state.generation
        if has_grown_from_one:
            self._state.note_first_digests(Sharing.OWN)
        for summaries, first_digests in self._runtime.gather((ours, self._state.first_digests)):
            self._summaries |= summaries
            self._first_digests.append(first_digests)
        unequal = {part: self._check(part, commit) for part, commit in sorted(self._chosen.items())}
        fetched = {part: self._fetch(part, commit) for part, commit in sorted(self._chosen.items())}
        for part in self._state.parts.keys() & fetched.keys():
            commit = self._chosen[part]
            is_heir = self._rank in self._heirs(part, commit)
            keep = () if is_heir else self._own_generators(part, commit, unequal[part])
            self._state.restore(fetched[part], [part], keep)

    def _choose_readers(self, commit: HeldCommit) -> dict[int, int]:
        """Returns the rank that reads each slot's record: its heir if it can, else one on a node with it."""
        heirs = {slot: rank for rank, slot in self._heirs(SHARED, commit).items()}
        ranks: dict[str, list[int]] = {}
        for rank, seat in enumerate(self._seats):
            ranks.setdefault(seat.node, []).append(rank)
        readers: dict[int, int] = {}
        for each in sorted(commit.holdings, key=lambda each: each.is_mirror):
            slot, there = each.header.slot, ranks[each.node]
            if heirs.get(slot) in there:
                readers[slot] = heirs[slot]
            readers.setdefault(slot, there[slot % len(there)])
        return readers

    def _members(self, part: str) -> list[int]:
        return [rank for rank, seat in enumerate(self._seats) if part in seat.parts]

    def _stored(self, part: str, commit: HeldCommit) -> dict[int, RecordSummary]:
        """Returns the records that have a part, by slot and in the order of their ranks."""
        holdings = sorted(commit.holdings, key=lambda each: each.header.rank)
        slots = (each.header.slot for each in holdings if part in each.parts)
        return {slot: self._summaries[commit.version, slot] for slot in slots}

    def _heirs(self, part: str, commit: HeldCommit) -> dict[int, int]:
        """Returns the slot whose record each rank takes a part from, for those that have one."""
        is_same_size = commit.is_whole and commit.world_size == len(self._seats)
        parts = {each.header.slot: each.parts for each in commit.holdings}
        slots = choice.heirs(parts, [seat.slot for seat in self._seats], is_same_size=is_same_size)
        found = {rank: slots.get(self._seats[rank].slot, -1) for rank in self._members(part)}
        return {rank: slot for rank, slot in found.items() if part in parts.get(slot, ())}

    def _check(self, part: str, commit: HeldCommit) -> set[Key]:
        """Returns a part's values that differ by rank. Raises if these ranks cannot take those over."""
        stored, members = self._stored(part, commit), self._members(part)
        unequal = replication.differing([each.digests for each in stored.values()], [[part]] * len(stored))
        sharings = {
            key: how for each in stored.values() for key, how in each.sharings.items() if key[0] == part
        }
        if len(stored) == 1:  # One record shows nothing, but the ranks that join it may start out unlike it.
            (only,) = stored.values()
            unequal |= only.differing
            for rank in members:
                theirs = self._first_digests[rank]
                unequal |= {
                    key for key, digest in only.first_digests.items() if theirs.get(key, digest) != digest
                }
        reason = replication.size_reason(sharings, unequal)
        if not commit.is_whole and (reason or Sharing.SHARDED in sharings.values()):
            raise NotWhole
        if reason and commit.world_size != len(self._seats):
            raise WrongSize(commit.world_size, reason)
        if reason and not len(stored) == len(self._heirs(part, commit)) == len(members):
            raise RecoveryError(f"{part} has other members than before, but {reason}")
        return unequal

    def _own_generators(self, part: str, commit: HeldCommit, unequal: set[Key]) -> set[Key]:
        sharings = next(iter(self._stored(part, commit).values())).sharings
        return {key for key in unequal if sharings.get(key) is Sharing.RANDOM}

    def _fetch(self, part: str, commit: HeldCommit) -> dict[Key, FlatValue]:
        """Returns this rank's values of a part, or none if it is no member."""
        stored, members, group = self._stored(part, commit), self._members(part), self._runtime.control
        readers, heirs = self._readers[commit.version], self._heirs(part, commit)
        ranks = {each.header.slot: each.header.rank for each in commit.holdings}
        keeps_shards = commit.world_size == len(self._seats) and all(
            rank in heirs and ranks[heirs[rank]] == rank for rank in members
        )
        values: dict[Key, FlatValue] = {}
        takers = heirs or {members[0]: next(iter(stored))}
        for rank, slot in takers.items():
            if self._rank == readers[slot]:
                summary = stored[slot]
                keys = [
                    k for k in summary.sharings if k[0] == part and (keeps_shards or k not in summary.sharded)
                ]
                found = files.assemble(self._records[commit.version, slot], keys, [])
                if rank == self._rank:
                    values = found
                else:
                    transfer.send(found, rank, group, self._inbox)
            elif self._rank == rank:
                values = transfer.receive(readers[slot], group, self._inbox)
        new_slots = [each for each in members if each not in takers]
        values = transfer.broadcast(values, list(takers), new_slots, group, self._inbox)
        if part == SHARED and commit.is_sliced:
            for key, replicated in self._fetch_replicated(commit).items():
                own = values[key]
                for number in range(len(own.tensors)):
                    if number not in own.buffers:
                        own.tensors[number] = replicated.tensors[number]
        if not keeps_shards:
            sources = [
                shard_exchange.ShardSource(
                    readers[slot], self._records.get((commit.version, slot)), summary.sharded
                )
                for slot, summary in stored.items()
            ]
            own_source = list(stored).index(heirs[self._rank]) if self._rank in heirs else None
            values |= shard_exchange.reshard(
                self._runtime, self._state, self._inbox, part, sources, own_source, commit.world_size
            )
        return values

    def _fetch_replicated(self, commit: HeldCommit) -> dict[Key, FlatValue]:
        """Returns the values that are kept once a node, from this node or from all that have them."""
        nodes, values = commit.nodes_with_all_slices(), {}
        donors = [rank for rank, seat in enumerate(self._seats) if seat.node in nodes]
        if self._rank in donors:
            slices = [
                r for (v, _), r in self._records.items() if v == commit.version and not r.file.is_mirror
            ]
            keys = [key for key, layout in slices[0].layouts.items() if layout.is_sliced]
            values = files.assemble(slices[0], keys, slices)
            for value in values.values():
                for number in value.buffers:  # They are each rank's own, and may differ even in length.
                    value.tensors[number] = torch.empty(0, device="cpu")
        needy = [rank for rank, seat in enumerate(self._seats) if seat.node not in nodes]
        return transfer.broadcast(values, donors, needy, self._runtime.control, self._inbox, are_equal=True)


def _summarize(record: Record, *, is_compared: bool) -> RecordSummary:
    sharings = {key: layout.sharing for key, layout in record.layouts.items()}
    sharded = {key: value for key, value in record.outlines().items() if sharings[key] is Sharing.SHARDED}
    index, digests = record.index, digests_of(record) if is_compared else {}
    return RecordSummary(sharings, digests, index.differing, index.first_digests, sharded)
