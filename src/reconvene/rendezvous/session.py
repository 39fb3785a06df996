"""One node's part in a job, as its agent sees it: orders come out, reports go in."""

import asyncio
import functools
import math
import socket
import time
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from reconvene.constants import LOOPBACK
from reconvene.membership import events as e
from reconvene.membership.arbiter import Record, Swap
from reconvene.membership.knocker import Listing
from reconvene.membership.model import Node
from reconvene.membership.peer import Leading, Peer
from reconvene.membership.stack_groups import StackGroup
from reconvene.membership.state import JobState
from reconvene.net import addresses
from reconvene.net.addresses import Endpoint
from reconvene.net.channel import Channel
from reconvene.net.connections import serve
from reconvene.reasons import Code, Reason
from reconvene.rendezvous.config import Rendezvous
from reconvene.rendezvous.endpoint import EndpointClient
from reconvene.rendezvous.links import Links
from reconvene.rendezvous.queries import Answerer

if TYPE_CHECKING:
    from reconvene.rendezvous.etcd import EtcdArbiter

MAX_WARNINGS = 20
LOOK_EVERY = 0.05

# A lease must run out while the machine is suspended, too.
_now = functools.partial(time.clock_gettime, getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class Session:
    def __init__(self, config: Rendezvous, node: Node, say: Callable[[Reason], None]) -> None:
        self.orders: asyncio.Queue[e.Order] = asyncio.Queue()
        self._config = config
        self._say = say
        self.on_job_state: Callable[[JobState], None] = lambda _: None
        self._warned: set[str] = set()
        self._group = asyncio.TaskGroup()
        self._tasks: set[asyncio.Task[None]] = set()
        self._links = Links(config.job_key, config.credentials, self._spawn, self._step)
        self._endpoint: EndpointClient | None = None
        self._arbiter: EtcdArbiter | None = None
        self._listener: socket.socket | None = None
        if config.endpoint:
            self._endpoint = EndpointClient(config.endpoint, config.hosts_endpoint, self._spawn, self._warn)
        elif config.etcd:
            from reconvene.rendezvous import etcd  # Its library is optional, and slow to load.

            self._arbiter = etcd.EtcdArbiter(config)
        listing = None
        if place := config.endpoint or config.etcd:
            self._listener = addresses.listen(LOOPBACK if config.confined else None, 0)
            node = replace(node, port=self._listener.getsockname()[1])
            listing = Listing(str(place), config.job_key, config.confined)
        self._peer = Peer(node, config.policy, config.timeouts, listing, _now())
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = math.inf
        self._due = asyncio.Event()

    @property
    def job_state(self) -> JobState | None:
        """The latest that this node knows of."""
        return self._peer.context.ledger.job_state

    @property
    def is_member(self) -> bool:
        """Tells whether the latest job state has this node on its roster."""
        return self._peer.context.node.id in self._peer.context.ledger.voters

    @property
    def lacks_nodes(self) -> bool:
        """This node coordinates a run that has too few to go on."""
        role, policy = self._peer.role, self._peer.context.ledger.policy
        if not (isinstance(role, Leading) and role.coordinator.in_office):
            return False
        return not policy.is_met_by([seat.node for seat in role.coordinator.seats.present.values()])

    @property
    def coordinates(self) -> bool:
        """Now, or when the job ended."""
        return isinstance(self._peer.role, Leading) and self._peer.role.coordinator.in_office

    @property
    def coordinator(self) -> Endpoint | None:
        """Of a node that follows one."""
        role = self._peer.role
        return None if isinstance(role, Leading) else Endpoint(role.call.address, role.call.port)

    @property
    def spares(self) -> list[Node]:
        """Nodes that are not on the roster, as far as a coordinator knows them."""
        role, voters = self._peer.role, self._peer.context.ledger.voters
        seats = role.coordinator.seats.present.items() if isinstance(role, Leading) else ()
        return [seat.node for id, seat in seats if id not in voters and not seat.state.leaving]

    @property
    def waiting_for(self) -> str:
        return self._peer.wait.what

    @property
    def straggler(self) -> str:
        return self._peer.member.straggler

    def answer_with(self, answer: Answerer) -> None:
        self._links.answer = answer

    async def stack_groups(self) -> list[StackGroup] | None:
        """Of all nodes' workers. None unless this node coordinates. The stack request has the deadline."""
        self._step(e.Tick())
        now = self._peer.context.clock.awake
        while isinstance(role := self._peer.role, Leading) and not self._peer.done:
            if (found := role.coordinator.stack_request.after(now)) is not None:
                return found
            self._step(e.Tick())
            await asyncio.sleep(LOOK_EVERY)
        return None

    def report(self, report: e.Report) -> None:
        self._step(report)

    async def run(self) -> None:
        """Until this node has its outcome, and the others no longer need it."""
        async with self._group:
            if self._listener:
                self._spawn(self._serve(self._listener))
            if self._endpoint:
                self._spawn(self._endpoint.serve_when_free())
            while not self._peer.done:
                self._alarm_at = math.inf
                self._due.clear()
                self._step(e.Tick())
                await self._due.wait()
            if self._alarm:
                self._alarm.cancel()
            await self._links.hang_up()
            for task in self._tasks:
                task.cancel()
        if self._listener:
            self._listener.close()
        if self._arbiter:
            await self._record_outcome(self._arbiter)
            await self._arbiter.close()

    async def _record_outcome(self, arbiter: "EtcdArbiter") -> None:
        if (job_state := self.job_state) and job_state.outcome and self.coordinates:
            record = Record(job_state, self._peer.context.ledger.age)
            if trouble := await arbiter.record_outcome(record):
                self._say(
                    Code.TEXT(
                        text=f"etcd has no record of this job's end ({trouble}), so a latecomer may run it again"
                    )
                )

    async def _petition(self, swap: Swap) -> None:
        assert self._arbiter
        self._step(e.Ruled(await self._arbiter.swap(swap)))

    async def _serve(self, listener: socket.socket) -> None:
        async def attend(channel: Channel) -> None:
            if not self._peer.done:
                await self._links.attend(channel, self._peer.context.ledger.policy.heartbeat_timeout)

        config = self._config
        await serve(
            listener,
            config.job_key,
            config.credentials,
            attend,
            expected=config.policy.max_nodes,
            on_rejected=lambda reason: self._warn(f"turned away {reason}"),
        )

    def _step(self, event: e.Event) -> None:
        earlier = self.job_state
        for effect in self._peer.step(_now(), event):
            self._apply(effect)
        if (job_state := self.job_state) and job_state is not earlier:
            self.on_job_state(job_state)
        if self._peer.done:
            self._due.set()
        elif self._peer.wake_at < self._alarm_at:
            if self._alarm:
                self._alarm.cancel()
            self._alarm_at = self._peer.wake_at
            self._alarm = asyncio.get_running_loop().call_later(self._alarm_at - _now(), self._due.set)

    def _apply(self, effect: e.Effect) -> None:
        endpoint = self._endpoint
        match effect:
            case e.Send():
                self._links.send(effect)
            case e.Dial():
                self._links.dial(effect)
            case e.Close(link):
                self._links.close(link)
            case e.Ask(claim):
                assert endpoint
                endpoint.ask(claim, lambda answer: self._step(e.Answered(answer)))
            case e.Petition(swap):
                self._spawn(self._petition(swap))
            case e.Withdraw():
                assert endpoint
                endpoint.withdraw()
            case e.Say(reason):
                self._say(reason)
            case _:
                if isinstance(effect, e.Start) and endpoint and self._config.node_rank is not None:
                    endpoint.store = Endpoint(effect.assignment.store_address, effect.assignment.store.port)
                self.orders.put_nowait(effect)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._group.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _warn(self, text: str) -> None:
        """Strangers can cause these, so each is said once, and only so many."""
        if text not in self._warned and len(self._warned) < MAX_WARNINGS:
            self._warned.add(text)
            self._say(Code.TEXT(text=text))
