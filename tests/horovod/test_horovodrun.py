import json
import os
import re
import signal
import sys

import pytest

from reconvene.cli import horovod_flags
from reconvene.cli.main import main
from tests.support import ROOT, SCRIPTS, until
from tests.support.manual import blocks

PYTHON = sys.executable
EPOCH = (PYTHON, SCRIPTS / "hvd_epoch.py")


def records(job, event):
    found = map(json.loads, re.findall(r'^\[\d+\]<stdout>:(\{"RANK".*\})$', job.out, re.MULTILINE))
    return [record for record in found if record.get("event") == event]


def settle(job, size):
    """Until the last entries are those of one generation of this size."""

    def entries():
        assert job.running, str(job)
        last = records(job, "enter")[-size:]
        return sorted(each["place"][:2] for each in last) == [[rank, size] for rank in range(size)] and last

    return sorted(until(entries, job.__str__), key=lambda each: each["place"])


def list_hosts(folder, text):
    (folder / "draft").write_text(text)
    (folder / "draft").rename(folder / "hosts")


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


@pytest.mark.parametrize(
    ("script", "env", "status", "words"),
    [
        ("echo localhost:1", {"HOROVOD_ELASTIC_TIMEOUT": "3"}, 1, "gave up after 3 s .* it has 1 of 2 slots"),
        ("exit 9", {}, 2, "the discovery script exited with 9\n"),
    ],
)
def test_a_discovery_that_never_has_enough(horovodrun, script, env, status, words):
    horovodrun("-np", 2, "--host-discovery-script", script, "true", env=env).ends_with(status).wait_for(words)


@pytest.mark.parametrize("victim", [0, 1, 2])
@pytest.mark.parametrize("work", ["sleep", "use their sets"])
@pytest.mark.slow
def test_a_terminated_worker_takes_no_other_with_it(horovodrun, network, write, victim, work):
    script = write("s.py", f"""
        import os, time, torch, horovod.torch as hvd, kit
        sets = [hvd.ProcessSet([1]), hvd.ProcessSet([0, 2])]
        hvd.init(process_sets=sets)
        kit.record(event="start")

        @hvd.elastic.run
        def train(state):
            ours = next(each for each in sets if each.included())
            kit.record(event="enter", place=[hvd.rank(), hvd.size()])
            while not os.path.exists("done") if {work == "sleep"} else not state.done:
                time.sleep(0.05)
                if {work != "sleep"}:
                    total = hvd.allreduce(torch.ones(1), op=hvd.Sum, process_set=ours)
                    assert total == ours.size()
                    state.done = hvd.broadcast_object(os.path.exists("done"))
                    state.commit()
            kit.record(event="end", total=hvd.allreduce(torch.ones(1), op=hvd.Sum, process_set=ours).item())

        train(hvd.elastic.TorchState(done=False))
        """)  # fmt: skip
    flags = ("-np", 3, "--min-np", 2, "--host-discovery-script", "echo localhost:3", "--elastic-timeout", 5)
    job = horovodrun(*flags, "--network-interfaces", "eth0,lo", PYTHON, script, on=network.host("A"))
    pids = [entry["pid"] for entry in settle(job, 3)]
    os.kill(pids.pop(victim), signal.SIGTERM)
    job.wait_for(f"rank {victim} .* was killed by SIGTERM")
    if work == "sleep":
        job.wait_for("busy in its own code")
    else:
        until(lambda: len(records(job, "enter")) > 3, job.__str__)
        settle(job, 3)
    write("done", "")
    ends = {record["pid"]: record["total"] for record in records(job.ends_with(0), "end")}
    assert len(records(job, "start")) == 4 and set(pids) <= ends.keys()
    if victim == 1 or work != "sleep":
        assert [ends[pid] for pid in pids] == [[1, 2], [2, 2], [2, 1]][victim]


@pytest.mark.slow
def test_one_host_grows_and_shrinks_by_slots_and_waits_at_its_minimum(horovodrun, network, tmp_path):
    list_hosts(tmp_path, "localhost:2")
    flags = ("-np", 2, "--max-np", 3, "--host-discovery-script", "cat hosts")
    job = horovodrun(*flags, *EPOCH, on=network.host("A"))
    settle(job, 2)
    list_hosts(tmp_path, "localhost:8")
    assert [entry["place"][2:4] for entry in settle(job, 3)] == [[0, 3], [1, 3], [2, 3]]
    list_hosts(tmp_path, "localhost:1")
    settle(job, 2)
    job.wait_for("stays until the job can spare it")
    (tmp_path / "done").touch()
    assert [record["whole"] for record in records(job.ends_with(0), "end")] == [True] * 2


