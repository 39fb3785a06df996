"""Event logs, and what `reconvene report` makes of them."""

import itertools
import json
import os
import random
import signal

import pytest

from reconvene.diagnosis import event_log, events, log_reader, member_changes
from reconvene.diagnosis.account import Account
from reconvene.diagnosis.timeline import build_timeline
from tests.support import DEADLINE, ROOT, SCRIPTS, until
from tests.support.goodput import timeline_in
from tests.support.jobs import COMMAND
from tests.support.large_job import large_job

FAILS_ONCE = "import sys, kit\nkit.record()\nsys.exit(0 if kit.restarts() else 'bad luck')"
HEADER = events.Log(0.0, events.VERSION, "job", "train.py", "a", 1, 0.0)
VERSION_1, VERSION_2 = (ROOT / f"tests/diagnosis/events-{version}.jsonl" for version in (1, 2))


def timeline_of(path):
    header, logged, _ = log_reader.read(path)
    return build_timeline(header, Account(logged).until(0.0))


def kept_logs(tmp_path):
    return sorted((tmp_path / ".state/reconvene").glob("*.jsonl"))


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--log-dir=logs",)])
def test_a_job_leaves_a_log_that_report_finds(launch, write, tmp_path, flags):
    launch(
        "--max-restarts=1", "--rdzv-id=mine", "--master-port=0", *flags, write("job.py", FAILS_ONCE)
    ).ends_with(0)
    (path,) = kept_logs(tmp_path)
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    kinds = [line["event"] for line in lines if line["event"] not in ("note", "alive", "wait")]
    assert kinds == ["log", "generation", "pause", "generation", "end"] and lines[0]["version"] == 2
    assert bool(list(tmp_path.glob("logs/mine_*/events.jsonl"))) == bool(flags)
    for words in [(), ("mine",), ("job.py",), (lines[0]["id"],), (path,), *[("logs",)] * bool(flags)]:
        launch("report", *words, launcher=COMMAND).ends_with(0)
        (incident,) = timeline_in((tmp_path / "report.html").read_text())["incidents"]
        assert (incident["cause"]["rank"], incident["cause"]["detail"][-8:]) == (0, "bad luck")
        (tmp_path / "report.html").unlink()


@pytest.mark.slow
def test_no_files_means_no_log_and_a_home_that_cannot_be_written_stops_nothing(launch, write, tmp_path):
    launch("--log-dir=/dev/null", write("job.py", "")).ends_with(0)
    assert not kept_logs(tmp_path)
    assert launch("job.py", env={"XDG_STATE_HOME": "/proc/none"}).ends_with(0).err == ""


