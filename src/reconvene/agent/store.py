"""Starts and ends the workers' store, on the node that has rank 0.

The agent binds each store's socket and hands it over, so that no other process can take the port.
"""

import asyncio
import importlib.util
import os
import re
import socket
from collections.abc import Callable

from reconvene import log
from reconvene._compat.torch import releases
from reconvene.agent.output import Output
from reconvene.agent.spawner import Spawner
from reconvene.agent.termination import KILL_DEADLINE
from reconvene.agent.worker import Process, WorkerEvent
from reconvene.config.node import NodeConfig
from reconvene.constants import LOOPBACK
from reconvene.errors import LauncherError, UsageError
from reconvene.forkserver.store import NO_LINGER
from reconvene.membership.model import STORE_RANK, Assignment, StoreAddress
from reconvene.net import addresses
from reconvene.net.addresses import Endpoint
from reconvene.spec import Command, CommandKind

MAX_SCRIPT = 4 * 1024 * 1024


class StoreSocket:
    """The bound socket behind MASTER_PORT. Unless `served`, rank 0 serves its own store on that port."""

    def __init__(self, config: NodeConfig) -> None:
        self.warning = ""
        self.served = config.spec.needs_store and importlib.util.find_spec("torch") is not None
        if self.served:
            releases.require_supported(UsageError)
        self._host = LOOPBACK if config.rendezvous.loopback_only else None
        self._socket: socket.socket | None = None
        self._fixed = False
        if config.master and config.master.port:
            self._take_master_port(config.master, config.command)

    def reserve(self) -> StoreAddress:
        """Binds a port if none is bound, and returns it."""
        try:
            self._socket = self._socket or self._bind(0)
        except OSError as error:
            raise LauncherError(f"cannot open a port for the store: {error.strerror}") from None
        return StoreAddress(self._socket.getsockname()[1], self.served)

    @property
    def listener(self) -> socket.socket:
        """The socket that `reserve` has bound."""
        assert self._socket
        return self._socket

    def release(self) -> None:
        """Gives up a port that the user did not choose, to keep old workers out of the next store."""
        if not self._fixed:
            self.close()

    def close(self) -> None:
        """Gives up the port, whoever chose it."""
        if self._socket:
            self._socket.close()
            self._socket = None

    def _bind(self, port: int) -> socket.socket:
        # Listening lets workers queue up before the store runs. Not listening lets rank 0 bind too.
        bound = addresses.listen(self._host, port) if self.served else addresses.bind(self._host, port)
        # Its connections end with a reset, or each would hold a port for another minute.
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, NO_LINGER)
        return bound

    def _take_master_port(self, master: Endpoint, command: Command) -> None:
        """Binds --master-port. If that is taken, another will do unless the script hard-codes it."""
        text = _text_of(command)
        if not addresses.is_loopback(master.host) and f"tcp://{master}" in text:
            raise UsageError(
                f"the script hard-codes tcp://{master}, but a one-node job listens on loopback only; "
                f'use init_method="env://", or tcp://127.0.0.1:{master.port}'
            )
        try:
            self._socket, self._fixed = self._bind(master.port), True
        except OSError as error:
            problem = f"cannot use port {master.port} ({error.strerror})"
            if re.search(rf"(tcp://\S*:|MASTER_PORT['\"]\]\s*=\s*['\"]){master.port}\b", text):
                raise UsageError(
                    f'{problem}, which the script hard-codes; use init_method="env://" and leave '
                    "MASTER_PORT alone, or choose another port"
                ) from None
            self.warning = f"{problem}, so MASTER_PORT will be a free one"


class StoreProcess:
    """The process that serves the workers' TCPStore, if this node has one at present."""

    def __init__(
        self, store_socket: StoreSocket, spawner: Spawner, output: Output, watch: Callable[[Process], object]
    ) -> None:
        self._socket = store_socket
        self._spawner = spawner
        self._output = output
        self._watch = watch
        self.process: Process | None = None
        self._used = False

    @property
    def pids(self) -> list[int]:
        """The store's process id, if it has one."""
        return [self.process.child.pid] if self.process else []

    async def prepare(self, attempt: int, *, wanted: bool) -> StoreAddress | None:
        """Has a store running and returns its address, or ends the store if none is wanted."""
        if not wanted or (self.process and not self.process.alive):
            self.end()
        if not wanted:
            return None
        store = self._socket.reserve()
        if store.served and self.process is None:
            stderr = self._spawner.quiet_stream()
            pipe = self._output.pipe_to(stderr)
            try:
                child = await self._spawner.start_store(self._socket.listener, pipe)
            finally:
                os.close(pipe)
            self.process = Process(STORE_RANK, STORE_RANK, attempt, child, stderr)
            self._watch(self.process)
        return store

    def use(self, assignment: Assignment) -> None:
        """Notes that the workers of this assignment write to the store."""
        self._used = True
        if self.process:
            self.process.attempt = assignment.restarts

    def end_if_used(self) -> None:
        """Kills a store that may hold the keys of earlier workers."""
        if self._used:
            self.end()

    async def ended(self) -> None:
        """Kills the store, and waits for it to exit."""
        process = self.process
        self.end()
        if process:
            await asyncio.wait([process.child.exit_code], timeout=KILL_DEADLINE)

    def end(self) -> None:
        """Kills the store, and lets go of its port."""
        process, self.process, self._used = self.process, None, False
        if process:
            process.apply(WorkerEvent.DISMISS)
            self._spawner.kill(process.child)
        self._socket.release()


def _text_of(command: Command) -> str:
    text = " ".join(command.arguments)
    if command.kind in (CommandKind.SCRIPT, CommandKind.RUN_PATH):
        with log.suppress(OSError), open(command.target, errors="replace") as file:
            text += "\n" + file.read(MAX_SCRIPT)
    return text
