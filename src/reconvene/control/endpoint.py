"""The rendezvous endpoint as one agent sees it: a directory to ask, and maybe to serve."""

import asyncio
import errno
from collections.abc import Callable

from reconvene.control import directory, store_relay
from reconvene.wire import addresses
from reconvene.wire.addresses import Endpoint
from reconvene.wire.channel import Channel
from reconvene.wire.connections import dial, serve
from reconvene.wire.errors import Unreachable, WireError
from reconvene.wire.handshake import DEADLINE, Credentials
from reconvene.wire.resolver import Resolver


class EndpointClient:
    def __init__(
        self,
        endpoint: Endpoint,
        hosts: bool | None,
        spawn: Callable[..., object],
        say: Callable[[str], None],
    ) -> None:
        self._endpoint = endpoint
        self._told_to_host = hosts
        self._should_host = bool(hosts)
        self._spawn = spawn
        self._say = say
        self._resolver = Resolver("localhost" if addresses.is_own_name(endpoint.host) else endpoint.host)
        self._channel: Channel | None = None
        self._directory: directory.Directory | None = None
        self._cannot_listen = ""
        self.store: Endpoint | None = None
        """Where to lead workers that take the endpoint for torch's store."""

    async def ask(self, claim: directory.Claim) -> directory.Answer:
        try:
            if self._channel is None:
                self._channel = await self._dial()
            self._channel.send(claim)
            async with asyncio.timeout(DEADLINE):
                answer: directory.Answer = await self._channel.receive(directory.Answer)
        except (WireError, TimeoutError) as error:
            self.withdraw()
            why = str(error) or f"no answer within {DEADLINE:g} s"
            raise Unreachable(f"the endpoint {self._endpoint}: {why}{self._cannot_listen}") from None
        if isinstance(answer, directory.Elsewhere):
            return directory.Elsewhere(answer.address or self._channel.far, answer.port)
        return answer

    def withdraw(self) -> None:
        if self._channel:
            self._channel.close()
            self._channel = None

    def serve_if_free(self) -> None:
        """Whichever local agent binds the port serves every job. The others keep trying."""
        if self._directory is not None or not self._should_host:
            return
        try:
            listener = addresses.listen(None, self._endpoint.port)
        except OSError as error:
            taken = error.errno == errno.EADDRINUSE
            self._cannot_listen = "" if taken else f", and this node cannot listen there: {error.strerror}"
            return
        self._directory = directory.Directory()
        attend = self._directory.attend
        self._spawn(serve(listener, directory.SERVICE, Credentials(), attend, handle_foreign=self._relay))

    async def _dial(self) -> Channel:
        self.serve_if_free()
        hosts = await self._resolver.resolve()
        if self._told_to_host is None:
            self._should_host = any(map(addresses.is_local, hosts))
            self.serve_if_free()
        return await dial(hosts, self._endpoint.port, directory.SERVICE, Credentials())

    async def _relay(self, channel: Channel) -> None:
        try:
            if not await store_relay.is_store_client(channel):
                return
            if self.store and len(self._directory or ()) <= 1:
                await store_relay.relay(channel, self.store)
            elif self.store:
                self._say(
                    f"a worker on {channel.far} takes {self._endpoint} for torch's store, but several jobs "
                    'share that port; use init_method="env://", or give each job its own --master-port'
                )
        finally:
            channel.abort()
