"""The reaper, which is the ancestor of all that an agent starts.

Orphans are handed to it and not to init, whatever session they are in. So it can end every
descendant of this job, and nothing else: between generations, and when the agent is gone, even by
SIGKILL.
"""

import os
import signal
import socket
import time
from typing import NoReturn

import psutil

from reconvene import console, log
from reconvene._compat.linux import PR_SET_CHILD_SUBREAPER, PR_SET_NAME, prctl
from reconvene.forkserver.parent import BLOCKED_SIGNALS, HANDED_OVER, PREFORK_NAME, Parent
from reconvene.ipc import framing
from reconvene.ipc.spawn_protocol import Execute, ReaperRequest, Sweep, Swept

# Time for what workers left behind, such as multiprocessing's resource tracker, to clean up.
LEFTOVER_GRACE = 2.0
KILL_DEADLINE = 10.0
SWEEP_PAUSE = 0.01


def main(descriptor: int) -> NoReturn:
    """Serves the agent on this socket until that is gone, and then ends every descendant."""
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
    request: ReaperRequest
    with log.suppress(EOFError):
        while parent.wait_for_request():
            request, descriptors = framing.receive(parent.agent, ReaperRequest)
            match request:
                case Sweep(keep):
                    parent.reply(Swept(_sweep(parent, keep, LEFTOVER_GRACE)))
                case Execute():
                    if parent.fork(request, descriptors):
                        _execute(request)
    _sweep(parent, keep=[], grace=0)
    os._exit(0)


def _execute(request: Execute) -> NoReturn:
    try:
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        if request.folder:
            os.chdir(request.folder)
        os.execvpe(request.argv[0], request.argv, request.variables)
    except OSError as error:
        console.say(f"cannot run {request.argv[0]}: {error.strerror}")
    finally:
        os._exit(127)


def _sweep(parent: Parent, keep: list[int], grace: float) -> list[int]:
    """Ends every descendant but those to keep. Returns those that even SIGKILL did not end."""
    began = time.monotonic()
    warned: set[psutil.Process] = set()
    while True:
        parent.reap()
        living = [each for each in psutil.Process().children(recursive=True) if not _is_kept(each, keep)]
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


def _is_kept(process: psutil.Process, keep: list[int]) -> bool:
    """Tells whether the process is one to keep, or is pre-forked by one."""
    with log.suppress(psutil.Error):
        return process.pid in keep or (process.name() == PREFORK_NAME and process.ppid() in keep)
    return False
