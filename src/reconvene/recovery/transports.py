"""Watches and aborts what carries a generation's collectives, so that no thread stays blocked in one."""

import threading
from collections.abc import Callable

import torch.distributed as dist

from reconvene import log
from reconvene._compat.torch import c10d
from reconvene.diagnosis import classify
from reconvene.recovery import interruption
from reconvene.recovery.errors import Aborted, RecoveryError, is_lost_connection
from reconvene.recovery.gloo import GlooSockets
from reconvene.recovery.nccl import Communicators
from reconvene.recovery.waits import StallFinder
from reconvene.worker import threads


class Transports:
    """The sockets and the NCCL communicators beneath this process's groups. Any thread may abort them."""

    def __init__(self, changed: threading.Condition) -> None:
        self.sockets: GlooSockets | None = None
        """The sockets of Gloo and of the store, or None without an agent and between generations."""
        self.communicators: Communicators | None = None
        """It is None on a node without a GPU."""
        self._changed = changed
        self._old_sockets: GlooSockets | None = None
        self._connecting: GlooSockets | None = None
        self._stalls = StallFinder()

    @property
    def uses_nccl(self) -> bool:
        """Whether CUDA has started, and some group has an NCCL backend."""
        return self.communicators is not None and self.communicators.are_in_use

    def release_old_sockets(self) -> None:
        """Closes the last generation's sockets, which all peers have left once the next one begins."""
        if self._old_sockets:
            self._old_sockets.release()

    def watch_nccl(
        self,
        connect_store: Callable[[GlooSockets], dist.Store],
        check: Callable[[], None],
        on_error: Callable[[str], None],
    ) -> None:
        """Starts to watch a new generation's communicators. `check` raises if that generation has ended."""
        interruption.install()
        # The store is needed once more after the cut, and the script may be blocked on the first connection.
        self._connecting = connection = GlooSockets(self._changed)
        check()
        communicators = Communicators(connect_store(connection), connection)
        with self._changed:
            self._connecting, self.communicators = None, communicators
            check()
        communicators.watch(on_error)

    def have_caused(self, error: BaseException) -> bool:
        """Tells whether a peer's loss has caused the error. After an abort, wrong numbers can cause any."""
        if is_lost_connection(error):
            return True
        if self.communicators and isinstance(error, Exception) and not isinstance(error, RecoveryError):
            try:
                self.communicators.check()
            except Aborted as aborted:
                log.swallowed(aborted)
                return True
        return False

    def raise_if_aborted(self) -> None:
        """Makes a wait for an asynchronous collective fail after an abort, as it does with Gloo."""
        if self.communicators and self.communicators.are_aborted:
            raise Aborted(classify.ABORTED)

    def find_stall(self, script_thread: int) -> object:
        """Returns something that stays the same for as long as this rank is stuck."""
        if (communicators := self.communicators) and communicators.is_aborting:
            # The script may well be blocked meanwhile, so only the abort's own deadline counts.
            return communicators if communicators.is_abort_overdue else object()
        return self._stalls.find(script_thread)

    def abort(self, interrupt_with: BaseException) -> None:
        """Ends all pending operations. If that spoils a GPU's result, the script gets this error."""
        with self._changed:
            if self.communicators:
                self.communicators.abort(interrupt_with)
            for sockets in filter(None, (self._connecting, self.sockets)):
                sockets.cut()

    def wait_for_abort(self, seconds: float | None = None) -> bool:
        """Waits for NCCL's abort, and tells whether it is over. Without a limit, the agent keeps one."""
        return not self.communicators or self.communicators.wait_for_abort(seconds)

    def destroy_groups(self) -> None:
        """Shuts the communicators down, and destroys all of torch's groups."""
        if self.communicators:
            self.communicators.close()
        if dist.is_initialized():
            dist.destroy_process_group()

    def reset(self) -> None:
        """Destroys the groups, and leaves torch as a new worker finds it."""
        references = [[group] for group in c10d.all_groups() if dist.get_backend(group) == "gloo"]
        self.destroy_groups()
        # The end of each Gloo group waits up to 10 ms for its thread, so they end side by side.
        for thread in [threads.start_thread("reconvene-destroy", each.clear) for each in references]:
            thread.join()  # The agent keeps the deadline.
        self.communicators = self._connecting = None
        c10d.reset_group_names()  # A formation that was interrupted has counted, too.
        self._old_sockets, self.sockets = self.sockets or self._old_sockets, None
