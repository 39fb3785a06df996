"""A Runtime for a default group that a framework has made, and that we therefore cannot form again.

After a failure all workers start again, and load the last commit from memory.
"""

import datetime
import os

import torch
import torch.distributed as dist

from reconvene._compat.torch import c10d
from reconvene.ipc.worker_protocol import WorkerPhase, WorkerStatus
from reconvene.recovery import backends, gloo
from reconvene.recovery.errors import RecoveryError
from reconvene.recovery.nccl import Communicators
from reconvene.recovery.runtime import Runtime
from reconvene.worker.client import AgentClient, has_agent


class AdoptedRuntime(Runtime):
    """Runs on the framework's default group, with groups of its own that it can abort."""

    owns_groups = False

    def __init__(self, caller: str) -> None:
        """Connects to the agent, if there is one. An error names the `caller`."""
        super().__init__(None, {})
        self.is_alone = False
        """Whether the framework has made no group, so that the default group is ours, of this rank alone."""
        self._is_building = False
        if not has_agent():
            self._note_launchers_place()
            return
        status = WorkerStatus(phase=WorkerPhase.OUTSIDE, can_abort=False)
        self.agent = AgentClient(caller, self.changed, status, error=RecoveryError, on_orders=self._on_orders)
        os.register_at_fork(after_in_child=self._forget_in_child)
        self.orders = self.agent.next_orders()
        self._note_place(self.orders)
        self.agent.enter_generation()
        gloo.watch_backends(lambda: self.transports.sockets if self._is_building else None)

    def adopt(self) -> None:
        """Takes the default group as it is now, or makes one of this rank alone. All ranks call it."""
        if dist.is_initialized() and self.control in c10d.all_groups():
            return
        self.release_groups()
        self.is_alone = not dist.is_initialized()
        if self.is_alone:
            c10d.init_default_group(backends.GLOO, store=dist.HashStore(), rank=0, world_size=1)
        elif torch.cuda.device_count():
            self.exit_handler.watch_status()
            self.transports.communicators = Communicators(dist.PrefixStore("commits", c10d.default_store()))
        self.transports.sockets = gloo.GlooSockets(self.changed) if self.agent else None
        self.control = self.new_cpu_group()
        self.members = self.gather(self.me)

    def leave(self) -> None:
        """Destroys the default group if it is ours, so that the script can still make one."""
        if self.is_alone and dist.is_initialized():
            self.release_groups()
            dist.destroy_process_group()

    def new_cpu_group(self, timeout: datetime.timedelta | None = None) -> dist.ProcessGroup:
        """Makes a Gloo group of all ranks, whose waits an abort ends."""
        self._is_building = True
        try:
            return super().new_cpu_group(timeout)
        finally:
            self._is_building = False

    def connect_gpus(self, device: torch.device | None) -> None:
        """Does nothing, as a worker that is trapped in NCCL is ended like any other."""

    def join_next(self) -> None:
        """Waits for the order to exit, as only a new process can enter the next generation."""
        assert self.agent
        self.agent.leave_generation(phase=WorkerPhase.WAITING)
        self.agent.wait_for_exit()
