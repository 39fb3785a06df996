"""The ancestor of all that an agent starts.

Orphans are handed to it and not to init, whatever session they are in. So it can end every
descendant of this job, and nothing else: between generations, and when the agent is gone, even by
SIGKILL.
"""

import os
import signal
import socket
import sys
import time
from typing import NoReturn

import psutil

from reconvene import log
from reconvene._compat.linux import PR_SET_CHILD_SUBREAPER, PR_SET_NAME, prctl
from reconvene.forkserver.parent import BLOCKED_SIGNALS, HANDED_OVER, STANDBY_NAME, Parent
from reconvene.ipc import untyped

# Time for what workers left behind, such as multiprocessing's resource tracker, to clean up.
LEFTOVER_GRACE = 2.0
KILL_DEADLINE = 10.0
SWEEP_PAUSE = 0.01


def main(descriptor: int) -> NoReturn:
    signal.pthread_sigmask(signal.SIG_BLOCK, BLOCKED_SIGNALS)
    # A shell starts background jobs with some ignored. The agent acts on them, so its workers must too.
    for stop_signal in (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
        signal.signal(stop_signal, signal.SIG_DFL)
    prctl(PR_SET_CHILD_SUBREAPER, 1)
    prctl(PR_SET_NAME, b"reconvene-reap")
    if descriptor != HANDED_OVER:
        os.dup2(descriptor, HANDED_OVER)
        os.close(descriptor)
    parent = Parent(socket.socket(fileno=HANDED_OVER))
    for request, descriptors in parent.requests():
        if "spare" in request:
            parent.tell({"survivors": sweep(parent, set(request["spare"]), LEFTOVER_GRACE)})
        elif parent.fork(request, descriptors):
            execute(request)
    sweep(parent, set(), 0)
    os._exit(0)


def execute(request: untyped.Message) -> NoReturn:
    program = request["argv"][0]
    try:
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        if request["folder"]:
            os.chdir(request["folder"])
        os.execvpe(program, request["argv"], request["environment"])
    except OSError as error:
        print(f"reconvene: cannot run {program}: {error.strerror}", file=sys.stderr, flush=True)
    finally:
        os._exit(127)


def sweep(parent: Parent, spare: set[int], grace: float) -> list[int]:
    """End every descendant but the spared. Returns those that even SIGKILL did not end."""
    began = time.monotonic()
    warned: set[psutil.Process] = set()
    while True:
        parent.reap()
        living = [p for p in psutil.Process().children(recursive=True) if not _is_spared(p, spare)]
        elapsed = time.monotonic() - began
        if not living or elapsed > grace + KILL_DEADLINE:
            return [process.pid for process in living]
        for process in living:
            with log.suppress(psutil.Error):
                if elapsed >= grace:
                    process.kill()
                elif process not in warned:
                    process.terminate()
        warned.update(living)
        time.sleep(SWEEP_PAUSE)


def _is_spared(process: psutil.Process, spare: set[int]) -> bool:
    """With an fork server, so are the forks that it has made ahead."""
    with log.suppress(psutil.Error):
        return process.pid in spare or (process.name() == STANDBY_NAME and process.ppid() in spare)
    return False
