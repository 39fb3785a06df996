import json
import re
import sys
import threading
import tracemalloc

import pytest

import reconvene.horovod.torch as hvd
from reconvene import horovod
from reconvene.cli import horovodrun as command_line
from reconvene.cli.main import main
from reconvene.horovod import call
from reconvene.ipc.commands import TRANSFER_VARIABLE
from reconvene.launching.payload import Work
from tests.support import ROOT
from tests.support.manual import blocks

PYTHON = sys.executable


def test_prefixes_variables_and_ranks_host_by_host(horovodrun, write):
    config = write("tuning.yaml", """
        controller: gloo
        params: {fusion_threshold_mb: 32, cycle_time_ms: 2.5, hierarchical_allreduce: true, unknown: 1}
        autotune: {enabled: true, warmup_samples: 5}
        timeline: {mark_cycles: true}
        stall_check: {enabled: false, warning_time_seconds: 120}
        library_options: {gloo_timeout_seconds: 60, mpi_threads_disable: true}
        logging: {level: INFO, with_timestamp: false}
        """)  # fmt: skip
    command = ("sh", "-c", 'env | grep -E "^(HOROVOD|PYTHONUNB|NCCL_IB)"; echo "$1" >&2', "sh", "--min")
    flags = ("-np", 2, "-H", "localhost:2,127.0.0.1:1", "--network-interface=nope", "--network-interface=lo")
    flags += ("--no-mpi-threads-disable", "--config-file", config, "--tcp")
    job = horovodrun(*flags, "--gloo-timeout-seconds=9", *command).ends_with(0)
    assert sorted(re.findall(r"\[.*", job.err)) == [f"[{rank}]<stderr>:--min" for rank in range(3)]
    seen = [dict(re.findall(rf"\[{rank}\]<stdout>:(?:HOROVOD_)?(\w+)=(.*)", job.out)) for rank in range(3)]
    names = ("HOSTNAME", "RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE")
    assert [" ".join(map(each.pop, names)) for each in seen] == [
        "localhost 0 3 0 2 0 2",
        "localhost 1 3 1 2 0 1",
        "127.0.0.1 2 3 0 1 1 2",
    ]
    assert int(seen[0].pop("GLOO_RENDEZVOUS_PORT")) and seen[0] == {
        "GLOO_RENDEZVOUS_ADDR": "127.0.0.1",
        "GLOO_IFACE": "lo",
        "GLOO_TIMEOUT_SECONDS": "9",
        "FUSION_THRESHOLD": "33554432",
        "CYCLE_TIME": "2.5",
        "HIERARCHICAL_ALLREDUCE": "1",
        "AUTOTUNE": "1",
        "AUTOTUNE_WARMUP_SAMPLES": "5",
        "STALL_CHECK_DISABLE": "1",
        "STALL_CHECK_TIME_SECONDS": "120",
        "MPI_THREADS_DISABLE": "0",
        "LOG_LEVEL": "INFO",
        "LOG_HIDE_TIME": "1",
        "NCCL_IB_DISABLE": "1",
        "CONTROLLER": "gloo",
        "CPU_OPERATIONS": "gloo",
        "PYTHONUNBUFFERED": "1",
    }


def test_timestamps_files_and_flags_without_effect(horovodrun, tmp_path):
    idle = [f"--{name}=1" for name in command_line.IGNORED_WITH_A_VALUE]
    idle += ["--no-autotune", "--gloo", "--verbose", "--log-level", "info", "--cycle-time", "5"]
    flags = ("-np", 11, "-prefix-timestamp", "--output-file", "out", *idle)
    job = horovodrun(*flags, "--", "sh", "-c", "echo $HOROVOD_RANK; printf tail >&2").ends_with(0)
    assert (
        len(re.findall(r"^\w{3} \w{3} +\d+ [\d:]{8} \d{4}\[(\d+)\]<stdout>:\1$", job.out, re.MULTILINE)) == 11
    )
    assert (tmp_path / "out/rank.03/stdout").read_text().endswith("[3]<stdout>:3\n")
    assert (tmp_path / "out/rank.10/stderr").read_text().endswith("[10]<stderr>:tail\n")


