import concurrent.futures
import dataclasses
import inspect
import os
import signal
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, Std
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous import RendezvousTimeoutError
from torch.distributed.launcher import api as torchs

import reconvene as rc
from tests.support import until, without_waits


def total(text):
    dist.init_process_group("gloo")
    tensor = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(tensor)
    dist.barrier()
    return text, tensor.item()


@pytest.fixture
def config(tmp_path):
    def make(nodes=1, workers=2, kind=rc.LaunchConfig, **options):
        options = {"logs_specs": DefaultLogsSpecs(str(tmp_path / "logs")), "max_restarts": 0, **options}
        return kind(nodes, nodes, workers, **options)

    return make


def test_the_signatures_are_torchs():
    def fields(kind):
        return [(field.name, field.default) for field in dataclasses.fields(kind)]

    # Releases add fields and parameters at the end.
    assert fields(rc.LaunchConfig)[: len(fields(torchs.LaunchConfig))] == fields(torchs.LaunchConfig)
    assert rc.LaunchConfig(1, 1, 1).exit_barrier_timeout == 300
    with pytest.raises(ValueError, match="exit_barrier_timeout=-1"):
        rc.LaunchConfig(1, 1, 1, exit_barrier_timeout=-1)
    for name in ("elastic_launch", "launch_agent"):
        ours, theirs = (inspect.signature(getattr(module, name)).parameters for module in (rc, torchs))
        ours, theirs = ([(p.name, p.default) for p in each.values()] for each in (ours, theirs))
        assert ours[: len(theirs)] == theirs


@pytest.mark.slow
@pytest.mark.parametrize("kind", [rc.LaunchConfig, torchs.LaunchConfig])
def test_a_function_forms_its_own_group(config, kind):
    assert rc.elastic_launch(config(kind=kind), total)("n${local_rank}") == {0: ("n0", 3), 1: ("n1", 3)}


@pytest.mark.parametrize("backend", ["c10d", "static"])
@pytest.mark.slow
def test_each_node_returns_its_own_ranks(config, port, backend):
    def node(rank):
        meeting = {
            "rdzv_backend": backend,
            "rdzv_endpoint": f"127.0.0.1:{port}",
            "rdzv_configs": {"rank": rank},
        }
        return rc.elastic_launch(config(2, run_id="job", **meeting), total)("x")

    with concurrent.futures.ThreadPoolExecutor() as pool:
        results = sorted(pool.map(node, [0, 1]), key=min)
    assert results == [{0: ("x", 10), 1: ("x", 10)}, {2: ("x", 10), 3: ("x", 10)}]


@pytest.mark.slow
def test_a_finished_node_returns_at_the_exit_barriers_timeout(config, port, tmp_path):
    def work():
        if os.environ["RANK"] == "1":
            until((tmp_path / "go").exists, "node 0 to have returned")

    def node(rank):
        meeting = {
            "rdzv_backend": "static",
            "rdzv_endpoint": f"127.0.0.1:{port}",
            "rdzv_configs": {"rank": rank},
        }
        results = rc.elastic_launch(config(2, 1, run_id="job", exit_barrier_timeout=0, **meeting), work)()
        (tmp_path / "go").touch()
        return results

    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert list(pool.map(node, [0, 1])) == [{0: None}, {1: None}]


