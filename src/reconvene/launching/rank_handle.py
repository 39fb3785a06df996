"""One rank's process, as its caller knows it."""

import ctypes
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import psutil

from reconvene import log
from reconvene._compat.linux import IS_LINUX
from reconvene.ipc.status_file import StatusReader
from reconvene.launching import rank_protocol, serialization
from reconvene.launching.faults import Fault
from reconvene.launching.payload import Raised
from reconvene.launching.rank_protocol import Begin, RankPhase, Reply, ToRank
from reconvene.membership.model import Failure, FailureKind


@dataclass(eq=False)
class RankHandle:
    """What a rank and its agent have said of it, and the means to answer or signal it."""

    number: int
    local_rank: int
    world_size: int
    pid: int
    process: psutil.Process | None
    connection: socket.socket
    stack_file: BinaryIO = field(default_factory=serialization.nameless_file)
    status_file: StatusReader | None = None
    phase: RankPhase = RankPhase.LOADING
    result: BinaryIO | None = None
    raised: Raised | None = None
    exception: BinaryIO | None = None
    exit_code: int | None = None
    was_stopped: bool = False
    """Whether it has exited only after the agent began to end it."""
    failure: Failure | None = None
    """The agent's description of its failure."""
    due_fault: int | None = None
    """The index of the fault whose trigger it has last reached."""
    injected_fault: Fault | None = None
    """An injected fault that is meant to kill it or to keep it frozen."""

    @property
    def is_alive(self) -> bool:
        """Tells whether the agent has yet to report its exit."""
        return self.exit_code is None

    @property
    def error(self) -> Raised | None:
        """Returns what it raised, unless that was its way to obey a signal of ours."""
        obeys = self.raised and self.raised.is_exit and (self.was_stopped or self.injected_fault)
        return None if obeys else self.raised

    @property
    def has_failed(self) -> bool:
        """Tells whether it has raised, or has ended badly or early before anyone stopped it."""
        if self.error or self.failure:
            return True
        has_ended_alone = not (self.is_alive or self.was_stopped)
        return has_ended_alone and (self.exit_code != 0 or self.phase < RankPhase.RETURNED)

    @property
    def is_fault_victim(self) -> bool:
        """Tells whether an injected fault accounts for what has become of it."""
        return self.injected_fault is not None and not self.error

    @property
    def has_skipped(self) -> bool:
        """Tells whether it has raised what any other rank's error outweighs, such as pytest's skip."""
        return self.raised is not None and self.raised.is_minor

    @property
    def has_lost_peer(self) -> bool:
        """Tells whether its failure began with the loss of a peer, whatever error it then made of that."""
        if self.error:
            return self.error.has_lost_peer and not self.error.is_minor
        symptoms = (FailureKind.PEER_LOSS, FailureKind.TIMEOUT, FailureKind.MISMATCH)
        return self.failure is not None and self.failure.kind in symptoms

    @property
    def has_only_lost_peer(self) -> bool:
        """Tells whether the loss of a peer is all that there is to its failure."""
        return self.has_lost_peer and (self.error is None or self.error.is_lost_peer)

    def open_result(self) -> Any:
        """Returns what its function returned, or None if that never did."""
        try:
            return self.result and serialization.unpack(self.result)
        except Exception as error:
            raise TypeError(
                f"the result of rank {self.number} cannot be opened in the caller: {error!r}"
            ) from error

    def signal(self, signum: int) -> None:
        """Sends a signal to its process, if that is still there."""
        if self.process and self.is_alive:
            with log.suppress(psutil.Error):
                self.process.send_signal(signum)

    def signal_main_thread(self, signum: int) -> None:
        """Makes the main thread take a signal before it runs on, which it could if another thread took it."""
        if not IS_LINUX:
            self.signal(signum)
        elif self.process and self.is_alive and self.process.is_running():
            ctypes.CDLL(None).tgkill(self.pid, self.pid, signum)

    def send(self, message: ToRank, files: Sequence[BinaryIO] = ()) -> None:
        """Answers the message that it waits on."""
        with log.suppress(OSError):  # The agent reports its exit next.
            rank_protocol.send(self.connection, message, files)

    def let_begin(self, faults: tuple[int, ...] = ()) -> None:
        """Lets it run the function, if it waits for that."""
        if self.phase is RankPhase.READY:
            self.phase = RankPhase.RUNNING
            self.send(Begin(faults))

    def let_leave(self) -> None:
        """Lets it tear down and exit, if it waits at either barrier."""
        if self.phase in (RankPhase.READY, RankPhase.RETURNED):
            self.phase = RankPhase.LEAVING
            self.send(Reply())

    def close(self) -> None:
        """Closes its connection and its files."""
        self.connection.close()
        for file in filter(None, (self.stack_file, self.result, self.exception)):
            file.close()
        if self.status_file:
            self.status_file.close()
