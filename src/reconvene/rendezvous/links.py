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
from reconvene.net.errors import ChannelClosed, ClosedByPeer, EndOfStream, Refused, Rejected, Unreachable
from reconvene.net.handshake import DEADLINE, Credentials
from reconvene.rendezvous.queries import Answerer, Query

Spawn = Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]

_EXPECTED = m.AnyMessage | Query
_ENDINGS: dict[type[Exception], e.Ending] = {
    Refused: e.Ending.REFUSED,
    Rejected: e.Ending.REJECTED,
    ClosedByPeer: e.Ending.ORDERLY,
    EndOfStream: e.Ending.ORDERLY,
}


class Links:
    """Once a link is closed from this side, no more events come from it."""

    def __init__(
        self, service: bytes, credentials: Credentials, spawn: Spawn, deliver: Callable[[e.Event], None]
    ) -> None:
        self._service = service
        self._credentials = credentials
        self._spawn = spawn
        self._deliver = deliver
        self.answer: Answerer | None = None
        self._accepted = itertools.count(-1, -1)
        self._dialling: dict[int, asyncio.Task[None]] = {}
        self._open: dict[int, Channel] = {}
        self._unreleased: set[Channel] = set()

    def dial(self, order: e.Dial) -> None:
        self._dialling[order.link] = self._spawn(self._call(order))

    def send(self, order: e.Send) -> None:
        if channel := self._open.get(order.link):
            with log.suppress(ChannelClosed):  # Its reader reports the loss.
                channel.send(order.message)

    def close(self, link: int) -> None:
        if task := self._dialling.pop(link, None):
            task.cancel()
        elif channel := self._open.pop(link, None):
            channel.close()

    async def attend(self, channel: Channel, silence: float) -> None:
        """The peer times the silence of those who have joined it. Until then, we do."""
        await self._read(next(self._accepted), channel, join_within=silence + DEADLINE)

    async def hang_up(self) -> None:
        """Until our last words have left, which the channel bounds."""
        for link in (*self._dialling, *self._open):
            self.close(link)
        for channel in list(self._unreleased):
            await channel.wait_closed()

    async def _call(self, order: e.Dial) -> None:
        try:
            channel = await dial([order.address], order.port, self._service, self._credentials)
        except (Unreachable, Rejected) as error:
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
                    if isinstance(message, m.Join | m.Watch | Query):
                        deadline.reschedule(None)
                    if isinstance(message, m.Watch):
                        channel.keep_alive()
                    if not isinstance(message, Query):
                        self._deliver(e.Received(link, message))
                    else:
                        await self.answer(channel, message) if self.answer else None
                        channel.close()
        except (ChannelClosed, TimeoutError) as ending:
            if self._open.pop(link, None):
                self._deliver(_closed(link, ending))
        finally:
            channel.close()
        await channel.wait_closed()
        self._unreleased.remove(channel)


def _closed(link: int, error: Exception) -> e.Closed:
    return e.Closed(link, str(error) or "it never joined", _ENDINGS.get(type(error), e.Ending.UNEXPLAINED))
