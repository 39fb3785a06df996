"""`reconvene.dask.cluster` and its fixture."""

import contextlib
import http.client
import importlib.util
import os
import signal
import socket
import ssl
import sys
import time
from concurrent.futures import CancelledError

import dask
import distributed
import psutil
import pytest

import reconvene as rc
from reconvene.dask import client as our_client
from reconvene.dask import cluster
from tests.support import until, without_waits


def square(number):
    return number * number


def pids(client):
    return sorted(client.run(os.getpid).values())


def is_listening(dask_scheduler):
    return [each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"]


@pytest.mark.parametrize("protocol", ["tcp", "tls"])
def test_it_computes_on_loopback_and_ends_without_a_word(capfd, protocol):
    with cluster(3, protocol) as client:
        assert len(client.nthreads()) == 3
        assert dask.delayed(sum)(client.map(square, range(4))).compute() == 14
        client.publish_dataset(kept=client.scatter(1))
        everyone = [client.run_on_scheduler(os.getpid), *pids(client)]
        assert set(client.run_on_scheduler(is_listening)) == {"127.0.0.1"}
    assert client.status == "closed" and not any(map(psutil.pid_exists, everyone))
    assert dask.config.get("scheduler", None) is None
    assert list(map(without_waits, capfd.readouterr())) == ["", ""]


@pytest.mark.slow
def test_by_default_a_stranger_can_neither_connect_nor_read_the_status_pages(dask_cluster):
    one, other = dask_cluster(1), dask_cluster(1, scheduler_options={"dashboard": True})

    def status(client, path):
        port = client.scheduler_info()["services"]["dashboard"]
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("GET", path)
            return connection.getresponse().status

    paths = ("/health", "/info/main/logs.html", "/json/identity.json")
    assert [[status(each, path) for path in paths] for each in (one, other)] == [[200, 404, 404], [200] * 3]
    context = other.security.get_connection_args("client")["ssl_context"]
    host, port = distributed.comm.get_address_host_port(one.scheduler.address)
    with pytest.raises(ssl.SSLCertVerificationError), context.wrap_socket(socket.socket()) as line:
        line.connect((host, port))


def test_settings_reach_one_cluster_and_neither_the_caller_nor_the_next(dask_cluster):
    def seen(client):
        keys = ["distributed.scheduler.allowed-failures", "mine.colour"]
        on_scheduler = [client.run_on_scheduler(dask.config.get, key, None) for key in keys]
        assert [client.submit(dask.config.get, key, None).result() for key in keys] == on_scheduler
        return [
            client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.allowed_failures),
            *on_scheduler,
        ]

    with dask.config.set({"mine.colour": "red", "distributed.scheduler.allowed-failures": 5}):
        first = dask_cluster(1, env={"DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": "9"})
        assert dask.config.get("distributed.scheduler.allowed-failures") == 5
    assert seen(first) == [9, 9, "red"]
    assert seen(dask_cluster(1)) == [3, 3, None]
    assert not [name for name in os.environ if name.startswith("DASK_DISTRIBUTED")]


def test_options_reach_scheduler_and_workers(dask_cluster):
    client = dask_cluster(1, worker_options={"nthreads": 5}, scheduler_options={"allowed_failures": 7})
    assert list(client.nthreads().values()) == [5]
    assert client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.allowed_failures) == 7


@pytest.mark.slow
def test_dead_and_restarted_workers_are_replaced_and_their_results_made_again(dask_cluster):
    client = dask_cluster(2)
    futures = client.map(square, range(8))
    distributed.wait(futures)
    for _ in range(3):
        victim = pids(client)[0]
        os.kill(victim, signal.SIGKILL)
        until(
            lambda victim=victim: all(not name.endswith(f"-{victim}") for name in names(client)), "its loss"
        )
        client.wait_for_workers(2)
        assert sum(client.gather(futures)) == 140
    before = pids(client)
    client.restart(wait_for_workers=True)
    assert len(pids(client)) == 2 and set(before).isdisjoint(pids(client))


def names(client):
    return [worker["name"] for worker in client.scheduler_info(-1)["workers"].values()]


