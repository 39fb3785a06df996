"""Answers `reconvene status`, and the nodes that ask what the job has done before they came."""

import asyncio
import contextlib
import secrets
import socket

from msgspec.structs import asdict, replace

from reconvene import log
from reconvene._compat.linux import IS_LINUX
from reconvene.agent import event_recorder, missed_events, stacks
from reconvene.agent.agent import Agent
from reconvene.config.node import NodeConfig
from reconvene.diagnosis.events import NodeRanks
from reconvene.diagnosis.overview import overview
from reconvene.diagnosis.snapshot import JobStatus, Spare
from reconvene.membership import stack_groups
from reconvene.net.channel import Channel
from reconvene.net.errors import NetworkError
from reconvene.rendezvous import queries
from reconvene.rendezvous.queries import Query

MAX_GROUPS = 64


class StatusServer:
    """Serves the job's status on a Unix socket, and to other agents."""

    def __init__(self, config: NodeConfig, agent: Agent, recorder: event_recorder.EventRecorder) -> None:
        self._config = config
        self._agent = agent
        self._recorder = recorder
        self.dashboard = ""
        """The dashboard's address with its secret, if this agent serves one."""
        agent.session.answer_with(self._serve_agent)

    async def serve(self, _: Agent) -> None:
        """Answers for as long as the agent runs."""
        if IS_LINUX:
            async with asyncio.TaskGroup() as tasks:
                await self._serve_locally(tasks)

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
            # The coordinator alone knows the spares, and can ask all nodes for stacks.
            status = await self._agent.session.ask_coordinator(query, JobStatus) or await self._answer_to(
                query
            )
            endpoint = self._config.rendezvous.meeting_place  # Another node may call it by another name.
            channel.send(replace(status, endpoint=endpoint, dashboard=self.dashboard or status.dashboard))

    async def _serve_agent(self, channel: Channel, query: Query) -> None:
        with log.suppress(NetworkError):
            channel.send(
                missed_events.past_of(self._recorder.log) if query.events else await self._answer_to(query)
            )

    async def _answer_to(self, query: Query) -> JobStatus:
        if not query.stacks:
            return self.status()
        groups = await self._agent.session.stack_groups()
        if groups is None:
            groups = list(await stacks.grouped(list(self._agent.worker_group.workers.values())))
        odd = stack_groups.odd_one_out(groups)
        shown = stack_groups.at_most(MAX_GROUPS, groups)
        return replace(self.status(), stacks=shown, odd_ranks=odd.ranks if odd else ())

    def status(self) -> JobStatus:
        """Returns the job's status as this node knows it."""
        session, header = self._agent.session, self._recorder.log.header
        job_state = session.job_state
        policy = job_state.policy if job_state else self._config.rendezvous.policy
        return JobStatus(
            **asdict(overview(*self._recorder.at_present())),
            job=header.job,
            script=header.script,
            host=header.host,
            pid=header.pid,
            nnodes=policy.nnodes,
            generation=job_state.generation if job_state else 0,
            restarts=job_state.restarts if job_state else 0,
            max_restarts=policy.max_restarts,
            members=self._members(),
            spares=tuple(Spare(node.host, node.pid) for node in session.spares),
            waiting_for=str(session.waiting_for or ""),
            endpoint=self._config.rendezvous.meeting_place,
            dashboard=self.dashboard,
        )

    def _members(self) -> tuple[NodeRanks, ...]:
        """Returns the nodes with their ranks, which stay as they are when a node that is done leaves."""
        job_state, generation = self._agent.session.job_state, self._recorder.log.account.incidents.generation
        members = event_recorder.node_ranks(job_state) if job_state else ()
        if not (job_state and job_state.store and generation):
            return members
        present = {(each.host, each.pid) for each in members}
        return tuple(each for each in generation.nodes if (each.host, each.pid) in present)
