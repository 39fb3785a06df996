"""Finds the operations that all ranks have asked for. Every rank runs this on one input, and so agrees."""

import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

MAX_CACHED = 4096
# The factors before and after a reduction.
Scales = tuple[float, float]


class Kind(enum.StrEnum):
    """The collectives that a rank can ask for."""

    ALLREDUCE = enum.auto()
    ALLGATHER = enum.auto()
    BROADCAST = enum.auto()
    ALLTOALL = enum.auto()
    REDUCESCATTER = enum.auto()
    BARRIER = enum.auto()
    JOIN = enum.auto()
    GRADIENTS = enum.auto()
    """All of one optimizer's buckets, for one step."""


class Op(enum.IntEnum):
    """The ways in which a reduction combines values, by Horovod's names and numbers."""

    Average = 0
    Sum = 1
    Adasum = 2
    Min = 3
    Max = 4
    Product = 5


class TensorInfo(NamedTuple):
    """What peers are told about a tensor."""

    dtype: str
    shape: tuple[int, ...]
    device: str


class RankRequest(NamedTuple):
    """What one rank asks of an operation."""

    kind: Kind
    name: str
    tensors: tuple[TensorInfo, ...] = ()
    op: Op = Op.Sum
    scales: Scales = (1.0, 1.0)
    root: int = 0
    instance: int = 0
    """The optimizer's number among those that have the same parameter names."""
    splits: tuple[int, ...] = ()
    """The rows that an alltoall sends to each rank. Only here may ranks always differ."""


class Key(NamedTuple):
    """What tells an operation from all others in flight."""

    kind: Kind
    name: str
    serial: int
    """The number of the call, for operations that the user has not named."""

    def __str__(self) -> str:
        if self.name:
            return f"{self.kind} {self.name!r}"
        return f"{self.kind} number {self.serial + 1} without a name"


class Match(NamedTuple):
    """An operation that all ranks have asked for. It has an error if their requests do not fit."""

    key: Key
    requests: dict[int, RankRequest]
    """The request of each rank in the set, except those that have joined."""
    error: str
    latest: frozenset[int]
    """The ranks that sent requests in the round that completed it."""

    @property
    def request(self) -> RankRequest:
        """One of its requests, which stands for all in the fields that must be equal."""
        return next(iter(self.requests.values()))


# A request and its serial. One that every rank has seen before travels as its number.
Item = tuple[RankRequest | int, int]
_JOIN = Key(Kind.JOIN, "", 0)
_ROWS_MAY_DIFFER = (Kind.ALLGATHER, Kind.ALLTOALL)
_GO_ON_WITHOUT_JOINED = (Kind.ALLREDUCE, Kind.BARRIER, Kind.GRADIENTS)


class Negotiation:
    """The requests of one process set that wait for a match."""

    def __init__(self, ranks: Sequence[int]) -> None:
        self._ranks = ranks
        self._waiting: dict[Key, dict[int, RankRequest]] = {}
        self._numbers: dict[RankRequest, int] = {}
        self._known: list[RankRequest] = []

    def item_for(self, request: RankRequest, serial: int) -> Item:
        """Returns what to send to the peers for a request."""
        return self._numbers.get(request, request), serial

    def take_round(self, items_by_rank: Sequence[Sequence[Item]]) -> list[Match]:
        """Takes what each rank has sent in one round, and returns the matches that this completes."""
        for rank, items in enumerate(items_by_rank):
            for sent, serial in items:
                request = self._known[sent] if isinstance(sent, int) else sent
                if request not in self._numbers:
                    self._numbers[request] = len(self._known)
                    self._known.append(request)
                self._waiting.setdefault(Key(request.kind, request.name, serial), {})[rank] = request
        if len(self._known) > MAX_CACHED:
            self._numbers, self._known = {}, []
        return list(self._matches(frozenset(rank for rank, items in enumerate(items_by_rank) if items)))

    def missing(self, key: Key) -> list[int]:
        """Returns the global ranks that have yet to ask for an operation, as of the last round."""
        asked = self._waiting.get(key)
        return [rank for index, rank in enumerate(self._ranks) if asked and index not in asked]

    def _matches(self, latest: frozenset[int]) -> Iterator[Match]:
        joined = set(self._waiting.get(_JOIN, ()))
        for key, requests in sorted(self._waiting.items(), key=lambda entry: entry[0] == _JOIN):
            if len(joined | requests.keys()) == len(self._ranks):
                del self._waiting[key]
                yield Match(key, requests, self._error(key, requests), latest)

    def _error(self, key: Key, requests: dict[int, RankRequest]) -> str:
        if len(requests) < len(self._ranks) and key.kind not in _GO_ON_WITHOUT_JOINED:
            return f"{key} cannot run while a rank has joined"
        (first, ours), *others = sorted(requests.items())
        for rank, theirs in others:
            for (what, one), (_, other) in zip(
                _compared_fields(ours), _compared_fields(theirs), strict=False
            ):
                if one != other:
                    values = f"rank {self._ranks[first]} has {one}, rank {self._ranks[rank]} has {other}"
                    return f"Mismatched {what} in {key}: {values}"
        return ""


def _compared_fields(request: RankRequest) -> Iterator[tuple[str, object]]:
    yield "numbers of tensors", len(request.tensors)
    for dtype, shape, device in request.tensors:
        yield "data types", dtype
        yield "devices", device
        yield "shapes", ["any", *shape[1:]] if request.kind in _ROWS_MAY_DIFFER else list(shape)
    yield "reductions", request.op.name
    yield "scale factors", request.scales
    yield "root ranks", request.root
    yield "optimizers with the same parameter names", request.instance
