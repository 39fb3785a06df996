"""Reads how far a generation has come, and makes events of that."""

import time
from collections.abc import Callable

from msgspec.structs import replace

from reconvene.agent.agent import Agent
from reconvene.agent.worker import Worker
from reconvene.diagnosis import events
from reconvene.ipc.status_file import NO_STEP
from reconvene.membership.progress import RankProgress, of_job

# What other nodes tell is up to two heartbeats old, so it counts beside this node's own only if much later.
RELAY_LEAD = 2.0


class ProgressSampler:
    """Follows one generation by this node's workers, or by other nodes' if these give no sign."""

    def __init__(self, agent: Agent, generation: int, log_time: Callable[[float], float]) -> None:
        self._agent = agent
        self._generation = generation
        self._log_time = log_time
        self._started = time.monotonic()
        self._own: RankProgress | None = None
        self._least_step = 0  # The next rank that is followed may be behind the last one.
        self.latest: RankProgress | None = None
        self.logged: RankProgress | None = None
        """That of the last `Alive` event, from which the next one counts."""

    def look(self) -> None:
        """Brings `latest` up to date, and tells the other nodes."""
        session, workers = self._agent.session, self._agent.worker_group.workers.values()
        if (own := of_job(map(self._of_worker, workers), self._generation) or self._own) != self._own:
            assert own
            self._own = own
            session.report_progress(own)
        relayed = of_job([session.progress], self._generation)
        if own and relayed and relayed.last > own.last + RELAY_LEAD:
            own = replace(own, last=relayed.last)
        if own and relayed and own.step is None and relayed.step is not None:
            own = replace(relayed, last=max(own.last, relayed.last))
        if not (found := own or relayed):
            return
        if (earlier := self.latest) and earlier.rank != found.rank:
            self._least_step = earlier.step or 0
        if found.step is not None and found.step >= self._least_step:
            self._least_step = 0
        self.latest = replace(found, step=self._least_step) if self._least_step else found

    def working(self) -> events.Working:
        """Returns the event of the generation's first progress, once there is any."""
        assert self.latest
        first = self.latest
        return events.Working(self._log_time(first.first), first.first_step, first.training, not self._own)

    def alive(self) -> events.Alive:
        """Returns the event of the progress since `logged`."""
        now, latest, logged = time.monotonic(), self.latest, self.logged
        if not latest:
            return events.Alive(self._log_time(now))
        is_saving_for = 0.0 if latest.save_began is None else max(0.0, now - latest.save_began)
        return events.Alive(
            self._log_time(now),
            idle=round(max(0.0, now - latest.last), 3),
            step=latest.step,
            into_step=0.0 if latest.step is None else round(max(0.0, latest.last - latest.stepped), 3),
            training=latest.training,
            beats=max(0, latest.beats - (logged.beats if logged else 0)),
            saving=round(max(0.0, latest.saving - (logged.saving if logged else 0.0)), 4),
            saving_after=round(latest.saving_after + is_saving_for, 4),
        )

    def _of_worker(self, worker: Worker) -> RankProgress | None:
        work, history = worker.status_file.work, self._agent.history
        if worker.generation != self._generation or not work.beats or work.last <= self._started:
            return None
        return RankProgress(
            generation=self._generation,
            rank=worker.rank,
            beats=work.beats,
            first=max(work.first, self._started),
            last=work.last,
            stepped=max(work.stepped, self._started),
            first_step=None if work.first_step == NO_STEP else work.first_step,
            step=None if work.step == NO_STEP else work.step,
            training=work.training,
            saving=work.saving,
            saving_after=work.saving_after,
            save_began=work.save_began or None,
            is_in_memory=history.holds_commits,
            saved=history.saves.commit if history.saves else None,
        )
