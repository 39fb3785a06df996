"""Puts an agent together, for the foreground process and for the daemon."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

from reconvene.agent.agent import Agent
from reconvene.agent.children import Reaper
from reconvene.agent.environment import Environment
from reconvene.agent.logs import LogFolder
from reconvene.agent.output import Output
from reconvene.agent.spawner import Spawner
from reconvene.agent.store import StoreSocket
from reconvene.config.node import NodeConfig
from reconvene.ipc.folder_list import TemporaryFolder
from reconvene.net.connections import allow_many_connections

SpawnerFactory = Callable[[NodeConfig, Environment, Reaper, Output], Spawner]


class AgentHost:
    """What a process keeps from one job to the next: its output, its reaper and its fork server."""

    def __init__(
        self, output: Output, variables: Mapping[str, str], new_spawner: SpawnerFactory = Spawner
    ) -> None:
        self.output = output
        self.reaper = Reaper(variables)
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
        with contextlib.ExitStack() as cleanup:
            store_socket = cleanup.enter_context(contextlib.closing(StoreSocket(config)))
            log_folder = LogFolder(config)
            if root := log_folder.temporary_root:
                cleanup.enter_context(self.reaper.folders.owning(TemporaryFolder(root, keeps_files=True)))
            yield Agent(
                config, environment, self.output, self.reaper, self._spawner, store_socket, log_folder
            )

    def close(self) -> None:
        """Ends the fork server, the reaper, and whatever the jobs have left running."""
        if self._spawner:
            self._spawner.close()
        self.reaper.dismiss()
