"""`reconvene serve`."""

import asyncio
import contextlib
import signal
import socket
import sys

import pytest

from reconvene.constants import MAX_NODES
from reconvene.membership.directory import Answer, Claim, Granted, Redirect
from reconvene.membership.state import LogPosition
from reconvene.net.connections import MAX_HANDSHAKES, allow_many_connections, dial
from reconvene.net.credentials import Credentials
from reconvene.net.errors import ChannelClosed
from reconvene.rendezvous.directory import SERVICE
from tests.support import DEADLINE

SERVE = (sys.executable, "-m", "reconvene", "serve")


@pytest.fixture
def served_port(launch):
    server = launch("--host=127.0.0.1", "--port=0", launcher=SERVE)
    return int(server.wait_for(r"serving the rendezvous endpoint on 127.0.0.1:(\d+)")[0])


async def claim(port, coordinator_port):
    channel = await dial(["127.0.0.1"], port, SERVICE, Credentials())
    channel.send(Claim(b"job", coordinator_port, "host", "command", False, LogPosition()))
    return channel, await channel.receive(Answer)


@pytest.mark.slow
def test_a_job_outlives_all_of_its_first_nodes_and_the_directory(fleet, launch):
    def serve():
        server = launch(launcher=SERVE, on=fleet.hosts["D"])
        server.wait_for("serving the rendezvous endpoint on port 29400")
        return server

    server, fleet.endpoint = serve(), fleet.hosts["D"].address
    fleet.form("AB", "1:2")
    server.signal(signal.SIGTERM)
    server.ends_with(0)
    fleet.start("C").wait_for("waiting for the endpoint")
    server = serve()
    fleet.agents["C"].wait_for("this node is a spare")
    assert fleet.starts("A") == fleet.starts("B") == [2]

    server.signal(signal.SIGKILL)
    fleet.kill("A")
    fleet.settles_as("CB")
    fleet.kill("B")
    fleet.settles_as("C")
    serve()
    fleet.start("A")
    fleet.settles_as("CA")
    fleet.finish()
    assert fleet.starts("A") == [2]


@pytest.mark.slow
def test_an_entry_expires_when_its_holder_falls_silent(served_port):
    async def scenario():
        holder, first = await claim(served_port, 1111)
        second_caller, second = await claim(served_port, 2222)
        with pytest.raises(ChannelClosed):
            await holder.receive(Answer)
        third_caller, third = await claim(served_port, 3333)
        for channel in (holder, second_caller, third_caller):
            channel.close()
            await channel.wait_closed()
        return type(first), second, type(third)

    assert asyncio.run(scenario()) == (Granted, Redirect(None, 1111), Granted)


@pytest.mark.slow
def test_callers_that_never_shake_hands_are_bounded_and_block_no_one(served_port):
    async def ask():
        channel, answer = await claim(served_port, 1111)
        channel.close()
        await channel.wait_closed()
        return answer

    allow_many_connections()
    with contextlib.ExitStack() as cleanup:
        mutes = [
            cleanup.enter_context(socket.create_connection(("127.0.0.1", served_port), DEADLINE))
            for _ in range(MAX_HANDSHAKES + MAX_NODES + 100)
        ]
        assert isinstance(asyncio.run(ask()), Granted)
        for mute in mutes[:100]:
            assert mute.recv(1, socket.MSG_DONTWAIT) == b""
        for mute in mutes:
            assert mute.recv(1) == b""


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("--host=127.0.0.1 --port={}", "cannot listen on 127.0.0.1:{}: Address already in use"),
        ("--port=http", "the port must be a number"),
        ("--host=a/b", "expected a host name or an IP address"),
        ("train.py", "unrecognized arguments: train.py"),
    ],
)
def test_bad_usage_gets_one_line(launch, served_port, words, complaint):
    (line,) = launch(*words.format(served_port).split(), launcher=SERVE).ends_with(2).err.splitlines()
    assert complaint.format(served_port) in line
