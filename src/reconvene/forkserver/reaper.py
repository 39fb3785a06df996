"""The reaper, which is the ancestor of all that an agent starts.

Orphans are handed to it and not to init, whatever session they are in. So it can end every
descendant of this job, and nothing else: between generations, and when the agent is gone, even by
SIGKILL. If the reaper is killed too, they fall to the shell that started it, which runs `take_over`.

Only an agent that has ended its job can ask it to stay, with nothing but a fork server, for another agent.
"""

import contextlib
import os
import signal
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import psutil

from reconvene import console, log
from reconvene._compat.linux import PR_SET_CHILD_SUBREAPER, PR_SET_NAME, prctl
from reconvene.forkserver import leftovers
from reconvene.forkserver.keeper import Keeper
from reconvene.forkserver.parent import BLOCKED_SIGNALS, PREFORK_NAME, Parent
from reconvene.ipc import folder_list, framing
from reconvene.ipc.spawn_protocol import Execute, KeepServer, ReaperRequest, Resting, Sweep, Swept

# From SIGTERM to SIGKILL, for what workers have left running.
LEFTOVER_GRACE = 2.0
# How long resource cleaners get after that. torch's waits 2 s before it begins.
CLEANER_GRACE = 10.0
KILL_DEADLINE = 10.0
SWEEP_PAUSE = 0.01


def main(delivery: int, folders: int) -> NoReturn:
    """Serves the agent on the socket that `delivery` brings until that is gone, and then ends everything."""
    signal.pthread_sigmask(signal.SIG_BLOCK, BLOCKED_SIGNALS)
    # A shell starts background jobs with some ignored. The agent acts on them, so its workers must too.
    for stop_signal in (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
        signal.signal(stop_signal, signal.SIG_DFL)
    prctl(PR_SET_CHILD_SUBREAPER, 1)
    prctl(PR_SET_NAME, b"reconvene-reap")
    with socket.socket(fileno=delivery) as delivered:
        _, (connection,), _, _ = socket.recv_fds(delivered, 1, 1)
    for ours in (connection, folders):
        os.set_inheritable(ours, False)
    parent = Parent(socket.socket(fileno=connection))
    request: ReaperRequest
    with log.suppress(EOFError):
        while parent.wait_for_request():
            request, descriptors = framing.receive(parent.agent, ReaperRequest)
            match request:
                case Sweep(keep):
                    parent.reply(Swept(_sweep(parent.reap, keep, LEFTOVER_GRACE, is_last=False)))
                case Execute():
                    if parent.fork(request, descriptors):
                        _execute(request)
                case KeepServer():
                    _keep(parent, request, descriptors, folders)
    _end_all(parent.reap, folders)


def take_over(folders: int) -> NoReturn:
    """Ends what a reaper that was killed has left. It runs in place of that one's parent."""

    def reap() -> None:
        with log.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass

    signal.pthread_sigmask(signal.SIG_BLOCK, BLOCKED_SIGNALS)
    _end_all(reap, folders)


def _keep(parent: Parent, request: KeepServer, descriptors: list[int], folders: int) -> None:
    """Holds the fork server until it returns with a new agent. Raises EOFError if none comes."""
    folder, server = descriptors
    try:
        if survivors := _sweep(parent.reap, [request.server_pid], grace=0, is_last=True):
            raise OSError(f"even SIGKILL did not end pid {survivors[0]}")
        keeper = Keeper(request, folder)
    except OSError as error:
        parent.reply(Resting(str(error)), descriptors)
        return
    with contextlib.closing(keeper):
        parent.reply(Resting())
        agent = keeper.wait_for_agent([server, folders])
    if agent is None:
        raise EOFError
    for descriptor in descriptors:
        os.close(descriptor)
    parent.agent.close()
    parent.agent = agent


def _end_all(reap: Callable[[], None], folders: int) -> NoReturn:
    _sweep(reap, keep=[], grace=0, is_last=True)
    for folder in folder_list.read(folders):
        folder.remove()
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


def _sweep(reap: Callable[[], None], keep: list[int], grace: float, *, is_last: bool) -> list[int]:
    """Ends every descendant but those to keep. Returns those that even SIGKILL did not end.

    Resource cleaners get no signal, as they end by themselves after the others. New workers may use the
    same names, so every sweep waits for them. Only the last waits for torch's, whose names are random.
    """
    began = time.monotonic()
    seen: set[psutil.Process] = set()
    sockets: set[Path] = set()
    while True:
        reap()
        living = [
            each
            for each in psutil.Process().children(recursive=True)
            if each.pid not in keep and (is_last or not _outlasts_a_generation(each, keep))
        ]
        elapsed = time.monotonic() - began
        if not living or elapsed > grace + CLEANER_GRACE + KILL_DEADLINE:
            leftovers.remove_sockets(sockets)
            return [process.pid for process in living]
        if new := set(living) - seen:
            sockets |= leftovers.multiprocessing_sockets(new)
        for process in living:
            with log.suppress(psutil.Error):
                if elapsed < grace + CLEANER_GRACE and leftovers.is_cleaner(process):
                    continue
                if elapsed >= grace:
                    process.kill()
                elif process in new:
                    process.terminate()
        seen |= new
        time.sleep(SWEEP_PAUSE)


def _outlasts_a_generation(process: psutil.Process, keep: list[int]) -> bool:
    """Tells whether the process is torch's cleaner, or is pre-forked by one to keep."""
    with log.suppress(psutil.Error):
        is_preforked = process.name() == PREFORK_NAME and process.ppid() in keep
        return is_preforked or leftovers.is_shm_manager(process)
    return False