def test_a_program_with_logs_and_without_the_rules_of_the_command_line(config, tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("PET_MIN_WORKERS", "99")
    logs = DefaultLogsSpecs(str(tmp_path), tee={1: Std.OUT}, redirects={0: Std.ALL})
    options = config(logs_specs=logs, log_line_prefix_template="<${rank}>", role="r")
    script = 'echo "$ROLE_NAME $1 ${OMP_NUM_THREADS-unset}"'
    assert rc.elastic_launch(options, "sh")("-c", script, "sh", "${local_rank}") == {0: None, 1: None}
    out, err = capsys.readouterr()
    assert (out, without_waits(err)) == ("<1>r 1 unset\n", "")
    assert [path.read_text() for path in tmp_path.glob("*/attempt_0/0/stdout.log")] == ["r 0 unset\n"]


@pytest.mark.slow
def test_restarts_and_then_torchs_own_error(config):
    def fail(until):
        total("")
        if dist.get_rank() == 1 and int(os.environ["TORCHELASTIC_RESTART_COUNT"]) < until:
            raise KeyError("lost")
        dist.barrier()
        return os.environ["TORCHELASTIC_RESTART_COUNT"]

    launch = rc.elastic_launch(config(max_restarts=1), fail)
    assert launch(1) == {0: "1", 1: "1"}
    with pytest.raises(ChildFailedError, match=r"(?s)fail FAILED.*raise KeyError") as caught:
        launch(2)
    rank, failure = caught.value.get_first_failure()
    assert (rank, failure.local_rank, failure.exitcode) == (1, 1, 1)
    assert failure.message["message"] == "KeyError: 'lost'"


@pytest.mark.slow
def test_an_exit_with_0_is_a_success(config):
    assert rc.elastic_launch(config(workers=1), sys.exit)(0) == {0: None}


def test_a_programs_failure(config):
    with pytest.raises(ChildFailedError, match=r"(?s)killed by SIGKILL.*last words") as caught:
        rc.elastic_launch(config(workers=1), "sh")("-c", "echo last words >&2; kill -9 $$")
    assert caught.value.failures[0].signal_name() == "SIGKILL"


def test_a_node_that_stays_alone(config, port):
    meeting = {"rdzv_backend": "c10d", "rdzv_endpoint": f"127.0.0.1:{port}", "rdzv_timeout": 1}
    with pytest.raises(RendezvousTimeoutError):
        rc.elastic_launch(config(2, run_id="job", **meeting), "true")()
    with pytest.raises(ValueError, match="cannot find the program 'nowhere'"):
        rc.elastic_launch(config(), "nowhere")()


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"min_nodes": 2}, "--nnodes='2:1': expected N or MIN:MAX"),
        ({"nproc_per_node": 0}, "--nproc-per-node='0': expected a number from 1"),
        ({"max_restarts": -1}, "--max-restarts='-1': expected a whole number"),
        ({"role": "a\nb"}, "--role=.*printable"),
        ({"local_addr": "a b"}, "--local-addr='a b': expected a host name"),
        ({"rdzv_backend": "static", "rdzv_configs": {"rank": "x"}}, "--node-rank='x': expected a whole"),
    ],
)
def test_a_field_is_refused_as_its_flag_would_be(config, fields, complaint):
    with pytest.raises(ValueError, match=complaint):
        rc.elastic_launch(dataclasses.replace(config(), **fields), "true")()


def test_a_range_of_nodes_gets_a_random_id_and_settings_may_hold_commas(port, caplog, capsys):
    settings = {"last_call_timeout": 0, "join_timeout": None, "password": "hunter,hunter"}
    meeting = {"rdzv_backend": "c10d", "rdzv_endpoint": f"127.0.0.1:{port}", "rdzv_configs": settings}
    options = rc.LaunchConfig(1, 2, 1, **meeting)
    assert rc.elastic_launch(options, "printenv")("TORCHELASTIC_RUN_ID") == {0: None}
    out, err = capsys.readouterr()
    assert out == f"{options.run_id}\n" and f"only with run_id={options.run_id!r}" in caplog.text
    assert "hunter" not in err + repr(options)


@pytest.mark.slow
def test_a_signal_reaches_the_workers_and_is_raised(launch, write):
    job = launch(write("s.py", """
        import signal
        import reconvene as rc
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        try:
            script = "trap 'echo hup; exit' HUP; echo ready; sleep 999 & wait"
            rc.elastic_launch(rc.LaunchConfig(1, 1, 1), "sh")("-c", script)
        except Exception as error:
            print(type(error).__name__, error.sigval.name, signal.getsignal(signal.SIGHUP).name)
        """), launcher=[sys.executable])  # fmt: skip
    job.wait_for("ready")
    job.signal(signal.SIGHUP)
    assert job.ends_with(0).out == "ready\nhup\nSignalException SIGHUP SIG_DFL\n"
