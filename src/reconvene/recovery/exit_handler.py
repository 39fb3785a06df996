"""Ends a worker's groups as its process exits, since Gloo's threads can abort one that leaves them alive."""

import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

from reconvene.recovery import gpus, nccl
from reconvene.recovery.errors import FatalRecoveryError
from reconvene.recovery.transports import Transports
from reconvene.worker import gloo_threads, threads
from reconvene.worker.client import AgentClient

# How long an exit waits for NCCL to shut down in order. That can wait for peers, who may never exit.
SHUTDOWN_DEADLINE = 3.0


class _GroupOwner(Protocol):
    """The part of the Runtime that an exit needs."""

    agent: AgentClient | None
    transports: Transports
    owns_groups: bool

    @property
    def has_ended(self) -> bool: ...
    def abort(self) -> None: ...
    def release_groups(self) -> None: ...


class ExitHandler:
    """Ends the groups in order after a success, and aborts them first after a failure."""

    def __init__(self, runtime: _GroupOwner) -> None:
        self._runtime = runtime
        self._pid = os.getpid()
        self.is_failing = False
        """Whether the script is exiting with a status other than 0, which Python tells no exit handler."""

    def watch_status(self) -> None:
        """Wraps `sys.exit`, to learn the status."""
        if not isinstance(sys.exit, functools.partial):
            sys.exit = functools.partial(self._exit, sys.exit)

    def end_groups(self) -> None:
        """Runs at the exit. It does nothing in a forked child, whose groups are its parent's."""
        if os.getpid() != self._pid:
            return
        runtime, agent, transports = self._runtime, self._runtime.agent, self._runtime.transports
        error = getattr(sys, "last_value", None)
        if error and not transports.have_caused(error) and agent:
            agent.update_status(raised=True, departure=None, is_fatal=isinstance(error, FatalRecoveryError))
        uses_nccl = transports.uses_nccl
        if error or self.is_failing or runtime.has_ended:
            runtime.abort()
            if not transports.wait_for_abort(nccl.ABORT_DEADLINE) and agent:
                agent.update_status(is_aborting=True)
        elif uses_nccl:
            gpus.synchronize()  # Peers need our part in what is still queued.
        gloo_threads.wait_until_idle()  # Destroying a group leaves its threads while a model still holds it.
        if error and not agent:
            return  # Nothing has cut Gloo's sockets, so ending its groups would wait for peers.
        runtime.release_groups()
        if not runtime.owns_groups:
            return
        if uses_nccl:
            threads.start_thread("reconvene-shutdown", transports.destroy_groups).join(SHUTDOWN_DEADLINE)
        else:
            transports.destroy_groups()

    def _exit(self, real: Callable[[Any], NoReturn], status: object = None, /) -> NoReturn:
        if status and threading.current_thread() is threading.main_thread():
            self.is_failing = True
        real(status)
