"""Answers those who ask about the job: `reconvene status`, a browser and Prometheus."""

import asyncio
import contextlib
import secrets
import socket
import time
from collections.abc import Callable
from http import HTTPStatus

import msgspec
from msgspec.structs import replace

from reconvene import log
from reconvene._compat.linux import IS_LINUX
from reconvene.agent import event_recorder, stacks
from reconvene.agent.agent import Agent
from reconvene.config.node import NodeConfig
from reconvene.diagnosis.snapshot import CheckpointStatus, JobStatus, LastFailure, Spare, metrics
from reconvene.membership import stack_groups
from reconvene.net import addresses, http
from reconvene.net.addresses import Endpoint
from reconvene.net.channel import Channel
from reconvene.net.connections import dial
from reconvene.net.errors import NetworkError
from reconvene.rendezvous import queries
from reconvene.rendezvous.queries import Query
from reconvene.text import encodable

MAX_GROUPS = 64


class StatusServer:
    def __init__(
        self,
        config: NodeConfig,
        agent: Agent,
        journal: event_recorder.EventRecorder,
        dashboard: socket.socket | None,
        say: Callable[[str], None],
    ) -> None:
        self._config = config
        self._agent = agent
        self._journal = journal
        self._dashboard = dashboard
        self._say = say
        agent.session.answer_with(self._answer)

    async def serve(self, _: Agent) -> None:
        async with asyncio.TaskGroup() as tasks:
            if self._dashboard:
                host, port = self._dashboard.getsockname()[:2]
                is_everywhere = host in ("0.0.0.0", "::")
                where = Endpoint(socket.gethostname() if is_everywhere else host, port)
                self._say(f"dashboard on {socket.gethostname()}: http://{where}/")
                tasks.create_task(http.serve(self._dashboard, self._respond))
            if IS_LINUX:
                await self._serve_locally(tasks)

    async def _serve_locally(self, tasks: asyncio.TaskGroup) -> None:
        loop = asyncio.get_running_loop()
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(queries.local_name(secrets.token_hex(8)))
            listener.listen()
            listener.setblocking(False)
            while True:
                try:
                    caller, _ = await loop.sock_accept(listener)
                except OSError as error:  # No descriptor is free, which must not end the job.
                    log.swallowed(error)
                    await asyncio.sleep(queries.ANSWER_DEADLINE)
                    continue
                tasks.create_task(self._attend(caller)) if queries.is_own_user(caller) else caller.close()

    async def _attend(self, caller: socket.socket) -> None:
        _, channel = await asyncio.get_running_loop().create_unix_connection(Channel, sock=caller)
        with contextlib.closing(channel), log.suppress(NetworkError, TimeoutError):
            async with asyncio.timeout(queries.ANSWER_DEADLINE):
                query: Query = await channel.receive(Query)
            channel.send(await self._from_the_coordinator(query) or await self._snapshot(query))

    async def _answer(self, channel: Channel, query: Query) -> None:
        with log.suppress(NetworkError):
            channel.send(await self._snapshot(query))

    async def _from_the_coordinator(self, query: Query) -> JobStatus | None:
        """It alone knows the spares, and can ask all nodes for stacks."""
        meeting = self._config.rendezvous
        with log.suppress(NetworkError):
            if place := self._agent.session.coordinator:
                channel = await dial([place.host], place.port, meeting.job_key, meeting.credentials)
                return await queries.ask(channel, query, JobStatus, query.deadline)
        return None

    async def _snapshot(self, query: Query) -> JobStatus:
        if not query.stacks:
            return self._at_a_glance()
        groups = await self._agent.session.stack_groups()
        if groups is None:
            groups = list(await stacks.sight(list(self._agent.worker_group.workers.values())))
        odd = stack_groups.odd_one_out(groups)
        shown = stack_groups.at_most(MAX_GROUPS, groups)
        return replace(self._at_a_glance(), stacks=shown, odd_ranks=odd.ranks if odd else ())

    def _at_a_glance(self) -> JobStatus:
        session, story = self._agent.session, self._journal.story
        job_state, header = session.job_state, story.header
        policy = job_state.policy if job_state else self._config.rendezvous.policy
        state = (
            "forming"
            if not (job_state and job_state.generation)
            else "recovering"
            if job_state.recovering
            else "paused"
        )
        failures = (each for each in reversed(story.incidents) if each.cause)
        last = next(failures, None)
        return JobStatus(
            job=header.job,
            script=header.script,
            host=header.host,
            pid=header.pid,
            state="ending" if story.end else "running" if job_state and job_state.store else state,
            seconds=story.now,
            nnodes=policy.nnodes,
            generation=job_state.generation if job_state else 0,
            restarts=job_state.restarts if job_state else 0,
            max_restarts=policy.max_restarts,
            members=event_recorder.members(job_state) if job_state else (),
            spares=tuple(Spare(node.host, node.pid) for node in session.spares),
            waiting_for=session.waiting_for,
            straggler=session.straggler,
            last_failure=LastFailure(last.reasons[0], round(story.now - last.at, 3)) if last else None,
            seconds_lost=round(story.lost, 3),
            goodput=story.goodput,
            checkpoints=self._checkpoints(),
        )

    def _checkpoints(self) -> CheckpointStatus | None:
        if (saves := self._agent.worker_group.history.saves) is None:
            return None
        age = None if saves.commit is None else round(max(0.0, time.time() - saves.at), 3)
        return CheckpointStatus(encodable(saves.folder), saves.commit, age, encodable(saves.error))

    def _respond(self, request: http.Request) -> http.Response:
        from reconvene.diagnosis.page import page  # Slow to load, and seldom needed.

        if not self._is_meant_for_us(request.host):
            return http.Response(b"call it localhost\n", "text/plain", HTTPStatus.MISDIRECTED_REQUEST)
        match request.path:
            case "/":
                return http.Response(page(self._journal.story), "text/html; charset=utf-8")
            case "/story.json":
                return http.Response(msgspec.json.encode(self._journal.story))
            case "/metrics":
                return http.Response(metrics(self._at_a_glance()), "text/plain; version=0.0.4; charset=utf-8")
        return http.Response(b"try / or /metrics\n", "text/plain", HTTPStatus.NOT_FOUND)

    def _is_meant_for_us(self, host: str) -> bool:
        """A web site can point a name of its own at loopback, and then read what a browser gets there."""
        assert self._dashboard
        if not addresses.is_loopback(self._dashboard.getsockname()[0]):
            return True
        with log.suppress(ValueError):
            return addresses.is_loopback(addresses.parse_endpoint(host, 0).host)
        return False
