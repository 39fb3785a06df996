"""Turns what an agent learns into its job's event log."""

import asyncio
import os
import re
import socket
import time
from collections.abc import Callable

from reconvene.agent.agent import Agent
from reconvene.agent.logs import LogFolder
from reconvene.config.node import NodeConfig
from reconvene.constants import HEARTBEAT
from reconvene.diagnosis import advice, events, timeline
from reconvene.diagnosis.event_log import EventLog
from reconvene.ipc.worker_protocol import Rollback, SaveStatus
from reconvene.membership.model import Failure, FailureKind, Outcome
from reconvene.membership.state import JobState
from reconvene.reasons import Reason
from reconvene.text import encodable

ALIVE_EVERY = 30.0
CLOSE_DEADLINE = 2.0
# In a larger job, only a coordinator writes to the user's home, which all nodes may share.
MAX_NODES_THAT_ALL_WRITE = 16


class EventRecorder:
    def __init__(
        self, config: NodeConfig, agent: Agent, folder: LogFolder, say: Callable[[str], None]
    ) -> None:
        self._config = config
        self._agent = agent
        self._folder = folder
        self._began = time.monotonic()
        job, script = encodable(config.rendezvous.policy.job_id), encodable(config.command.target)
        header = events.Log(0.0, events.VERSION, job, script, socket.gethostname(), os.getpid(), time.time())
        self._log = EventLog(header, say)
        self._job_state: JobState | None = None
        self._started: float | None = None
        """When the generation that runs began."""
        self._last_beat: float | None = None
        agent.session.on_job_state = self._learn
        self._saved: tuple[str, int] | None = None
        agent.on_say = self._note
        agent.worker_group.history.on_news = self._record

    @property
    def story(self) -> timeline.Timeline:
        return timeline.build(self._log.header, self._log.events, self._at())

    async def keep(self, _: Agent) -> None:
        alive_at = time.monotonic()
        while True:
            await asyncio.sleep(HEARTBEAT)
            self._open_if_ours()
            self._take_pulse()
            if time.monotonic() > alive_at + ALIVE_EVERY:
                alive_at = time.monotonic()
                self._log.add(events.Alive(self._at()))

    async def close(self, outcome: Outcome) -> None:
        self._end(outcome)
        await asyncio.to_thread(self._log.close, CLOSE_DEADLINE)

    def _learn(self, job_state: JobState) -> None:
        earlier, self._job_state = self._job_state, job_state
        self._open_if_ours()
        if earlier and earlier.run != job_state.run:
            earlier = None
        if job_state.outcome:
            self._end(job_state.outcome)
        elif (
            not job_state.store
            and job_state.generation
            and not (earlier and earlier.pause == job_state.pause)
        ):
            is_new = not (earlier and earlier.cause == job_state.cause)
            cause = job_state.cause if is_new else None
            reason = job_state.reason or "the members have changed"
            self._log.add(events.Pause(self._at(), reason, _cause(cause), self._stop(cause)))
        elif job_state.store and not (
            earlier and earlier.store and earlier.generation == job_state.generation
        ):
            self._started, self._last_beat = time.monotonic(), None
            nodes = members(job_state)
            self._log.add(
                events.Generation(
                    self._at(), job_state.generation, job_state.restarts, job_state.recovering, nodes
                )
            )

    def _note(self, reason: Reason) -> None:
        text = str(reason)
        if text == self._agent.session.straggler:
            self._log.add(events.Straggler(self._at(), text))
        else:
            self._log.add(events.Note(self._at(), encodable(text)))

    def _record(self, news: SaveStatus | Rollback) -> None:
        if isinstance(news, Rollback):
            self._log.add(events.Rollback(self._at(), news.reached, news.commit, news.reason))
        elif news.error:
            self._log.add(events.SaveFailed(self._at(), encodable(news.error)))
        elif news.commit is not None and (news.folder, news.commit) != self._saved:
            self._saved = (news.folder, news.commit)
            self._log.add(events.Saved(self._at(), news.commit, encodable(news.folder)))

    def _end(self, outcome: Outcome) -> None:
        self._open_if_ours()
        if not any(isinstance(event, events.End) for event in self._log.events):
            idle = self._stop(outcome.cause) * bool(outcome.cause)
            reason = encodable(str(outcome.reason))
            self._log.add(events.End(self._at(), outcome.status, reason, _cause(outcome.cause), idle))

    def _stop(self, cause: Failure | None) -> float:
        """For how long the generation that ends had made no progress."""
        self._take_pulse()
        last_beat, self._started, self._last_beat = self._last_beat, None, None
        if last_beat is not None:
            return round(time.monotonic() - last_beat, 3)
        return (self._config.spec.hang_timeout or 0.0) if cause and cause.kind is FailureKind.HANG else 0.0

    def _take_pulse(self) -> None:
        started, now = self._started, time.monotonic()
        if started is None:
            return
        pulses = (worker.status_file.pulse for worker in self._agent.worker_group.workers.values())
        if beats := [at for pulse in pulses for at in (pulse.first, pulse.last) if started < at <= now]:
            if self._last_beat is None:
                self._log.add(events.Working(self._at(min(beats))))
            self._last_beat = max(*beats, self._last_beat or 0.0)

    def _open_if_ours(self) -> None:
        config, header = self._config, self._log.header
        if self._log.path or not self._folder.path:
            return
        is_small = config.rendezvous.policy.max_nodes <= MAX_NODES_THAT_ALL_WRITE
        if config.spec.log_dir or is_small or self._agent.session.coordinates:
            when = time.strftime("%Y%m%d-%H%M%S", time.localtime(header.began))
            name = re.sub(
                r"[^\w.-]", "_", f"{when}-{header.job[:64]}-{header.host}-{header.pid}", flags=re.ASCII
            )
            self._log.keep_in(config.spec.log_dir and self._folder.path, f"{name}.jsonl")

    def _at(self, moment: float | None = None) -> float:
        return round((moment or time.monotonic()) - self._began, 3)


def members(job_state: JobState) -> tuple[events.NodeRanks, ...]:
    found, first_rank = [], 0
    for node in (entry.node for entry in job_state.unpack_roster().by_rank()):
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