def test_an_empty_log_dir_does_not_ask_for_a_log(monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", "/proc/none")
    complaints = []
    log = event_log.EventLog(HEADER, complaints.append)
    log.write_to("", "new.jsonl")  # As after `--log-dir=$UNSET`.
    log.close(DEADLINE)
    assert complaints == []


@pytest.mark.slow
def test_each_node_has_the_whole_timeline_also_after_its_coordinator_is_killed(fleet, tmp_path):
    fleet.form("ABC", "2:3", f"--rdzv-conf=last_call_timeout={DEADLINE}")  # No generation without C.
    fleet.kill("A")
    fleet.settles_as("BC")
    fleet.finish()
    told = {each.header.host: each for each in map(timeline_of, kept_logs(tmp_path))}
    assert told["A"].end is None
    for name in "BC":
        assert [each.workers for each in told[name].generations] == [3, 2]
        assert {each.name: each.failures for each in told[name].hosts} == {"A": 1, "B": 0, "C": 0}
        cause = told[name].incidents[0].cause
        assert (cause.kind, cause.host, told[name].overview.state) == ("node_lost", "A", "succeeded")
        assert told[name].header.began == pytest.approx(told["A"].header.began, abs=0.5)


@pytest.mark.slow
def test_the_time_that_a_hang_took_counts_as_lost(launch, write, tmp_path):
    job = launch("--nproc-per-node=2", "--max-restarts=1", "--hang-timeout=4", SCRIPTS / "beating.py")
    until((tmp_path / "stepped").exists, job.__str__)
    write("hang.1", "")
    job.wait_for('"steps"', 4)
    job.signal(signal.SIGTERM)
    job.ends_with(143)
    told = timeline_of(*kept_logs(tmp_path))
    assert told.incidents[0].cause.kind == "hang" and told.incidents[0].at - told.incidents[0].since > 3.5


def test_a_stored_log_of_format_1_opens_whole():
    told = timeline_of(VERSION_1)
    assert (log_reader.read(VERSION_1).unreadable, told.restarts, told.end.status) == (0, 1, 1)
    assert [(each.since, each.until, each.cause.kind) for each in told.incidents] == [
        (38.0, 42.0, "out_of_memory"),
        (102.0, 102.0, "raised"),
    ]
    assert [(each.start, each.end, each.workers) for each in told.generations] == [(1, 40, 4), (41, 102, 4)]
    spent = {kind: seconds for kind, seconds in told.overview.time.items() if seconds}
    assert spent == {"starting": 2, "useful": 96, "recovering": 4}
    assert len(told.notes) == 2


def test_a_stored_log_of_format_2_opens_whole():
    told = timeline_of(VERSION_2)
    assert log_reader.read(VERSION_2).unreadable == 0
    assert told.overview.time == {
        "useful": 165, "starting": 14, "saving": 7, "done_again": 10,
        "stalled": 62, "paused": 30, "recovering": 12, "unknown": 0,
    }  # fmt: skip
    assert {each.name: each.failures for each in told.hosts} == {"a": 0, "b": 2, "c": 1}
    assert (told.incident_count, told.restarts, told.overview.step, told.overview.state) == (
        3,
        2,
        1650,
        "failed",
    )


def test_a_log_of_format_1_that_lacks_its_start_has_one_period_for_all_figures(tmp_path):
    header, *lines = VERSION_1.read_text().splitlines()
    (tmp_path / "log").write_text("\n".join([header.replace("}", ',"dropped":6}'), *lines[6:]]))
    told = timeline_of(tmp_path / "log")
    assert (told.header.began, told.overview.seconds, told.overview.time["useful"]) == (1798200041, 61, 60)


@pytest.mark.parametrize("stored", [VERSION_1, VERSION_2], ids=["1", "2"])
def test_a_log_can_be_cut_at_any_byte_after_its_header(tmp_path, stored):
    whole, path = stored.read_bytes(), tmp_path / "cut.jsonl"
    for size in range(whole.index(b"\n"), len(whole)):
        path.write_bytes(whole[:size])
        _, logged, unreadable = log_reader.read(path)
        assert len(logged) >= whole[:size].count(b"\n") - 1 and unreadable <= 1
        overview = timeline_of(path).overview
        assert sum(overview.time.values()) == pytest.approx(overview.seconds)


def test_figures_stay_right_after_old_events_are_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(event_log, "MAX_SIZE", 30_000)
    log = event_log.EventLog(HEADER, pytest.fail)
    log.write_to(str(tmp_path), "new.jsonl")
    for event in (logged := list(large_job(hosts=40, failures=300))):
        log.add(event)
    log.close(DEADLINE)
    whole, kept = build_timeline(HEADER, Account(logged)), timeline_of(log.path)
    assert kept.header.dropped > len(logged) / 2 and len(kept.incidents) < 50
    for told in (kept, build_timeline(log.header, log.account)):
        assert told.overview.time == pytest.approx(whole.overview.time, abs=1)
        assert sum(sum(span.seconds.values()) for span in told.spans) == pytest.approx(whole.overview.seconds)
        assert told.overview.last_failure == whole.overview.last_failure and len(told.incidents) < 50
        assert (told.incident_count, told.generation_count, told.restarts) == (300, 301, 300)
        assert {each.name: each.failures for each in told.hosts if each.failures} == {
            each.name: each.failures for each in whole.hosts if each.failures
        }


def test_the_latest_events_of_a_long_log_give_a_late_node_the_whole_jobs_figures():
    log = event_log.EventLog(HEADER, pytest.fail)
    log.replace(HEADER, large_job(hosts=40, failures=1000))
    dropped, latest = log.latest(200_000)
    whole, told = (
        build_timeline(HEADER, each) for each in (log.account, Account(member_changes.in_full(latest)))
    )
    assert dropped > 2000 and 100 < len(told.incidents) < 300 and told.incidents[-1] == whole.incidents[-1]
    assert told.overview.time == pytest.approx(whole.overview.time, abs=0.01)


def test_a_large_jobs_generations_are_logged_as_changes_and_read_back_whole():
    dice, nodes, logged = random.Random(0), [(f"n{number}", number, 8) for number in range(40)], []
    for number in range(300):
        for _ in range(dice.randrange(3)):
            nodes.pop(dice.randrange(len(nodes)))
            nodes.insert(
                dice.randrange(len(nodes) + 1),
                (f"n{dice.randrange(99)}", 100 + number, dice.choice([0, 4, *[8] * 8])),
            )
        if number % 50 == 49:
            dice.shuffle(nodes)
        firsts = itertools.accumulate((workers for *_, workers in nodes), initial=0)
        ranks = (
            events.NodeRanks(host, pid, first, workers)
            for (host, pid, workers), first in zip(nodes, firsts, strict=False)
        )
        logged.append(events.Generation(number, number, 0, False, tuple(ranks)))
    short = list(map(member_changes.Shortener().shorten, logged))
    assert list(member_changes.in_full(short)) == logged
    assert sum(len(each.nodes) for each in short) < 0.3 * 40 * 300


def test_a_log_stays_within_its_bound_and_keeps_the_latest(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (folder := tmp_path / "reconvene").mkdir()
    for number in range(event_log.MAX_KEPT + 5):
        (old := folder / f"{number}.jsonl").touch()
        os.utime(old, (number, number))  # The clock of a file system may not tell these from the new one.
    log = event_log.EventLog(HEADER, pytest.fail)
    log.write_to(None, "new.jsonl")
    for number in range(3000):
        log.add(events.Note(number, "x" * 10_000))
    log.close(60)
    header, (summary, *kept), _ = log_reader.read(log.path)
    assert log.path.stat().st_size <= event_log.MAX_SIZE + 1000
    assert [event.at for event in kept] == list(
        range(3000 - len(kept), 3000)
    ) and header.dropped >= 3000 - len(kept) > 0
    assert isinstance(summary, events.Summary)
    assert len(list(folder.iterdir())) == event_log.MAX_KEPT


@pytest.mark.parametrize(
    ("content", "words", "complaint"),
    [
        ("", (), "no job has left an event log"),
        ("", ("absent",), "'absent' is no event log"),
        ("", (".",), "no event log in ."),
        ("", ("log",), "is not an event log"),
        ("[" * 100_000, ("log",), "is not an event log"),
        ('{"event": "log", "version": 3}', ("log",), "has format 3, and this reconvene reads up to 2"),
        (VERSION_1.read_text(), ("log", "-o", "log"), "is an event log"),
        (VERSION_1.read_text(), ("log", "-o", "no/such"), "cannot write no/such"),
    ],
    ids=range(8),
)
def test_bad_input_is_refused_by_name(launch, write, content, words, complaint):
    write("log", content)
    assert complaint in launch("report", *words, launcher=COMMAND).ends_with(2).err
