"""The form in which a job state holds its members, such that a change costs only what has changed.

Each node is described once, in a table. A change of members adds a table with the nodes that are new, and
replaces the layout. That says which rows are members, with which ranks and slots. It counts stretches of
rows, so it grows with the changes and not with the job. Messages leave out what the receiver holds.
"""

import itertools
import zlib
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from reconvene.membership.members import JobMember, MemberList, in_succession
from reconvene.membership.model import Node

T = TypeVar("T")

MAX_UNPACKED_BYTES = 16 * 1024 * 1024
MAX_COMMANDS = 4096
# Beyond either limit, one new table with the current members takes the place of all.
MAX_TABLES = 64
MAX_ROWS_PER_MEMBER = 2


class NodeTable(Struct, frozen=True, array_like=True):
    """Nodes with their addresses, and the commands that no earlier table has."""

    rows: list[tuple[Node, str]]
    commands: list[str]


class RowStretch(Struct, array_like=True, gc=False):
    """Members whose rows, node ranks and slots follow each other."""

    row: int
    node_rank: int
    slots: int | tuple[int, ...]  # The first slot. A member with no slots, or scattered ones, lists them.
    length: int = 1


class MemberLayout(Struct, frozen=True, array_like=True):
    """Which rows of the tables are the members, and which of those is first in the succession."""

    stretches: list[RowStretch]
    first: str


class PackedMembers(Struct, frozen=True, array_like=True):
    """A member list in compressed parts. Every node holds it, but few have to read it."""

    tables: Annotated[tuple[bytes, ...], Meta(max_length=MAX_TABLES)] = ()
    layout: bytes = b""
    shares_home: bool | None = None

    def changed_to(self, membership: MemberList) -> "PackedMembers":
        """Returns another member list in packed form, with the tables of this one."""
        known, members = self._all_tables(), membership.by_rank()
        rows = {row: number for number, row in enumerate(known.rows)}
        new = [(each.node, each.address) for each in members if (each.node, each.address) not in rows]
        is_too_long = len(known.rows) + len(new) > MAX_ROWS_PER_MEMBER * len(members)
        if is_too_long or len(self.tables) >= MAX_TABLES:
            return PackedMembers().changed_to(membership)
        rows.update(zip(new, itertools.count(len(known.rows))))
        known_commands = set(known.commands)
        commands = [command for command in membership.commands if command not in known_commands]
        tables = (*self.tables, _compressed(NodeTable(new, commands))) if new or commands else self.tables
        layout = MemberLayout(_stretches(members, rows), membership.members[0].node.id if members else "")
        return PackedMembers(tables, _compressed(layout), membership.shares_home)

    def unpack(self) -> MemberList:
        """Decompresses the tables, and builds the member list from the rows that the layout names."""
        known, layout, members = self._all_tables(), _decompressed(self.layout, MemberLayout), []
        for stretch in layout.stretches:
            slot, rows = stretch.slots, known.rows[stretch.row : stretch.row + stretch.length]
            for node_rank, (node, address) in enumerate(rows, stretch.node_rank):
                if isinstance(slot, int):
                    members.append(JobMember(node, address, node_rank, _slots_from(slot, node)))
                    slot += node.workers
                else:
                    members.append(JobMember(node, address, node_rank, slot))
        return MemberList(in_succession(members, layout.first), tuple(known.commands), self.shares_home)

    def in_brief(self, held: "PackedMembers") -> "PackedMembers":
        """Returns a copy in which the parts that the receiver holds are empty."""
        pairs = zip(self.tables, itertools.chain(held.tables, itertools.repeat(b"")), strict=False)
        tables = tuple(b"" if table == theirs else table for table, theirs in pairs)
        return replace(self, tables=tables, layout=b"" if self.layout == held.layout else self.layout)

    def in_full(self, held: "PackedMembers") -> "PackedMembers":
        """Returns a copy with the parts that `in_brief` has left out."""
        tables = tuple(table or held.tables[index] for index, table in enumerate(self.tables))
        return replace(self, tables=tables, layout=self.layout or held.layout)

    def _all_tables(self) -> NodeTable:
        tables = [_decompressed(table, NodeTable) for table in self.tables]
        commands = [command for table in tables for command in table.commands]
        return NodeTable([row for table in tables for row in table.rows], commands[-MAX_COMMANDS:])


def _stretches(by_rank: list[JobMember], rows: dict[tuple[Node, str], int]) -> list[RowStretch]:
    stretches: list[RowStretch] = []
    continuation = None
    for member in by_rank:
        row, slots = rows[member.node, member.address], member.slots
        are_consecutive = slots and slots == _slots_from(slots[0], member.node)
        stretch = RowStretch(row, member.node_rank, slots[0] if are_consecutive else slots)
        if stretch == continuation:
            stretches[-1].length += 1
        else:
            stretches.append(stretch)
        continuation = RowStretch(row + 1, member.node_rank + 1, slots[-1] + 1 if are_consecutive else slots)
    return stretches


def _slots_from(first: int, node: Node) -> tuple[int, ...]:
    return tuple(range(first, first + node.workers))


def _compressed(part: Struct) -> bytes:
    return zlib.compress(msgspec.msgpack.encode(part))


def _decompressed(packed: bytes, kind: type[T]) -> T:
    return msgspec.msgpack.decode(zlib.decompressobj().decompress(packed, MAX_UNPACKED_BYTES), type=kind)
