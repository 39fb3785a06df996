"""A peer's numbered links, on real channels."""

import asyncio
import itertools
from collections.abc import Callable, Coroutine
from typing import Any

from reconvene import log
from reconvene.membership import events as e
from reconvene.membership import messages as m
from reconvene.membership.model import Route
from reconvene.net.channel import Channel
from reconvene.net.connections import dial
from reconvene.net.credentials import Credentials
from reconvene.net.errors import ChannelClosed, ClosedByPeer, EndOfStream, Refused, Rejected, Unreachable
from reconvene.net.handshake import DEADLINE
from reconvene.rendezvous.queries import Answerer, Query

logger = log.get_logger(__name__)

Spawn = Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]

_EXPECTED = m.AnyMessage | Query
_OPENING = m.Join | m.OpenWatch | Query  # After one of these, a link has no deadline of its own.
_ENDINGS: dict[type[Exception], e.LinkEnding] = {
    Refused: e.LinkEnding.REFUSED,
    Rejected: e.LinkEnding.REJECTED,
    ClosedByPeer: e.LinkEnding.ORDERLY,
    EndOfStream: e.LinkEnding.ORDERLY,
}


class Links:
    """Carries out a peer's Dial, Send and Close, and delivers what happens on its links as events."""

    def __init__(
        self,
        service: bytes,
        credentials: Credentials,
        spawn: Spawn,
        deliver: Callable[[e.Event], None],
        answer: Answerer,
    ) -> None:
        self._service = service
        self._credentials = credentials
        self._spawn = spawn
        self._deliver = deliver
        self._answer = answer
        self._accepted = itertools.count(-1, -1)
        self._dialling: dict[int, asyncio.Task[None]] = {}
        self._open: dict[int, Channel] = {}
        self._unreleased: set[Channel] = set()

    def dial(self, order: e.Dial) -> None:
        """Starts a call, which ends in `Connected` or `Closed`."""
        logger.debug("link %d: calling %s port %d", order.link, order.address, order.port)
        self._dialling[order.link] = self._spawn(self._call(order))

    def send(self, order: e.Send) -> None:
        """Sends a message, unless the link has ended."""
        if not isinstance(order.message, (m.Heartbeat, m.HeartbeatAck)):
            logger.debug("link %d: sending %s", order.link, type(order.message).__name__)
        if channel := self._open.get(order.link):
            with log.suppress(ChannelClosed):  # Its reader reports the loss.
                channel.send(order.message)

    def close(self, link: int) -> None:
        """Closes a link, after which no more events come from it."""
        if task := self._dialling.pop(link, None):
            task.cancel()
        elif channel := self._open.pop(link, None):
            channel.close()

    def drop_weaker(self) -> None:
        """Ends the links whose peers have proved a key that no longer counts. Their readers report that."""
        keys = self._credentials.keys
        for channel in self._open.values():
            if channel.key not in keys:
                channel.abort()

    async def attend(self, channel: Channel, heartbeat_timeout: float) -> None:
        """Reads from an accepted connection, which must join in time. Then the peer minds its silence."""
        await self._read(next(self._accepted), channel, join_within=heartbeat_timeout + DEADLINE)

    async def hang_up(self) -> None:
        """Closes every link, and waits until the last messages have left, which the channel bounds."""
        for link in (*self._dialling, *self._open):
            self.close(link)
        for channel in list(self._unreleased):
            await channel.wait_closed()

    async def _call(self, order: e.Dial) -> None:
        try:
            channel = await dial([order.address], order.port, self._service, self._credentials)
        except (Unreachable, Rejected) as error:
            log.swallowed(error)
            if self._dialling.pop(order.link, None):
                self._deliver(_closed(order.link, error))
        else:
            if self._dialling.pop(order.link, None):
                await self._read(order.link, channel, join_within=None)
            channel.close()

    async def _read(self, link: int, channel: Channel, join_within: float | None) -> None:
        self._open[link] = channel
        self._unreleased.add(channel)
        try:
            if link > 0:
                self._deliver(e.Connected(link, Route(channel.near, channel.far)))
            async with asyncio.timeout(join_within) as deadline:
                while link in self._open:
                    message: m.AnyMessage | Query = await channel.receive(_EXPECTED)
                    if isinstance(message, _OPENING):
                        deadline.reschedule(None)
                    if isinstance(message, m.OpenWatch):
                        channel.keep_alive()
                    if isinstance(message, Query):
                        await self._answer(channel, message)
                        channel.close()
                    else:
                        self._deliver(e.Received(link, message))
        except (ChannelClosed, TimeoutError) as ending:
            log.swallowed(ending)
            if self._open.pop(link, None):
                self._deliver(_closed(link, ending))
        finally:
            channel.close()
        await channel.wait_closed()
        self._unreleased.remove(channel)


def _closed(link: int, error: Exception) -> e.Closed:
    return e.Closed(
        link, str(error) or "it never joined", _ENDINGS.get(type(error), e.LinkEnding.UNEXPLAINED)
    )
