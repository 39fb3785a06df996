"""Turns what an agent learns into its job's event log."""

import asyncio
import os
import re
import socket
import time
from collections.abc import Callable

from reconvene.agent.agent import Agent, AgentListener
from reconvene.config.node import NodeConfig
from reconvene.constants import HEARTBEAT
from reconvene.diagnosis import advice, events
from reconvene.diagnosis.event_log import EventLog
from reconvene.diagnosis.timeline import Timeline, build_timeline
from reconvene.ipc.worker_protocol import Rollback, SaveStatus
from reconvene.membership.model import Failure, FailureKind, Outcome
from reconvene.membership.state import JobState
from reconvene.reasons import Code, Reason
from reconvene.text import encodable

ALIVE_EVERY = 30.0
CLOSE_DEADLINE = 2.0
# In a larger job, only a coordinator writes to the user's home, which all nodes may share.
MAX_NODES_THAT_ALL_WRITE = 16


class EventRecorder(AgentListener):
    """Keeps the event log of one agent's job."""

    def __init__(self, config: NodeConfig, agent: Agent, say: Callable[[str], None]) -> None:
        self._config = config
        self._agent = agent
        self._folder = agent.log_folder
        self._began = time.monotonic()
        job, script = encodable(config.rendezvous.policy.job_id), encodable(config.command.target)
        header = events.Log(0.0, events.VERSION, job, script, socket.gethostname(), os.getpid(), time.time())
        self._log = EventLog(header, say)
        self._job_state: JobState | None = None
        self._started: float | None = None
        """When the generation that runs began."""
        self._last_beat: float | None = None
        self._saved: tuple[str, int] | None = None

    @property
    def timeline(self) -> Timeline:
        """Returns the job's timeline up to now."""
        return build_timeline(self._log.header, self._log.events, self._at())

    async def run(self, _: Agent) -> None:
        """Records the workers' progress, and now and then that the agent is alive."""
        alive_at = time.monotonic()
        while True:
            await asyncio.sleep(HEARTBEAT)
            self._open_if_ours()
            self._read_heartbeats()
            if time.monotonic() > alive_at + ALIVE_EVERY:
                alive_at = time.monotonic()
                self._log.add(events.Alive(self._at()))

    async def close(self, outcome: Outcome) -> None:
        """Records the job's end, and waits a little for the log to be written."""
        self._end(outcome)
        await asyncio.to_thread(self._log.close, CLOSE_DEADLINE)

    def on_job_state(self, job_state: JobState) -> None:
        """Records a pause, a generation or the end."""
        earlier, self._job_state = self._job_state, job_state
        self._open_if_ours()
        if earlier and earlier.run != job_state.run:
            earlier = None
        generation = job_state.generation
        is_same_pause = earlier and earlier.pause == job_state.pause
        is_same_generation = earlier and earlier.store and earlier.generation == generation
        if job_state.outcome:
            self._end(job_state.outcome)
        elif not job_state.store and generation and not is_same_pause:
            cause = None if earlier and earlier.cause == job_state.cause else job_state.cause
            reason = str(job_state.reason or "the members have changed")
            self._log.add(events.Pause(self._at(), reason, _cause(cause), self._end_generation(cause)))
        elif job_state.store and not is_same_generation:
            self._started, self._last_beat = time.monotonic(), None
            restarts, nodes = job_state.restarts, node_ranks(job_state)
            self._log.add(events.Generation(self._at(), generation, restarts, job_state.recovering, nodes))

    def on_say(self, reason: Reason) -> None:
        """Records a line from the console."""
        text = str(reason)
        if reason.code is Code.STRAGGLER:
            self._log.add(events.Straggler(self._at(), text))
        elif reason.has(Code.STALLED):
            stall, stacks = reason.parts[0], encodable(reason.facts["stacks"]).lstrip("\n")
            self._log.add(
                events.Stall(self._at(), encodable(str(stall)), float(stall.facts["seconds"]), stacks)
            )
        elif reason.code is Code.GOES_ON:
            self._log.add(events.StallEnded(self._at()))
        else:
            self._log.add(events.Note(self._at(), encodable(text)))

    def on_checkpoint_news(self, news: SaveStatus | Rollback) -> None:
        """Records a save, a failed one, or a step back."""
        if isinstance(news, Rollback):
            self._log.add(events.RolledBack(self._at(), news.reached, news.commit, news.reason))
        elif news.error:
            self._log.add(events.SaveFailed(self._at(), encodable(news.error)))
        elif news.commit is not None and (news.folder, news.commit) != self._saved:
            self._saved = (news.folder, news.commit)
            self._log.add(events.Saved(self._at(), news.commit, encodable(news.folder)))

    def _end(self, outcome: Outcome) -> None:
        self._open_if_ours()
        if not any(isinstance(event, events.End) for event in self._log.events):
            idle = self._end_generation(outcome.cause)
            idle = idle if outcome.cause else 0.0
            reason = encodable(str(outcome.reason))
            self._log.add(events.End(self._at(), outcome.status, reason, _cause(outcome.cause), idle))

    def _end_generation(self, cause: Failure | None) -> float:
        """Returns for how long the generation that ends had made no progress."""
        self._read_heartbeats()
        last_beat, self._started, self._last_beat = self._last_beat, None, None
        if last_beat is not None:
            return round(time.monotonic() - last_beat, 3)
        return (self._config.spec.hang_timeout or 0.0) if cause and cause.kind is FailureKind.HANG else 0.0

    def _read_heartbeats(self) -> None:
        started, now = self._started, time.monotonic()
        if started is None:
            return
        counts = (worker.status_file.heartbeats for worker in self._agent.worker_group.workers.values())
        if beats := [at for count in counts for at in (count.first, count.last) if started < at <= now]:
            if self._last_beat is None:
                self._log.add(events.Working(self._at(min(beats))))
            self._last_beat = max(*beats, self._last_beat or 0.0)

    def _open_if_ours(self) -> None:
        """Begins to write the log to a file, if this node is one of those that keep one."""
        config, header = self._config, self._log.header
        if self._log.path or not self._folder.path:
            return
        is_small = config.rendezvous.policy.max_nodes <= MAX_NODES_THAT_ALL_WRITE
        if config.spec.log_dir or is_small or self._agent.session.coordinates:
            when = time.strftime("%Y%m%d-%H%M%S", time.localtime(header.began))
            name = f"{when}-{header.job[:64]}-{header.host}-{header.pid}"
            name = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)
            self._log.write_to(config.spec.log_dir and self._folder.path, f"{name}.jsonl")

    def _at(self, moment: float | None = None) -> float:
        return round((moment or time.monotonic()) - self._began, 3)


def node_ranks(job_state: JobState) -> tuple[events.NodeRanks, ...]:
    """Returns the job's nodes with their ranks, in the order of those."""
    found, first_rank = [], 0
    for node in (entry.node for entry in job_state.unpack_membership().by_rank()):
        workers = job_state.workers_of(node)
        found.append(events.NodeRanks(node.host, node.pid, first_rank, workers))
        first_rank += workers
    return tuple(found)


def _cause(failure: Failure | None) -> events.Cause | None:
    if failure is None:
        return None
    return events.Cause(
        failure.kind,
        failure.rank if failure.rank >= 0 else None,
        failure.host,
        failure.exit_code,
        failure.last_words,
        failure.others,
        advice.for_failure(failure),
    )
