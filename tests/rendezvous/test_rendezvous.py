"""Several agents on one machine."""

import re
import signal
import socket
import socketserver
import threading

import pytest

from tests.support import SCRIPTS
from tests.support.jobs import RARE_GC, TORCHRUN

RANKS = ("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "ROLE_NAME")
SIZES = ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE")


@pytest.fixture
def endpoint(port):
    return f"127.0.0.1:{port}"


@pytest.mark.slow
def test_ranks_and_roles_of_unequal_nodes_are_torchruns(static, port):
    def ranks(**launcher):
        jobs = [
            static(
                "127.0.0.1",
                3,
                rank,
                f"--master-port={port}",
                f"--nproc-per-node={size}",
                f"--role={role}",
                **launcher,
            )
            for rank, size, role in [(2, 2, "trainer"), (0, 1, "trainer"), (1, 3, "reader")]
        ]
        return [
            [record[name] for name in RANKS + SIZES] for job in jobs for record in job.ends_with(0).by_rank()
        ]

    ours = ranks()
    assert ours[0] == ["4", "0", "2", "1", "trainer", "6", "2", "3", "3"]
    assert ours == ranks(launcher=TORCHRUN, prefix=RARE_GC)


@pytest.mark.slow
def test_jobs_that_share_an_endpoint_outlive_the_one_that_served_it(c10d, endpoint, tmp_path):
    def start(name, **options):
        return c10d(endpoint, 2, f"--rdzv-id={name}", env={"HOLD": name, "RECONVENE_TOKEN": name}, **options)

    first = [start("first")]
    first[0].wait_for("1 of 2 nodes")
    first.append(start("first"))
    running = [start("running", script="all_reduce.py") for _ in range(2)]
    forming = [start("forming")]
    for job in running:
        job.wait_for('"total": 3')
    forming[0].wait_for("1 of 2 nodes")
    for name, jobs in (("first", first), ("running", running), ("forming", forming)):
        if name == "forming":
            jobs.append(start(name))
        (tmp_path / name).touch()
        for job in jobs:
            assert job.ends_with(0).records()[0]["TORCHELASTIC_RUN_ID"] == name
    assert all('"again": 3' in job.out for job in running)


@pytest.mark.parametrize(("first", "status"), [(0, 0), (1, 7)])
def test_a_finished_node_leaves_at_the_exit_barriers_timeout(static, port, write, tmp_path, first, status):
    script = write("w.py", f"import kit\nif kit.rank() != {first}: kit.wait_for('go'); exit({status})")
    flags = (f"--master-port={port}", "--exit-barrier-timeout=0")
    jobs = [static("127.0.0.1", 2, rank, *flags, script=script) for rank in range(2)]
    assert "is done, and leaves after waiting 0 s" in jobs.pop(first).ends_with(0).err
    (tmp_path / "go").touch()
    jobs[0].ends_with(status)


def test_a_rerun_with_the_same_id_starts_anew(c10d, endpoint, write):
    for status in (3, 0):
        script = write("w.py", f"exit({status})")
        for job in [c10d(endpoint, 2, "--rdzv-id=again", script=script) for _ in range(2)]:
            job.ends_with(status)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reply", "said"),
    [
        (b"HTTP/1.1 400\r\n", "another program owns the port"),
        (b"", "does not answer as reconvene"),
    ],
)
def test_another_program_on_the_port_is_reported_and_outwaited(c10d, endpoint, port, reply, said):
    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            self.wfile.write(reply)
            while self.request.recv(99, socket.MSG_WAITALL):
                pass

    class Server(socketserver.ThreadingTCPServer):
        allow_reuse_address = True

        def handle_error(self, *_):
            """The agent resets the connection."""

    with Server(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            jobs = [c10d(endpoint, 2) for _ in range(2)]
            jobs[0].wait_for(f"waiting for the endpoint {endpoint}: .*{said}")
        finally:
            server.shutdown()
    for job in jobs:
        job.ends_with(0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("second", "complaint"),
    [
        ("--node-rank=1", "both claim --node-rank=1"),
        ("--nnodes=4", "disagree on --nnodes"),
        ("--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:{}", "disagree on --rdzv-backend"),
    ],
)
def test_a_conflict_names_both_sides_on_both_sides(static, port, second, complaint):
    jobs = [static("127.0.0.1", 3, 1, f"--master-port={port}")]
    jobs[0].wait_for(r"1 of 3 nodes here \(.*\), missing --node-rank 0, 2")
    jobs.append(static("127.0.0.1", 3, 0, f"--master-port={port}", *second.format(port).split()))
    for job in jobs:
        last = job.ends_with(2).err.splitlines()[-1]
        assert complaint in last and all(f"pid {each.pid}" in last for each in jobs)


def test_a_running_job_is_not_hurt_by_a_node_that_conflicts(static, port, tmp_path):
    jobs = [static("127.0.0.1", 2, rank, f"--master-port={port}", env={"HOLD": "go"}) for rank in range(2)]
    jobs[0].wait_for("RANK")
    assert "both claim" in static("127.0.0.1", 2, 1, f"--master-port={port}").ends_with(2).err
    (tmp_path / "go").touch()
    for job in jobs:
        assert len(job.ends_with(0).records()) == 1


def test_every_node_ends_with_the_failed_workers_code_after_job_wide_restarts(c10d, endpoint, write):
    script = write(
        "w.py",
        """
        import signal, sys, kit
        kit.record(restarts=kit.restarts())
        kit.meet(f"attempt{kit.restarts()}")
        if kit.rank() == kit.restarts():
            print("last words", file=sys.stderr)
            sys.exit(7)
        signal.pause()
        """,
    )
    for job in [c10d(endpoint, 3, "--max-restarts=2", script=script) for _ in range(3)]:
        assert [record["restarts"] for record in job.ends_with(7).records()] == [0, 1, 2]
        assert re.search(r"FAILED: rank 2 .* after 2 restarts\n  \| .*\n  \| last words", job.err)


@pytest.mark.slow
def test_a_node_that_is_done_waits_past_every_timeout_for_the_others(c10d, endpoint, write):
    script = write(
        "w.py", "import time, kit\nfor _ in range(kit.rank() * 14): print('working'); time.sleep(1)"
    )
    conf = "--rdzv-conf=join_timeout=10,close_timeout=1,read_timeout=1"
    jobs = [c10d(endpoint, 2, conf, script=script) for _ in range(2)]
    assert sorted(job.ends_with(0).out.count("working") for job in jobs) == [0, 14]


@pytest.mark.parametrize("victim", [0, 1], ids=["coordinator", "member"])
@pytest.mark.parametrize(("signum", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, 201)])
@pytest.mark.slow
def test_a_fixed_size_job_ends_with_a_node(c10d, endpoint, victim, signum, status):
    jobs = [c10d(endpoint, 2, "--rdzv-conf=join_timeout=15", env={"HOLD": "never"})]
    jobs[0].wait_for("1 of 2 nodes")
    jobs.append(c10d(endpoint, 2, "--rdzv-conf=join_timeout=15", env={"HOLD": "never"}))
    for job in jobs:
        job.wait_for("RANK")
    jobs.pop(victim).signal(signum)
    jobs[0].ends_with(status)


def test_is_host_decides_who_serves(c10d, endpoint):
    jobs = [c10d(endpoint, 2, "--rdzv-conf=is_host=0")]
    jobs[0].wait_for("connection refused")
    jobs.append(c10d(endpoint, 2, "--rdzv-conf=is_host=1"))
    for job in jobs:
        job.ends_with(0)


@pytest.mark.slow
def test_a_stop_while_waiting_leaves_the_others_waiting(c10d, endpoint):
    first = c10d(endpoint, 3)
    first.wait_for("1 of 3 nodes")
    jobs = [c10d(endpoint, 3)]
    first.wait_for("2 of 3 nodes")
    first.signal(signal.SIGINT)
    first.ends_with(130)
    jobs += [c10d(endpoint, 3) for _ in range(2)]
    assert {job.ends_with(0).records()[0]["RANK"] for job in jobs} == {"0", "1", "2"}


def test_an_elastic_job_starts_short_after_its_last_call(launch, endpoint):
    flags = [
        "--nnodes=1:3",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint={endpoint}",
        "--rdzv-conf=last_call_timeout=0",
    ]
    assert launch(*flags, SCRIPTS / "show.py").ends_with(0).records()[0]["WORLD_SIZE"] == "1"
