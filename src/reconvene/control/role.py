"""The coordinator's state machine, joined to its members' channels."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable

from reconvene.membership import messages as m
from reconvene.membership.coordinator import OWN_LINK, Coordinator, Send
from reconvene.membership.model import Timings
from reconvene.wire.channel import Channel
from reconvene.wire.errors import ChannelClosed
from reconvene.wire.handshake import DEADLINE


class CoordinatorRole:
    def __init__(self, founder: m.Join, timings: Timings, deliver: Callable[[m.ToMember], None]) -> None:
        self.core = Coordinator(founder, timings, time.monotonic())
        self._deliver = deliver
        self._links: dict[int, Channel] = {}
        self._next_link = itertools.count(OWN_LINK + 1)
        self._deserted = asyncio.Event()
        self._deserted.set()

    def tell(self, message: m.ToCoordinator) -> None:
        """A message from this node's own member."""
        self._send(self.core.receive(time.monotonic(), OWN_LINK, message))

    def tick(self) -> None:
        self._send(self.core.tick(time.monotonic()))

    def resign(self) -> None:
        self._send(self.core.disconnect(time.monotonic(), OWN_LINK, "another node coordinates"))

    async def attend(self, channel: Channel) -> None:
        async with asyncio.timeout(DEADLINE):
            message: m.ToCoordinator = await channel.receive(m.Join)
        if self.core.ended:
            return
        link = next(self._next_link)
        self._links[link] = channel
        self._deserted.clear()
        try:
            while True:  # The core times the silence.
                self._send(self.core.receive(time.monotonic(), link, message))
                message = await channel.receive(m.ToCoordinator)
        except ChannelClosed as ending:
            self._send(self.core.disconnect(time.monotonic(), link, str(ending)))
        await channel.wait_closed()
        del self._links[link]
        if not self._links:
            self._deserted.set()

    async def wait_deserted(self) -> None:
        await self._deserted.wait()

    def _send(self, sends: list[Send]) -> None:
        for send in sends:
            if send.link == OWN_LINK:
                asyncio.get_running_loop().call_soon(self._deliver, send.message)
            elif channel := self._links.get(send.link):
                with contextlib.suppress(ChannelClosed):  # Its reader reports the loss.
                    channel.send(send.message)
                if isinstance(send.message, m.Finish):
                    channel.close()
        if self.core.ended:
            for channel in self._links.values():
                channel.close()
