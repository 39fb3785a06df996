"""Every node tells of the whole job, and so does a report over several nodes' or several launches' logs."""

import itertools
import json
import os
import re
import signal

import msgspec
import pytest
from msgspec.structs import replace

from reconvene.diagnosis import events as e
from reconvene.diagnosis import log_search, merging
from reconvene.diagnosis.account import Account
from tests.support import DEADLINE, until
from tests.support.goodput import (
    check_report,
    forget_undone_steps,
    paced,
    report,
    status,
    steps_in,
    true_goodput,
    wait_for_step,
)


def logs_by_host(folder):
    return {
        json.loads(path.read_text().partition("\n")[0])["host"]: path
        for path in folder.glob("logs/*/events.jsonl")
    }


@pytest.mark.slow
def test_a_late_node_that_takes_over_and_a_report_of_all_logs_tell_the_whole_job(fleet, launch, tmp_path):
    fleet.configure("1:3", "--max-restarts=1", "--log-dir=logs", "--rdzv-conf=last_call_timeout=0")
    script = paced({"until": 30, "then": "crash"}, {"first": 30, "load": 1})
    fleet.start("A", command=script).wait_for("restart 1 of 1")
    wait_for_step(tmp_path, 60, fleet)
    fleet.start("B", command=script).wait_for("continuing with 2 workers")
    until(lambda: "bad batch" in logs_by_host(tmp_path)["B"].read_text(), "B to hear of the earlier failure")

    fleet.agents["A"].signal(signal.SIGTERM)
    fleet.agents.pop("A").ends_with(143)
    wait_for_step(tmp_path, max(steps_in(tmp_path))[0] + 20, fleet)
    whole, seen = report(launch, "logs"), status(launch, on=fleet.hosts["B"])
    assert (whole["logs"], whole["end"], whole["overview"]["state"], seen["host"]) == (
        2,
        None,
        "running",
        "B",
    )
    assert seen["goodput"] == true_goodput(tmp_path, whole["header"]["began"], seen["seconds"])
    assert "bad batch" in seen["last_failure"]["reason"] and seen["time"]["done_again"] > 2.5
    assert report(launch, logs_by_host(tmp_path)["A"])["end"]["job"] == "goes_on"

    fleet.finish()
    os.utime(logs_by_host(tmp_path)["A"])
    for words in (["logs"], [], [logs_by_host(tmp_path)["B"]]):
        whole = report(launch, *words)
        assert check_report(tmp_path, whole)["state"] == "succeeded"
        reasons = [each["reasons"][0] for each in whole["incidents"]]
        assert len(reasons) == 3 and "bad batch" in reasons[0] and "joined" in reasons[1]
        assert re.fullmatch(r"A \(pid \d+\) was stopped by SIGTERM", reasons[2])


@pytest.mark.slow
def test_nodes_whose_workers_give_no_sign_know_the_progress_of_the_one_that_does(fleet, launch, tmp_path):
    fleet.configure("2", "--log-dir=logs")
    fleet.start("A", command=paced({"only": 1})).wait_for("nodes here")
    fleet.start("B", command=paced({"only": 1}))
    wait_for_step(tmp_path, 10, fleet)
    fleet.start("C", command=paced({"only": 1})).wait_for("this node is a spare")
    wait_for_step(tmp_path, 100, fleet)
    seen = status(launch, on=fleet.hosts["C"])
    assert seen["host"] == "A" and seen["step"] > 50 and seen["time"]["useful"] > 5
    fleet.finish()
    whole = check_report(tmp_path, report(launch, "logs"))
    for path in logs_by_host(tmp_path).values():
        own = report(launch, path)["overview"]
        assert own["seconds"] == pytest.approx(whole["seconds"], abs=2.5)
        assert own["time"]["useful"] == pytest.approx(whole["time"]["useful"], abs=2.5)


