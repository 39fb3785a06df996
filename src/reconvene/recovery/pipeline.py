"""Moves tensors' bytes between ranks in chunks, with just enough under way to keep the links busy.

A send and its receive must both be started before either ends. No ranks wait for each other in a circle as
long as all start their messages in one common order, since a rank waits only for its earlier ones.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from reconvene._compat.torch.state import copy_all
from reconvene.recovery.exchange import TAG, Group
from reconvene.recovery.memory.files import aligned, view
from reconvene.recovery.message_waiter import MessageWaiter
from reconvene.recovery.replication import bytes_of

CHUNK = 4 * 1024 * 1024
# Copying a smaller tensor together with others costs less than a message of its own.
WORTH_A_MESSAGE = 256 * 1024
# So many chunks' bytes are under way in each direction. A generation's end waits for them.
CHUNKS_FOR_A_PEER, CHUNKS_IN_ALL = 2, 16
# A death hardly ever falls in the middle of a message this short, so it needs no thread to wait for it.
WRITTEN_AT_ONCE = 64 * 1024


@dataclass
class Segment:
    """Bytes that lie together at both ends: those of one large tensor, or of several small ones."""

    offsets: dict[int, int] = field(default_factory=dict)  # That of each tensor, by its number.
    size: int = 0

    def chunks(self) -> list[slice]:
        """Returns the range of each of its messages. They are of about equal length."""
        length = aligned(-(-self.size // -(-self.size // CHUNK)))
        return [slice(start, min(start + length, self.size)) for start in range(0, self.size, length)]


def segments_of(sizes: Sequence[int]) -> list[Segment]:
    """Divides tensors of these sizes into segments. An empty tensor is in none."""
    large = [Segment({number: 0}, size) for number, size in enumerate(sizes) if size >= WORTH_A_MESSAGE]
    packs: list[Segment] = []
    for number, size in enumerate(sizes):
        if 0 < size < WORTH_A_MESSAGE:
            if not packs or aligned(packs[-1].size) + size > CHUNK:
                packs.append(Segment())
            packs[-1].offsets[number] = offset = aligned(packs[-1].size)
            packs[-1].size = offset + size
    return large + packs


@torch.no_grad()
def pack(segment: Segment, tensors: Sequence[Tensor]) -> Tensor:
    """Returns a segment's bytes. Those of one tensor stay on its device, and are no copy if they can be."""
    members = [tensors[number] for number in segment.offsets]
    if len(members) == 1:
        return bytes_of(members[0])
    data = torch.zeros(segment.size, dtype=torch.uint8, device="cpu")  # The gaps are sent too.
    copy_all(_views(data, segment, tensors), members)
    return data


def _views(data: Tensor, segment: Segment, tensors: Sequence[Tensor]) -> list[Tensor]:
    return [
        view(data, offset, (tensors[number].shape, tensors[number].dtype, data.device))
        for number, offset in segment.offsets.items()
    ]


@dataclass(eq=False)
class PendingChunk:
    """A chunk that is being sent or received."""

    work: dist.Work | None  # It is None once it has been waited for, as Gloo allows that only once.
    peer: int
    size: int
    then: Callable[[], None] | None = None


class Pipeline:
    """This rank's messages on one Gloo group, in a `with` block whose end waits for them all."""

    def __init__(self, group: Group, check: Callable[[], None] | None = None) -> None:
        """Takes a `check` that raises to give up. It is called before each message, and during long waits."""
        self.group = group
        self._check = check or (lambda: None)
        self._waiter = MessageWaiter(self._check)
        self._sends: collections.deque[PendingChunk] = collections.deque()
        self._receives: collections.deque[PendingChunk] = collections.deque()

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if not error_type:
                self.flush()
        finally:
            self._waiter.close(each.work for each in (*self._receives, *self._sends) if each.work)

    def send(self, chunk: Tensor, peer: int) -> None:
        """Starts to send bytes, which may be on any device."""
        chunk = chunk.cpu()
        self._make_room(self._sends, peer, len(chunk))
        self._sends.append(PendingChunk(dist.isend(chunk, peer, self.group, TAG), peer, len(chunk)))

    def receive(self, chunk: Tensor, peer: int, then: Callable[[], None] | None = None) -> PendingChunk:
        """Starts to receive bytes on the CPU. `then` is called some time after they have come."""
        self._make_room(self._receives, peer, len(chunk))
        self._receives.append(PendingChunk(dist.irecv(chunk, peer, self.group, TAG), peer, len(chunk), then))
        return self._receives[-1]

    def wait(self, chunk: PendingChunk) -> None:
        """Waits for one message, within the group's timeout."""
        work, then, chunk.work, chunk.then = chunk.work, chunk.then, None, None
        if work and chunk.size > WRITTEN_AT_ONCE:
            self._waiter.wait(work)
        elif work:
            work.wait()
        if then:
            then()

    def flush(self) -> None:
        """Waits until every receive and then every send that has been started has ended."""
        for pending in (self._receives, self._sends):
            while pending:
                self.wait(pending.popleft())

    def trade(self, sends: Mapping[int, Sequence[Tensor]], receives: Mapping[int, Sequence[Tensor]]) -> None:
        """Sends these tensors to each peer, and fills those from each, all at once. The peers call it too."""
        rank = dist.get_rank()
        streams = {(rank, peer): self._sending(tensors, peer) for peer, tensors in sends.items()}
        streams |= {(peer, rank): self._receiving(tensors, peer) for peer, tensors in receives.items()}
        # By the distance first, so that each rank begins with another peer.
        order = sorted(streams, key=lambda pair: ((pair[1] - pair[0]) % dist.get_world_size(), pair))
        for _ in itertools.zip_longest(*map(streams.__getitem__, order)):
            pass
        self.flush()

    def _sending(self, tensors: Sequence[Tensor], peer: int) -> Iterator[None]:
        for segment in segments_of([tensor.nbytes for tensor in tensors]):
            data = pack(segment, tensors)
            for chunk in segment.chunks():
                self.send(data[chunk], peer)
                yield

    def _receiving(self, tensors: Sequence[Tensor], peer: int) -> Iterator[None]:
        for segment in segments_of([tensor.nbytes for tensor in tensors]):
            members, unpack = [tensors[number] for number in segment.offsets], None
            if len(members) == 1 and members[0].is_contiguous():
                data = bytes_of(members[0])
            else:
                data = torch.empty(segment.size, dtype=torch.uint8, device="cpu")
                unpack = functools.partial(copy_all, members, _views(data, segment, tensors))
            for chunk in segment.chunks():
                self.receive(data[chunk], peer, unpack if chunk.stop == segment.size else None)
                yield

    def _make_room(self, pending: collections.deque[PendingChunk], peer: int, size: int) -> None:
        theirs = [each for each in pending if each.peer == peer]
        while size + sum(each.size for each in theirs) > CHUNKS_FOR_A_PEER * CHUNK:
            pending.remove(oldest := theirs.pop(0))
            self.wait(oldest)
        while size + sum(each.size for each in pending) > CHUNKS_IN_ALL * CHUNK:
            self.wait(pending.popleft())
        self._check()
