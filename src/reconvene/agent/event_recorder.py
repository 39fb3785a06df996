"""Turns what an agent learns into its job's event log."""

import asyncio
import os
import re
import socket
import time
from collections.abc import Callable

from msgspec.structs import replace

from reconvene.agent import missed_events
from reconvene.agent.agent import Agent, AgentListener
from reconvene.agent.environment import job_id
from reconvene.agent.progress_sampler import ProgressSampler
from reconvene.config.node import NodeConfig
from reconvene.constants import HEARTBEAT
from reconvene.diagnosis import advice, events, member_changes
from reconvene.diagnosis.account import Account
from reconvene.diagnosis.event_log import EventLog
from reconvene.diagnosis.events import shifted
from reconvene.diagnosis.overview import CheckpointStatus, LiveFacts
from reconvene.ipc.worker_protocol import Rollback, SaveStatus
from reconvene.membership.model import Failure, FailureKind, Outcome
from reconvene.membership.policy.waiting import QUIET
from reconvene.membership.state import JobState
from reconvene.reasons import Code, Reason
from reconvene.text import encodable

# Progress is logged after this share of the run time, so a log that breaks off lacks no more than that.
ALIVE_SHARE, ALIVE_SOONEST, ALIVE_LATEST = 0.01, 1.0, 30.0
NOTABLE_SAVE = 0.25  # A save that has taken so long is logged at once, which gives it its place in time.
# While a node is silent, the job has stalled after so many of its usual steps without progress.
STEPS_WITHOUT_NODE = 3
CLOSE_DEADLINE = 2.0
# In a larger job, only a coordinator writes to the user's home, which all nodes may share.
MAX_NODES_THAT_ALL_WRITE = 16

_OWN_WAITS = (Code.SPARE, Code.COOL_DOWN)
_WAITS_AT_WORK = (
    Code.OWN_PREPARATION,
    Code.PREPARATION,
    Code.STOPPING_WORKERS,
    Code.BUSY_RANKS,
    Code.NEW_WORKERS,
)
_RUN_GIVEN_UP = (Code.OTHER_NODES_ENDED, Code.OTHER_RUN, Code.OTHER_RUN_IN_ETCD, Code.TOO_FEW_MEMBERS)


