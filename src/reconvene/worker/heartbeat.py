"""`rc.heartbeat`, and the thread that notes where a worker that beats spends its time."""

import json
import operator
import os
import random
import threading
import time
from collections import Counter
from types import FrameType

from reconvene._compat import cpython
from reconvene.constants import IN_A_COLLECTIVE, PROFILE_WINDOW
from reconvene.diagnosis import frames
from reconvene.ipc import status_file
from reconvene.worker import threads, work

MEAN_PAUSE = 0.05
MAX_PLACES = 8
MAX_STEP = 2**53  # JSON's readers count exactly up to here.

_script_thread = 0


def heartbeat(step: int | None = None) -> None:
    """Tells the launcher that this worker has made progress.

    The launcher uses that to find stalls, hangs and stragglers, and to measure goodput. A call takes a few
    microseconds. One rank's calls are enough, except for finding stragglers. It needs no `rc.init`, and
    without a launcher it does nothing.

    Args:
        step: How many steps the training has made since its very start. With it, repeated steps count as lost
            time. Once a script commits, its commits are counted instead.

    Raises:
        ValueError: The step is negative or over 2**53.
    """
    if step is not None and not 0 <= (step := operator.index(step)) <= MAX_STEP:
        raise ValueError(f"step must be from 0 to 2**53, not {step}")
    beat()
    work.note_heartbeat(step)


def beat(*, is_first: bool = False) -> None:
    """Shows that the worker is not stuck, perhaps first in a generation, and has its thread sampled."""
    global _script_thread
    if own := status_file.own():
        own.beat(is_first=is_first)
        is_sampled, _script_thread = bool(_script_thread), threading.get_ident()
        if not is_sampled:
            threads.start_thread("reconvene-profile", lambda: _sample(own))


def note_commit(generation: int, state: int, commit: int) -> None:
    """Leaves the last commit where the agent finds it, even after this process has been killed."""
    if own := status_file.own():
        own.write(status_file.COMMIT_AT, status_file.COMMIT.pack(generation, state, commit))


def _sample(own: status_file.StatusFile) -> None:
    jitter = random.Random()  # A steady beat could fall in step with the training's.
    while True:
        seen, until = Counter[str](), time.monotonic() + PROFILE_WINDOW
        while (before := time.monotonic()) < until:
            time.sleep(jitter.uniform(0, 2 * MEAN_PAUSE))
            # By time and not by count, as code that holds the GIL delays us.
            place = _place(cpython.current_frames().get(_script_thread))
            seen[place] += round(1000 * (time.monotonic() - before))
        profile = {place: 100 * ms // max(seen.total(), 1) for place, ms in seen.most_common(MAX_PLACES)}
        text = json.dumps(profile).encode().ljust(status_file.MAX_PROFILE)
        own.write(status_file.PROFILE_AT, text[: status_file.MAX_PROFILE])


def _place(frame: FrameType | None) -> str:
    """Names the innermost line of the user's own code, unless the thread waits for its peers."""
    stack = []
    while frame:
        stack.append((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
        frame = frame.f_back
    if not stack or frames.waits_for_peers([file for file, _, _ in stack]):
        return IN_A_COLLECTIVE
    file, line, name = next((each for each in stack if not frames.is_library(each[0])), stack[0])
    return f"{os.path.basename(file)}:{line} in {name}"[:100].encode(errors="replace").decode()
