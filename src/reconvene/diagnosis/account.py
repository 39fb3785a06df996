"""The one account of a job's time, from which the status, the metrics and the page all draw.

It folds events into a ledger. The time since the last progress stays open, as only what follows tells
whether it was useful. docs/reference/diagnosis.md has the rules.
"""

import copy
from collections.abc import Iterable

from msgspec.structs import replace

from reconvene.diagnosis import events
from reconvene.diagnosis.events import AnyEvent, Cause, End, Generation, Pause, TimeKind
from reconvene.diagnosis.incidents import IncidentList, is_blamed
from reconvene.diagnosis.ledger import Ledger
from reconvene.diagnosis.steps import Steps
from reconvene.membership.model import FailureKind
from reconvene.text import as_shown

MAX_NOTES = 500
MAX_LONE_STEPS = 1000
RECENT_RECOVERIES = 9
ROUNDING = 0.01  # Two events' times for one moment may differ by so much.
# Before a failure of these kinds is found, the job has stood still.
_STANDSTILLS = (FailureKind.HANG, FailureKind.ABSENT, FailureKind.TIMEOUT, FailureKind.NODE_LOST)


class Account:
    """What a job's events add up to."""

    def __init__(self, logged: Iterable[AnyEvent] = ()) -> None:
        self.now = 0.0
        self.ledger, self.steps, self.incidents = Ledger(), Steps(), IncidentList()
        self.notes: list[tuple[float, str]] = []
        self.is_running = False
        self.has_progress = False
        """Whether the script has ever given a sign of progress."""
        self.revision = 0
        """How often time from before the present generation has changed its kind."""
        self.has_paused = False
        self.last_progress: float | None = None
        """When the generation that runs last made any."""
        self.pace = 0.0
        """The usual seconds from one commit or heartbeat to the next."""
        self.saving_after = 0.0
        self.unchecked = 0.0
        self.recoveries: tuple[float, ...] = ()
        """How long the latest have taken."""
        self.restarted_by: int | None = None
        """The number of the last incident that has ended a generation."""
        self.stall: events.Stall | None = None
        self.wait = events.Wait(0.0)
        self.saved: events.Saved | None = None
        self.save_error = ""
        self.end: End | None = None
        self._first: events.Working | None = None  # It is open until the length of a step is known.
        self._has_step = False
        self._step_began: float | None = None  # It is set while heartbeats show a step that is not yet over.
        self._lone_steps: tuple[float, ...] = ()  # The ends of those whose length is not yet known.
        self._run_began = 0.0
        self._recovered_before = 0.0
        for event in logged:
            self.add(event)

    def add(self, event: AnyEvent) -> None:
        """Takes the next event. One that repeats what is known changes nothing."""
        match event:
            case events.Note(at, text) | events.Straggler(at, text):
                self._note(at, text)
            case events.SaveFailed(at, text):
                self.save_error = text
                self._note(at, text)
            case events.Saved():
                self.saved, self.save_error = event, ""
            case events.RolledBack(at, reached, commit, reason):
                self._note(at, f"went back from commit {reached} to commit {commit}: {reason}")
        if self.end:
            return
        self.now = max(self.now, event.at)
        match event:
            case events.Summary():
                self._add_summary(event)
            case Generation():
                self._begin_generation(replace(event, at=self.now))
            case events.Working() if self.is_start_of_work(event.step):
                self._begin_work(replace(event, at=max(event.at, self.ledger.until)))
            case events.Alive(at, idle) if self.last_progress is not None and idle is not None:
                self._add_progress(at - idle, event)
            case events.Stall() if self.is_running and not self.stall:
                self._begin_stall(replace(event, at=self.now))
            case events.Stall(_, text) if self.stall:
                self.stall = replace(self.stall, text=text)
                self.incidents.add_reason(text)
            case events.StallEnded() if self.stall:
                self._end_stall(self.now)
            case events.Wait():
                self._add_wait(event)
            case Pause() if self.incidents.generation:
                self._pause(event)
            case End():
                self._end(event)

    def until(self, now: float, latest: events.Alive | None = None) -> "Account":
        """Returns a copy in which all time up to this moment is booked, by what is known so far."""
        other = copy.copy(self)
        other.ledger, other.steps = self.ledger.copy(), self.steps.copy()
        other.incidents = self.incidents.copy()
        if latest:
            other.add(latest)
        other.book_rest(now)
        return other

    def book_rest(self, now: float) -> None:
        """Books the open time, in an account that takes no more events."""
        if self.end:
            return
        self.now = max(self.now, now)
        if not self.is_running:
            self._book_pause()
        elif self.stall:
            self._book_idle(TimeKind.STALLED, self._incident)
        else:
            self._book_before_idle(self.pace)  # The first step may have begun.
            self._book_idle(TimeKind.UNKNOWN, None)

    def digest(self) -> list[AnyEvent]:
        """Returns a few events that can stand for all so far: the sums, and what is still open."""
        at, incidents, generation = self.ledger.until, self.incidents, self.incidents.generation
        failures, count, failure = incidents.failures, incidents.count, incidents.last_failure
        rest: list[AnyEvent] = [replace(generation, at=at, is_late=True)] if generation else []
        if self.last_progress is not None:
            rest.append(self._first or events.Working(at, self.steps.step, self.steps.training))
        if self._step_began is not None:
            into_step = max(0.0, at - self._step_began)
            rest.append(events.Alive(at, 0.0, self.steps.step, self.steps.training, into_step=into_step))
        if self.stall:
            rest.append(replace(self.stall, idle=max(0.0, self.stall.at - at)))
            failures[self.stall.host] -= 1
            count -= 1
        elif generation and not self.is_running and incidents.listed:
            last = incidents.listed[-1]
            later = last.reasons[last.cause_at + 1 :]
            rest += [Pause(at, last.reason, last.cause), *(Pause(at, each) for each in later)]
            failures[last.host if last.cause and is_blamed(last.cause) else ""] -= 1
            count -= 1
        summary = events.Summary(
            at,
            self.ledger.seconds.copy(),
            failures=dict(+failures),
            incidents=count,
            generations=incidents.dropped_generations + max(0, len(incidents.generations) - 1),
            restarts=incidents.earlier_restarts,
            reached=self.steps.reached.copy(),
            step=self.steps.step,
            training=self.steps.training,
            first_step=self.steps.first,
            pace=self.pace,
            recoveries=self.recoveries,
            last_failure=failure and (failure[0], max(0.0, at - failure[1])),
            has_progress=self.has_progress,
            has_paused=self.has_paused,
            unchecked=self.unchecked,
        )
        if self.wait.text:
            rest.append(replace(self.wait, at=max(at, self.wait.at)))
        if self.saved:
            rest.append(self.saved)
        if self.save_error:
            rest.append(events.SaveFailed(at, self.save_error))
        return [summary, *rest, self.end] if self.end else [summary, *rest]

    def forget(self, summary: events.Summary) -> None:
        """Drops the details that the summary in an earlier digest stands for. The sums stay."""
        self.incidents.forget(summary)
        self.ledger.forget(min([summary.at, *(each.since for each in self.incidents.listed[:1])]))

    def is_start_of_work(self, step: int | None) -> bool:
        """Tells whether progress with this step is a generation's first. Before its steps, a script loads."""
        if step is None:
            return self.is_running and self.last_progress is None and self.steps.step is None
        return self.is_running and not self._has_step

    @property
    def _incident(self) -> int | None:
        return self.incidents.listed[-1].number if self.incidents.listed else None

    @property
    def _lost_since(self) -> float:
        """Returns from when on an incident that begins now can cost time."""
        if self._step_began is None:
            return self.ledger.until
        return min(max(self._step_began, self.incidents.generations[-1].start), self.ledger.until)

    def _note(self, at: float, text: str) -> None:
        self.notes.append((at, as_shown(text)))
        del self.notes[:-MAX_NOTES]

    def _add_summary(self, summary: events.Summary) -> None:
        if self.is_running:
            self._pause(Pause(self.now, "the log has a gap"))
        self._book_pause(summary.since)
        self.ledger.book_mixed(self.now, summary.seconds)
        self.incidents.add_summary(summary)
        for training, step in summary.reached.items():
            self.steps.reached[training] = max(step, self.steps.reached.get(training, 0))
        if summary.step is not None:
            self.steps.begin(self.now, summary.step, summary.training)
            self.steps.first = summary.first_step
        self.pace, self.recoveries = summary.pace, summary.recoveries
        self.has_progress |= summary.has_progress
        self.has_paused |= summary.has_paused
        self.unchecked += summary.unchecked
        self.restarted_by, self.wait = None, events.Wait(self.now)

    # A generation.

    def _begin_generation(self, generation: Generation) -> None:
        known = self.incidents.generation
        is_known = known and (known.run, known.number) == (generation.run, generation.number)
        if is_known and (self.is_running or generation.run):
            return
        if self.is_running:
            self._pause(Pause(self.now, "the job went on without this node"))
        self._book_pause()
        if known and known.run != generation.run:
            self._run_began = self.now
        self.incidents.begin_generation(generation)
        self.is_running, self._has_step, self.wait = True, False, events.Wait(self.now)

    def _begin_work(self, first: events.Working) -> None:
        if self.stall:
            self._end_stall(first.at)
        if not self.has_progress:
            self._take_for_loading(TimeKind.UNKNOWN, 0.0)
        elif first.step is not None and self.steps.step is None and not self.steps.reached:
            # Its heartbeats so far were of loading.
            self._take_for_loading(TimeKind.USEFUL, self._run_began)
            self.pace, self.unchecked = 0.0, self.unchecked if self._run_began else 0.0
        self._has_step = first.step is not None
        self.has_progress, self._first, self.last_progress = True, first, first.at

    def _take_for_loading(self, kind: TimeKind, since: float) -> None:
        self.ledger.take_for_loading(kind, since)
        self.revision += 1

    def _book_lone_steps(self) -> None:
        """Books the generations that have made one step, now that a step's length is known."""
        for ended in self._lone_steps:
            self.ledger.rebook(TimeKind.UNKNOWN, TimeKind.USEFUL, ended - self.pace, ended, None)
        self._lone_steps = ()
        self._take_for_loading(TimeKind.UNKNOWN, self._run_began)

    def _book_start(self, *, has_one_sign: bool) -> None:
        """Books the time up to the generation's first step, which began a step before its first sign."""
        if first := self._first:
            self._first = None
            began = max(self.ledger.until, first.at - self.pace)
            self.steps.begin(began if self.pace else None, first.step, first.training)
            if has_one_sign and not (self.pace or self.steps.behind):  # Any part may have been that step.
                self.ledger.book(first.at, TimeKind.UNKNOWN, self.restarted_by)
                self._lone_steps = (*self._lone_steps, first.at)[-MAX_LONE_STEPS:]
            self._book_loading(began)
            if self.restarted_by is not None:
                took = self.ledger.seconds[TimeKind.RECOVERING] - self._recovered_before
                self.recoveries = (*self.recoveries, took)[-RECENT_RECOVERIES:]

    def _book_loading(self, until: float) -> None:
        kind = TimeKind.RECOVERING if self.has_paused else TimeKind.STARTING
        self.ledger.book(until, kind if self.has_progress else TimeKind.UNKNOWN, self.restarted_by)

    def _add_progress(self, at: float, alive: events.Alive) -> None:
        assert self.last_progress is not None
        began_with_save, self.saving_after = self.saving_after > 0, alive.saving_after
        self._step_began = at - alive.into_step if alive.into_step > ROUNDING else None
        if not (self._first or alive.beats or at > self.last_progress + ROUNDING):
            return
        if self.stall:
            self._end_stall(max(self.stall.at, at - alive.beats * self.pace - alive.saving))
        elif (gaps := alive.beats - bool(self._first)) > 0:
            self.pace = max(0.0, at - self.last_progress - alive.saving) / gaps
        self._book_start(has_one_sign=alive.beats == 1)
        if self._lone_steps and self.pace:
            self._book_lone_steps()
        self.last_progress, ledger = max(at, self.last_progress), self.ledger
        saving = ledger.book_save(at, alive.saving) if began_with_save else alive.saving
        share = self.steps.advance(at - alive.into_step, alive.step, alive.training)
        length = max(0.0, at - ledger.until)
        ledger.book(ledger.until + share * length, TimeKind.DONE_AGAIN, self.restarted_by, share * saving)
        if share < 1:
            ledger.book(at, TimeKind.USEFUL, None, (1 - share) * saving)
        generation = self.incidents.generation
        if alive.step is None and self.has_paused and generation and not generation.is_recovery:
            self.unchecked += length

    def _book_before_idle(self, idle: float) -> None:
        """Books all but the time without progress. Where the script shows none, that is so many seconds."""
        self._book_start(has_one_sign=True)
        if self.last_progress is None and not self.stall:
            self._book_loading(self.now - idle)

    def _book_idle(self, kind: TimeKind, incident: int | None) -> None:
        saving = 0.0 if self.stall else self.ledger.book_save(self.now, self.saving_after)
        self.ledger.book(self.now, kind, incident, saving)

    def _begin_stall(self, stall: events.Stall) -> None:
        self._book_before_idle(stall.idle)
        self.ledger.book_save(self.now, self.saving_after)
        self.stall = stall
        self.incidents.open(self.now, self._lost_since, stall.text)
        self.incidents.blame(stall.host, stall.rank, stall.stacks)

    def _end_stall(self, at: float) -> None:
        self.ledger.book(at, TimeKind.STALLED, self._incident)
        self.stall = None

    def _take_back_unfinished_step(self) -> None:
        """Takes back the useful time since the last step. Without commits, that work may have been kept."""
        if (since := self._step_began) is not None:
            kind = TimeKind.DONE_AGAIN if self.steps.training else TimeKind.UNKNOWN
            self.ledger.rebook(TimeKind.USEFUL, kind, since, self.now, self._incident)

    def _end_generation(self, event: Pause | End, kind: TimeKind) -> None:
        """Books the rest of the generation to this kind, unless it has stalled."""
        self._book_before_idle(event.idle)
        if self.stall and event.reason:
            self.incidents.add_reason(event.reason)
        elif isinstance(event, Pause) or event.cause:
            self.incidents.open(self.now, self._lost_since, event.reason)
        if event.cause:
            self.incidents.add_cause(self.now, event.cause)
        if isinstance(event, Pause) or event.cause:
            self._take_back_unfinished_step()
        if self.stall or (event.cause and event.cause.kind in _STANDSTILLS):
            kind = TimeKind.STALLED
        self._book_idle(kind, None if kind is TimeKind.UNKNOWN else self._incident)
        self.incidents.end_generation(self.now)
        self.is_running, self.stall, self.last_progress, self.saving_after = False, None, None, 0.0
        self._step_began = None

    # Between generations.

    def _pause(self, pause: Pause) -> None:
        if self.is_running:
            self._book_before_idle(pause.idle)
            self._recovered_before = self.ledger.seconds[TimeKind.RECOVERING]
            self._end_generation(pause, TimeKind.RECOVERING if pause.cause else TimeKind.PAUSED)
        else:
            self._book_pause()
            self._add_to_pause(pause.reason, pause.cause)
        self.has_paused, self.restarted_by = True, self._incident

    def _add_to_pause(self, reason: str, cause: Cause | None) -> None:
        last = self.incidents.listed[-1] if self.incidents.listed else None
        if last and as_shown(reason) in last.reasons:
            return
        if last is None or (cause and last.cause):
            self.incidents.open(self.now, self.now, reason)
        self.incidents.add_reason(reason)
        if cause:
            self.incidents.add_cause(self.now, cause)

    def _add_wait(self, wait: events.Wait) -> None:
        if not self.is_running and self.wait.is_for_nodes:
            self._book_pause()
        self.wait = wait
        if wait.is_for_nodes and not self.is_running and self.incidents.listed:
            self.incidents.add_reason(wait.text)

    def _book_pause(self, until: float | None = None) -> None:
        is_failure = self.incidents.listed and self.incidents.listed[-1].cause
        kind = TimeKind.RECOVERING if is_failure and not self.wait.is_for_nodes else TimeKind.PAUSED
        if not self.incidents.generation:
            kind = TimeKind.STARTING
        self.ledger.book(self.now if until is None else until, kind, self._incident)

    def _end(self, end: End) -> None:
        if end.job == "goes_on":
            self.book_rest(self.now)
        elif self.is_running:
            if not (end.status or self.stall) and self.last_progress is None:  # It has done more than load.
                self.ledger.book(self.now, TimeKind.UNKNOWN)
            self._end_generation(end, TimeKind.STALLED if end.cause else TimeKind.UNKNOWN)
        else:
            self._book_pause()
            if self.incidents.generation and end.reason:
                self._add_to_pause(end.reason, end.cause)
        self.end = end
