"""horovodrun with workers and hosts that come and go."""

import json
import os
import re
import shutil
import signal
import sys

import psutil
import pytest

from tests.support import SCRIPTS, until
from tests.support.goodput import check_report, forget_undone_steps, report, status, steps_in, wait_for_step

PYTHON = sys.executable
EPOCH = (PYTHON, SCRIPTS / "hvd_epoch.py")


def records(job, event):
    found = map(json.loads, re.findall(r'^\[\d+\]<stdout>:(\{"RANK".*\})$', job.out, re.MULTILINE))
    return [record for record in found if record.get("event") == event]


def settle(job, size, skip=0):
    """Waits until the last entries, after the first `skip`, are those of one generation of this size."""

    def entries():
        assert job.running, str(job)
        last = records(job, "enter")[skip:][-size:]
        return sorted(each["place"][:2] for each in last) == [[rank, size] for rank in range(size)] and last

    return sorted(until(entries, job.__str__), key=lambda each: each["place"])


def list_hosts(folder, text):
    (folder / "draft").write_text(text)
    (folder / "draft").rename(folder / "hosts")


@pytest.mark.parametrize(
    ("script", "env", "status", "words"),
    [
        ("echo localhost:1", {"HOROVOD_ELASTIC_TIMEOUT": "2"}, 1, "gave up after 2 s .* it has 1 of 2 slots"),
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
        settle(job, 3, skip=3)
    write("done", "")
    ends = {record["pid"]: record["total"] for record in records(job.ends_with(0), "end")}
    assert len(records(job, "start")) == 4 and set(pids) <= ends.keys()
    if victim == 1 or work != "sleep":
        assert [ends[pid] for pid in pids] == [[1, 2], [2, 2], [2, 1]][victim]


@pytest.mark.slow
@pytest.mark.plain_python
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
def test_the_only_agent_hands_over_to_its_successor_and_no_step_has_too_many(
    horovodrun, network, tmp_path, listed, size
):
    list_hosts(tmp_path, "localhost:2")
    flags = ("-np", 2, "--min-np", 1, "--max-np", 2, "--host-discovery-script", "cat hosts")
    job = horovodrun(*flags, "COMMITS=", *EPOCH, on=network.host("A"))
    first = {entry["pid"] for entry in settle(job, 2)}
    list_hosts(tmp_path, listed)
    until(lambda: not first & {entry["pid"] for entry in records(job, "enter")[-size:]}, job.__str__)
    settle(job, size)
    (tmp_path / "done").touch()
    assert [record["whole"] for record in records(job.ends_with(0), "end")] == [True] * size
    assert max(record["size"] for record in records(job, "step")) == 2


def over_ssh_that(horovodrun, cluster, folder, line, *flags):
    """A job whose ssh is this line of bash, and a function that lists hosts until the driver has acted."""
    (ssh := folder / "bin/ssh").parent.mkdir()
    ssh.write_text(f"#!/bin/bash\nwait='until [ -e go ]; do sleep 0.05; done'\n{line}\n")
    ssh.chmod(0o755)
    env = {"PATH": f"{folder}/bin:{os.environ['PATH']}", "SSH": shutil.which("ssh")}
    discovery = ("--host-discovery-script", "cat hosts | tee -a heard")
    (folder / "heard").touch()
    job = horovodrun(*flags, *discovery, *EPOCH, on=cluster.desk, env=env)

    def relist(text):
        list_hosts(folder, f"{text}\n")
        until(lambda: (folder / "heard").read_text().split().count(text) > 1, job.__str__)

    return job, relist


@pytest.mark.slow
def test_an_agent_that_has_joined_unknown_to_the_driver_hands_over_too(horovodrun, cluster, tmp_path):
    cluster.add("a")
    list_hosts(tmp_path, "a:2\n")
    lags = """exec 3>&1; "$SSH" "$@" 2>&1 >&3 | { read -r line; echo "$line"; eval "$wait"; cat; } >&2"""
    job, relist = over_ssh_that(horovodrun, cluster, tmp_path, lags, "-np", 2, "--min-np", 1, "--max-np", 2)
    settle(job, 2)
    relist("a:1")
    (tmp_path / "go").touch()
    settle(job, 1)
    (tmp_path / "done").touch()
    assert [record["whole"] for record in records(job.ends_with(0), "end")] == [True]
    assert job.err.count("so workers leave there") == 1


@pytest.mark.slow
def test_a_list_that_shrinks_while_the_only_agent_starts_gets_another(horovodrun, cluster, tmp_path):
    cluster.add("a")
    list_hosts(tmp_path, "a:2\n")
    dials = """eval "$wait"; exec "$SSH" "$@" """
    job, relist = over_ssh_that(horovodrun, cluster, tmp_path, dials, "-np", 1, "--max-np", 2)
    relist("a:2")
    relist("a:1")
    (tmp_path / "go").touch()
    settle(job, 1)
    (tmp_path / "done").touch()
    assert [record["whole"] for record in records(job.ends_with(0), "end")] == [True]


@pytest.mark.slow
def test_a_job_that_ends_with_a_retiring_agent_says_why(horovodrun, cluster, write, tmp_path):
    script = write("s.py", """
        import os, time, horovod.torch as hvd, kit
        hvd.init()

        @hvd.elastic.run
        def train(state):
            state.commit()
            kit.record(event="enter", place=[hvd.rank(), hvd.size()])
            while not os.path.exists("go"):
                time.sleep(0.05)
            while True:
                state.commit()

        train(hvd.elastic.TorchState())
        """)  # fmt: skip
    cluster.add("ab")
    list_hosts(tmp_path, "a:1\nb:1")
    flags = ("-np", 2, "--min-np", 1, "--host-discovery-script", "cat hosts")
    job = horovodrun(*flags, PYTHON, script, on=cluster.desk)
    settle(job, 2)
    list_hosts(tmp_path, "b:1")
    job.wait_for("a is listed with fewer slots or none, so workers leave there")
    list_hosts(tmp_path, "")
    cluster.power_off("b")
    job.wait_for("lost b")
    (tmp_path / "go").touch()
    assert "stopped by SIGTERM" in job.ends_with(1).err


@pytest.mark.slow
def test_an_elastic_job_grows_and_shrinks_across_ssh_hosts_and_loses_no_sample(horovodrun, cluster, tmp_path):
    cluster.add("abc")
    list_hosts(tmp_path, "a\nb:1")
    flags = ("-np", 3, "--min-np", 2, "--slots-per-host", 2, "--host-discovery-script", "cat hosts")
    job = horovodrun(*flags, "--blacklist-cooldown-range", 1, 2, *EPOCH, on=cluster.desk)
    first = settle(job, 3)
    list_hosts(tmp_path, "c\na\nb:1")
    grown = settle(job, 5)
    assert [entry["size"] for entry in records(job, "enter")] == [3] * 3 + [5] * 5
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
    os.kill(settle(job, 2, skip=2)[1]["pid"], signal.SIGKILL)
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


@pytest.mark.parametrize("when", ["inside", "after", "killed after"])
@pytest.mark.slow
def test_a_job_that_loses_its_first_host_when_its_work_is_done_ends_once_with_0(
    horovodrun, write, tmp_path, when
):
    script = write("s.py", f"""
        import os, horovod.torch as hvd, kit

        def linger():
            kit.record(event="lingering", host=os.environ["HOROVOD_HOSTNAME"])
            kit.wait_for("go")

        @hvd.elastic.run
        def train(state):
            if not state.done:
                kit.record(event="training")
                state.done = True
                state.commit()
                {when == "inside"} and linger()

        hvd.init()
        train(hvd.elastic.TorchState(done=False))
        {when != "inside"} and linger()
        """)  # fmt: skip
    list_hosts(tmp_path, "localhost:1\n127.0.0.1:1\n")
    job = horovodrun("-np", 2, "--min-np", 1, "--host-discovery-script", "cat hosts", PYTHON, script)
    job.wait_for("lingering", times=2)
    if when == "killed after":  # While it is still listed, or the driver could retire it first.
        (worker,) = (each["pid"] for each in records(job, "lingering") if each["host"] == "localhost")
        next(each for each in psutil.Process(worker).parents() if each.ppid() == job.pid).kill()
        job.wait_for("lost ")
    list_hosts(tmp_path, "127.0.0.1:1\n")
    if when != "killed after":
        job.wait_for("localhost is listed with fewer slots or none")
    (tmp_path / "go").touch()
    assert len(records(job.ends_with(0), "training")) == 2


@pytest.mark.slow
def test_the_batches_since_the_last_commit_are_lost_at_a_failure_and_kept_when_the_job_grows(
    horovodrun, launch, network, write, tmp_path
):
    script = write("s.py", """
        import os, time, torch, horovod.torch as hvd
        hvd.init()

        @hvd.elastic.run
        def train(state):
            while True:
                began = time.time()
                time.sleep(0.1)
                if hvd.allreduce(torch.tensor(float(os.path.exists("done")))):
                    return
                state.batch += 1
                if hvd.rank() == 0:
                    with open("steps", "a") as file:
                        print(state.batch, began, time.time(), file=file)
                state.commit() if state.batch == 1 else state.check_host_updates()

        train(hvd.elastic.TorchState(batch=0))
        """)  # fmt: skip
    host = network.host("A")
    list_hosts(tmp_path, "localhost:1")
    job = horovodrun("-np", 1, "--max-np", 2, "--host-discovery-script", "cat hosts", PYTHON, script, on=host)
    wait_for_step(tmp_path, 40, job)
    assert status(launch, on=host)["failure_cost"]["ends_job"]
    list_hosts(tmp_path, "localhost:1\n127.0.0.1:1")
    until(lambda: sum(each["workers"] for each in status(launch, on=host)["members"]) == 2, job.__str__)
    wait_for_step(tmp_path, max(steps_in(tmp_path))[0] + 40, job)
    seen = status(launch, on=host)
    assert seen["time"]["done_again"] < 0.5 and (
        seen["failure_cost"]["ends_job"],
        seen["failure_cost"]["steps"],
    ) == (False, 1)
    (victim,) = (each for each in job.processes() if each.environ().get("RANK") == "1")
    victim.kill()
    wait_for_step(tmp_path, max(steps_in(tmp_path))[0] + 10, job)
    write("done", "")
    job.ends_with(0)
    forget_undone_steps(tmp_path)
    assert check_report(tmp_path, report(launch, "s.py"))["time"]["done_again"] >= 3.5