class EventRecorder(AgentListener):
    """Keeps the event log of one agent's job."""

    def __init__(self, config: NodeConfig, agent: Agent, say: Callable[[str], None]) -> None:
        self._config = config
        self._agent = agent
        policy, script = config.rendezvous.policy, encodable(config.command.target)
        job, host = encodable(policy.job_id), socket.gethostname()
        header = events.Log(0.0, events.VERSION, job, script, host, os.getpid(), time.time())
        self.log = EventLog(replace(header, id=policy.lasting_name and job_id(policy, "")), say)
        self._job_state: JobState | None = None
        self._sampler: ProgressSampler | None = None
        self._alive_at = 0.0
        self._silence: Reason | None = None  # The wait for silent nodes, in a generation.
        self._has_missed = asyncio.Event()

    def at_present(self) -> tuple[Account, LiveFacts]:
        """Returns the account up to now, and what else is known of the job."""
        self._look()
        session, history, sampler = self._agent.session, self._agent.history, self._sampler
        job_state, progress, checkpoints = session.job_state, sampler and sampler.latest, None
        if saves := history.saves:
            age = None if saves.commit is None else round(max(0.0, time.time() - saves.at), 3)
            checkpoints = CheckpointStatus(encodable(saves.folder), saves.commit, age, encodable(saves.error))
        has_restart_left = not job_state or job_state.restarts < job_state.policy.max_restarts
        is_in_memory = history.holds_commits or bool(progress and progress.is_in_memory)
        if job_state and job_state.policy.fails_without_survivor:  # The survivors hold Horovod's state.
            is_in_memory = True
            has_restart_left &= sum(each.workers for each in node_ranks(job_state)) > 1
        account = self.log.account.until(self.log.at(), sampler.alive() if sampler else None)
        return account, LiveFacts(has_restart_left, is_in_memory, session.straggler, checkpoints)

    async def run(self, _: Agent) -> None:
        """Records the job's progress and its waits, for as long as the agent runs."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._catch_up())
            while True:
                await asyncio.sleep(HEARTBEAT)
                self._open_if_ours()
                self._look()
                if self._is_alive_due():
                    self._add_alive(awaits_second_sign=True)

    async def close(self, outcome: Outcome) -> None:
        """Records this node's end, and waits a little for the log to be written."""
        self._end(outcome)
        await asyncio.to_thread(self.log.close, CLOSE_DEADLINE)

    def on_job_state(self, job_state: JobState) -> None:
        """Records a pause, a generation or the end."""
        earlier, self._job_state = self._job_state, job_state
        if not earlier or earlier.run != job_state.run:
            self._enter_run(job_state, is_first=not earlier)
            earlier = None
        self._open_if_ours()
        generation, is_same_pause = job_state.generation, earlier and earlier.pause == job_state.pause
        if job_state.outcome:
            self._end(job_state.outcome)
        elif not job_state.store and generation and not is_same_pause:
            cause = None if earlier and earlier.cause == job_state.cause else job_state.cause
            self._pause(job_state.reason, cause)
            if not (earlier and earlier.generation == generation):
                self._has_missed.set()
        elif job_state.store and not (earlier and earlier.store and earlier.generation == generation):
            self._begin_generation(job_state, is_late=not is_same_pause)

    def on_say(self, reason: Reason) -> None:
        """Records a line from the console."""
        text = encodable(str(reason))
        if reason.code is Code.STRAGGLER:
            self.log.add(events.Straggler(self.log.at(), text))
        elif stall := reason.find(Code.STALLED):
            stacks = encodable(reason.facts["stacks"]).lstrip("\n")
            self._stall(stall, float(stall.facts["seconds"]), stacks)
        elif reason.code is Code.GOES_ON:
            self._add_progress()
            self.log.add(events.StallEnded(self.log.at()))
        else:
            self.log.add(events.Note(self.log.at(), text))
        if reason.code in _RUN_GIVEN_UP and self._job_state and self._job_state.generation:
            self._pause(reason, None)
        elif reason.code is Code.WAITING and not reason.has(*_OWN_WAITS):
            self._silence = reason if self._sampler and reason.has(Code.SILENT_NODES) else None
            if text != self.log.account.wait.text:
                self.log.add(events.Wait(self.log.at(), text, not reason.has(*_WAITS_AT_WORK)))
            self._look()

    def on_finish(self) -> None:
        """Records the last progress, while the workers are still there to tell it."""
        self._add_progress()

    def on_checkpoint_news(self, news: SaveStatus | Rollback) -> None:
        """Records a save, a failed one, or a step back."""
        account = self.log.account
        if isinstance(news, Rollback):
            self.log.add(events.RolledBack(self.log.at(), news.reached, news.commit, news.reason))
        elif news.error:
            self.log.add(events.SaveFailed(self.log.at(), encodable(news.error)))
        elif news.commit is not None:
            age = round(max(0.0, time.time() - news.at), 1)
            saved = events.Saved(self.log.at(), news.commit, encodable(news.folder), age)
            known = (account.saved.folder, account.saved.commit) if account.saved else None
            if known != (saved.folder, saved.commit) or account.save_error:
                self.log.add(saved)

    # Job states.

    def _enter_run(self, job_state: JobState, *, is_first: bool) -> None:
        """Names the log for its job, and has it begin when the job's first node did, as all the others do."""
        formed_in, earlier = job_state.bookkeeping.formed_in, 0.0
        if is_first and formed_in is None:
            self._has_missed.set()
        elif is_first and formed_in is not None and not job_state.generation:
            earlier = max(0.0, formed_in + self._agent.session.run_age - self.log.at())
        header = replace(self.log.header, id=job_id(job_state.policy, job_state.run))
        self.log.replace(header, shifted(member_changes.in_full(self.log.events), earlier), earlier=earlier)

    def _begin_generation(self, job_state: JobState, *, is_late: bool) -> None:
        self._add_progress()
        self._sampler, self._silence = ProgressSampler(self._agent, job_state.generation, self.log.at), None
        facts = (job_state.generation, job_state.restarts, job_state.recovering, node_ranks(job_state))
        self.log.add(events.Generation(self.log.at(), *facts, job_state.run, is_late))
        if is_late:
            self._has_missed.set()

    def _pause(self, reason: Reason | None, cause: Failure | None) -> None:
        idle = self._end_generation(reason, cause)
        text = encodable(str(reason or "the members have changed"))
        self.log.add(events.Pause(self.log.at(), text, _cause(cause), idle))

    def _end(self, outcome: Outcome) -> None:
        self._open_if_ours()
        if self.log.account.end:
            return
        session, idle = self._agent.session, self._end_generation(outcome.reason, outcome.cause)
        end = events.End(self.log.at(), outcome.status, encodable(str(outcome.reason)), _cause(outcome.cause))
        end = replace(end, idle=idle if outcome.cause else 0.0, advice=advice.for_outcome(outcome))
        if session.job_state and session.job_state.outcome:
            end = replace(end, job="ended")
        elif session.job_state and not (session.is_member and outcome.status):
            end = replace(end, job="goes_on")
        self.log.add(end)

    def _end_generation(self, reason: Reason | None, cause: Failure | None) -> float:
        """Returns for how long the generation that ends is known to have made no progress."""
        self._add_progress()
        sampler, self._sampler, self._silence = self._sampler, None, None
        if sampler and sampler.latest:
            return round(max(0.0, time.monotonic() - sampler.latest.last), 3)
        if silence := reason and reason.find(Code.NODE_SILENT):
            return float(silence.facts["seconds"])
        return (self._config.spec.hang_timeout or 0.0) if cause and cause.kind is FailureKind.HANG else 0.0

    async def _catch_up(self) -> None:
        while await self._has_missed.wait():
            await missed_events.catch_up(self._agent.session, self.log)
            self._has_missed.clear()
            if self._sampler and self.log.account.last_progress is not None:  # That log has counted the rest.
                self._sampler.look()
                self._sampler.logged = self._sampler.logged or self._sampler.latest

    # Progress and waits.

    def _look(self) -> None:
        """Records a generation's first progress, the end of a wait, and a stall for a silent node."""
        account, sampler = self.log.account, self._sampler
        if account.end:
            return
        if sampler:
            sampler.look()
            if (latest := sampler.latest) and account.is_start_of_work(latest.first_step):
                self.log.add(sampler.working())
                sampler.logged = None
            is_news = latest and latest.saved not in (None, account.saved and account.saved.commit)
            if is_news and latest and latest.saved and not self._agent.history.saves:
                self.log.add(
                    events.Saved(self.log.at(), latest.saved, account.saved.folder if account.saved else "")
                )
        waiting_for = self._agent.session.waiting_for
        if account.wait.text and not (waiting_for and not waiting_for.has(*_OWN_WAITS)):
            self.log.add(events.Wait(self.log.at()))
            if self._silence and account.stall and sampler and sampler.latest:  # Only progress ends it.
                self.log.add(
                    events.Stall(self.log.at(), "all nodes answer again; waiting for the next step", 0.0)
                )
            elif self._silence and account.stall:
                self.log.add(events.StallEnded(self.log.at()))
            self._silence = None
        if self._silence and sampler and not account.stall:
            idle = self._config.rendezvous.policy.heartbeat_timeout + QUIET
            if sampler.latest:
                idle = time.monotonic() - sampler.latest.last
            if idle > max(STEPS_WITHOUT_NODE * account.pace, QUIET):
                self._add_alive()
                self._add_stall(self._silence, idle, "")

    def _is_alive_due(self) -> bool:
        account, now, sampler = self.log.account, self.log.at(), self._sampler
        if account.end:
            return False
        if now - self._alive_at >= min(max(ALIVE_SHARE * now, ALIVE_SOONEST), ALIVE_LATEST):
            return True
        if not (sampler and sampler.latest and sampler.latest.beats > 1):
            return False
        alive, steps = sampler.alive(), account.steps
        has_caught_up = steps.behind and (alive.step or 0) >= (steps.step or 0) + steps.behind
        is_other_training = alive.step is not None and alive.training != steps.training
        is_turn = not sampler.logged or account.stall or has_caught_up or is_other_training
        is_saving = alive.saving_after >= NOTABLE_SAVE > account.saving_after
        return bool(is_saving or (alive.beats and (is_turn or account.saving_after >= NOTABLE_SAVE)))

    def _add_alive(self, *, awaits_second_sign: bool = False) -> None:
        """Records the progress. Only a generation's second sign tells when its first step began."""
        self._alive_at, sampler = self.log.at(), self._sampler
        if not (sampler and sampler.latest) or (awaits_second_sign and sampler.latest.beats == 1):
            self.log.add(events.Alive(self.log.at()))
        else:
            self.log.add(sampler.alive())
            sampler.logged = sampler.latest

    def _add_progress(self) -> None:
        """Records the progress up to now, before an event that ends it."""
        self._look()
        if self._sampler and self._sampler.latest and not self.log.account.end:
            self._add_alive()

    def _stall(self, reason: Reason, idle: float, stacks: str) -> None:
        self._add_progress()
        self._add_stall(reason, idle, stacks)

    def _add_stall(self, reason: Reason, idle: float, stacks: str) -> None:
        culprit = reason.find(Code.RANK_FAILED, Code.NODE)
        host, rank = (culprit.facts["host"], culprit.facts.get("rank")) if culprit else ("", None)
        stall = events.Stall(self.log.at(), encodable(str(reason)), round(idle, 3), stacks, host)
        self.log.add(replace(stall, rank=None if rank is None else int(rank)))

    def _open_if_ours(self) -> None:
        """Begins to write the log to a file, if this node is one of those that keep one."""
        config, header, folder = self._config, self.log.header, self._agent.log_folder.path
        # Horovod's jobs have no folder only because horovodrun leaves no files of the workers' output.
        if self.log.path or not (folder or config.spec.horovod_host is not None):
            return
        given = config.spec.log_dir and folder
        is_small = config.rendezvous.policy.max_nodes <= MAX_NODES_THAT_ALL_WRITE
        if given or is_small or self._agent.session.coordinates:
            when = time.strftime("%Y%m%d-%H%M%S", time.localtime(header.began))
            name = f"{when}-{header.job[:64]}-{header.host}-{header.pid}"
            name = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)
            self.log.write_to(given, f"{name}.jsonl")


def node_ranks(job_state: JobState) -> tuple[events.NodeRanks, ...]:
    """Returns the job's nodes with their ranks, in the order of those."""
    found, first_rank = [], 0
    for node in (entry.node for entry in job_state.membership.unpack().by_rank()):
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
