"""`reconvene.dask.connect` under the launcher."""

import os
import signal
import sys

import pytest

from tests.support import SCRIPTS, until, without_waits
from tests.support.fleet import WAIT_FOR_ALL

JOB = SCRIPTS / "dask_job.py"
QUIET = {"OMP_NUM_THREADS": "1"}


def hosts_of_workers(job):
    return [name.rpartition("-")[0] for name in (job.records() or [{"workers": []}])[-1]["workers"]]


def settles_as(job, hosts, fleet=None):
    until(lambda: hosts_of_workers(job) == list(hosts), lambda: f"workers on {hosts}\n{fleet or job}")
    return job.records()[-1]


@pytest.mark.parametrize("protocol", ["tcp", "tls"])
def test_only_rank_0_runs_the_body_and_what_follows_and_a_clean_run_says_nothing(launch, write, protocol):
    script = write("job.py", """
        import atexit, os, sys, reconvene.dask
        atexit.register(print, "exit", os.environ["RANK"])
        for _ in range(2):
            with reconvene.dask.connect(sys.argv[1]) as client:
                print(sorted(client.run(os.getenv, "RANK").values()), client.submit(sum, [1, 2]).result())
        print("after", client.status)
        """)  # fmt: skip
    job = launch("--nproc-per-node=3", script, protocol, env=QUIET).ends_with(0)
    assert sorted(job.out.splitlines()) == ["['1', '2'] 3"] * 2 + [
        "after closed",
        "exit 0",
        "exit 1",
        "exit 2",
    ]
    assert without_waits(job.err) == ""


@pytest.mark.slow
@pytest.mark.parametrize("restarts", [0, 1])
def test_an_error_in_the_body_is_the_jobs_failure(launch, write, restarts):
    script = write("job.py", """
        import reconvene.dask
        with reconvene.dask.connect() as client:
            print("body", client.submit(abs, -1).result())
            raise KeyError("the cause")
        """)  # fmt: skip
    job = launch("--nproc-per-node=3", f"--max-restarts={restarts}", script).ends_with(1)
    assert job.out == "body 1\n" * (restarts + 1)
    assert "FAILED: rank 0" in job.err and "  | KeyError: 'the cause'\n" in job.err
    assert "ERROR" not in job.err and "lost a peer" not in job.err


@pytest.mark.slow
def test_dead_workers_are_replaced_at_no_cost_while_rank_0_carries_on(launch, write):
    job = launch("--nproc-per-node=3", JOB)
    job.wait_for("RANK")
    for victims in (1, 2, 1):
        dead = job.records()[-1]["workers"][:victims]
        for name in dead:
            os.kill(int(name.rpartition("-")[2]), signal.SIGKILL)

        def is_whole(dead=dead):
            workers = job.records()[-1]["workers"]
            return len(workers) == 2 and set(dead).isdisjoint(workers)

        until(is_whole, job.__str__)
    write("done", "")
    assert "crossed 2" in job.ends_with(0).out
    assert len({record["pid"] for record in job.records()}) == 1
    assert "was killed by SIGKILL, and is replaced" in job.err


@pytest.mark.slow
def test_a_worker_that_dies_as_soon_as_the_scheduler_lists_it_costs_nothing(launch, write):
    script = write("job.py", """
        import os, distributed, reconvene.dask

        class KillTheFirst(distributed.SchedulerPlugin):
            has_killed = False

            def add_worker(self, scheduler, worker):
                if not self.has_killed:
                    self.has_killed = True
                    os.kill(int(scheduler.workers[worker].name.rpartition("-")[2]), 9)

        with reconvene.dask.connect(scheduler_options={"plugins": [KillTheFirst()]}) as client:
            print(client.submit(abs, -1).result())
        """)  # fmt: skip
    assert launch("--nproc-per-node=2", script).ends_with(0).out == "1\n"


@pytest.mark.slow
def test_the_schedulers_death_is_the_jobs(launch):
    job = launch("--nproc-per-node=3", JOB)
    job.wait_for("RANK")
    os.kill(job.records()[0]["pid"], signal.SIGKILL)
    assert "FAILED: rank 0" in job.ends_with(137).err
    assert len({record["pid"] for record in job.records()}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT])
def test_a_job_that_is_stopped_needs_no_kill_and_logs_no_error(launch, signum):
    job = launch("--nproc-per-node=3", JOB)
    job.wait_for("RANK")
    job.signal(signum)
    assert "ERROR" not in job.ends_with(128 + signum).err and "killing" not in job.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("absent", "complaint"),
    [(0, "rank 0 did not call connect() within 1 s"), (2, "of 2 Dask workers came within 1 s")],
)
def test_a_rank_that_never_connects_is_named(launch, write, absent, complaint):
    script = write("job.py", f"""
        import time, kit, reconvene.dask
        time.sleep(999 * (kit.rank() == {absent}))
        with reconvene.dask.connect(timeout=1 if kit.rank() == {2 - absent} else 999):
            pass
        """)  # fmt: skip
    assert complaint in launch("--nproc-per-node=3", script).ends_with(1).err


@pytest.mark.slow
def test_a_later_cluster_cannot_have_other_workers(launch, write):
    script = write("job.py", """
        import reconvene.dask
        for threads in (1, 1, 3):
            with reconvene.dask.connect(worker_options={"nthreads": threads}) as client:
                print(*client.nthreads().values())
        """)  # fmt: skip
    job = launch("--nproc-per-node=2", script).ends_with(1)
    assert job.out == "1\n1\n" and "a later one cannot change" in job.err


