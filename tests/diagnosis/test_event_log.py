"""Event logs, and what `reconvene report` makes of them."""

import json
import os
import re
import signal

import pytest

from reconvene.diagnosis import event_log, events, timeline
from tests.support import DEADLINE, ROOT, SCRIPTS, until
from tests.support.jobs import COMMAND

FAILS_ONCE = "import sys, kit\nkit.record()\nsys.exit(0 if kit.restarts() else 'bad luck')"
HEADER = events.Log(0.0, events.VERSION, "job", "train.py", "a", 1, 0.0)
VERSION_1 = ROOT / "tests/diagnosis/events-1.jsonl"


def timeline_in(page):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page.read_text())[1])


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
    kinds = [line["event"] for line in lines if line["event"] != "note"]
    assert kinds == ["log", "generation", "pause", "generation", "end"] and lines[0]["version"] == 1
    assert bool(list(tmp_path.glob("logs/mine_*/events.jsonl"))) == bool(flags)
    for words in [(), ("mine",), ("job.py",), (path,), *[("logs",)] * bool(flags)]:
        launch("report", *words, launcher=COMMAND).ends_with(0)
        (incident,) = timeline_in(tmp_path / "report.html")["incidents"]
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
    told = {
        each.header.host: each
        for each in (timeline.build_timeline(*event_log.read(p)[:2]) for p in kept_logs(tmp_path))
    }
    assert told["A"].end is None
    for name in "BC":
        assert [[node.host for node in span.nodes] for span in told[name].spans] == [list("ABC"), list("BC")]
        assert (
            told[name].incidents[0].cause == events.Cause("node_lost", None, "A", 0)
            and told[name].end.status == 0
        )


@pytest.mark.slow
def test_the_time_that_a_hang_took_counts_as_lost(launch, write, tmp_path):
    job = launch("--nproc-per-node=2", "--max-restarts=1", "--hang-timeout=4", SCRIPTS / "beating.py")
    until((tmp_path / "stepped").exists, job.__str__)
    write("hang.1", "")
    job.wait_for('"steps"', 4)
    job.signal(signal.SIGTERM)
    job.ends_with(143)
    told = timeline.build_timeline(*event_log.read(*kept_logs(tmp_path))[:2])
    assert told.incidents[0].cause.kind == "hang" and told.incidents[0].at - told.incidents[0].since > 3.5


def test_a_stored_log_of_format_1_gives_the_same_timeline():
    header, log, unreadable = event_log.read(VERSION_1)
    told = timeline.build_timeline(header, log)
    assert (unreadable, told.restarts, told.end.status, len(told.spans)) == (0, 1, 1, 2)
    assert [(each.since, each.until, each.cause.kind) for each in told.incidents] == [
        (38.0, 42.0, "out_of_memory"),
        (102.0, 102.0, "raised"),
    ]
    assert (told.lost, told.goodput) == (4.0, 0.96)


def test_a_log_can_be_cut_at_any_byte_after_its_header(tmp_path):
    whole, path = VERSION_1.read_bytes(), tmp_path / "cut.jsonl"
    for size in range(whole.index(b"\n"), len(whole)):
        path.write_bytes(whole[:size])
        header, log, unreadable = event_log.read(path)
        assert len(log) >= whole[:size].count(b"\n") - 1 and unreadable <= 1
        timeline.build_timeline(header, log)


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
    header, kept, _ = event_log.read(log.path)
    assert log.path.stat().st_size <= event_log.MAX_SIZE + 1000
    assert [event.at for event in kept] == list(range(header.dropped, 3000)) and header.dropped
    assert len(list(folder.iterdir())) == event_log.MAX_KEPT


@pytest.mark.parametrize(
    ("content", "words", "complaint"),
    [
        ("", (), "no job has left an event log"),
        ("", ("absent",), "'absent' is no event log"),
        ("", (".",), "no event log in ."),
        ("", ("log",), "is not an event log"),
        ("[" * 100_000, ("log",), "is not an event log"),
        ('{"event": "log", "version": 2}', ("log",), "has format 2, and this reconvene reads up to 1"),
        (VERSION_1.read_text(), ("log", "-o", "log"), "is the event log itself"),
        (VERSION_1.read_text(), ("log", "-o", "no/such"), "cannot write no/such"),
    ],
    ids=range(8),
)
def test_bad_input_is_refused_by_name(launch, write, content, words, complaint):
    write("log", content)
    assert complaint in launch("report", *words, launcher=COMMAND).ends_with(2).err
