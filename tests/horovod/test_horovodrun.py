import json
import re
import sys

import pytest

from reconvene.cli import horovod_flags
from reconvene.cli.main import main
from tests.support import ROOT
from tests.support.manual import blocks

PYTHON = sys.executable


def test_prefixes_variables_and_ranks_host_by_host(horovodrun):
    command = ("sh", "-c", 'env | grep -E "^(HOROVOD|PYTHONUNB)"; echo "$1" >&2', "sh", "--min")
    flags = ("-np", 2, "-H", "localhost:2,127.0.0.1:1", "--network-interface=nope", "--network-interface=lo")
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
        "GLOO_TIMEOUT_SECONDS": "9.0",
        "CONTROLLER": "gloo",
        "CPU_OPERATIONS": "gloo",
        "PYTHONUNBUFFERED": "1",
    }


def test_timestamps_files_and_flags_without_effect(horovodrun, tmp_path):
    idle = [f"--{name}=1" for name in horovod_flags.IDLE_WITH_A_VALUE]
    idle += ["--no-autotune", "--gloo", "--verbose", "--log-level", "info", "--cycle-time", "5"]
    idle += ["--config-file=tuning.yaml"]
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


def test_one_failure_stops_all_and_the_status_is_1(horovodrun, cluster, write):
    cluster.add("a", port=2222)
    write("hosts", "a slots=2")
    script = 'trap "" TERM; touch $HOROVOD_RANK; until [ -e 0 ]; do sleep 0.1; done; [ $RANK = 1 ] && exit 2'
    flags = ("-np", 2, "-hostfile", "hosts", "-p", 2222, "-i", cluster.folder / "id")
    job = horovodrun(*flags, "sh", "-c", f"{script}; sleep 1000", on=cluster.desk).ends_with(1)
    assert "FAILED: rank 1" in job.err and "killing rank 0: SIGTERM was 5 s ago" in job.err


@pytest.mark.parametrize("python", [[PYTHON], [PYTHON, "-O"]], ids=["warm", "any command"])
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
    ("line", "complaint"),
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
    ],
)
def test_bad_input_gets_one_line(line, complaint, capsys):
    assert main(["horovodrun", *line.split()]) == 2
    assert complaint in capsys.readouterr().err


def test_the_manuals_script_runs(horovodrun, write, tmp_path):
    (text,) = blocks("docs/from-horovod.md", "python")
    job = horovodrun("-np", 2, "--timeline-filename=trace", PYTHON, write("train.py", text)).ends_with(0)
    assert job.out.count(":0.50\n") == 2
    assert [event["name"] for event in json.loads((tmp_path / "trace").read_text())].count("GRADIENTS") == 100


def test_timeouts_come_from_flags_and_else_from_variables(monkeypatch):
    monkeypatch.setenv("HOROVOD_START_TIMEOUT", "7")
    monkeypatch.setenv("HOROVOD_ELASTIC_TIMEOUT", "8")
    options = horovod_flags.parse(["--elastic-timeout=9", "true"])
    assert (options.start_timeout, options.elastic_timeout) == (7, 9)


def test_version_build_and_the_manual(capsys):
    assert main(["horovodrun", "-v"]) == main(["horovodrun", "-cb"]) == 0
    assert re.match(r"(?s)0.28.1\n.*\[X\] PyTorch", capsys.readouterr().out)
    manual = (ROOT / "docs" / "from-horovod.md").read_text()
    shown = [action for action in horovod_flags.parser()._actions[1:-1] if action.help != "==SUPPRESS=="]
    assert [
        each.dest for each in shown if not any(f"`{name}" in manual for name in each.option_strings)
    ] == []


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
        assert len(horovod.run(work, (1,), {"fail": False}, np=2, min_num_proc=1)) == 1
        with pytest.raises(RuntimeError):
            horovod.run(work, (1,), {"fail": True})
        for options in ({"hosts": "a:1", "hostfile": "x"}, {"use_gloo": True, "use_mpi": True}):
            with pytest.raises(ValueError, match="not both"):
                horovod.run(work, **options)
        """), launcher=[PYTHON], on=cluster.desk).ends_with(0)  # fmt: skip
