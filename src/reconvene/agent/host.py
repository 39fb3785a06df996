"""Puts an agent together, for the foreground process and for the daemon."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

from reconvene.agent.agent import Agent
from reconvene.agent.children import Reaper
from reconvene.agent.environment import Environment
from reconvene.agent.keep_warm import KeepWarm
from reconvene.agent.logs import LogFolder
from reconvene.agent.output import Output
from reconvene.agent.spawner import Spawner
from reconvene.agent.store import StoreSocket
from reconvene.config.node import NodeConfig
from reconvene.ipc.folder_list import TemporaryFolder
from reconvene.net.connections import allow_many_connections

SpawnerFactory = Callable[[NodeConfig, Environment, Reaper, Output], Spawner]


class AgentHost:
    """What lasts from one job to the next: a reaper and its fork server, and in a daemon the output."""

    def __init__(
        self,
        output: Output,
        variables: Mapping[str, str],
        new_spawner: SpawnerFactory = Spawner,
        keep_warm: KeepWarm | None = None,
    ) -> None:
        self.output = output
        self._keep_warm = keep_warm
        self._handover = keep_warm.take() if keep_warm else None
        if self._handover:
            self.reaper = Reaper.taken(self._handover)
        else:
            self.reaper = Reaper.start(variables, may_be_kept=keep_warm is not None)
        allow_many_connections()  # After the reaper has started, so that workers keep the user's limit.
        self._new_spawner = new_spawner
        self._spawner: Spawner | None = None

    @contextlib.contextmanager
    def agent(self, config: NodeConfig, environment: Environment) -> Iterator[Agent]:
        """Yields the agent of one job. Raises UsageError for an unusable port or log folder."""
        if self._spawner:
            self._spawner.turn_to(config, environment)
        else:
            self._spawner = self._new_spawner(config, environment, self.reaper, self.output)
            if self._handover:
                self._spawner.take_over(self._handover.server, self._handover.server_pid)
        with contextlib.ExitStack() as cleanup:
            store_socket = cleanup.enter_context(contextlib.closing(StoreSocket(config)))
            log_folder = LogFolder(config)
            if root := log_folder.temporary_root:
                cleanup.enter_context(self.reaper.folders.owning(TemporaryFolder(root, keeps_files=True)))
            yield Agent(
                config, environment, self.output, self.reaper, self._spawner, store_socket, log_folder
            )

    async def keep(self) -> None:
        """With `--keep-warm`, leaves the reaper and the fork server for the next launch."""
        if self._keep_warm and self._spawner:
            await self._keep_warm.keep(self.reaper, self._spawner)

    def close(self) -> None:
        """Ends what the jobs have left running, and the fork server and the reaper unless they are kept."""
        if self._spawner:
            self._spawner.close()
        self.reaper.dismiss()
