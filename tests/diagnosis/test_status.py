"""`reconvene status`. Local jobs are those of one network namespace, so each test has its own."""

import contextlib
import json
import os
import pty
import re
import signal

import pytest

from tests.support import SCRIPTS, until
from tests.support.etcd import Etcd
from tests.support.jobs import COMMAND

TOKEN = {"RECONVENE_TOKEN": "secret"}


@pytest.fixture
def status(launch):
    return lambda *words, **options: launch("status", *words, launcher=COMMAND, **options)


def jobs(command):
    return json.loads(command.ends_with(0).out)


@pytest.mark.slow
def test_it_finds_this_machines_jobs_and_chooses_among_them(network, launch, status, write):
    host = network.host("A")
    assert "no job of yours runs" in status(on=host).ends_with(1).err
    assert status("--json", on=host).ends_with(1).out == "[]\n"
    other = write("other.py", (SCRIPTS / "member.py").read_text())
    running = [launch("--nproc-per-node=2", script, on=host) for script in (SCRIPTS / "member.py", other)]
    for job in running:
        job.wait_for("RANK", 2)
    assert sorted(each["pid"] for each in jobs(status("--json", on=host))) == sorted(
        job.pid for job in running
    )
    for wanted in ("other.py", running[1].pid):
        (found,) = jobs(status(wanted, "--json", on=host))
        assert (found["script"], found["state"], found["generation"]) == ("other.py", "running", 1)
    assert re.search(
        r"2 workers on 1 node.*\n +A +pid \d+ +ranks 0-1\n", status("member.py", on=host).ends_with(0).out
    )
    running[0].signal(signal.SIGSTOP)
    mixed = status("--json", on=host)
    assert len(jobs(mixed)) == 1 and f"pid {running[0].pid} does not answer" in mixed.err
    assert status(running[1].pid, on=host).ends_with(0).err == ""


@pytest.mark.slow
def test_any_node_and_the_endpoint_tell_members_spares_the_last_failure_and_goodput(fleet, status):
    store = fleet.form("AB", "2", "--max-restarts=1")
    fleet.start("C").wait_for("this node is a spare")
    fleet.tell("fail.B", 7)
    fleet.settles_as("AB", restarts=1, after=store)
    remotely = (f"--rdzv-endpoint={fleet.endpoint}", "--json")
    for command in (status("--json", on=fleet.hosts["B"]), status(*remotely, on=fleet.hosts["D"], env=TOKEN)):
        (job,) = jobs(command)
        assert (job["generation"], job["restarts"]) == (2, 1)
        assert [[each["host"] for each in job[kind]] for kind in ("members", "spares")] == [["A", "B"], ["C"]]
        assert re.match("rank 1 .* exited with code 7", job["last_failure"]["reason"])
        assert job["goodput"] is None and job["seconds_lost"] > job["time"]["recovering"] > 0
    stranger = status(*remotely, on=fleet.hosts["D"], env={"RECONVENE_TOKEN": "guess"})
    assert "knows no job with this --rdzv-id and key" in stranger.ends_with(1).err
    fleet.finish()
    assert "connection refused" in status(*remotely, on=fleet.hosts["D"], env=TOKEN).ends_with(1).err


def test_it_says_who_is_awaited(fleet, status):
    fleet.configure("2")
    fleet.start("A").wait_for("1 of 2 nodes here")
    shown = status(on=fleet.hosts["A"]).ends_with(0).out
    assert "forming" in shown and re.search(r"why +waiting for more nodes: 1 of 2 nodes here \(A\)", shown)


@pytest.mark.slow
def test_through_etcd(fleet, status, tmp_path):
    with contextlib.closing(Etcd(fleet.network, tmp_path / "etcd")) as etcd:
        etcd.start()
        fleet.endpoint = etcd.endpoints
        fleet.form("AB", "2", "--rdzv-backend=etcd")
        words = ("--json", "--rdzv-backend=etcd", f"--rdzv-endpoint={etcd.endpoints}")
        assert len(jobs(status(*words, on=fleet.hosts["D"], env=TOKEN))[0]["members"]) == 2
        fleet.finish()
        assert "has ended with status 0" in status(*words, on=fleet.hosts["D"], env=TOKEN).ends_with(1).err


@pytest.mark.slow
def test_stacks_on_demand_group_all_nodes_ranks_and_disturb_no_one(fleet, status):
    fleet.configure("2", "--nproc-per-node=2")
    for name in "AB":
        fleet.start(name, command=(SCRIPTS / "faulty.py", "2=holds_the_gil"))
    for job in fleet.agents.values():
        job.wait_for("step 2", 2)

    shown = []

    def all_are_in_place():
        shown.append(text := status("--stacks", on=fleet.hosts["B"]).ends_with(0).out)
        odd = re.search(r"rank 2 on B, the odd one out: .*holding the GIL\n(.*\n)*.*re.match", text)
        return odd and "ranks 0-1, 3: waiting in a collective" in text

    until(all_are_in_place, lambda: f"the stacks\n{shown[-1]}")
    assert all(job.running for job in fleet.agents.values())


def test_a_workers_text_stays_text(network, launch, status, write):
    script = write("[red]\x1b[2J.py", """
        import signal, kit
        if not kit.restarts():
            raise ValueError("[bold]\\x1b]0;title\\x07\\u202e")
        kit.record()
        signal.pause()
        """)  # fmt: skip
    launch("--max-restarts=1", script, on=(host := network.host("A"))).wait_for("RANK")
    shown = status("--stacks", on=host).ends_with(0).out
    assert "[red]\\x1b[2J.py" in shown and "[bold]\\x1b]0;title\\x07\\u202e" in shown
    assert "\x1b" not in shown + status("--json", on=host).ends_with(0).out


@pytest.mark.slow
def test_watching_goes_on_until_it_is_interrupted(network, launch, status):
    ours, theirs = pty.openpty()
    with open(ours, "rb", 0) as screen, open(theirs, "wb") as terminal:
        os.set_blocking(ours, False)
        drawn = status("--watch", on=(host := network.host("A")), stdout=terminal, env={"TERM": "xterm"})
        lines = status("--watch", "--json", on=host)
        lines.wait_for(r"\[\]\n")
        launch(SCRIPTS / "member.py", on=host)
        lines.wait_for('"running"', 2)
        until(lambda: b"running" in (screen.read(65536) or b""), "the job to be drawn")
        for watcher in (drawn, lines):
            watcher.signal(signal.SIGINT)
            assert "Traceback" not in watcher.ends_with(130).err
