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
from reconvene.net.connections import dial, request, serve
from reconvene.net.credentials import Credentials
from reconvene.net.errors import NetworkError, Unreachable
from reconvene.net.handshake import DEADLINE
from reconvene.net.resolver import Resolver
from reconvene.reasons import Code, Reason
from reconvene.rendezvous import store_relay
from reconvene.rendezvous.directory import SERVICE, DirectoryService
from reconvene.rendezvous.links import Spawn

logger = log.get_logger(__name__)

# It is short, so that a running job finds a restarted directory before that lets a second run start.
REFRESH_DEADLINE = 1.0
RESOLVE_AGAIN = 3.0


class EndpointClient:
    """An agent's connection to the directory, which it also serves if the endpoint is on its host."""

    def __init__(
        self,
        endpoint: Endpoint,
        hosts: bool | None,
        max_nodes: int,
        spawn: Spawn,
        say: Callable[[Reason], None],
    ) -> None:
        self._endpoint = endpoint
        self._told_to_host = hosts
        self._should_host = bool(hosts)
        self._max_nodes = max_nodes
        self._spawn = spawn
        self._say = say
        is_here = hosts or addresses.is_own_name(endpoint.host)
        self._resolver = Resolver("localhost" if is_here else endpoint.host)
        self._resolved_at = 0.0
        self._channel: Channel | None = None
        self._withdrawals = 0
        self._service: DirectoryService | None = None
        self._cannot_listen = ""
        self.store: Endpoint | None = None  # Where to lead workers that take the endpoint for torch's store.

    def ask(self, claim: directory.Claim, answered: Callable[[directory.Answer], None]) -> None:
        """Puts a claim to the directory, one at a time. Whatever goes wrong is an answer too."""
        withdrawals, deadline = self._withdrawals, REFRESH_DEADLINE if claim.position.run else DEADLINE

        async def exchange() -> None:
            answer: directory.Answer
            try:
                await self._hang_up_if_moved()
                if self._channel is None or self._channel.closed:
                    self._channel = await self._dial()
                if self._withdrawals != withdrawals:
                    self.withdraw()
                    answer = directory.TryLater("we hung up")
                else:
                    answer = await exchange_with(self._channel, claim, deadline)
            except NetworkError as error:
                log.swallowed(error)
                self.withdraw()
                answer = directory.TryLater(f"{error}{self._cannot_listen}")
            answered(answer)

        self._spawn(exchange())

    def withdraw(self) -> None:
        """Hangs up on the directory, which drops our claim."""
        self._withdrawals += 1
        if self._channel:
            self._channel.close()
            self._channel = None

    async def serve_when_free(self) -> None:
        """Keeps trying to bind the port. Whichever local agent does so serves every job."""
        while self._service is None:
            self._serve_if_free()
            await asyncio.sleep(HEARTBEAT)

    def _serve_if_free(self) -> None:
        if self._service or not self._should_host:
            return
        try:
            listener = addresses.listen(None, self._endpoint.port)
        except OSError as error:
            taken = error.errno == errno.EADDRINUSE  # This is tried again and again, and is no news.
            self._cannot_listen = "" if taken else f", and this node cannot listen there: {error.strerror}"
            return
        logger.info("serving the rendezvous endpoint on port %d", self._endpoint.port)
        self._service = service = DirectoryService()
        task = self._spawn(
            serve(
                listener,
                SERVICE,
                Credentials(),
                service.attend,
                expected=self._max_nodes,
                handle_foreign=self._relay,
            )
        )
        task.add_done_callback(lambda _: listener.close())  # It may be cancelled before it began.

    async def _hang_up_if_moved(self) -> None:
        """Hangs up if the name has a new address. Another host's directory may answer at the old one."""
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
                self._say(Code.STORE_PORT_SHARED(address=channel.far, endpoint=self._endpoint))
        finally:
            channel.abort()


async def exchange_with(
    channel: Channel, claim: directory.Claim | directory.Lookup, deadline: float
) -> directory.Answer:
    """Returns the directory's answer, with the coordinator's address filled in, or raises NetworkError."""
    answer: directory.Answer = await request(channel, claim, directory.Answer, deadline)
    if isinstance(answer, directory.Redirect):
        return directory.Redirect(answer.address or channel.far, answer.port)
    return answer
