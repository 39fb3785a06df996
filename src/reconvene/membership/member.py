"""One node's side of membership: it follows its coordinator, and knows what it is waiting for."""

from reconvene.errors import NEVER_FORMED, NODE_LOST
from reconvene.membership import messages as m
from reconvene.membership.clock import AwakeClock
from reconvene.membership.model import Outcome, Timings, Value

# A wait is worth a line once it has lasted this long, and again after each reminder.
QUIET = 1.0
REMINDER = 30.0


class Tell(Value, frozen=True):
    message: m.ToCoordinator


class Say(Value, frozen=True):
    text: str


Effect = Tell | Say | m.Order


class Member:
    def __init__(self, timings: Timings, now: float) -> None:
        self._timings = timings
        self._clock = AwakeClock(now, timings.heartbeat)
        self._coordinator: str | None = None
        self._heard = 0.0
        self._waiting_for = "the job's coordinator"
        self._waiting_since = 0.0
        self._short_of_nodes = True
        self._hint = ""
        self._said, self._said_at = "", 0.0
        self._loaded = False
        self._has_run = False
        self.finished = False

    def searching(self, obstacle: str) -> None:
        """The coordinator cannot be reached yet, for this reason."""
        self._waiting_for = obstacle

    def hint(self, text: str) -> None:
        """What may explain a shortage of nodes."""
        self._hint = text

    def connect(self, now: float, join: m.Join, coordinator: str) -> list[Effect]:
        self._clock.advance(now)
        self._coordinator, self._heard = coordinator, self._clock.time
        self._waiting_for = f"an answer from the coordinator {coordinator}"
        return [Tell(join), Tell(m.Loaded())] if self._loaded else [Tell(join)]

    def disconnect(self, why: str) -> list[Effect]:
        coordinator, self._coordinator = self._coordinator, None
        if self._has_run:
            return self._finish(Outcome(NODE_LOST, f"lost the coordinator {coordinator}: {why}"))
        self._waiting_for, self._short_of_nodes = f"the coordinator {coordinator}: {why}", True
        return []

    def receive(self, now: float, message: m.ToMember) -> list[Effect]:
        self._clock.advance(now)
        self._heard = self._clock.time
        match message:
            case _ if self.finished:
                return []
            case m.Pulse(waiting_for, short_of_nodes):
                self._wait_for(waiting_for, short_of_nodes)
                return []
            case m.Notice(text):
                return [Say(text)]
            case m.Finish(Outcome(status, reason)) if status == NEVER_FORMED and self._hint:
                return self._finish(Outcome(status, f"{reason}; {self._hint}"))
            case m.Finish(outcome):
                return self._finish(outcome)
        self._wait_for("", False)
        self._has_run |= isinstance(message, m.Start)
        return [message]

    def report(self, report: m.Report) -> list[Effect]:
        self._loaded |= isinstance(report, m.Loaded)
        effects: list[Effect] = [Tell(report)] if self._coordinator and not self.finished else []
        return effects + self._finish(report.outcome) if isinstance(report, m.Leave) else effects

    def tick(self, now: float) -> list[Effect]:
        self._clock.advance(now)
        if self.finished:
            return []
        silence = self._clock.time - self._heard if self._coordinator else 0.0
        if silence > self._timings.silence:
            self._wait_for(f"word from the coordinator {self._coordinator}, gone silent", False)
        # A spare, or a node whose workers are done, waits as long as the job lasts.
        overdue = not self._has_run and self._short_of_nodes and self._clock.time >= self._timings.join
        if overdue or silence >= max(self._timings.join, self._timings.silence):
            reason = f"gave up after {self._timings.join:g} s waiting for {self._status()}"
            return self.report(m.Leave(Outcome(NODE_LOST if self._has_run else NEVER_FORMED, reason)))
        effects: list[Effect] = [Tell(m.Alive())] if self._coordinator else []
        return effects + self._announce()

    def _wait_for(self, what: str, short_of_nodes: bool) -> None:
        if not self._waiting_for:
            self._waiting_since = self._clock.time
        self._waiting_for, self._short_of_nodes = what, short_of_nodes

    def _status(self) -> str:
        return (
            f"{self._waiting_for}; {self._hint}" if self._hint and self._short_of_nodes else self._waiting_for
        )

    def _announce(self) -> list[Effect]:
        status, now = self._status(), self._clock.time
        pause = REMINDER if status == self._said else QUIET
        if not status or now - self._waiting_since < QUIET or now - self._said_at < pause:
            return []
        self._said, self._said_at = status, now
        return [Say(f"waiting for {status}")]

    def _finish(self, outcome: Outcome) -> list[Effect]:
        was_finished, self.finished = self.finished, True
        return [] if was_finished else [m.Finish(outcome)]