@pytest.mark.slow
def test_a_node_that_was_cut_off_does_not_speak_for_the_job_and_catches_up(fleet, launch, tmp_path):
    fleet.form(
        "ABC", "2:3", "--max-restarts=1", "--log-dir=logs", f"--rdzv-conf=last_call_timeout={DEADLINE}"
    )
    fleet.cut("C")
    store = fleet.settles_as("AB")
    fleet.tell("fail.B", 7)
    fleet.settles_as("AB", restarts=1, after=store)
    whole = report(launch, "logs")
    assert whole["overview"]["state"] == "running" and whole["overview"]["time"]["stalled"] >= 3
    assert {each["name"]: each["failures"] for each in whole["hosts"]} == {"A": 0, "B": 1, "C": 1}
    fleet.heal("C")
    fleet.settles_as("ABC", restarts=1)
    until(lambda: "exited with code 7" in logs_by_host(tmp_path)["C"].read_text(), "C to catch up")
    fleet.finish()
    for words in (["logs"], [logs_by_host(tmp_path)["C"]]):
        whole = report(launch, *words)
        assert {each["name"]: each["failures"] for each in whole["hosts"]} == {"A": 0, "B": 1, "C": 1}
        assert (whole["generation_count"], whole["overview"]["state"]) == (4, "succeeded")


@pytest.mark.slow
def test_two_launches_make_one_job_whose_steps_since_the_checkpoint_are_lost(launch, write, tmp_path):
    script = paced({"sign": "commit", "save": 50, "until": 90, "then": "hang"})
    job = launch(*script)
    wait_for_step(tmp_path, 90, job)
    job.process.kill()
    job.wait()
    until(lambda: not job.processes(), "the workers to be gone")
    write("go on", "")
    job = launch(*script)
    wait_for_step(tmp_path, max(steps_in(tmp_path))[0] + 300, job)
    write("done", "")
    job.ends_with(0)
    assert report(launch)["logs"] == 1
    whole = report(launch, *tmp_path.glob(".state/reconvene/*.jsonl"))
    time = check_report(tmp_path, whole)["time"]
    assert (
        time["done_again"] > 2
        and time["paused"] > 0
        and "probably killed" in whole["incidents"][0]["reasons"][0]
    )


@pytest.mark.slow
def test_the_steps_since_the_last_of_sparse_commits_are_lost(launch, write, tmp_path):
    plans = ({"sign": "commit", "every": 40, "until": step, "then": "kill"} for step in (79, -1))
    job = launch("--max-restarts=1", *paced(*plans))
    wait_for_step(tmp_path, 130, job)
    write("done", "")
    job.ends_with(0)
    forget_undone_steps(tmp_path)
    assert check_report(tmp_path, report(launch))["time"]["done_again"] >= 3.8


@pytest.mark.slow
def test_ranks_stay_as_they_are_when_a_node_that_is_done_leaves(fleet, launch, write):
    fleet.configure("2", "--exit-barrier-timeout=1")
    script = write("w.py", "import kit\nkit.record()\nkit.rank() and kit.wait_for('done')")
    fleet.start("A", command=[script]).wait_for("nodes here")
    fleet.start("B", command=[script])
    fleet.agents["A"].ends_with(0)
    members = lambda: status(launch, on=fleet.hosts["B"])["members"]  # noqa: E731
    until(lambda: len(members()) == 1, fleet.__repr__)
    assert [(each["host"], each["first_rank"]) for each in members()] == [("B", 1)]
    fleet.finish()


def store(folder, host, began, logged, *, version=1, job="none", id=""):
    header = e.Log(0.0, version, job, "train.py", host, 1, 1798200000.0 + began, id=id)
    (path := folder / "logs" / f"{host}-{began}" / "events.jsonl").parent.mkdir(parents=True)
    path.write_bytes(msgspec.json.Encoder().encode_lines([header, *logged]))


def generation(at, number, hosts):
    return e.Generation(
        at, number, 0, True, tuple(e.NodeRanks(host, 1, rank, 1) for rank, host in enumerate(hosts))
    )