@pytest.mark.slow
def test_the_client_ends_with_its_scheduler_and_never_calls_again(monkeypatch):
    with (
        pytest.raises(rc.GroupError, match=r"the Dask scheduler failed: .*killed by SIGKILL"),
        cluster(1) as client,
    ):
        future, calls = client.submit(time.sleep, 999), []
        monkeypatch.setattr(our_client.Client, "_ensure_connected", lambda *_, **__: calls.append(1))
        os.kill(client.run_on_scheduler(os.getpid), signal.SIGKILL)
        with pytest.raises(CancelledError):
            future.result()
        until(lambda: client.status == "closed", "the client to close")
    assert calls == []


def test_the_loop_of_a_client_that_was_hung_up_on_ends_without_a_word(caplog):
    def hang_up_when_told(name, dask_scheduler):
        dask_scheduler.stream_handlers["hang-up"] = lambda **_: dask_scheduler.client_comms[name].comm.abort()

    with cluster(1) as client:
        client.run_on_scheduler(hang_up_when_told, client.id)  # A hang-up could overtake this call's reply.
        client._send_to_scheduler({"op": "hang-up"})
        until(lambda: client.status == "closed", "the client to close")
        loop = client.loop.asyncio_loop

        def close_after_a_last_timeout(close=loop.close):
            loop.create_future().set_exception(ValueError("this is still reported"))
            late = loop.create_future()
            late.set_exception(TimeoutError("of the stream's timer"))
            close()

        loop.close = close_after_a_last_timeout
    assert loop.is_closed()
    assert "this is still reported" in caplog.text and "the stream's timer" not in caplog.text


@pytest.mark.parametrize("ending", ["close", "shutdown"])
def test_the_body_may_close_things_itself(capfd, ending):
    with cluster(2) as client:
        getattr(client, ending)()
    assert list(map(without_waits, capfd.readouterr())) == ["", ""]


def test_an_error_in_the_body_passes_and_a_task_that_never_ends_holds_nothing_up(capfd):
    with pytest.raises(ZeroDivisionError), cluster(1) as client:
        (worker,) = pids(client)
        began = distributed.Event()
        endless = client.submit(lambda: began.set() or time.sleep(999))
        began.wait()
        raise ZeroDivisionError(endless)
    assert not psutil.pid_exists(worker)
    assert "ERROR" not in (said := without_waits(capfd.readouterr().err)) and "reconvene:" not in said


def test_a_frozen_worker_holds_the_end_up_only_until_a_deadline():
    with cluster(2) as client:
        os.kill(frozen := pids(client)[0], signal.SIGSTOP)
    assert not psutil.pid_exists(frozen)


def test_a_worker_that_cannot_start_is_the_error():
    with pytest.raises(TypeError, match="nonsense") as caught, cluster(1, worker_options={"nonsense": 1}):
        pass
    assert "a Dask worker failed" in str(caught.value.__cause__)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"workers": 0}, "1 or more"),
        ({"protocol": "ws"}, "expected 'tcp', 'tls' or 'ucx'"),
        ({"env": {"A": 1}}, "takes strings"),
        ({"scheduler_options": {"port": 8786}}, "cannot set port"),
        ({"security": True}, "takes a distributed.Security"),
    ],
)
def test_bad_input_is_refused_by_name(options, complaint):
    with pytest.raises((ValueError, TypeError), match=complaint), cluster(**options):
        pass


@pytest.mark.parametrize(
    ("module", "protocol", "advice"),
    [
        ("distributed_ucxx", "ucx", "pip install distributed-ucxx-cu12"),
        ("cryptography", "tls", "pip install cryptography"),
    ],
)
def test_a_missing_protocol_says_what_to_install(monkeypatch, module, protocol, advice):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == module else find(name, *rest)
    )
    with pytest.raises(ModuleNotFoundError, match=advice), cluster(1, protocol):
        pass


def test_without_dask_the_import_says_what_to_install(launch):
    script = "import sys; sys.modules['distributed'] = None; import reconvene.dask"
    assert "pip install distributed" in launch("-c", script, launcher=[sys.executable]).ends_with(1).err


@pytest.mark.slow
def test_the_fixture_leaves_dask_as_it_was_although_clients_close_out_of_order(launch, write):
    write("test_it.py", """
        import dask

        def test_two(dask_cluster):
            first, _ = dask_cluster(1), dask_cluster(1)
            first.close()

        def test_after():
            assert dask.delayed(abs)(-1).compute() == 1
        """)  # fmt: skip
    launch("-m", "pytest", "test_it.py", launcher=[sys.executable]).ends_with(0)
