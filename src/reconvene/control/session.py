"""One node's part in a job, as its agent sees it: orders come out, reports go in."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine
from typing import Any

from reconvene.control import directory
from reconvene.control.config import Rendezvous
from reconvene.control.endpoint import EndpointClient
from reconvene.control.role import CoordinatorRole
from reconvene.errors import USAGE
from reconvene.membership import messages as m
from reconvene.membership.member import Effect, Member, Say, Tell
from reconvene.membership.model import Node, Outcome, Route
from reconvene.membership.ranks import LOOPBACK
from reconvene.wire import addresses
from reconvene.wire.addresses import Endpoint
from reconvene.wire.channel import Channel
from reconvene.wire.connections import dial, serve
from reconvene.wire.errors import ChannelClosed, Rejected, Unreachable

RETRY = 0.2
MAX_WARNINGS = 20


def _loopback_clash(confined_host: str, outsider: str) -> str:
    return (
        f"{confined_host} was given a loopback endpoint, which keeps its job on that machine, and {outsider} "
        f"came from another; give every node an address of {confined_host} that all can reach"
    )


class Session:
    def __init__(self, config: Rendezvous, node: Node, say: Callable[[str], None]) -> None:
        self.orders: asyncio.Queue[m.Order] = asyncio.Queue()
        self._config = config
        self._node = node
        self._say = say
        self._member = Member(config.timings, time.monotonic())
        self._role: CoordinatorRole | None = None
        self._upstream: Channel | None = None
        self._endpoint: EndpointClient | None = None
        self._finished = asyncio.Event()
        self._warned: set[str] = set()

    def report(self, report: m.Report) -> None:
        self._apply(self._member.report(report))

    async def run(self) -> None:
        """Until this node has its outcome, and has passed it on if it coordinates."""
        async with asyncio.TaskGroup() as group:
            tasks: list[asyncio.Task[None]] = []

            def spawn(work: Coroutine[Any, Any, None]) -> None:
                tasks.append(group.create_task(work))

            spawn(self._tick())
            if self._config.endpoint:
                config = self._config
                self._endpoint = EndpointClient(
                    self._config.endpoint, config.hosts_endpoint, spawn, self._warn
                )
                listener = addresses.listen(LOOPBACK if config.confined else None, 0)
                spawn(self._search(self._endpoint, listener.getsockname()[1]))
                spawn(
                    serve(
                        listener, config.job_key, config.credentials, self._attend, on_rejected=self._reject
                    )
                )
            else:
                self._coordinate()
            await self._finished.wait()
            await self._hang_up()
            for task in tasks:
                task.cancel()

    async def _tick(self) -> None:
        while not self._member.finished:
            await asyncio.sleep(self._config.timings.heartbeat)
            if self._role:
                self._role.tick()
                await asyncio.sleep(0)  # Our own member hears that tick before it takes its own.
            self._apply(self._member.tick(time.monotonic()))
            if self._endpoint and not self._member.finished:
                self._endpoint.serve_if_free()

    async def _search(self, endpoint: EndpointClient, port: int) -> None:
        """Find the coordinator or become it, and stay findable."""
        config, node = self._config, self._node
        while not self._member.finished:
            founded = self._role is not None and self._role.core.founded
            claim = directory.Claim(config.job_key, port, node.host, node.command, config.confined, founded)
            began = time.monotonic()
            try:
                await self._act_on(await endpoint.ask(claim), endpoint)
            except Unreachable as obstacle:
                if not self._role:
                    self._member.searching(str(obstacle))
            await asyncio.sleep((directory.REFRESH if self._role else RETRY) - (time.monotonic() - began))

    async def _act_on(self, answer: directory.Answer, endpoint: EndpointClient) -> None:
        if self._member.finished or (self._role and self._role.core.founded):
            return
        match answer:
            case directory.Yours(outsider=outsider) if outsider and outsider.command == self._node.command:
                self._refuse(_loopback_clash(self._node.host, outsider.host))
            case directory.Yours():
                self._member.hint(self._hint(answer))
                if not self._role:
                    self._coordinate()
            case directory.Elsewhere(str(address), port):
                self._resign()
                endpoint.withdraw()
                await self._follow(Endpoint(address, port))
            case directory.Confined(host):
                self._refuse(_loopback_clash(host, self._node.host))
            case directory.NotYet(reason):
                raise Unreachable(f"the endpoint {self._config.endpoint}: {reason}")

    def _hint(self, answer: directory.Yours) -> str:
        if answer.others_forming:
            return (
                "another job is forming there too: if it should be this one, its --rdzv-id or token differs"
            )
        if self._config.confined:
            return (
                f"the endpoint {self._config.endpoint} is loopback, so {self._node.host} and any other "
                "host each look for the job on themselves"
            )
        return ""

    def _coordinate(self) -> None:
        join = m.Join(self._node, self._config.terms, None)
        self._role = CoordinatorRole(join, self._config.timings, self._hear)
        self._apply(self._member.connect(time.monotonic(), join, "on this node"))

    def _resign(self) -> None:
        role, self._role = self._role, None
        if role:
            role.resign()
            self._member.hint("")
            self._apply(self._member.disconnect("it made way for another"))

    async def _follow(self, coordinator: Endpoint) -> None:
        config = self._config
        try:
            channel = await dial([coordinator.host], coordinator.port, config.job_key, config.credentials)
        except Unreachable as error:
            raise Unreachable(f"the coordinator at {coordinator}: {error}") from None
        except Rejected as error:
            self._refuse(f"{self._node.host} cannot join the coordinator at {coordinator}: {error}")
            return
        try:
            self._upstream = channel
            if not self._member.finished:
                join = m.Join(self._node, config.terms, Route(channel.near, channel.far))
                self._apply(self._member.connect(time.monotonic(), join, f"at {coordinator}"))
            while not self._member.finished:  # The core times the silence.
                self._hear(await channel.receive(m.ToMember))
        except ChannelClosed as ending:
            self._apply(self._member.disconnect(str(ending)))
        finally:
            channel.close()

    async def _attend(self, channel: Channel) -> None:
        if self._role:
            await self._role.attend(channel)

    def _hear(self, message: m.ToMember) -> None:
        if isinstance(message, m.Start) and self._endpoint and self._node.rank is not None:
            self._endpoint.store = Endpoint(message.assignment.store_address, message.assignment.store.port)
        self._apply(self._member.receive(time.monotonic(), message))

    def _apply(self, effects: list[Effect]) -> None:
        for effect in effects:
            match effect:
                case Tell(message) if self._role:
                    self._role.tell(message)
                case Tell(message):
                    with contextlib.suppress(ChannelClosed):  # Its reader reports the loss.
                        if self._upstream:
                            self._upstream.send(message)
                case Say(text):
                    self._say(text)
                case _:
                    self.orders.put_nowait(effect)
        if self._member.finished:
            self._finished.set()

    def _refuse(self, reason: str) -> None:
        self.report(m.Leave(Outcome(USAGE, reason)))

    def _reject(self, reason: str) -> None:
        self._warn(f"turned away {reason}")

    def _warn(self, text: str) -> None:
        """Strangers can cause these, so each is said once, and only so many."""
        if text not in self._warned and len(self._warned) < MAX_WARNINGS:
            self._warned.add(text)
            self._say(text)

    async def _hang_up(self) -> None:
        if self._endpoint:
            self._endpoint.withdraw()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._config.timings.close):
                if self._upstream:
                    self._upstream.close()
                    await self._upstream.wait_closed()
                if self._role:
                    await self._role.wait_deserted()
