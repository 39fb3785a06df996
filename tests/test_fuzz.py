"""Damaged input is read or refused by our own error, within bounded time and memory.

Each case starts from good input and a fixed seed. `--mutations N` plays more.
"""

import asyncio
import random
import socket
import struct
import tracemalloc

import msgspec
import pytest

from reconvene.constants import MAX_WORKERS
from reconvene.diagnosis import log_reader, merging
from reconvene.diagnosis.account import Account
from reconvene.diagnosis.page import page
from reconvene.diagnosis.timeline import build_timeline
from reconvene.errors import UsageError
from reconvene.membership import messages as m
from reconvene.membership.members import JobMember, MemberList
from reconvene.membership.model import Failure, JobPolicy, Node, Outcome, Route
from reconvene.membership.packing import PackedMembers
from reconvene.membership.state import JobState, LogPosition
from reconvene.net import addresses, handshake
from reconvene.net.channel import Channel
from reconvene.net.errors import NetworkError
from reconvene.reasons import Code
from reconvene.schedulers.node_list import expand_counts, expand_nodes
from reconvene.ssh import hosts
from tests.support import ROOT

MAX_MEMORY = 64 * 2**20
PIECES = [
    b"\0",
    b"\xff" * 4,
    b"[",
    b"]",
    b":",
    b"-",
    b",",
    b" ",
    b"\n",
    b"@",
    b"%",
    b"9" * 30,
    b"1e999",
    b"\xc3\xa9",
]
NODE, POLICY = Node("id", "host", 1, 2), JobPolicy("job", 1, 2)
FAILURE = Failure(0, 0, "host", 1, 1, "trace")
JOB_STATE = JobState(
    "run",
    1,
    POLICY,
    PackedMembers().changed_to(MemberList((JobMember(NODE, "::1", 0),))),
    1,
    outcome=Outcome(1, Code.WORKER_FAILED(Code.FATAL_EXIT_CODE(), failure=FAILURE.headline), FAILURE),
)
MESSAGES = [
    m.Hello("id", LogPosition("run", 1), job_state=JOB_STATE),
    m.Join(NODE, POLICY, Route("a", "b"), m.NodeState(failure=FAILURE), "run", 1, False, 0.0, False, (), 0.0),
    m.Heartbeat(1.0, 2.0, Code.NO_QUORUM(Code.SILENT_NODES(Code.NODE(host="a", pid=1))), True, 0),
]


def framed(message):
    payload = msgspec.msgpack.encode(message)
    return struct.pack("!I", len(payload)) + payload


@pytest.fixture
def mutants(request):
    def of(*samples, share=1.0):
        dice = random.Random(request.node.name)
        for _ in range(round(share * request.config.getoption("--mutations"))):
            data = dice.choice(samples)
            for _ in range(dice.randint(1, 3)):
                start = dice.randrange(len(data) + 1)
                end = start + dice.choice([0, 1, 1, 4, 40])
                repeated = data[start:end] * dice.choice([2, 30, 1000])
                new = dice.choice([b"", dice.randbytes(1), dice.choice(PIECES), repeated])
                data = data[:start] + new + data[end:]
            yield data

    tracemalloc.start()
    try:
        yield of
        assert tracemalloc.get_traced_memory()[1] < MAX_MEMORY
    finally:
        tracemalloc.stop()


def survive(inputs, read, refusal):
    """Both must happen, or the mutations test nothing."""
    ends = set()
    for data in inputs:
        try:
            read(data)
            ends.add("read")
        except refusal as error:
            assert type(error) is refusal or refusal is NetworkError, (data, error)
            assert 0 < len(str(error)) < 2000, (data, error)
            ends.add("refused")
    assert ends == {"read", "refused"}


def as_text(read):
    return lambda data: read(data.decode(errors="surrogateescape"))


def after_receiving(runner, read):
    async def play(data):
        ours, theirs = socket.socketpair()
        _, channel = await asyncio.get_running_loop().create_unix_connection(Channel, sock=ours)
        try:
            with theirs:
                theirs.sendall(data[:100_000])
                theirs.shutdown(socket.SHUT_WR)
                await read(channel)
        finally:
            channel.abort()
            await channel.wait_closed()

    return lambda data: runner.run(play(data))


def test_frames(mutants):
    with asyncio.Runner() as runner:
        read = after_receiving(runner, lambda channel: channel.receive(m.AnyMessage))
        survive(mutants(*map(framed, MESSAGES)), read, NetworkError)


def test_handshakes_never_succeed_without_the_token(mutants):
    greeting = handshake.MAGIC + struct.pack("!H??", handshake.VERSION, True, False)
    recording = (
        greeting + framed(handshake.Challenge(b"job", bytes(32))) + framed(handshake.Proof((bytes(32),)))
    )
    refusals = set()
    with asyncio.Runner() as runner:
        for number, data in enumerate(mutants(recording)):

            def shake(channel, calling=number % 2):
                return handshake.shake_hands(
                    channel, b"job", handshake.Credentials(b"secret"), calling=calling
                )

            with pytest.raises(NetworkError) as refusal:
                after_receiving(runner, shake)(data)
            refusals.add(str(refusal.value)[:14])
    assert {"its token is n", "another progra", "another reconv", "it speaks prot"} <= refusals


def test_endpoints(mutants):
    def read(text):
        endpoint = addresses.parse_endpoint(text, 1)
        assert addresses.parse_endpoint(str(endpoint), None) == endpoint

    survive(
        mutants(b"head.example:29400", b"[fe80::1%eth0]:80", b"10.0.0.1", b"::1"), as_text(read), ValueError
    )


def test_hostfiles(mutants):
    def read(data):
        for name, slots in hosts.of_lines(data, "file", add_up=True).items():
            assert not name.startswith("-") and name.isprintable() and " " not in name, name
            assert slots is None or 0 < slots <= MAX_WORKERS

    sample = b"a slots=2 max-slots=4 # note\r\nme@b.example:8\n[::1]:2\nfe80::1%eth0\n"
    survive(mutants(sample, sample.decode().encode("utf-16")), read, UsageError)


@pytest.mark.parametrize(
    ("expand", "sample"), [(expand_nodes, b"r[0-1]n[08-10,15],gpu3"), (expand_counts, b"2(x3),1")]
)
def test_node_lists(mutants, expand, sample):
    survive(mutants(sample), as_text(expand), ValueError)


@pytest.mark.parametrize("version", [1, 2])
def test_event_logs(mutants, tmp_path, version):
    def read(data):
        path.write_bytes(data)
        for logs in ([log_reader.read(path)], [log_reader.read(path), log_reader.read(whole)]):
            header, logged, _ = merging.merged(logs)
            told = build_timeline(header, Account(logged).until(0.0))
            assert told.overview.goodput is None or 0 <= told.overview.goodput <= 1
            assert sum(told.overview.time.values()) == pytest.approx(told.overview.seconds, abs=0.01)
            assert page(told).count(b"</script>") == 2

    path, whole = tmp_path / "events.jsonl", ROOT / f"tests/diagnosis/events-{version}.jsonl"
    survive(mutants(whole.read_bytes(), share=0.5), read, UsageError)
