"""Leaves a worker's steps, and the time that its saves take, where the agent reads them for goodput."""

import contextlib
import time
import zlib
from collections.abc import Iterator

from reconvene.ipc import status_file
from reconvene.ipc.status_file import NO_STEP, WorkDone

_work = WorkDone()
_generation = 0  # It is 0 until the script enters an elastic function.


def enter(generation: int, training: str, step: int) -> None:
    """Notes from which step a training goes on. Its name must be the same after a restart."""
    global _generation
    work, _generation = _work if generation == _generation else WorkDone(), generation
    number = zlib.crc32(training.encode(errors="backslashreplace"))
    _write(work._replace(training=number, step=step, first_step=work.first_step if work.beats else step))


def note_commit(step: int) -> None:
    """Counts the commit of this step."""
    _count(step)


def note_heartbeat(step: int | None) -> None:
    """Counts a heartbeat. Its step counts only in a script that has no commits."""
    _count(_work.step if step is None or _generation else step)


@contextlib.contextmanager
def saving() -> Iterator[None]:
    """Counts the time of the block as saving. Such blocks may nest."""
    if _work.save_began:
        yield
        return
    _write(_work._replace(save_began=time.monotonic()))
    try:
        yield
    finally:
        took = time.monotonic() - _work.save_began if _work.save_began else 0.0
        _write(_work._replace(saving_after=_work.saving_after + took, save_began=0.0))


def _count(step: int) -> None:
    work, now = _work, time.monotonic()
    if work.save_began:
        return
    if work.beats and not step > work.step == NO_STEP:  # Heartbeats before the first step were of loading.
        beats, first, first_step, saved_for = (
            work.beats,
            work.first,
            work.first_step,
            work.saving + work.saving_after,
        )
    else:
        beats, first, saved_for = 0, now, 0.0
        first_step = work.step if _generation else step - (step > 0)
    _write(WorkDone(beats + 1, first, now, first_step, step, work.training, saved_for))


def _write(work: WorkDone) -> None:
    global _work
    _work = work
    if own := status_file.own():
        own.note_work(work)
