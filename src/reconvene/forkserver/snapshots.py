"""Lets the fork server go back to an earlier moment of its imports, without running them again.

A snapshot is a process that has forked and waits, while its child goes on. To go back, the child exits.
"""

import atexit
import ctypes
import math
import os
import signal
import time
from typing import Any, NamedTuple, NoReturn

from reconvene import log
from reconvene._compat import cpython, linux
from reconvene._compat.linux import PR_SET_CHILD_SUBREAPER, PR_SET_PDEATHSIG, prctl
from reconvene.forkserver.parent import BLOCKED_SIGNALS
from reconvene.forkserver.patches import Patches

EXIT_HANDLERS_DEADLINE = 10.0
# For processes that have been killed to be gone.
KILL_DEADLINE = 10.0
POLL = 0.001
MAX_NOTE = 16 * 1024 * 1024
# Each has one exit handler, for all that any later import has made with it.
_CLEAN_UP_FOR_OTHERS = ("weakref", "multiprocessing.util", "multiprocess.util")

# Unlike `os.fork`, this runs no handlers of Python's, so the copy is exact. It keeps the GIL meanwhile.
_fork = ctypes.PyDLL(None, use_errno=True).fork
# The imports are watched for their use of these.
_own_pid, _parents_pid, now = os.getpid, os.getppid, time.monotonic


class ImportPosition(NamedTuple):
    """A moment of the preloading: a statement's index, and how many modules it has finished loading."""

    statement: int
    modules: int


class Snapshots:
    """The ancestors of this process that wait for it to go back. It must have one thread and no children."""

    def __init__(self, outputs: list[int]) -> None:
        self._outputs = outputs  # The files that hold what imports print. Going back takes that back.
        self.latest = ImportPosition(0, 0)
        self.taken_at = -math.inf
        self._reaper = _parents_pid()
        self._pids: list[int] = []
        self._mailbox = linux.memory_file("snapshots")
        self._exit_handlers: list[tuple[tuple[Any, ...], dict[str, Any]]] = []  # As `register` got them.
        self._handlers_at: dict[ImportPosition, int] = {}  # How many of them each snapshot has.

    def watch(self, patches: Patches) -> None:
        """Notes the exit handlers that imports register while the patches last."""
        patches.observe(atexit, "register", after=self._on_exit_handler)
        patches.callback(self._exit_handlers.clear)

    def take(self, position: ImportPosition) -> tuple[str, bool]:
        """Returns now, and again whenever a copy ends: the last note for here, and whether that copy died."""
        self._pids.append(_own_pid())
        self._handlers_at[position] = len(self._exit_handlers)
        note, has_died = "", False
        sizes = {file: os.fstat(file).st_size for file in self._outputs}
        while True:
            self.latest, self.taken_at = position, now()
            if (child := _fork()) < 0:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            if not child:
                prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
                prctl(PR_SET_CHILD_SUBREAPER, 1)
                return note, has_died
            news = self._wait_for(child, position)
            note, has_died = news or note, not news
            for file, size in sizes.items():
                os.ftruncate(file, os.lseek(file, size, os.SEEK_SET))

    def go_back(self, target: ImportPosition, note: str) -> NoReturn:
        """Undoes what it can of the imports, and hands over to the last snapshot that is not past this."""
        os.pwrite(self._mailbox, f"{target.statement} {target.modules} {note}".encode(), 0)
        die_in(EXIT_HANDLERS_DEADLINE)
        self._drop_exit_handlers(max(count for at, count in self._handlers_at.items() if at <= target))
        cpython.run_exit_handlers()
        os._exit(0)

    def discard(self) -> None:
        """Ends the snapshots, and leaves this process in the first one's place as the reaper's child."""
        os.close(self._mailbox)
        prctl(PR_SET_PDEATHSIG, 0)
        for pid in self._pids:  # The oldest first, as one that saw its child end would take over.
            with log.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        give_up = now() + KILL_DEADLINE
        while _parents_pid() != self._reaper and now() < give_up:
            time.sleep(POLL)
        prctl(PR_SET_PDEATHSIG, signal.SIGKILL)

    def _on_exit_handler(self, _result: object, /, *arguments: Any, **keywords: Any) -> None:
        if getattr(arguments[0], "__module__", None) not in _CLEAN_UP_FOR_OTHERS:
            self._exit_handlers.append((arguments, keywords))

    def _drop_exit_handlers(self, count: int) -> None:
        """Unregisters the first ones, which would undo imports that are not going to run again."""
        dropped = [arguments[0] for arguments, _ in self._exit_handlers[:count]]
        for function in dropped:
            atexit.unregister(function)
        for arguments, keywords in self._exit_handlers[count:]:
            if arguments[0] in dropped:
                atexit.register(*arguments, **keywords)

    def _wait_for(self, child: int, position: ImportPosition) -> str:
        """Returns the child's note once it has ended, unless that is for an earlier snapshot."""
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, BLOCKED_SIGNALS)
        with log.suppress(ChildProcessError):  # An import may have had SIGCHLD ignored.
            os.waitpid(child, 0)  # No deadline, as imports have none.
        _kill_children()
        statement, modules, note = (os.pread(self._mailbox, MAX_NOTE, 0).decode() or "  ").split(" ", 2)
        if note and ImportPosition(int(statement), int(modules)) < position:
            os._exit(0)
        os.ftruncate(self._mailbox, 0)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return note


def die_in(seconds: float) -> None:
    """Has the kernel end this process then, whatever it is doing. Zero calls that off."""
    linux.libc.signal(signal.SIGALRM, None)  # The default action. Python sets one only in its main thread.
    signal.setitimer(signal.ITIMER_REAL, seconds)


def _kill_children() -> None:
    """Ends what the imports have started. All of it has fallen to this process, or will."""
    give_up = now() + KILL_DEADLINE
    while linux.has_children() and now() < give_up:
        for pid in linux.children_of(_own_pid()):
            with log.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(POLL)
        linux.reap_children()