@pytest.mark.parametrize("skew", [0, -4, 4])
def test_format_1_logs_of_an_early_a_departed_and_a_late_node_make_the_whole_job(launch, tmp_path, skew):
    crash, lost = e.Cause("raised", 1, "b", 1), e.Cause("node_lost", None, "a", 0)
    all_events = [
        *(generation(1, 1, "ab"), e.Working(2), e.Pause(20, "crash", crash, 1.0)),
        *(generation(21, 2, "ab"), e.Working(22), e.Pause(50, "c joined")),
        *(generation(51, 3, "abc"), e.Working(52), e.Pause(60, "b is stopped")),
        *(generation(61, 4, "ac"), e.Working(62), e.Pause(80, "lost a", lost, 3.0)),
        *(generation(81, 5, "c"), e.Working(82), e.End(100, 0, "")),
    ]
    store(tmp_path, "x", -50, [generation(1, 1, "x"), e.End(52, 1, "the launch before")])
    store(tmp_path, "a", 0, [*all_events[:11], e.End(700, 201, "gave up")])
    store(tmp_path, "b", 0, [*all_events[:9], e.End(61, 143, "b is stopped")])
    store(tmp_path, "c", 45 + skew, e.shifted([generation(46, 2, "ab"), *all_events[5:]], -45))
    store(tmp_path, "d", 99, [e.End(900, 200, "it came too late")])
    whole = report(launch, "logs")
    assert [each["reasons"] for each in whole["incidents"]] == [
        ["crash"],
        ["c joined"],
        ["b is stopped"],
        ["lost a"],
    ]
    overview = whole["overview"]
    assert (whole["logs"], overview["state"], overview["seconds"], overview["time"]["useful"]) == (
        3,
        "succeeded",
        100,
        86,
    )


def test_a_requeued_jobs_logs_of_format_1_make_one_job(launch, tmp_path):
    store(tmp_path, "a", 0, [generation(1, 1, "a"), e.Working(2), e.End(50, 138, "SIGUSR1")], job="slurm-7.0")
    store(tmp_path, "b", 3600, [generation(1, 1, "b"), e.Working(2), e.End(50, 0, "")], job="slurm-7.0")
    store(tmp_path, "c", 100, [generation(1, 1, "c"), e.End(50, 0, "")], job="slurm-8.0")
    overview = report(launch, "logs")["overview"]
    assert (overview["state"], overview["seconds"]) == ("succeeded", 3650)
    assert (overview["time"]["useful"], overview["time"]["paused"], overview["time"]["recovering"]) == (
        96,
        3551,
        1,
    )


def test_of_very_many_logs_a_few_are_read_and_those_of_nodes_that_were_cut_off_do_not_decide(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(log_search, "MAX_READ", 1000)
    for began, number in itertools.product((0, 1000), range(100)):
        end = e.End(700, 201, "gave up") if number < 9 else e.End(300, 0 if began else 138, "", job="ended")
        started = replace(generation(1, 1, "a"), run=f"run {began}")
        store(tmp_path, f"n{number}", began, [started, end], version=2, id="job")
    read = log_search.read_job([str(tmp_path / "logs")])
    account = Account(merging.merged(list(read.values())).events)
    assert len(read) <= 8 and (account.end.status, account.now, len(account.incidents.generations)) == (
        0,
        1300,
        2,
    )


def test_a_storage_error_that_comes_back_on_one_node_is_in_the_report(launch, tmp_path):
    full, saved = e.SaveFailed(10, "disk full"), e.Saved(100, 7, "folder")
    store(tmp_path, "a", 0, [generation(1, 1, "ab"), full, saved, replace(full, at=200), e.Alive(210)])
    store(tmp_path, "b", 0, [generation(1, 1, "ab"), e.Working(2), saved, e.Alive(300)])
    assert report(launch, "logs")["overview"]["checkpoints"]["error"] == "disk full"
