"""One node's part in a job, as its agent sees it: orders come out, reports go in."""

import asyncio
import functools
import itertools
import math
import secrets
import socket
import time
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec.structs import replace

from reconvene import log
from reconvene.constants import LOOPBACK
from reconvene.membership import events as e
from reconvene.membership import messages as m
from reconvene.membership.discovery import Registration
from reconvene.membership.model import Node
from reconvene.membership.peer import Peer
from reconvene.membership.progress import RankProgress
from reconvene.membership.stack_groups import StackGroup
from reconvene.membership.state import JobState
from reconvene.net import addresses
from reconvene.net.addresses import Endpoint
from reconvene.net.channel import Channel
from reconvene.net.connections import dial, serve
from reconvene.net.errors import NetworkError
from reconvene.reasons import Code, Reason
from reconvene.rendezvous.config import Rendezvous
from reconvene.rendezvous.endpoint import EndpointClient
from reconvene.rendezvous.links import Links
from reconvene.rendezvous.queries import Answerer, Query, ask

if TYPE_CHECKING:
    from reconvene.rendezvous.etcd import EtcdClient

logger = log.get_logger(__name__)

T = TypeVar("T")

MAX_WARNINGS = 20

# A lease must run out while the machine is suspended, too.
_now = functools.partial(time.clock_gettime, getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class Session:
    """Runs a `Peer` on real sockets and a real clock. The agent takes `orders`, and answers with `report`."""

    def __init__(
        self,
        config: Rendezvous,
        node: Node,
        say: Callable[[Reason], None],
        on_job_state: Callable[[JobState], None] | None = None,
    ) -> None:
        self.orders: asyncio.Queue[e.Order] = asyncio.Queue()
        self._on_job_state = on_job_state
        self._config = config
        self._say = say
        self._answer: Answerer | None = None
        self._warnings: list[Reason] = []
        self._group = asyncio.TaskGroup()
        self._tasks: set[asyncio.Task[None]] = set()
        self._links = Links(config.job_name, config.credentials, self._spawn, self._step, self._answer_query)
        self._endpoint: EndpointClient | None = None
        self._etcd: EtcdClient | None = None
        self._listener: socket.socket | None = None
        if config.endpoint:
            self._endpoint = EndpointClient(
                config.endpoint, config.hosts_endpoint, config.policy.max_nodes, self._spawn, self._warn
            )
        elif config.etcd:
            from reconvene.rendezvous import etcd  # Its library is optional, and slow to load.

            self._etcd = etcd.EtcdClient(config)
        registration = None
        if config.meeting_place:
            self._listener = addresses.listen(LOOPBACK if config.loopback_only else None, 0)
            node = replace(node, port=self._listener.getsockname()[1], home=config.credentials.home)
            registration = Registration(config.meeting_place, config.job_name, config.loopback_only)
        self._peer = Peer(node, config.policy, config.timeouts, registration, _now(), secrets.token_bytes(32))
        self._stack_requests: dict[int, asyncio.Queue[list[StackGroup] | None]] = {}
        self._request_numbers = itertools.count()
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = math.inf
        self._due = asyncio.Event()

    @property
    def job_state(self) -> JobState | None:
        """Returns the latest job state that this node knows of."""
        return self._peer.job_state

    @property
    def is_member(self) -> bool:
        """Tells whether this node is a member in that job state."""
        return self._peer.view().is_member

    @property
    def lacks_nodes(self) -> bool:
        """Tells whether this node coordinates a run that has too few nodes to go on."""
        return self._peer.view().lacks_nodes

    @property
    def coordinates(self) -> bool:
        """Tells whether this node coordinates with a quorum, or did when the job ended."""
        return self._peer.view().has_quorum

    @property
    def coordinator(self) -> Endpoint | None:
        """Returns where the coordinator is, if this node follows another."""
        coordinator = self._peer.view().coordinator
        return Endpoint(*coordinator) if coordinator else None

    @property
    def spares(self) -> tuple[Node, ...]:
        """Returns the nodes that follow this one, and are no members."""
        return self._peer.view().spares

    @property
    def run_age(self) -> float:
        """Returns the seconds since the run's first job state."""
        return self._peer.view().run_age

    @property
    def waiting_for(self) -> Reason | None:
        """Returns what this node waits for, if anything."""
        return self._peer.view().waiting_for

    @property
    def progress(self) -> RankProgress | None:
        """Returns the job's progress as the coordinator has last told it, on the monotonic clock."""
        progress = self._peer.view().progress
        return progress and progress.shifted(time.monotonic() - _now())

    @property
    def straggler(self) -> str:
        """Returns in words which rank keeps the others waiting, if any."""
        return str(self._peer.view().straggler or "")

    def answer_with(self, answer: Answerer) -> None:
        """Has this function answer the status queries that arrive at this node's port."""
        self._answer = answer

    async def ask_coordinator(self, query: Query, expected: type[T]) -> T | None:
        """Returns the coordinator's answer, or None if this node follows none, or it does not answer."""
        with log.suppress(NetworkError):
            if place := self.coordinator:
                channel = await dial(
                    [place.host], place.port, self._config.job_name, self._config.credentials
                )
                return await ask(channel, query, expected, query.deadline)
        return None

    async def stack_groups(self) -> list[StackGroup] | None:
        """Returns all nodes' stacks within a bounded time, or None if this node does not coordinate."""
        request = next(self._request_numbers)
        answer = self._stack_requests[request] = asyncio.Queue()
        self._step(e.CollectStacks(request))
        return await answer.get()

    def report(self, report: e.Report) -> None:
        """Takes news of this node's workers."""
        self._step(report)

    def report_progress(self, progress: RankProgress) -> None:
        """Takes the progress of this node's workers, on the monotonic clock."""
        self._step(e.Progressed(progress.shifted(_now() - time.monotonic())))

    async def run(self) -> None:
        """Takes part in the job until this node has its outcome, and the others no longer need it."""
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
        if self._etcd:
            await self._record_outcome(self._etcd)
            await self._etcd.close()

    async def _record_outcome(self, etcd: "EtcdClient") -> None:
        if (job_state := self.job_state) and job_state.outcome and self.coordinates:
            error = await etcd.record_outcome(m.StateKey(job_state, self._peer.view().run_age))
            if error:
                self._say(Code.OUTCOME_NOT_RECORDED(error=error))

    async def _ask_etcd(self, txn: m.EtcdTxn) -> None:
        assert self._etcd
        self._step(e.Answered(await self._etcd.transact(txn, has_run=self.job_state is not None)))

    async def _answer_query(self, channel: Channel, query: Query) -> None:
        if self._answer:
            await self._answer(channel, query)

    async def _serve(self, listener: socket.socket) -> None:
        config = self._config

        async def attend(channel: Channel) -> None:
            if not self._peer.done:
                policy = self.job_state.policy if self.job_state else config.policy
                await self._links.attend(channel, policy.heartbeat_timeout)

        def warn(caller: str) -> None:
            self._warn(Code.TURNED_CALLER_AWAY(caller=caller))

        expected = config.policy.max_nodes
        await serve(
            listener, config.job_name, config.credentials, attend, expected=expected, on_rejected=warn
        )

    def _step(self, event: e.Event) -> None:
        if isinstance(event, e.Received):
            logger.debug("link %d: received %s", event.link, type(event.message).__name__)
        earlier = self.job_state
        effects = self._peer.step(_now(), event)
        if (job_state := self.job_state) and job_state is not earlier:
            self._settle_keys(job_state, earlier)  # It comes first, as the effects send the run's secret.
        for effect in effects:
            self._apply(effect)
        if (job_state := self.job_state) and job_state is not earlier:
            logger.info("job state %d of run %s: %s", job_state.number, job_state.run, _describe(job_state))
            if self._on_job_state:
                self._on_job_state(job_state)
        if self._peer.done:
            self._due.set()
        elif self._peer.wake_at < self._alarm_at:
            if self._alarm:
                self._alarm.cancel()
            self._alarm_at = self._peer.wake_at
            self._alarm = asyncio.get_running_loop().call_later(self._alarm_at - _now(), self._due.set)

    def _settle_keys(self, job_state: JobState, earlier: JobState | None) -> None:
        credentials = self._config.credentials
        if credentials.are_found and (not earlier or earlier.membership != job_state.membership):
            credentials.follow_run(job_state.membership.shares_home, job_state.secret)
            self._links.drop_weaker()

    def _apply(self, effect: e.Effect) -> None:
        endpoint = self._endpoint
        match effect:
            case e.Send():
                self._links.send(effect)
            case e.Dial():
                self._links.dial(effect)
            case e.Close(link):
                self._links.close(link)
            case e.AskDirectory(claim):
                assert endpoint
                tagged = replace(claim, tags=self._config.credentials.tags)
                endpoint.ask(tagged, lambda answer: self._step(e.Answered(answer)))
            case e.Withdraw():
                assert endpoint
                endpoint.withdraw()
            case e.AskEtcd(txn):
                self._spawn(self._ask_etcd(txn))
            case e.Say(reason):
                self._say(reason)
            case e.StacksCollected(request, groups):
                self._stack_requests.pop(request).put_nowait(groups)
            case _:
                if isinstance(effect, e.Start) and endpoint and self._config.node_rank is not None:
                    endpoint.store = Endpoint(effect.assignment.store_address, effect.assignment.store.port)
                self.orders.put_nowait(effect)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._group.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _warn(self, reason: Reason) -> None:
        """Says a warning that strangers can cause: each only once, and only so many."""
        if reason not in self._warnings and len(self._warnings) < MAX_WARNINGS:
            self._warnings.append(reason)
            self._say(reason)


def _describe(job_state: JobState) -> str:
    if job_state.outcome:
        return f"end with status {job_state.outcome.status}"
    if job_state.store:
        return f"generation {job_state.generation}"
    return f"pause ({job_state.reason or 'start'})"
