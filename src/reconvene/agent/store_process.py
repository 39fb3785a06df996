"""Starts and ends the store of each generation, on the node that has rank 0."""

import asyncio
import os
import signal
from collections.abc import Callable

from reconvene.agent.output import Output
from reconvene.agent.spawner import Spawner
from reconvene.agent.store_socket import StoreSocket
from reconvene.agent.termination import KILL_DEADLINE
from reconvene.agent.worker import Process, WorkerEvent
from reconvene.membership.model import STORE_RANK, Assignment, StoreAddress


class StoreProcess:
    """The process that serves the workers' TCPStore, if this node has one at present."""

    def __init__(
        self, socket: StoreSocket, spawner: Spawner, output: Output, watch: Callable[[Process], object]
    ) -> None:
        self._socket = socket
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
            process.child.signal(signal.SIGKILL)
        self._socket.release()
