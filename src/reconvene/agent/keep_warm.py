"""Carries out `--keep-warm` for one launch: takes a kept reaper and fork server, and leaves them again."""

import os

from reconvene.agent import inheritance, kept_servers
from reconvene.agent.children import ParentGone, Reaper
from reconvene.agent.kept_servers import Handover, NoKeptServer
from reconvene.agent.output import Output
from reconvene.agent.spawner import Spawner
from reconvene.config.node import NodeConfig
from reconvene.ipc import kept_folder
from reconvene.ipc.spawn_protocol import KeepServer


class KeepWarm:
    """One launch's part in keeping a fork server. It must be made before the agent changes its limits."""

    def __init__(self, config: NodeConfig, output: Output) -> None:
        self._config = config
        self._output = output
        self._folder = os.path.abspath(config.command.folder or os.curdir)
        self._key = kept_servers.key_of(config.command.argv_prefix(), self._folder)
        self._inherited = inheritance.of_this_process()

    def take(self) -> Handover | None:
        """Returns what an earlier launch has kept for this one, or says why there is nothing."""
        try:
            return kept_servers.take(self._key, self._inherited)
        except NoKeptServer as why:
            self._output.say(f"starting a new fork server, as {why}")
            return None

    async def keep(self, reaper: Reaper, spawner: Spawner) -> None:
        """Leaves the fork server with the reaper once the job has ended, or says why it cannot."""
        try:
            await self._keep(reaper, spawner)
        except (NoKeptServer, OSError, ParentGone) as why:
            self._output.say(f"the fork server is not kept: {why}")

    async def _keep(self, reaper: Reaper, spawner: Spawner) -> None:
        folder = kept_folder.open_folder(make=True)
        try:
            connection, pid = await spawner.give_up_server()
            command, seconds = self._config.command, self._config.spec.keep_warm
            request = KeepServer(self._key, seconds, pid, command.target, self._folder, self._inherited)
            with connection:
                if problem := await reaper.keep(request, [folder, connection.fileno()]):
                    raise NoKeptServer(problem)
        finally:
            os.close(folder)
        kept_servers.make_room()
