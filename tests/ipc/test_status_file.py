"""A worker's status file, with both of its ends in one process."""

import contextlib
import os

import pytest

from reconvene.ipc import status_file
from reconvene.worker import work
from reconvene.worker.heartbeat import heartbeat


@pytest.fixture
def ends(monkeypatch):
    with contextlib.closing(status_file.StatusReader()) as reader:
        descriptor = os.open(reader.variable.split()[0], os.O_RDWR)
        writer = status_file.StatusFile(descriptor)
        monkeypatch.setattr(status_file, "own", lambda: writer)
        yield writer, reader
        os.close(descriptor)


def test_heartbeats_and_commits_are_zeros_until_they_are_written(ends):
    writer, reader = ends
    assert (reader.heartbeats, reader.commit, reader.profile, reader.trace) == ((0, 0, 0), (0, 0, 0), {}, "")
    writer.beat()
    writer.beat()
    writer.write(status_file.COMMIT_AT, status_file.COMMIT.pack(1, 2, 3))
    assert reader.heartbeats.beats == 2 and 0 < reader.heartbeats.first <= reader.heartbeats.last
    assert reader.commit == (1, 2, 3) and not reader.has_ended


@pytest.mark.parametrize(
    ("data", "profile"),
    [
        (b'{"w.py:3": 90}  ', {"w.py:3": 90}),
        (b'{"w.py', {}),
        (b'{"a": "b"}', {}),
        (b"[1]", {}),
        (b"\xff", {}),
    ],
)
def test_a_damaged_profile_reads_as_none(ends, data, profile):
    writer, reader = ends
    writer.write(status_file.PROFILE_AT, data)
    assert reader.profile == profile


def test_the_exception_that_is_being_handled_is_recorded_until_it_is_cleared(ends):
    _, reader = ends
    status_file.record_handled_exception()
    assert reader.handled_exception == ""
    try:
        raise ValueError("bad batch")
    except ValueError:
        status_file.record_handled_exception()
        assert reader.handled_exception.endswith("ValueError: bad batch")
        status_file.clear_handled_exception()
    assert reader.handled_exception == ""


def test_the_latest_whole_collectives_are_kept_until_a_new_group_is_made(ends):
    writer, reader = ends
    assert writer.forget_collectives() and reader.collectives == []
    for number in range(200):
        writer.note_collective(number, b"x" * 999 if number == 199 else b"barrier")
    assert reader.collectives == [*((number, "barrier") for number in range(72, 199)), (199, "x" * 360)]
    writer.write(status_file.COLLECTIVES_AT, b"\xff")  # As if the worker had died while writing.
    assert len(reader.collectives) == 127
    assert writer.forget_collectives() and reader.collectives == []


def test_steps_and_saves_are_counted_by_generation_and_commits_outrank_a_heartbeats_step(ends, monkeypatch):
    _, reader = ends
    monkeypatch.setattr(work, "_work", status_file.WorkDone())
    monkeypatch.setattr(work, "_generation", 0)
    work.note_heartbeat(None)
    work.note_heartbeat(8)
    work.note_heartbeat(None)
    assert (reader.work.beats, reader.work.first_step, reader.work.step) == (2, 7, 8)
    work.enter(1, "folder", 100)
    work.note_commit(101)
    with work.saving(), work.saving():
        assert reader.work.save_began >= reader.work.last
    saved_for = reader.work.saving_after
    work.note_heartbeat(9)
    seen = reader.work
    assert (seen.beats, seen.first_step, seen.step, seen.saving, seen.saving_after) == (
        2,
        100,
        101,
        saved_for,
        0,
    )
    work.enter(2, "folder", 90)
    assert (
        reader.work == status_file.WorkDone(first_step=90, step=90, training=seen.training) and saved_for > 0
    )


@pytest.mark.parametrize(
    ("step", "error"), [(-1, ValueError), (2**63, ValueError), (1.5, TypeError), ("3", TypeError)]
)
def test_a_heartbeats_step_is_a_whole_number(step, error):
    with pytest.raises(error):
        heartbeat(step)
