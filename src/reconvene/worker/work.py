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
    _write(_at(step, work._replace(training=zlib.crc32(training.encode(errors="backslashreplace")))))


def go_on_from(step: int) -> None:
    """Corrects the step of `enter`, for a training that learns it later."""
    _write(_at(step, _work))


def note_commit(step: int) -> None:
    """Counts the commit of this step."""
    _count(step)


def note_heartbeat(step: int | None) -> None:
    """Counts a heartbeat. Its step counts only in a script that has no commits."""
    _count(_work.step if step is None or _generation else step)


def note_stop() -> None:
    """Notes that all the work so far is kept, as the ranks stop together."""
    _write(_work._replace(stepped=_work.last))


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


def _at(step: int, work: WorkDone) -> WorkDone:
    return work._replace(step=step, first_step=work.first_step if work.beats else step)


def _count(step: int) -> None:
    work, now = _work, time.monotonic()
    if work.save_began:
        return
    if not work.beats or step > work.step == NO_STEP:  # Heartbeats before the first step were of loading.
        first_step = work.step if _generation else step - (step > 0)
        work = WorkDone(0, now, now, now if step != first_step else 0.0, first_step, step, work.training)
    stepped, saved_for = work.stepped if step == work.step else now, work.saving + work.saving_after
    beats = work.beats + 1
    _write(WorkDone(beats, work.first, now, stepped, work.first_step, step, work.training, saved_for))


def _write(work: WorkDone) -> None:
    global _work
    _work = work
    if own := status_file.own():
        own.note_work(work)
