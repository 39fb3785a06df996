"""A worker's side of the protocol, with the test as its agent."""

import concurrent.futures
import logging
import secrets
import socket
import threading

import pytest

from reconvene.ipc import framing
from reconvene.ipc import worker_protocol as protocol
from reconvene.ipc.worker_protocol import JoinMode, WorkerPhase, WorkerStatus
from reconvene.worker.client import AgentClient
from tests.support import DEADLINE

SECRET = "the job's secret"


class FakeAgent:
    def __init__(self, connection):
        self.connection = connection

    def send(self, *messages):
        for message in messages:
            framing.send(self.connection, message)

    def assign(self, generation):
        rest = ({}, "", SECRET, "run", 0, "", (0, 0, 0), "", False)
        assignment = protocol.RankAssignment(generation, 0, {"TOKEN": SECRET}, *rest)
        self.send(protocol.Assign(JoinMode.HEAL, assignment))

    def hears(self, **fields):
        while not fields.items() <= vars(framing.receive(self.connection, WorkerStatus)[0]).items():
            pass


@pytest.fixture
def address(monkeypatch):
    name = f"reconvene-test-{secrets.token_hex(8)}"
    monkeypatch.setenv(protocol.LINK_VARIABLE, f"{name}/key")
    return f"\0{name}"


@pytest.fixture
def pool():
    with concurrent.futures.ThreadPoolExecutor(1) as made:
        yield made


@pytest.fixture
def pair(address, pool):
    """Returns a client that has entered generation 1, and its agent."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        connecting = pool.submit(AgentClient, "the test", threading.Condition(), WorkerStatus())
        connection, _ = listener.accept()
    earlier = set(threading.enumerate())
    with connection:
        connection.settimeout(DEADLINE)
        agent = FakeAgent(connection)
        assert framing.receive(connection, protocol.Identify)[0].key == "key"
        agent.send(protocol.Welcome(0))
        client = connecting.result()
        agent.assign(1)
        client.next_orders()
        client.enter_generation(phase=WorkerPhase.INSIDE)
        agent.hears(generation=1, phase=WorkerPhase.INSIDE)
        yield client, agent
        agent.send(protocol.Exit(1))
    # Or the listening thread could read from the next test's socket, which gets the same descriptor.
    for thread in set(threading.enumerate()) - earlier:
        thread.join(DEADLINE)
    client._socket.close()


def test_an_agent_that_cannot_be_reached_is_an_error_that_names_the_caller(address):
    with pytest.raises(LookupError, match="the test cannot reach this worker's agent"):
        AgentClient("the test", threading.Condition(), WorkerStatus(), error=LookupError)


@pytest.mark.parametrize(
    ("answer", "may_return"),
    [(protocol.AllowReturn(), True), (protocol.StopAtCommit(), False), (protocol.Interrupt(), False)],
)
def test_a_worker_that_has_finished_returns_only_if_all_have(pair, pool, answer, may_return):
    client, agent = pair
    finishing = pool.submit(client.finish)
    agent.hears(phase=WorkerPhase.FINISHED, finishes=1)
    assert not finishing.done()
    agent.send(answer)
    assert finishing.result() is may_return


def test_a_stopped_worker_saves_when_told_to_and_exits_with_the_agents_status(pair, pool):
    client, agent = pair
    stopping = pool.submit(client.stop_at_commit)
    agent.hears(phase=WorkerPhase.STOPPED)
    assert not stopping.done()
    agent.send(protocol.SaveAtStop())
    stopping.result()
    client.report_saved(has_checkpoint=True)
    agent.hears(phase=WorkerPhase.SAVED, has_checkpoint=True)
    agent.send(protocol.Exit(0))
    with pytest.raises(SystemExit, match="0"):
        client.wait_for_exit()


def test_a_worker_moves_to_the_next_generation_and_logs_no_secret(pair, caplog):
    client, agent = pair
    with caplog.at_level(logging.DEBUG, "reconvene"):
        agent.send(protocol.Interrupt())
        client.wait_for_end()
        client.leave_generation()
        agent.hears(generation=1, left_generation=1)
        agent.assign(2)
        orders = client.next_orders()
        client.enter_generation()
        agent.hears(generation=2, left_generation=1)
    assert "received Assign" in caplog.text and SECRET not in caplog.text + repr(orders)