def test_the_command_is_run_as_given(horovodrun, write):
    script = write("s.py", "import os, sys\nprint(os.environ['WORD'], sys.argv[1])")
    for command in ([PYTHON, script], ["sh", "-c", 'echo $WORD "$0"']):
        job = horovodrun("-np", 1, "WORD=a=b", *command, "${local_rank}").ends_with(0)
        assert job.out == "[0]<stdout>:a=b ${local_rank}\n"


@pytest.mark.slow
def test_one_failure_stops_all_and_the_status_is_1(horovodrun, cluster, write):
    cluster.add("a", port=2222)
    write("hosts", "a slots=2")
    script = 'trap "" TERM; touch $HOROVOD_RANK; until [ -e 0 ]; do sleep 0.1; done; [ $RANK = 1 ] && exit 2'
    flags = ("-np", 2, "-hostfile", "hosts", "-p", 2222, "-i", cluster.folder / "id")
    job = horovodrun(*flags, "sh", "-c", f"{script}; sleep 1000", on=cluster.desk).ends_with(1)
    assert "FAILED: rank 1" in job.err and "killing rank 0: SIGTERM was 5 s ago" in job.err


@pytest.mark.parametrize("python", [[PYTHON], [PYTHON, "-s"]], ids=["warm", "any command"])
@pytest.mark.slow
def test_horovod_can_be_imported_under_pytest_too_but_only_there(horovodrun, launch, write, python):
    write("test_it.py", """
        import pytest, torch
        import horovod, horovod.torch as hvd, horovod.torch.elastic
        from horovod.common.elastic import ObjectState, State
        from horovod.common.exceptions import HorovodInternalError, HostsUpdatedInterrupt
        from horovod.torch.mpi_ops import allreduce

        def test_it():
            hvd.init()
            assert allreduce(torch.ones(1), op=hvd.Sum) == 2
            assert HorovodInternalError is hvd.HorovodInternalError
            assert horovod.__version__ == "0.28.1" and horovod.torch.elastic.TorchState
            with pytest.raises(ModuleNotFoundError, match="PyTorch parts"):
                import horovod.tensorflow as _
        """)  # fmt: skip
    job = horovodrun("-np", 2, *python, "-m", "pytest", "-q", "-p", "no:cacheprovider").ends_with(0)
    assert job.out.count("1 passed") == 2
    launch("-c", "import horovod", launcher=[PYTHON]).ends_with(1)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("true", "-np N"),
        ("-np 2", "COMMAND"),
        ("-np 0 true", "1 or more"),
        ("-np 2 --frob true", "unrecognized"),
        ("-np 3 -H a:1,b:1 true", "asks for 3 slots, but the hosts have 2"),
        ("-np 1 -H a true", "no slots are given for a"),
        ("-np 1 -H a:1 -hostfile x true", "only one of"),
        ("-np 1 -hostfile nowhere true", "cannot read the hostfile"),
        ("-np 2 --min-np 3 true", "--min-np <= -np <= --max-np"),
        ("-np 1 --blacklist-cooldown-range 5 4000 true", "HIGH <= 3600"),
        ("-np 1 -i nowhere true", "cannot read --ssh-identity-file"),
        ("-np 1 --config-file nowhere true", "cannot read --config-file nowhere: No such file"),
        ("-np 1 --config-file /dev/zero true", "it is larger than"),
    ],
)
def test_bad_input_gets_one_line(line, expected, capsys):
    assert main(["horovodrun", *line.split()]) == 2
    assert expected in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("params: [", "line 1"),
        ("- params", "the file to be a mapping"),
        ("timeline: trace", "timeline to be a mapping"),
        ("controller: pigeons", "No such controller"),
        ("params: {cache_capacity: -1}", "--cache-capacity: '-1': expected a number, 0 or more"),
        ("autotune: {enabled: perhaps}", "autotune.enabled: expected true or false"),
        ("timeline: {filename: [a]}", "timeline.filename: expected a number or a text"),
        ("params: !!python/name:os.getpid", "could not determine a constructor"),
    ],
)
def test_a_bad_config_file_gets_one_line(text, expected, tmp_path, capsys):
    (path := tmp_path / "config.yaml").write_text(text)
    assert main(["horovodrun", "-np", "1", f"--config-file={path}", "true"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert f"--config-file {path}: " in line and expected in line


@pytest.mark.slow
def test_the_manuals_script_runs(horovodrun, write, tmp_path):
    (text,) = blocks("docs/guides/horovod.md", "python")
    config = write("config.yaml", "timeline: {filename: trace}")
    job = horovodrun("-np", 2, "--config-file", config, PYTHON, write("train.py", text)).ends_with(0)
    assert job.out.count(":0.50\n") == 2
    assert [event["name"] for event in json.loads((tmp_path / "trace").read_text())].count("GRADIENTS") == 100


def test_timeouts_come_from_flags_and_else_from_variables(monkeypatch):
    monkeypatch.setenv("HOROVOD_START_TIMEOUT", "7")
    monkeypatch.setenv("HOROVOD_ELASTIC_TIMEOUT", "8")
    plan = command_line.driver_plan(command_line.parse(["-np", "1", "--elastic-timeout=9", "true"]))
    assert (plan.ssh.start_timeout, plan.remote.job.rdzv_conf["join_timeout"]) == (7, "9.0")
    options = command_line.parse(["--timeline-filename=trace", "true"])
    assert command_line.variables(options) == {"HOROVOD_TIMELINE": "trace"}


def test_version_build_and_the_manual(capsys):
    assert main(["horovodrun", "-v"]) == main(["horovodrun", "-cb"]) == 0
    said = capsys.readouterr().out
    assert re.match(r"(?s)0.28.1\nHorovod v0.28.1:\n\nAvailable Frameworks:\n.*\[X\] PyTorch", said)
    assert ("[X] NCCL" if hvd.nccl_built() else "[ ] NCCL") in said
    manual = (ROOT / "docs/reference/cli.md").read_text()
    shown = [action for action in command_line.make_parser()._actions[1:-1] if action.help != "==SUPPRESS=="]
    assert [
        each.dest for each in shown if not any(f"`{name}" in manual for name in each.option_strings)
    ] == []


def test_horovod_run_refuses_bad_input_before_it_starts_anything():
    with pytest.raises(TypeError, match="argument 1 of print cannot reach the ranks"):
        horovod.run(print, (threading.Lock(),))
    with pytest.raises(ValueError, match="num_proc='0': expected 1 or more"):
        horovod.run(print, num_proc=0)
    with pytest.raises(ValueError, match="asks for 3 slots, but the hosts have 2"):
        horovod.run(print, num_proc=3, hosts="localhost:2")
    for cooldown_range in ([5], [5, 10, 20]):
        with pytest.raises(ValueError, match="cooldown_range: expected two numbers"):
            horovod.run(print, cooldown_range=cooldown_range)


def test_horovod_run_makes_no_spare_copy_of_a_large_argument_or_result(tmp_path, monkeypatch):
    monkeypatch.setenv(TRANSFER_VARIABLE, str(tmp_path))
    monkeypatch.setenv("HOROVOD_RANK", "0")
    monkeypatch.setattr(sys, "path", [*sys.path])
    large = bytes(16 * 1024 * 1024)
    tracemalloc.start()
    try:
        call.write_call(Work(max, [[large]]), tmp_path)
        call.answer_call()
        results = call.read_results(tmp_path, None)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert results == [large] and peak < 1.5 * len(large)


@pytest.mark.slow
def test_horovod_run_on_other_hosts(cluster, launch, write):
    cluster.add("a")
    launch(write("s.py", """
        import pytest, torch
        from reconvene import horovod

        def work(size, *, fail):
            import horovod.torch as hvd
            hvd.init()
            assert not fail
            return torch.full([size], hvd.allreduce(torch.tensor(hvd.rank()), op=hvd.Sum) + hvd.rank())

        results = horovod.run(work, (3_000_000,), {"fail": False}, num_proc=3, hosts="a:2,localhost:1")
        assert [(len(each), each[-1]) for each in results] == [(3_000_000, 3 + rank) for rank in range(3)]
        with pytest.warns(DeprecationWarning, match="^np is deprecated, use num_proc instead"):
            assert len(horovod.run(work, (1,), {"fail": False}, np=2, min_num_proc=1)) == 1
        with pytest.raises(RuntimeError):
            horovod.run(work, (1,), {"fail": True})
        with pytest.raises(ValueError, match="status 2"):
            horovod.run(work, executable="nowhere")
        for options in ({"hosts": "a:1", "hostfile": "x"}, {"use_gloo": True, "use_mpi": True}):
            with pytest.raises(ValueError, match="only allow one"):
                horovod.run(work, **options)
        """), launcher=[PYTHON], on=cluster.desk).ends_with(0)  # fmt: skip