@pytest.mark.slow
def test_rank_0_says_that_it_waits_for_workers(launch, write):
    script = write("job.py", """
        import kit, reconvene.dask
        reconvene.dask.scheduler_rank.FIRST_REMINDER = 0
        kit.rank() or reconvene.dask.connect().__enter__()
        """)  # fmt: skip
    launch("--nproc-per-node=2", script).wait_for("waiting for Dask workers: 0 of 1")


@pytest.mark.slow
def test_it_says_what_it_needs(launch):
    assert "use reconvene.dask.cluster()" in launch(JOB, launcher=[sys.executable]).ends_with(1).err
    assert "a job of one has no worker" in launch(JOB).ends_with(1).err


def start(fleet, names, *arguments):
    return [fleet.start(name, "--nproc-per-node=2", command=(JOB, *arguments)) for name in names]


@pytest.mark.slow
def test_on_several_hosts_it_uses_the_rendezvous_network_and_outlives_a_host(fleet):
    fleet.network.plug(fleet.hosts["A"], "decoy", "aaa0", "192.168.9.1/24")
    fleet.configure("2:3", WAIT_FOR_ALL)
    job, *_ = start(fleet, "ABC", "tls")
    addresses = settles_as(job, "ABBCC", fleet)["addresses"]
    assert {address.rpartition(":")[0] for address in addresses} == {f"tls://10.77.0.{n}" for n in (1, 2, 3)}
    fleet.kill("B")
    settles_as(job, "ACC", fleet)
    start(fleet, "D", "tls")
    settles_as(job, "ACCDD", fleet)
    fleet.agents["C"].signal(signal.SIGTERM)
    fleet.agents.pop("C").ends_with(143)
    settles_as(job, "ADD", fleet)
    fleet.finish()
    assert "crossed 3" in job.out and len({record["pid"] for record in job.records()}) == 1


@pytest.mark.slow
def test_a_job_that_began_on_one_host_takes_in_another(fleet):
    fleet.configure("1:2", "--rdzv-conf=last_call_timeout=0")
    (job,) = start(fleet, "A")
    settles_as(job, "A", fleet)
    start(fleet, "B")
    until(lambda: sum("10.77" in each for each in job.records()[-1]["addresses"]) == 3, fleet.__repr__)
    fleet.finish()
    assert "crossed 3" in job.out


@pytest.mark.slow
def test_the_job_succeeds_when_rank_0_does_although_a_host_is_missing(fleet):
    fleet.configure("2")
    job, _ = start(fleet, "AB")
    settles_as(job, "ABB", fleet)
    fleet.kill("B")
    settles_as(job, "A", fleet)
    fleet.finish()


@pytest.mark.slow
def test_a_rank_0_that_was_cut_off_returns_as_a_worker(fleet):
    fleet.configure("2:3", WAIT_FOR_ALL)
    old, new, _ = start(fleet, "ABC")
    settles_as(old, "ABBCC", fleet)
    fleet.cut("A")
    settles_as(new, "BCC", fleet)
    fleet.heal("A")
    settles_as(new, "AABCC", fleet)
    fleet.finish()
    assert "crossed 5" in new.out and "crossed" not in old.out


@pytest.mark.slow
def test_with_no_token_and_no_protocol_a_cluster_on_several_hosts_has_tls(fleet):
    fleet.configure("2")
    for name in "AB":
        fleet.start(name, command=(JOB,), env={"RECONVENE_TOKEN": ""})
    fleet.finish()
    addresses = fleet.agents["A"].records()[-1]["addresses"]
    assert {address.rpartition(":")[0] for address in addresses} == {"tls://10.77.0.1", "tls://10.77.0.2"}


@pytest.mark.slow
def test_over_ssh(cluster, launch, write):
    cluster.add("ab")
    write("done", "")
    job = launch("-H", "a:1,b:2", JOB, "tls", on=cluster.desk).ends_with(0)
    assert "crossed 2" in job.out and hosts_of_workers(job) == ["b", "b"]


@pytest.mark.parametrize(
    ("busy", "n"),
    [("client.scheduler_info(); time.sleep(0.001)", 300), ("os.waitpid(os.fork() or os._exit(0), 0)", 30)],
    ids=["asking", "forking"],
)
@pytest.mark.slow
def test_a_stop_signal_is_never_lost_and_never_leaves_dask_a_held_lock(launch, write, busy, n):
    script = f"""
        import os, random, signal, subprocess, sys, time
        import reconvene.dask

        SENDER = '''
        import os, random, time
        while signum := os.read(0, 1):
            time.sleep(random.uniform(0.001, 0.005))
            os.kill(os.getppid(), signum[0])
        '''
        with (
            reconvene.dask.connect() as client,
            subprocess.Popen([sys.executable, "-c", SENDER], stdin=subprocess.PIPE, bufsize=0) as sender,
        ):
            for signum, raised in [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)] * {n}:
                try:
                    sender.stdin.write(bytes([signum]))
                    while True:
                        {busy}
                except raised:
                    pass
    """
    job = launch("--nproc-per-node=2", write("w.py", script)).ends_with(0)
    assert "ERROR" not in job.err and "ignored" not in job.err


@pytest.mark.slow
def test_a_child_that_the_body_forks_ends_on_sigterm_as_usual(launch, write):
    script = """
        import multiprocessing, signal, threading
        import reconvene.dask

        def poll(ready):
            ready.set()
            while not threading.Event().wait(0.01):
                pass

        context = multiprocessing.get_context("fork")
        with reconvene.dask.connect():
            for is_awaited in [True, False] * 5:
                child = context.Process(target=poll, args=[ready := context.Event()], daemon=True)
                child.start()
                is_awaited and ready.wait()
                child.terminate()
                child.join()
                assert child.exitcode == -signal.SIGTERM
            assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
    """
    launch("--nproc-per-node=2", write("w.py", script)).ends_with(0)
