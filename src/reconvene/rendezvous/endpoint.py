"""The rendezvous endpoint as one agent sees it: a directory to ask, and maybe to serve."""

import asyncio
import errno
import time
from collections.abc import Callable

from reconvene import log
from reconvene.constants import HEARTBEAT
from reconvene.membership import directory
from reconvene.net import addresses
from reconvene.net.addresses import Endpoint
from reconvene.net.channel import Channel
from reconvene.net.connections import dial, serve
from reconvene.net.errors import NetworkError, Unreachable
from reconvene.net.handshake import DEADLINE, Credentials
from reconvene.net.resolver import Resolver
from reconvene.rendezvous import store_relay
from reconvene.rendezvous.directory import SERVICE, DirectoryService
from reconvene.rendezvous.links import Spawn

# Short, so that a running job finds a reborn directory before that lets a second run be founded.
KNOCK_DEADLINE = 1.0
RESOLVE_AGAIN = 3.0


class EndpointClient:
    def __init__(
        self,
        endpoint: Endpoint,
        hosts: bool | None,
        spawn: Spawn,
        say: Callable[[str], None],
    ) -> None:
        self._endpoint = endpoint
        self._told_to_host = hosts
        self._should_host = bool(hosts)
        self._spawn = spawn
        self._say = say
        is_here = hosts or addresses.is_own_name(endpoint.host)
        self._resolver = Resolver("localhost" if is_here else endpoint.host)
        self._resolved_at = 0.0
        self._channel: Channel | None = None
        self._withdrawals = 0
        self._service: DirectoryService | None = None
        self._cannot_listen = ""
        self.store: Endpoint | None = None
        """Where to lead workers that take the endpoint for torch's store."""

    def ask(self, claim: directory.Claim, answered: Callable[[directory.Answer], None]) -> None:
        """One question at a time. Whatever goes wrong is an answer too."""
        withdrawals, deadline = self._withdrawals, KNOCK_DEADLINE if claim.standing.run else DEADLINE

        async def exchange() -> None:
            answer: directory.Answer
            try:
                await self._hang_up_if_moved()
                if self._channel is None or self._channel.closed:
                    self._channel = await self._dial()
                if self._withdrawals != withdrawals:
                    self.withdraw()
                    answer = directory.NotYet("we hung up")
                else:
                    answer = await exchange_with(self._channel, claim, deadline)
            except (NetworkError, TimeoutError) as error:
                self.withdraw()
                why = str(error) or f"no answer within {deadline:g} s"
                answer = directory.NotYet(why + self._cannot_listen)
            answered(answer)

        self._spawn(exchange())

    def withdraw(self) -> None:
        self._withdrawals += 1
        if self._channel:
            self._channel.close()
            self._channel = None

    async def serve_when_free(self) -> None:
        """Whichever local agent binds the port serves every job. The others keep trying."""
        while self._service is None:
            self._serve_if_free()
            await asyncio.sleep(HEARTBEAT)

    def _serve_if_free(self) -> None:
        if self._service or not self._should_host:
            return
        try:
            listener = addresses.listen(None, self._endpoint.port)
        except OSError as error:
            taken = error.errno == errno.EADDRINUSE
            self._cannot_listen = "" if taken else f", and this node cannot listen there: {error.strerror}"
            return
        self._service = service = DirectoryService()
        task = self._spawn(
            serve(listener, SERVICE, Credentials(), service.attend, handle_foreign=self._relay)
        )
        task.add_done_callback(lambda _: listener.close())  # It may be cancelled before it began.

    async def _hang_up_if_moved(self) -> None:
        """The name's old address may have gone to another host, whose directory answers just as well."""
        channel = self._channel
        if channel and time.monotonic() > self._resolved_at + RESOLVE_AGAIN:
            self._resolved_at = time.monotonic()
            with log.suppress(Unreachable):
                now_at = map(addresses.parse_ip, await self._resolver.resolve())
                if addresses.parse_ip(channel.far) not in now_at and not addresses.is_local(channel.far):
                    channel.close()

    async def _dial(self) -> Channel:
        self._serve_if_free()
        hosts = await self._resolver.resolve()
        if self._told_to_host is None:
            self._should_host = any(map(addresses.is_local, hosts))
            self._serve_if_free()
        return await dial(hosts, self._endpoint.port, SERVICE, Credentials())

    async def _relay(self, channel: Channel) -> None:
        try:
            if not await store_relay.is_store_client(channel):
                return
            if self.store and self._service and len(self._service.directory) <= 1:
                await store_relay.relay(channel, self.store)
            elif self.store:
                self._say(
                    f"a worker on {channel.far} takes {self._endpoint} for torch's store, but several jobs "
                    'share that port; use init_method="env://", or give each job its own --master-port'
                )
        finally:
            channel.abort()


async def exchange_with(
    channel: Channel, claim: directory.Claim | directory.Lookup, deadline: float
) -> directory.Answer:
    channel.send(claim)
    async with asyncio.timeout(deadline):
        answer: directory.Answer = await channel.receive(directory.Answer)
    if isinstance(answer, directory.Elsewhere):
        return directory.Elsewhere(answer.address or channel.far, answer.port)
    return answer
