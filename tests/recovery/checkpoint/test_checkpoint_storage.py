"""Folders as people type them, and storage that is full, stalled or flaky."""

import os
import shutil
import sys
import time
from pathlib import Path

import pytest

import reconvene as rc
from reconvene.recovery.checkpoint import location
from tests.support import until
from tests.support.checkpoints import commits, contents, metrics_of, status_of
from tests.support.jobs import COMMAND, RARE_GC

FORMAT_1 = Path(__file__).with_name("format_1")
MEGABYTE = 250_000  # In weights.


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("ck/", "{cwd}/ck"),
        ("ck\r\n", "{cwd}/ck"),
        ("~/ck", "/home/ann/ck"),
        ("$HOME/a/../ck", "/home/ann/ck"),
        ("${HOME}/ck", "/home/ann/ck"),
        ("file:///data/ck", "/data/ck"),
        ("file://localhost/data/ck", "/data/ck"),
        (Path("file:///data/ck"), "/data/ck"),
        ("runs/12:30:00/lr=[0.1]*", "{cwd}/runs/12:30:00/lr=[0.1]*"),
        ("exp::1", "{cwd}/exp::1"),
        ("trial:/1", "{cwd}/trial:/1"),
        ("s3://bucket/run/", "s3://bucket/run"),
        ("S3://bucket/Run", "s3://bucket/Run"),
        (Path("s3://bucket") / "run", "s3://bucket/run"),
        ("gs://bucket", "gs://bucket"),
    ],
)
def test_a_folder_means_what_its_writer_meant(monkeypatch, typed, meant):
    monkeypatch.setenv("HOME", "/home/ann")
    assert location.resolve(location.expand(typed)) == meant.format(cwd=os.getcwd())


def test_a_save_clears_away_the_empty_directory_that_a_kill_has_left(launch, write, tmp_path):
    for name in (".commit-000000007.123", "commit-000000008", "mine"):
        (tmp_path / "saved" / name).mkdir(parents=True)
    script = """
        import reconvene as rc
        rc.init()
        state = rc.State(step=0)
        state.checkpoint_to("saved")
        rc.elastic(lambda state: state.commit())(state)
    """
    launch(write("train.py", script), launcher=[sys.executable]).ends_with(0)
    assert sorted(os.listdir(tmp_path / "saved")) == [".lease", "commit-000000001", "mine"]


@pytest.mark.parametrize(
    ("folder", "complaint"),
    [
        ("abfs://container/run", "its fsspec driver is missing: .*adlfs"),
        ("s4://bucket/run", "Protocol not known: s4"),
        ("sftp://ann:hunter2@127.0.0.1/run", "sftp://ann@127.0.0.1/run: its fsspec driver is missing"),
        ("memory://run", "would be gone with this process"),
        ("$NO_SUCH_VARIABLE/run", r"\$NO_SUCH_VARIABLE is not set"),
        ("/dev/null/run", "it is not a directory"),
        ("/proc/run", "No such file or directory"),
    ],
)
def test_a_folder_that_cannot_work_is_refused_at_the_call(monkeypatch, tmp_path, folder, complaint):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(rc.RecoveryError, match=f"cannot keep checkpoints in .*{complaint}") as caught:
        rc.State().checkpoint_to(folder)
    assert not list(tmp_path.iterdir()) and "hunter2" not in str(caught.value)


@pytest.mark.parametrize("folder", ["s3://bucket/run", "~/run"])
def test_checkpoints_in_a_local_folder_with_a_urls_name_are_not_missed(monkeypatch, tmp_path, folder):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FORMAT_1, Path(folder))
    with pytest.raises(rc.RecoveryError, match=f"there are checkpoints in {tmp_path / folder}; move them"):
        rc.State().checkpoint_to(folder)


@pytest.fixture
def disk(network, saved):
    """A host on which `saved` is a small file system."""
    host = network.host("A")
    saved.mkdir()
    host.run(f"mount -t tmpfs -o size=64k none {saved}")
    host.resize = lambda kilobytes: host.run(f"mount -o remount,size={kilobytes}k {saved}")
    host.saved = Path(f"/proc/{host.pid}/root{saved}")
    return host


@pytest.mark.slow
def test_on_a_full_disk_the_state_is_kept_until_there_is_room(count, disk):
    job = count(
        2,
        "--max-restarts=2",
        "--hang-timeout=5",
        steps=5,
        size=MEGABYTE,
        options="every_commits=2",
        end="os._exit(0)",
        on=disk,
    )
    job.wait_for("cannot save commit 5 in .*: No space left on device, .*; the state is kept")
    began = time.monotonic()
    until(lambda: time.monotonic() > began + 6 or not job.running, "the hang timeout to pass")
    disk.resize(4000)
    assert len(job.ends_with(0).events("enter")) == 2 and commits(disk.saved) == [5]
    assert "cannot save commit 2 in" in job.err and "saving works again" in job.err


@pytest.mark.slow
def test_a_disk_that_stays_full_fails_the_job_by_name_and_it_does_not_train_again(count, disk):
    job = count(2, "--max-restarts=2", steps=5, size=MEGABYTE, options="timeout=2", on=disk).ends_with(1)
    (headline,) = (line for line in job.err.splitlines() if "FAILED" in line)
    assert "No space left on device" in headline and "a restart would not help" in headline
    assert len(job.events("enter")) == 2 and [path.name for path in disk.saved.iterdir()] == [".lease"]


