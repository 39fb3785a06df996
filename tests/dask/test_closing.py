"""The ends of clusters, on TCP and on real UCX. `--cycles N` plays more of the race."""

import pytest

from tests.support import SCRIPTS, until, without_waits
from tests.support.ucx import WITHOUT_GPU, python_for

pytestmark = pytest.mark.slow

AT_ONCE = 3
# One on UCX takes several times as long.
UCX_SHARE = 0.4

POOL_SIZE = """
    import os, sys, dask, reconvene.dask
    KEY = "distributed.rmm.pool-size"
    if "RANK" in os.environ:
        made = reconvene.dask.connect(sys.argv[1])
    else:
        made = reconvene.dask.cluster(1, sys.argv[1], env={"DASK_RMM__POOL_SIZE": "1000.00 MB"})
    with made as client:
        assert client.scheduler.address.startswith(sys.argv[1])
        print([client.run_on_scheduler(dask.config.get, KEY), *client.run(dask.config.get, KEY).values()])
        print("here:", dask.config.get(KEY, None), os.environ.get("DASK_RMM__POOL_SIZE"))
    print(client.status)
"""


def assert_nothing_is_left(job, host):
    assert not job.processes()
    # The kernel keeps a socket that has been closed for up to a minute, in one of these states.
    closed = ("fin-wait-1", "fin-wait-2", "closing", "last-ack", "time-wait")
    assert host.run("ss -Htan" + "".join(f" exclude {state}" for state in closed)) == ""


@pytest.mark.parametrize("protocol", ["tcp", "ucx"])
@pytest.mark.parametrize("form", ["cluster", "connect"])
def test_a_pool_size_from_the_environment_reaches_scheduler_and_worker_and_all_close(
    network, launch, write, form, protocol
):
    words, env, here = [write("job.py", POOL_SIZE), protocol], WITHOUT_GPU, "None None"
    if form == "connect":
        words = ["-m", "reconvene", "run", "--nproc-per-node=2", *words]
        env, here = {**env, "DASK_RMM__POOL_SIZE": "1000.00 MB"}, "1000.00 MB 1000.00 MB"
    job = launch(*words, launcher=[python_for(protocol)], on=(host := network.host("A")), env=env)
    assert job.ends_with(0).out == f"['1000.00 MB', '1000.00 MB']\nhere: {here}\nclosed\n"
    assert "ERROR" not in job.err and "Traceback" not in job.err
    assert_nothing_is_left(job, host)


@pytest.mark.timeout(0)  # Each cycle has its deadlines, and their number is the caller's choice.
@pytest.mark.parametrize("protocol", ["tls", "tcp", "ucx"])
def test_the_schedulers_close_races_the_clients(request, network, launch, protocol):
    total = request.config.getoption("--cycles") * (UCX_SHARE if protocol == "ucx" else 1)
    cycles, host = -(-round(total) // AT_ONCE), network.host("A")
    command = (python_for(protocol), SCRIPTS / "dask_race.py", "ours", protocol)
    jobs = [launch(cycles, seed, launcher=command, on=host, env=WITHOUT_GPU) for seed in range(AT_ONCE)]
    for job in jobs:
        until(lambda job=job: not job.running, job.__str__, deadline=180 + 30 * cycles)
        assert (job.ends_with(0).out, without_waits(job.err)) == ("", "END OF CYCLE\n" * cycles)
    for job in jobs:
        assert_nothing_is_left(job, host)


def test_a_slow_start_of_ucx_does_not_count_against_the_first_connection(network, launch, write):
    script = write("job.py", """
        import time, reconvene.dask
        from distributed_ucxx import ucxx as backend

        def slowly(real=backend.init_once):
            backend.init_once = real
            real()
            time.sleep(7)  # Dask gives up its first attempt after 6 s, and UCX logs the half-made connection.

        backend.init_once = slowly
        with reconvene.dask.cluster(1, "ucx") as client:
            print(client.submit(abs, -1).result())
        """)  # fmt: skip
    job = launch(script, launcher=[python_for("ucx")], on=network.host("A"), env=WITHOUT_GPU).ends_with(0)
    assert (job.out, without_waits(job.err)) == ("1\n", "")


def test_a_caller_that_is_held_up_leaves_no_half_made_connection(network, launch, write):
    script = write("job.py", """
        import asyncio, distributed.comm, reconvene.dask
        from ucxx._lib_async import application_context as context

        async def slowly(real=context.exchange_peer_info, **options):
            context.exchange_peer_info = real
            await asyncio.sleep(3)  # Dask gives its first attempt a fifth of the timeout.
            return await real(**options)

        with reconvene.dask.cluster(1, "ucx") as client:
            context.exchange_peer_info = slowly
            client.sync(client.sync(distributed.comm.connect, client.scheduler.address, timeout=10).close)
            client.sync(asyncio.sleep, 4)  # For the first attempt to end, either way.
        """)  # fmt: skip
    job = launch(script, launcher=[python_for("ucx")], on=network.host("A"), env=WITHOUT_GPU).ends_with(0)
    assert "ERROR" not in job.err


@pytest.mark.parametrize("caller", ["hangs up", "only greets", "never greets"])
def test_a_call_that_is_being_taken_as_the_scheduler_closes_logs_nothing(network, launch, write, caller):
    script = write("job.py", """
        import contextvars, os, sys, ucxx, reconvene.dask
        from ucxx._lib.arr import Array
        from ucxx._lib_async import application_context as context

        # Dask makes calls of its own at any time, and those must get through.
        OUR_TAG, is_ours = 7, contextvars.ContextVar("is_ours", default=False)
        greeting, open_ends = Array(bytearray(16)), []

        def hold_our_call_until_closed(dask_scheduler):
            from ucxx._lib_async import listener

            async def slowly(real=listener.exchange_peer_info, **options):
                told = await real(**options)
                if told["msg_tag"] == OUR_TAG:
                    await dask_scheduler.finished()
                return told

            listener.exchange_peer_info = slowly

        async def greet(real=context.exchange_peer_info, **options):
            if not is_ours.get():
                return await real(**options)
            if sys.argv[1] != "never greets":
                return await real(**{**options, "msg_tag": OUR_TAG})
            await options["endpoint"].stream_recv(greeting).wait()
            return {"msg_tag": OUR_TAG}

        async def call(host, port):
            is_ours.set(True)
            open_ends.append(await ucxx.create_endpoint(host, int(port)))
            if sys.argv[1] == "hangs up":
                open_ends.pop().abort()

        context.exchange_peer_info = greet
        with reconvene.dask.cluster(1, "ucx") as client:
            client.run_on_scheduler(hold_our_call_until_closed)
            client.sync(call, *client.scheduler.address.removeprefix("ucx://").split(":"))
        if open_ends:
            os._exit(0)  # UCX has stopped, and cannot free it.
        """)  # fmt: skip
    job = launch(script, caller, launcher=[python_for("ucx")], on=network.host("A"), env=WITHOUT_GPU)
    assert without_waits(job.ends_with(0).err) == ""