@pytest.mark.parametrize(("listed", "size"), [("localhost:1", 1), ("127.0.0.1:2", 2)])
@pytest.mark.slow
def test_the_only_agent_hands_over_to_its_heir_and_no_step_has_too_many(
    horovodrun, network, tmp_path, listed, size
):
    list_hosts(tmp_path, "localhost:2")
    flags = ("-np", 2, "--min-np", 1, "--max-np", 2, "--host-discovery-script", "cat hosts")
    job = horovodrun(*flags, "COMMITS=", *EPOCH, on=network.host("A"))
    first = {entry["pid"] for entry in settle(job, 2)}
    list_hosts(tmp_path, listed)
    until(lambda: not first & {entry["pid"] for entry in records(job, "enter")[-2:][-size:]}, job.__str__)
    settle(job, size)
    (tmp_path / "done").touch()
    assert [record["whole"] for record in records(job.ends_with(0), "end")] == [True] * size
    assert max(record["size"] for record in records(job, "step")) == 2


@pytest.mark.slow
def test_an_elastic_job_grows_and_shrinks_across_ssh_hosts_and_loses_no_sample(horovodrun, cluster, tmp_path):
    cluster.add("abc")
    list_hosts(tmp_path, "a\nb:1")
    flags = ("-np", 3, "--min-np", 2, "--slots-per-host", 2, "--host-discovery-script", "cat hosts")
    job = horovodrun(*flags, "--blacklist-cooldown-range", 1, 2, *EPOCH, on=cluster.desk)
    first = settle(job, 3)
    list_hosts(tmp_path, "c\na\nb:1")
    grown = settle(job, 5)
    assert [entry["pid"] for entry in grown[:3]] == [entry["pid"] for entry in first]
    assert [entry["place"] for entry in grown] == [entry["variables"] for entry in grown]
    assert [entry["place"][2:] for entry in grown] == [
        [0, 2, 0, 3],
        [1, 2, 0, 2],
        [0, 1, 1, 3],
        [0, 2, 2, 3],
        [1, 2, 1, 2],
    ]
    list_hosts(tmp_path, "c\nb:1")
    assert [entry["pid"] for entry in settle(job, 3)] == [entry["pid"] for entry in grown[2:]]
    cluster.power_off("b")
    assert [entry["pid"] for entry in settle(job, 2)] == [entry["pid"] for entry in grown[3:]]
    job.wait_for(r"cannot reach b: .*refused; next try in 2 s")
    (tmp_path / "done").touch()
    assert [record["whole"] for record in records(job.ends_with(0), "end")] == [True] * 2


@pytest.mark.slow
def test_below_its_minimum_a_job_waits_and_then_gives_up(horovodrun, cluster):
    cluster.add("ab")
    job = horovodrun(
        "-np", 3, "--min-np", 3, "-H", "a:2,b:1", "--elastic-timeout", 20, *EPOCH, on=cluster.desk
    )
    settle(job, 3)
    cluster.power_off("b")
    job.ends_with(1).wait_for("gave up after 20 s waiting for more hosts: 2 of 3 slots")
    assert len(records(job, "enter")) == 3


@pytest.mark.slow
def test_one_reset_more_than_the_limit_fails_the_job(horovodrun):
    job = horovodrun("-np", 2, "--min-np", 1, "--reset-limit", 1, *EPOCH)
    first = settle(job, 2)
    os.kill(first[0]["pid"], signal.SIGKILL)
    until(lambda: len(records(job, "enter")) > 2, job.__str__)
    os.kill(settle(job, 2)[1]["pid"], signal.SIGKILL)
    job.ends_with(1).wait_for("exceeds --reset-limit=1")


@pytest.mark.parametrize("ranks", ["0, 1", "0,"], ids=["all", "one, before it ever commits"])
@pytest.mark.slow
def test_a_bug_ends_an_elastic_job(horovodrun, write, ranks):
    script = write("s.py", f"""
        import horovod.torch as hvd, reconvene as rc
        hvd.init()

        @hvd.elastic.run
        def train(state):
            assert rc.slot() not in ({ranks}), "a bug"
            hvd.barrier()

        train(hvd.elastic.TorchState())
        """)  # fmt: skip
    assert "a bug" in horovodrun("-np", 2, "--min-np", 2, PYTHON, script).ends_with(1).err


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