@pytest.mark.parametrize(("keep", "status", "kept"), [(3, 0, [8, 10, 11]), (1, 1, [2])])
@pytest.mark.slow
def test_with_room_for_exactly_keep_older_ones_make_room_but_never_the_newest(
    count, disk, keep, status, kept
):
    disk.resize(1100 * keep)
    options = f"every_commits=2, keep={keep}, timeout={1 if status else 600}"
    count(1, steps=11, size=MEGABYTE, options=options, on=disk).ends_with(status)
    assert commits(disk.saved) == kept


FAILING_FSYNC = """
    def fsync(descriptor, real=os.fsync):
        if os.path.exists("broken") and "commit-" in os.readlink(f"/proc/self/fd/{{descriptor}}"):
            {fault}
        real(descriptor)
    os.fsync = fsync
"""


@pytest.mark.slow
def test_status_the_event_log_and_the_metrics_show_a_failure_and_the_last_good_save(
    count, launch, events, saved, tmp_path
):
    setup = FAILING_FSYNC.format(fault="raise OSError(errno.EIO, os.strerror(errno.EIO))")
    step = """
        if state.steps == 3:
            kit.wait_for("saved/commit-000000002")
            kit.touch("broken") if rc.slot() == 0 else kit.wait_for("broken")
        if state.steps == 4:
            kit.wait_for("done")
    """
    job = count(2, "--dashboard", options="every_commits=2", setup=setup, step=step)
    job.wait_for("cannot save commit 4")
    known = until(lambda: (found := status_of(launch, job))["error"] and found, job.__str__)
    assert (known["folder"], known["commit"]) == (str(saved), 2) and "Input/output error" in known["error"]
    shown = launch("status", job.pid, launcher=COMMAND).ends_with(0).out
    assert "last save" in shown and "commit 2, " in shown and "Input/output error" in shown
    metrics = metrics_of(job)
    assert (metrics["commit"], metrics["failing"]) == (2, 1) and metrics["age_seconds"] >= known[
        "seconds_ago"
    ]

    (tmp_path / "broken").unlink()  # The script makes no commit, so it is the same one that is tried again.
    until(lambda: metrics_of(job)["commit"] == 4 and not metrics_of(job)["failing"], job.__str__)
    (tmp_path / "done").touch()
    job.ends_with(0)
    assert [event["commit"] for event in events("saved")] == [2, 4, 5]
    assert ["Input/output error" in event["text"] for event in events("save_failed")] == [True]


@pytest.mark.slow
def test_a_stalled_disk_is_named_holds_up_neither_training_nor_a_recovery_and_has_a_deadline(
    count, saved, tmp_path
):
    setup = (
        FAILING_FSYNC.format(fault="time.sleep(999)")
        + """
    from reconvene.recovery.checkpoint import checkpoints, storage
    storage.SLOW = checkpoints.PATIENCE = 1
    """
    )
    step = """
        if state.steps == 3:
            kit.wait_for("saved/commit-000000002")
            kit.touch("broken")
        if state.steps == 9 and rc.slot() == 1 and once("died"):
            kit.wait_for("named")
            die()
    """
    job = count(2, "--max-restarts=2", steps=12, options="every_commits=2, timeout=6", setup=setup, step=step)
    job.wait_for("saving commit 4 in .* is held up: no answer in 1 s, while writing")
    job.wait_for("skipping the checkpoint of commit 6")
    (tmp_path / "named").touch()
    assert [record["steps"] for record in job.ends_with(1).events("enter")] == [0, 0, 9, 9]
    assert "cannot save commit 12: no answer in 6 s" in job.err
    assert "busy in its own code" not in job.err and commits(saved) == [2]


@pytest.mark.parametrize(("code", "times", "status"), [("EIO", 1, 0), ("ESTALE", 1, 0), ("EIO", 10**9, 1)])
@pytest.mark.slow
def test_a_read_that_fails_while_resuming_is_tried_again_and_condemns_nothing(
    count, saved, code, times, status
):
    count(0, steps=4, options="every_commits=2", prefix=RARE_GC).ends_with(0)
    before = contents(saved)
    setup = f"""
        import collections, fsspec.implementations.local as local
        tries = collections.Counter()
        def cat_file(fs, path, real=local.LocalFileSystem.cat_file, **range):
            tries[path] += 1
            if "commit-000000004" in path and tries[path] <= {times}:
                raise OSError(errno.{code}, os.strerror(errno.{code}))
            return real(fs, path, **range)
        local.LocalFileSystem.cat_file = cat_file
    """
    options = "timeout=3" if status else ""
    job = count(2, "--max-restarts=1", steps=4, options=options, setup=setup).ends_with(status)
    assert [record["steps"] for record in job.events("enter")] == ([] if status else [4, 4])
    assert "trying again" in job.err and "damaged" not in job.err and contents(saved) == before
    assert not status or (
        f"CheckpointError: cannot open {saved}: Input/output error" in job.err and "restart 1" not in job.err
    )


@pytest.mark.slow
def test_nodes_that_do_not_share_the_folder_are_told_at_the_start(fleet, counting, saved):
    saved.mkdir()
    fleet.hosts["B"].run(f"mount -t tmpfs none {saved}")
    fleet.configure(2)
    jobs = [fleet.start(name, command=[counting(steps=1)]) for name in "AB"]
    fleet.ends_with(1)
    assert all("all nodes must share that directory" in job.err and not job.records() for job in jobs)
