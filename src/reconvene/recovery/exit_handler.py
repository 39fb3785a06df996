"""Ends the groups as the process exits, since Gloo's threads can abort one that exits with a group alive."""

import atexit
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import torch.distributed as dist

from reconvene.recovery import gpus, nccl
from reconvene.recovery.errors import CheckpointError
from reconvene.worker import threads

if TYPE_CHECKING:
    from reconvene.recovery.runtime import Runtime

# How long an exit waits for NCCL to shut down in order. That can wait for peers, who may never exit.
SHUTDOWN_DEADLINE = 3.0


class ExitHandler:
    """Aborts a Runtime's groups if the script has failed, and otherwise shuts them down in order."""

    def __init__(self, runtime: "Runtime") -> None:
        self.is_failing = False
        """Whether the script is on its way out with a status other than 0."""
        self._runtime = runtime
        self._pid = os.getpid()
        atexit.register(self._at_exit)

    def watch_exit_status(self) -> None:
        """Wraps `sys.exit` to learn the status, which Python does not tell an exit handler."""
        if not isinstance(sys.exit, functools.partial):
            sys.exit = functools.partial(self._exit, sys.exit)

    def _exit(self, real: Callable[[Any], NoReturn], status: object = None, /) -> NoReturn:
        if status and threading.current_thread() is threading.main_thread():
            self.is_failing = True
        real(status)

    def _at_exit(self) -> None:
        if os.getpid() != self._pid or not dist.is_initialized():
            return
        runtime, transports = self._runtime, self._runtime.transports
        error = getattr(sys, "last_value", None)
        if error and not transports.have_caused(error):
            runtime.update_status(raised=True, is_fatal=isinstance(error, CheckpointError))
        uses_nccl = transports.uses_nccl
        if error or self.is_failing or runtime.has_ended:
            runtime.abort()
            if not transports.wait_for_abort(nccl.ABORT_DEADLINE):
                runtime.update_status(freeing=True)
        elif uses_nccl:
            gpus.synchronize()  # Peers need our part in what is still queued.
        if error and not runtime.agent:
            return  # Nothing has cut Gloo, whose end would wait for peers.
        runtime.release_groups()
        if uses_nccl:
            threads.start_thread("reconvene-shutdown", transports.destroy_groups).join(SHUTDOWN_DEADLINE)
        else:
            transports.destroy_groups()
