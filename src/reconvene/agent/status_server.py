"""Answers those who ask about the job: `reconvene status`, a browser and Prometheus."""

import asyncio
import contextlib
import os
import secrets
import socket
import stat
import time
import urllib.parse
from collections.abc import Callable
from http import HTTPStatus

import msgspec
from msgspec.structs import replace

from reconvene import log
from reconvene._compat.linux import IS_LINUX
from reconvene.agent import event_recorder, stacks
from reconvene.agent.agent import Agent
from reconvene.config.node import NodeConfig
from reconvene.console import STDERR
from reconvene.diagnosis.snapshot import CheckpointStatus, JobStatus, LastFailure, Spare, metrics
from reconvene.membership import stack_groups
from reconvene.membership.state import JobState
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
    """Serves the job's status on a Unix socket, to other agents, and on the dashboard's port."""

    def __init__(
        self,
        config: NodeConfig,
        agent: Agent,
        recorder: event_recorder.EventRecorder,
        dashboard: socket.socket | None,
        say: Callable[[str], None],
    ) -> None:
        self._config = config
        self._agent = agent
        self._recorder = recorder
        self._dashboard = dashboard
        self._say = say
        self._secret = secrets.token_hex(24)
        agent.session.answer_with(self._serve_agent)

    async def serve(self, _: Agent) -> None:
        """Answers for as long as the agent runs."""
        async with asyncio.TaskGroup() as tasks:
            if self._dashboard:
                shown = self._address
                if not _is_private(STDERR):
                    shown = f"{shown.partition('?')[0]} (`reconvene status` there gives it with its secret)"
                self._say(f"dashboard on {socket.gethostname()}: {shown}")
                tasks.create_task(http.serve(self._dashboard, self._respond))
            if IS_LINUX:
                await self._serve_locally(tasks)

    @property
    def _address(self) -> str:
        """Returns the dashboard's address with its secret, if this agent serves one."""
        if not self._dashboard:
            return ""
        host, port = self._dashboard.getsockname()[:2]
        where = Endpoint(socket.gethostname() if host in ("0.0.0.0", "::") else host, port)
        return f"http://{where}/?token={self._secret}"

    async def _serve_locally(self, tasks: asyncio.TaskGroup) -> None:
        loop = asyncio.get_running_loop()
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(queries.local_name(secrets.token_hex(8)))
            listener.listen()
            listener.setblocking(False)
            while True:
                try:
                    client, _ = await loop.sock_accept(listener)
                except OSError as error:  # No descriptor is free, which must not end the job.
                    log.swallowed(error)
                    await asyncio.sleep(queries.ANSWER_DEADLINE)
                    continue
                if queries.is_own_user(client):
                    tasks.create_task(self._serve_client(client))
                else:
                    client.close()

    async def _serve_client(self, client: socket.socket) -> None:
        _, channel = await asyncio.get_running_loop().create_unix_connection(Channel, sock=client)
        with contextlib.closing(channel), log.suppress(NetworkError, TimeoutError):
            async with asyncio.timeout(queries.ANSWER_DEADLINE):
                query: Query = await channel.receive(Query)
            status = await self._from_the_coordinator(query) or await self._answer_to(query)
            endpoint = self._config.rendezvous.meeting_place  # Another node may call it by another name.
            channel.send(replace(status, endpoint=endpoint, dashboard=self._address or status.dashboard))

    async def _serve_agent(self, channel: Channel, query: Query) -> None:
        with log.suppress(NetworkError):
            channel.send(await self._answer_to(query))

    async def _from_the_coordinator(self, query: Query) -> JobStatus | None:
        """Asks the coordinator, which alone knows the spares and can ask all nodes for stacks."""
        rendezvous = self._config.rendezvous
        with log.suppress(NetworkError):
            if place := self._agent.session.coordinator:
                channel = await dial([place.host], place.port, rendezvous.job_name, rendezvous.credentials)
                return await queries.ask(channel, query, JobStatus, query.deadline)
        return None

    async def _answer_to(self, query: Query) -> JobStatus:
        if not query.stacks:
            return self._status()
        groups = await self._agent.session.stack_groups()
        if groups is None:
            groups = list(await stacks.grouped(list(self._agent.worker_group.workers.values())))
        odd = stack_groups.odd_one_out(groups)
        shown = stack_groups.at_most(MAX_GROUPS, groups)
        return replace(self._status(), stacks=shown, odd_ranks=odd.ranks if odd else ())

    def _status(self) -> JobStatus:
        session, timeline = self._agent.session, self._recorder.timeline
        job_state, header = session.job_state, timeline.header
        policy = job_state.policy if job_state else self._config.rendezvous.policy
        failures = (each for each in reversed(timeline.incidents) if each.cause)
        last = next(failures, None)
        return JobStatus(
            job=header.job,
            script=header.script,
            host=header.host,
            pid=header.pid,
            state="ending" if timeline.end else "stalled" if timeline.stall else _state_of(job_state),
            stall=timeline.stall,
            seconds=timeline.now,
            nnodes=policy.nnodes,
            generation=job_state.generation if job_state else 0,
            restarts=job_state.restarts if job_state else 0,
            max_restarts=policy.max_restarts,
            members=event_recorder.node_ranks(job_state) if job_state else (),
            spares=tuple(Spare(node.host, node.pid) for node in session.spares),
            waiting_for=session.waiting_for,
            straggler=session.straggler,
            last_failure=LastFailure(last.reasons[0], round(timeline.now - last.at, 3)) if last else None,
            seconds_lost=round(timeline.lost, 3),
            goodput=timeline.goodput,
            checkpoints=self._checkpoints(),
            endpoint=self._config.rendezvous.meeting_place,
            dashboard=self._address,
        )

    def _checkpoints(self) -> CheckpointStatus | None:
        if (saves := self._agent.history.saves) is None:
            return None
        age = None if saves.commit is None else round(max(0.0, time.time() - saves.at), 3)
        return CheckpointStatus(encodable(saves.folder), saves.commit, age, encodable(saves.error))

    def _respond(self, request: http.Request) -> http.Response:
        from reconvene.diagnosis.page import page  # Slow to load, and seldom needed.

        if not self._is_meant_for_us(request.host):
            return http.Response(b"call it localhost\n", "text/plain", HTTPStatus.MISDIRECTED_REQUEST)
        if request.path != "/metrics" and not self._has_secret(request.query):
            text = b"this needs the address with its secret, which `reconvene status` shows on this host\n"
            return http.Response(text, "text/plain", HTTPStatus.FORBIDDEN)
        match request.path:
            case "/":
                return http.Response(page(self._recorder.timeline), "text/html; charset=utf-8")
            case "/timeline.json":
                return http.Response(msgspec.json.encode(self._recorder.timeline))
            case "/metrics":
                return http.Response(metrics(self._status()), "text/plain; version=0.0.4; charset=utf-8")
        return http.Response(b"try / or /metrics\n", "text/plain", HTTPStatus.NOT_FOUND)

    def _has_secret(self, query: str) -> bool:
        given = dict(urllib.parse.parse_qsl(query)).get("token", "")
        return given.isascii() and secrets.compare_digest(given, self._secret)

    def _is_meant_for_us(self, host: str) -> bool:
        """Tells whether to answer, as a web site can point its own name at loopback and read the answer."""
        assert self._dashboard
        if not addresses.is_loopback(self._dashboard.getsockname()[0]):
            return True
        with log.suppress(ValueError):
            return addresses.is_loopback(addresses.parse_endpoint(host, 0).host)
        return False


def _is_private(descriptor: int) -> bool:
    """Tells whether only this user sees what is written there. A pipe may end in a scheduler's public log."""
    with log.suppress(OSError):
        status = os.fstat(descriptor)
        is_own_file = stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid()
        return os.isatty(descriptor) or (is_own_file and not status.st_mode & (stat.S_IRGRP | stat.S_IROTH))
    return False


def _state_of(job_state: JobState | None) -> str:
    if not (job_state and job_state.generation):
        return "forming"
    if job_state.store:
        return "running"
    return "recovering" if job_state.recovering else "paused"
