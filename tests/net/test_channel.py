import asyncio
import pickle
import random
import struct
from unittest import mock

import msgspec
import pytest

from reconvene.net import channel as channel_module
from reconvene.net.channel import MAX_FRAME
from reconvene.net.connections import dial, request
from reconvene.net.credentials import Credentials
from reconvene.net.errors import Broken, ChannelClosed, ClosedByPeer, ClosedHere, FrameTooLarge, Unreachable


class Note(msgspec.Struct):
    number: int
    padding: bytes = b""


def frame(channel, payload):
    """What the channel would write for a message that is these bytes."""
    with (
        mock.patch.object(channel, "write") as write,
        mock.patch("msgspec.msgpack.encode", lambda _: payload),
    ):
        channel.send(Note(0))
    return write.call_args.args[0]


@pytest.fixture
def with_pair(serving):
    def run(scenario, credentials=None, times=1):
        async def main():
            async with serving(credentials) as (port, accepted):
                for _ in range(times):
                    ends = (
                        await dial(["127.0.0.1"], port, b"job", credentials or Credentials()),
                        await accepted.get(),
                    )
                    await scenario(*ends)
                    for end in ends:
                        end.abort()
                        await end.wait_closed()

        asyncio.run(main())

    return run


def test_what_was_sent_before_a_close_arrives_and_then_the_goodbye(with_pair):
    async def scenario(near, far):
        for number in range(5):
            near.send(Note(number, b"x" * (MAX_FRAME - 100)))
        near.close()
        assert [(await far.receive(Note)).number for _ in range(5)] == list(range(5))
        for _ in range(2):
            with pytest.raises(ClosedByPeer):
                await far.receive(Note)
            with pytest.raises(ClosedHere):
                near.send(Note(0))
            far.close()
            near.close()

    with_pair(scenario)


def test_a_close_frees_a_waiting_reader_and_a_crash_is_no_goodbye(with_pair):
    async def scenario(near, far):
        reading = asyncio.create_task(near.receive(Note))
        await asyncio.sleep(0)
        near.abort()
        with pytest.raises(ClosedHere):
            await reading
        with pytest.raises(Broken):
            await far.receive(Note)

    with_pair(scenario)


def test_a_cancelled_receive_loses_nothing(with_pair):
    async def scenario(near, far):
        whole = frame(near, msgspec.msgpack.encode(Note(7)))
        near.write(whole[:7])
        await far.peek(7)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(far.receive(Note), 0.01)
        near.write(whole[7:])
        assert await far.receive(Note) == Note(7)

    with_pair(scenario)


def test_a_request_gets_its_answer_or_says_how_long_it_waited(with_pair):
    async def scenario(near, far):
        far.send(Note(2))
        assert await request(near, Note(1), Note, 600) == Note(2)
        assert await far.receive(Note) == Note(1)
        with pytest.raises(Unreachable, match=r"^no answer within 0\.01 s$"):
            await request(near, Note(3), Note, 0.01)

    with_pair(scenario)


def test_a_large_frame_is_refused_by_the_sender_and_from_its_header_alone(with_pair):
    async def scenario(near, far):
        with pytest.raises(FrameTooLarge):
            near.send(Note(0, b"x" * MAX_FRAME))
        assert not near.closed
        near.write(struct.pack("!I", MAX_FRAME + 1))
        with pytest.raises(Broken, match=f"over the limit of {MAX_FRAME}"):
            await far.receive(Note)
        assert far.closed

    with_pair(scenario)


@pytest.mark.parametrize(
    "payload",
    [
        pickle.dumps(Note),
        b"\xc1",
        b"\x81\xa6number\xa1x",
        b"\x81\xa1a" + b"\x91" * 100_000,
        b"\xdd\xff\xff\xff\xff",
    ],
    ids=["pickle", "invalid", "mistyped", "deep", "endless"],
)
def test_a_malformed_message_breaks_the_channel(with_pair, payload):
    async def scenario(near, far):
        near.write(frame(near, payload))
        with pytest.raises(Broken, match="malformed"):
            await far.receive(Note)

    with_pair(scenario)


def test_a_peer_that_never_reads_cannot_fill_our_memory(with_pair):
    async def scenario(near, far):
        with pytest.raises(Broken, match="unread"):
            for number in range(200):
                near.send(Note(number, b"x" * (MAX_FRAME // 2)))
                await asyncio.sleep(0)
        assert near.closed

    with_pair(scenario)


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "tls"])
@pytest.mark.slow
def test_the_two_ends_closes_race(with_pair, tls, secure, monkeypatch):
    monkeypatch.setattr(channel_module, "LINGER", 0.02)
    seeds = iter(range(300))

    async def dawdle(rng):
        for _ in range(rng.randrange(6)):
            await asyncio.sleep(rng.choice([0, 0, 0, 0.001]))

    async def use(end, rng, act):
        endings = []

        async def keep_at(operation):
            try:
                while True:
                    await operation()
                    await dawdle(rng)
            except ChannelClosed as ending:
                assert end.closed
                endings.append(type(ending))

        received, sent = [], iter(range(10**6))

        async def receive():
            received.append((await end.receive(Note)).number)

        async def send():
            end.send(Note(next(sent)))

        async def finish():
            for _ in range(2 if act else 0):
                await dawdle(rng)
                act(end)
                assert end.closed

        await asyncio.gather(keep_at(receive), keep_at(send), finish())
        await end.wait_closed()
        await asyncio.gather(keep_at(receive), keep_at(send))
        assert len(set(endings)) == 1, "a channel ends for one reason"
        assert received == list(range(len(received)))
        assert act or endings[0] is not ClosedHere

    async def scenario(*ends):
        seed = next(seeds)
        print("seed", seed)
        rng = random.Random(seed)
        close, abort = channel_module.Channel.close, channel_module.Channel.abort
        acts = [rng.choice([close, close, abort]), rng.choice([close, close, abort, None])]
        rng.shuffle(acts)
        await asyncio.gather(*(use(end, rng, act) for end, act in zip(ends, acts, strict=True)))

    with_pair(scenario, Credentials(tls=tls() if secure else None), times=300)
