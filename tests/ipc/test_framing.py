"""Typed messages on a pair of sockets."""

import enum
import os
import signal
import socket
import threading
from dataclasses import dataclass
from pathlib import Path

import pytest

from reconvene.ipc import framing, spawn_protocol
from reconvene.membership.model import Failure, JobPolicy, Outcome
from reconvene.net.addresses import Endpoint
from reconvene.reasons import Code
from reconvene.spec import Command, CommandKind, JobSpec, NumaMode, Streams

NOT_UTF_8 = os.fsdecode(b"caf\xe9\xff")


class Colour(enum.Enum):
    RED = "red"


@dataclass(frozen=True)
class Sample:
    number: int = 0
    ratio: float = 0.0
    text: str = ""
    data: bytes = b""
    colour: Colour | None = None
    pair: tuple[int, str] = (0, "")
    numbers: frozenset[int] = frozenset()
    table: dict[int, list[str]] | None = None


@dataclass(frozen=True)
class Empty:
    pass


SPEC = JobSpec(
    Command(NOT_UTF_8, ("--rank=${local_rank}",), CommandKind.MODULE, import_path=("a", "b")),
    policy=JobPolicy(max_restarts=3),
    world_sizes=frozenset({2, 4}),
    rdzv_conf={"timeout": "3"},
    tee=Streams(1, {0: 3}),
    local_ranks_filter=frozenset(),
    dashboard_address=Endpoint("::1", 80),
    checkpoint_signal=signal.SIGUSR1,
    hang_timeout=float("inf"),
    numa_binding=NumaMode.CORE_COMPLEX,
)
OUTCOME = Outcome(
    1,
    Code.SEVERAL(Code.RAISED(error="why")),
    Failure(1, 0, "host", 7, -9, NOT_UTF_8),
    (2, 3),
    {2: Code.LOST_PEER()},
)


@pytest.fixture
def pair():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        yield ours, theirs


@pytest.mark.parametrize(
    "message",
    [
        Empty(),
        Sample(2**70, 0.1, "é\n\0" + NOT_UTF_8, bytes(range(256)), Colour.RED, (1, "a"), frozenset({3, 1})),
        Sample(table={1: ["a"], -2: []}),
        SPEC,
        OUTCOME,
        spawn_protocol.ForkWorker({NOT_UTF_8: NOT_UTF_8, "GONE": None}, 0, targets=(1, 2), is_worker=True),
        spawn_protocol.Preloaded(warnings=("A", "B"), files={NOT_UTF_8: 2**62}),
    ],
    ids=lambda message: type(message).__name__,
)
def test_a_message_arrives_as_it_was_sent(pair, message):
    framing.send(pair[0], message)
    assert framing.receive(pair[1], type(message)) == (message, [])
    assert framing.encode(message).isascii() and b"\n" not in framing.encode(message)


def test_enums_arrive_as_members_and_not_as_their_values():
    spec = framing.decode(framing.encode(SPEC), JobSpec)
    assert spec.checkpoint_signal is signal.SIGUSR1 and spec.numa_binding is NumaMode.CORE_COMPLEX


@pytest.mark.parametrize("message", [Sample(text=Path("logs")), Sample(table=object()), Sample(numbers={1})])
def test_a_value_that_cannot_be_sent_is_the_senders_error(message):
    with pytest.raises(TypeError, match="a message cannot hold"):
        framing.encode(message)


def test_descriptors_stay_with_their_message_and_are_not_inherited(pair):
    with open(os.devnull) as first, open(__file__) as second:
        framing.send(pair[0], Empty())
        framing.send(pair[0], Sample(1), [first.fileno(), second.fileno()])
        framing.send(pair[0], Sample(2))
        received = [framing.receive(pair[1], Empty | Sample) for _ in range(3)]
        assert [(message, len(descriptors)) for message, descriptors in received] == [
            (Empty(), 0),
            (Sample(1), 2),
            (Sample(2), 0),
        ]
        for file, copy in zip((first, second), received[1][1], strict=True):
            assert os.path.sameopenfile(file.fileno(), copy) and not os.get_inheritable(copy)
            os.close(copy)


def test_a_message_may_be_larger_than_the_sockets_buffer(pair):
    message = Sample(text="x" * 4_000_000)
    pair[0].settimeout(60)  # So the first write is partial.
    sender = threading.Thread(target=framing.send, args=(pair[0], message, [pair[0].fileno()]))
    sender.start()
    received, (copy,) = framing.receive(pair[1], Sample)
    sender.join()
    os.close(copy)
    assert received == message


@pytest.mark.parametrize("length", [0, 2, 4, -1])
def test_a_frame_that_is_cut_off_means_that_the_other_end_is_gone(pair, length):
    pair[0].sendall(framing.frame(Sample())[:length])
    pair[0].close()
    with pytest.raises(EOFError):
        framing.receive(pair[1], Sample)


def test_a_reset_means_that_the_other_end_is_gone(pair):
    framing.send(pair[1], Empty())
    pair[0].close()  # With a message unread.
    with pytest.raises(EOFError):
        framing.receive(pair[1], Empty)


def test_a_message_of_another_class_is_refused_and_the_next_one_is_read(pair):
    framing.send(pair[0], Empty())
    framing.send(pair[0], Sample(1))
    with pytest.raises(ValueError, match=r"expected a message of .*Sample"):
        framing.receive(pair[1], Sample)
    assert framing.receive(pair[1], Sample) == (Sample(1), [])


@pytest.mark.parametrize(
    "fields",
    [
        "null",
        "[]",
        '{"unknown": 1}',
        '{"number": "1"}',
        '{"number": 1.5}',
        '{"number": null}',
        '{"data": "a"}',
        '{"data": 1}',
        '{"colour": "blue"}',
        '{"pair": [1]}',
        '{"pair": ["a", 1]}',
        '{"numbers": 1}',
        '{"table": {"one": []}}',
        '{"table": []}',
    ],
)
def test_a_field_of_the_wrong_type_is_refused(fields):
    with pytest.raises(ValueError):
        framing.decode(f'["Sample", {fields}]'.encode(), Sample)


@pytest.mark.parametrize(
    "body",
    [b"", b"\xff", b"1", b"[]", b"[[], {}]", b'["ChildStarted", {}]', b'["ChildStarted"', b"[" * 100_000],
    ids=lambda body: repr(body[:20]),
)
def test_what_is_no_message_is_refused(body):
    with pytest.raises(ValueError):
        framing.decode(body, spawn_protocol.Reply)


def test_a_frame_may_be_longer_than_4_gib(monkeypatch):
    class Body(bytes):
        def __len__(self):
            return 5 * 2**30

    monkeypatch.setattr(framing, "encode", lambda _: Body())
    assert framing.HEADER.unpack(framing.frame(Empty())) == (5 * 2**30,)
