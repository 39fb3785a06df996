"""Which operations all ranks have asked for. Every rank runs this on the same input, and so agrees."""

import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

MAX_CACHED = 4096


class Kind(enum.StrEnum):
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
    Average = 0
    Sum = 1
    Adasum = 2
    Min = 3
    Max = 4
    Product = 5


class Form(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    device: str


class Request(NamedTuple):
    kind: Kind
    name: str
    forms: tuple[Form, ...] = ()
    op: Op = Op.Sum
    scales: tuple[float, float] = (1.0, 1.0)
    root: int = 0
    twin: int = 0
    """Which of the optimizers that have these parameter names."""
    splits: tuple[int, ...] = ()
    """The one field in which ranks may always differ."""


class Key(NamedTuple):
    kind: Kind
    name: str
    serial: int
    """Counts the calls, for operations that have no name of the user's."""

    def __str__(self) -> str:
        return (
            f"{self.kind} {self.name!r}"
            if self.name
            else f"{self.kind} number {self.serial + 1} without a name"
        )


class Match(NamedTuple):
    key: Key
    requests: dict[int, Request]
    """By rank in the set. A rank that has joined has none."""
    error: str
    latest: frozenset[int]
    """The ranks that had news in the round that completed it."""

    @property
    def request(self) -> Request:
        return next(iter(self.requests.values()))


# A request that every rank has seen before travels as its number.
Item = tuple[Request | int, int]
_JOIN = Key(Kind.JOIN, "", 0)
_ROWS_MAY_DIFFER = (Kind.ALLGATHER, Kind.ALLTOALL)
_GO_ON_WITHOUT_JOINED = (Kind.ALLREDUCE, Kind.BARRIER, Kind.GRADIENTS)


class Negotiation:
    def __init__(self, ranks: Sequence[int]) -> None:
        self._ranks = ranks
        self._waiting: dict[Key, dict[int, Request]] = {}
        self._numbers: dict[Request, int] = {}
        self._known: list[Request] = []

    def item_for(self, request: Request, serial: int) -> Item:
        return self._numbers.get(request, request), serial

    def take_round(self, items_by_rank: Sequence[Sequence[Item]]) -> list[Match]:
        for rank, items in enumerate(items_by_rank):
            for given, serial in items:
                request = self._known[given] if isinstance(given, int) else given
                if request not in self._numbers:
                    self._numbers[request] = len(self._known)
                    self._known.append(request)
                self._waiting.setdefault(Key(request.kind, request.name, serial), {})[rank] = request
        if len(self._known) > MAX_CACHED:
            self._numbers, self._known = {}, []
        return list(self._matches(frozenset(rank for rank, items in enumerate(items_by_rank) if items)))

    def missing(self, key: Key) -> list[int]:
        """The global ranks that have yet to ask for it, as far as the last round showed."""
        asked = self._waiting.get(key)
        return [rank for index, rank in enumerate(self._ranks) if asked and index not in asked]

    def _matches(self, latest: frozenset[int]) -> Iterator[Match]:
        joined = set(self._waiting.get(_JOIN, ()))
        for key, requests in sorted(self._waiting.items(), key=lambda entry: entry[0] == _JOIN):
            if len(joined | requests.keys()) == len(self._ranks):
                del self._waiting[key]
                yield Match(key, requests, self._flaw(key, requests), latest)

    def _flaw(self, key: Key, requests: dict[int, Request]) -> str:
        if len(requests) < len(self._ranks) and key.kind not in _GO_ON_WITHOUT_JOINED:
            return f"{key} cannot run while a rank has joined"
        (first, ours), *others = sorted(requests.items())
        for rank, theirs in others:
            for (what, one), (_, other) in zip(_aspects(ours), _aspects(theirs), strict=False):
                if one != other:
                    ranks = self._ranks[first], self._ranks[rank]
                    return (
                        f"Mismatched {what} in {key}: rank {ranks[0]} has {one}, rank {ranks[1]} has {other}"
                    )
        return ""


def _aspects(request: Request) -> Iterator[tuple[str, object]]:
    yield "numbers of tensors", len(request.forms)
    for dtype, shape, device in request.forms:
        yield "data types", dtype
        yield "devices", device
        yield "shapes", ["any", *shape[1:]] if request.kind in _ROWS_MAY_DIFFER else list(shape)
    yield "reductions", request.op.name
    yield "scale factors", request.scales
    yield "root ranks", request.root
    yield "optimizers with the same parameter names", request.twin
