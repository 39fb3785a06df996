import asyncio
import contextlib
import itertools
import struct
from unittest import mock

import msgspec
import pytest

from reconvene.membership.events import Closed, Send
from reconvene.membership.messages import OpenWatch
from reconvene.net import connections, handshake
from reconvene.net.channel import Channel
from reconvene.net.connections import connect, dial
from reconvene.net.credentials import Credentials
from reconvene.net.errors import Broken, ChannelClosed, NetworkError, Rejected, Unreachable
from reconvene.net.handshake import MAGIC, Challenge
from reconvene.rendezvous.links import Links

LOCAL = ["127.0.0.1"]
TOKEN = b"a token that must never travel"


async def hang_up(*channels):
    for channel in channels:
        channel.abort()
        await channel.wait_closed()


@contextlib.asynccontextmanager
async def raw_server(behave):
    done = asyncio.Event()

    async def attend(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            await behave(reader, writer)
            await reader.read()
        done.set()

    async with await asyncio.start_server(attend, LOCAL[0], 0) as server:
        yield server.sockets[0].getsockname()[1]
        await done.wait()


def refusal(serving, listener, caller, service=b"job"):
    """The caller's error. The listener must not have let it in."""
    sockets, connection_made = [], Channel.connection_made

    def note_socket(channel, transport):
        sockets.append(transport.get_extra_info("socket"))
        connection_made(channel, transport)

    async def main():
        async with serving(listener) as (port, accepted):
            with pytest.raises(NetworkError) as caught:
                await dial(LOCAL, port, service, caller)
            assert accepted.empty()
        while any(each.fileno() >= 0 for each in sockets):  # Only the loop can release them.
            await asyncio.sleep(0.001)
        return caught.value

    with mock.patch.object(Channel, "connection_made", note_socket):
        return asyncio.run(main())


@pytest.mark.parametrize(
    ("listener", "caller", "complaint"),
    [
        (TOKEN, b"other", "its token is not ours"),
        (TOKEN, b"", "it uses a token and we do not"),
        (b"", TOKEN, "we use a token and it does not"),
    ],
)
def test_tokens_must_match(serving, listener, caller, complaint):
    error = refusal(serving, Credentials(listener), Credentials(caller))
    assert (type(error), str(error)) == (Rejected, complaint)


@pytest.mark.parametrize(
    ("home", "script", "proved"),
    [(b"h", b"s", b"h"), (b"h", b"x", b"h"), (b"x", b"s", b"s"), (b"", b"s", b"s")],
)
def test_the_strongest_key_in_common_is_proved(serving, home, script, proved):
    async def main():
        async with serving(Credentials(home_key=b"h", script_key=b"s")) as (port, accepted):
            ends = await dial(LOCAL, port, b"job", Credentials(home_key=home, script_key=script))
            ends = ends, await accepted.get()
            assert [end.key for end in ends] == [proved, proved]
            await hang_up(*ends)

    asyncio.run(main())


def test_a_caller_with_no_key_in_common_is_told_to_give_a_token(serving):
    ours = Credentials(home_key=b"h", script_key=b"s")
    for caller in (Credentials(home_key=b"x", script_key=b"y"), Credentials()):
        assert "RECONVENE_TOKEN or with --token-file" in str(refusal(serving, ours, caller))
    ours.follow_run(True, "secret")
    for caller, listener in itertools.permutations([ours, Credentials(script_key=b"s")]):
        assert type(refusal(serving, listener, caller)) is Rejected


def test_members_that_share_neither_home_nor_script_have_the_runs_key(serving):
    one, other = Credentials(home_key=b"h", script_key=b"s"), Credentials(home_key=b"x", script_key=b"y")
    for each in (one, other):
        each.follow_run(False, "secret")
    assert len({*one.keys} & {*other.keys}) == 1 and b"s" in one.keys


@pytest.mark.parametrize("harm", ["none", "change", "repeat", "leave out", "reflect", "forge"])
def test_what_follows_the_handshake_cannot_be_read_or_tampered_with(serving, harm):
    said = [Challenge(b"a line of source", b"%d" % number) for number in range(2)]

    async def main():
        async with serving(Credentials(TOKEN)) as (port, accepted):
            caller, listener = await dial(LOCAL, port, b"job", Credentials(TOKEN)), await accepted.get()
            frames = []
            for end in (caller, listener):
                with mock.patch.object(end, "write", frames.append):
                    for message in said:
                        end.send(message)
            assert b"source" not in b"".join(frames) and len(set(frames)) == 4
            plain = msgspec.msgpack.encode(said[0])
            sent = {
                "none": frames[0] + frames[1],
                "change": frames[0][:-1] + bytes([frames[0][-1] ^ 1]) + frames[1],
                "repeat": frames[0] * 2,
                "leave out": frames[1] + frames[1],
                "reflect": frames[2] + frames[3],
                "forge": frames[0] + struct.pack("!I", len(plain)) + plain,
            }
            caller.write(sent[harm])
            with contextlib.nullcontext() if harm == "none" else pytest.raises(Broken, match="was changed"):
                assert [await listener.receive(Challenge) for _ in said] == said
            await hang_up(caller, listener)

    asyncio.run(main())


def test_another_jobs_port_is_not_joined(serving):
    assert "another reconvene job" in str(refusal(serving, Credentials(), Credentials(), b"other"))


def test_tls_is_checked_both_ways(serving, tls):
    ours = Credentials(tls=tls())
    assert "it uses TLS and we do not" in str(refusal(serving, ours, Credentials()))
    assert "TLS failed" in str(refusal(serving, Credentials(tls=tls(signer="theirs")), ours))
    assert "accept our certificate" in str(refusal(serving, ours, Credentials(tls=tls(signer="theirs"))))


def test_the_token_never_travels_and_a_recording_proves_nothing(serving):
    heard = {"caller": bytearray(), "listener": bytearray()}

    async def main():
        async with serving(Credentials(TOKEN)) as (port, accepted):

            async def eavesdrop(reader, writer):
                async def copy(source, target, side):
                    while data := await source.read(4096):
                        heard[side] += data
                        target.write(data)
                    target.close()

                upstream = await asyncio.open_connection(LOCAL[0], port)
                await asyncio.gather(
                    copy(reader, upstream[1], "caller"), copy(upstream[0], writer, "listener")
                )

            async with raw_server(eavesdrop) as tapped:
                await hang_up(await dial(LOCAL, tapped, b"job", Credentials(TOKEN)), await accepted.get())
            assert TOKEN not in heard["caller"] + heard["listener"]

            replay = await connect(LOCAL, port)
            replay.write(bytes(heard["caller"]))
            await replay.wait_closed()
            assert accepted.empty()

        async def pose_as_listener(reader, writer):
            writer.write(heard["listener"])

        async with raw_server(pose_as_listener) as port:
            with pytest.raises(Rejected, match="its token is not ours"):
                await dial(LOCAL, port, b"job", Credentials(TOKEN))

    asyncio.run(main())


@pytest.mark.parametrize(
    ("sent", "error", "complaint"),
    [
        (b"", Unreachable, "does not answer as reconvene within"),
        (b"SSH-2.0\r\n", Unreachable, "another program owns the port: it sent b'SSH-2.0"),
        (MAGIC + struct.pack("!H??", 99, False, False), Rejected, "speaks protocol 99 and we speak 9"),
    ],
)
def test_what_else_may_own_the_port(monkeypatch, sent, error, complaint):
    if not sent:
        monkeypatch.setattr(handshake, "DEADLINE", 0.05)

    async def speak(reader, writer):
        writer.write(sent)

    async def main():
        async with raw_server(speak) as port:
            with pytest.raises(error, match=complaint):
                await dial(LOCAL, port, b"job", Credentials())

    asyncio.run(main())


def test_silent_callers_are_bounded_and_do_not_keep_others_out(serving, monkeypatch):
    monkeypatch.setattr(connections, "MAX_HANDSHAKES", 4)
    monkeypatch.setattr(connections, "DEADLINE", 600)

    async def main():
        async with serving() as (port, accepted):
            silent = [await connect(LOCAL, port) for _ in range(10)]
            await hang_up(await dial(LOCAL, port, b"job", Credentials()), await accepted.get())
            oldest, newest = silent[:7], silent[7:]
            monkeypatch.setattr(connections, "DEADLINE", 0.01)
            for channel in [*oldest, await connect(LOCAL, port)]:  # To make room, and at the deadline.
                with pytest.raises(ChannelClosed):
                    await channel.read(1)
            assert not any(channel.closed for channel in newest)
            await hang_up(*newest)

    asyncio.run(main())


def test_a_link_that_proved_the_scripts_key_ends_once_only_the_homes_counts(serving):
    ours, events = Credentials(home_key=b"h", script_key=b"s"), []

    async def main():
        async with serving(ours) as (port, accepted), asyncio.TaskGroup() as tasks:
            links, callers = Links(b"job", ours, tasks.create_task, events.append, None), []
            for home in (b"x", b"h"):
                callers.append(await dial(LOCAL, port, b"job", Credentials(home_key=home, script_key=b"s")))
                tasks.create_task(links.attend(await accepted.get(), 600))
            await asyncio.sleep(0)
            ours.follow_run(True, "secret")
            links.drop_weaker()
            for link in (-1, -2):
                links.send(Send(link, OpenWatch("secret")))
            with pytest.raises(Broken):
                await callers[0].receive(OpenWatch)
            assert await callers[1].receive(OpenWatch) == OpenWatch("secret")
            assert [(type(event), event.link) for event in events] == [(Closed, -1)]
            await hang_up(*callers)

    asyncio.run(main())
