"""The role that decides a job's generations and its one outcome.

    GATHERING --enough nodes--> PREPARING --all prepared--> RUNNING --all exited--> ENDED
        ^-------- a member is lost, a worker fails, a node joins --------'

Nodes are known by the link that they joined on. Every method takes one event and returns what to
send; `tick` is due once a heartbeat. Only ticks and changes of phase look at every node.
"""

from dataclasses import dataclass
from enum import Enum, auto

from reconvene.errors import NEVER_FORMED, NODE_LOST, USAGE
from reconvene.membership import admission, ranks
from reconvene.membership import messages as m
from reconvene.membership.clock import AwakeClock
from reconvene.membership.model import STORE_RANK, Failure, Outcome, Store, Timings, Value
from reconvene.membership.wording import count, some

OWN_LINK = 0
# How long a failure that may be a consequence waits for its cause to show.
SETTLE = 3.0


class Send(Value, frozen=True):
    link: int
    message: m.ToMember


class Phase(Enum):
    GATHERING = auto()
    PREPARING = auto()
    RUNNING = auto()
    ENDED = auto()


@dataclass
class Seat:
    join: m.Join
    heard: float
    loaded: bool = False


class Coordinator:
    def __init__(self, founder: m.Join, timings: Timings, now: float) -> None:
        self._founder = founder
        self._terms = founder.terms
        self._timings = timings
        self._clock = AwakeClock(now, timings.heartbeat)
        self._phase = Phase.GATHERING
        self._phase_began = self._last_arrival = self._first_failure = 0.0
        self._seats: dict[int, Seat] = {}
        self._members: dict[int, Seat] = {}
        self._rank_holders: dict[int, int] = {}
        self._contenders: dict[int, dict[int, m.Join]] = {}
        self._commands: set[str] = set()
        self._awaited: set[int] = set()
        self._failures: list[Failure] = []
        self._store: Store | None = None
        self._generation = self._restarts = 0
        self._sends: list[Send] = []
        self.founded = False

    @property
    def ended(self) -> bool:
        return self._phase is Phase.ENDED

    def receive(self, now: float, link: int, message: m.ToCoordinator) -> list[Send]:
        self._clock.advance(now)
        if self.ended:
            return []
        if seat := self._seats.get(link):
            seat.heard = self._clock.time
            for contender, join in self._contenders.pop(link, {}).items():
                self._refuse(contender, join, admission.rank_clash(seat.join, join))
            if not self.ended:
                self._hear(link, seat, message)
        elif isinstance(message, m.Join):
            self._arrive(link, message)
        return self._advance()

    def disconnect(self, now: float, link: int, why: str) -> list[Send]:
        self._clock.advance(now)
        for contenders in self._contenders.values():
            contenders.pop(link, None)
        if seat := self._seats.get(link):
            self._lose(link, Outcome(NODE_LOST, f"lost {seat.join.node.name}: {why}"))
        return self._advance()

    def tick(self, now: float) -> list[Send]:
        self._clock.advance(now)
        for link in self._silent():
            self._judge_silence(link)
        if self._phase is Phase.RUNNING:
            self._admit_spare()
        elif not self.ended and self._waited() >= self._timings.join:
            self._give_up()
        sends = self._advance()
        if not self.ended:
            pulse, spare = self._pulse(), m.Pulse("a place in the job: this node is a spare")
            for link in self._seats:
                left_out = self._phase is not Phase.GATHERING and link not in self._members
                sends.append(Send(link, spare if left_out else pulse))
        return sends

    def _arrive(self, link: int, join: m.Join) -> None:
        stranger = admission.another_job(self._founder, join, self._commands) if self.founded else None
        if reason := stranger or admission.disagreement(self._founder, join):
            self._refuse(link, join, reason)
        elif join.node.rank in self._rank_holders:
            # The holder may be the ghost of this very node, so it has to speak once more.
            self._contenders.setdefault(self._rank_holders[join.node.rank], {})[link] = join
        else:
            self._seats[link] = Seat(join, self._clock.time)
            self._commands.add(join.node.command)
            self._last_arrival = self._clock.time
            if join.node.rank is not None:
                self._rank_holders[join.node.rank] = link

    def _refuse(self, link: int, join: m.Join, reason: str) -> None:
        self._sends.append(Send(link, m.Finish(Outcome(USAGE, reason))))
        if not self.founded and join.node.command in self._commands:
            self._end(Outcome(USAGE, reason))
        else:
            self._sends.append(Send(OWN_LINK, m.Notice(f"turned a node away: {reason}")))

    def _hear(self, link: int, seat: Seat, message: m.ToCoordinator) -> None:
        match message:
            case m.Loaded():
                seat.loaded = True
                self._admit_spare()
            case m.Leave(outcome):
                self._lose(link, outcome, left=True)
            case m.Prepared(self._generation, store) if self._phase is Phase.PREPARING:
                if link == next(iter(self._members)):
                    self._store = store
                    if store is None:  # It answers an earlier coordinator, who did not ask it to host.
                        return
                self._awaited.discard(link)
            case m.WorkerFailed(self._generation, failure) if self._phase is Phase.RUNNING:
                if not self._failures:
                    self._first_failure = self._clock.time
                self._failures.append(failure)
            case m.WorkersExited(self._generation) if self._phase is Phase.RUNNING:
                self._awaited.discard(link)

    def _silent(self) -> list[int]:
        limit = self._clock.time - self._timings.silence
        return [link for link, seat in self._seats.items() if seat.heard < limit and link != OWN_LINK]

    def _judge_silence(self, link: int) -> None:
        """Evict at once where that lets the job go on; else ride the outage out."""
        seat = self._seats[link]
        silence = self._clock.time - seat.heard
        needed = self.founded and link in self._members and len(self._seats) <= self._terms.min_nodes
        if needed and link not in self._contenders and silence < self._timings.join:
            return
        outcome = Outcome(NODE_LOST, f"lost {seat.join.node.name}: silent for {silence:.0f} s")
        self._sends.append(Send(link, m.Finish(outcome)))
        self._lose(link, outcome)

    def _lose(self, link: int, outcome: Outcome, *, left: bool = False) -> None:
        node = self._seats.pop(link).join.node
        if node.rank is not None:
            del self._rank_holders[node.rank]
        for contender, join in self._contenders.pop(link, {}).items():
            self._arrive(contender, join)
        was_member = self._members.pop(link, None) is not None
        short = len(self._seats) < self._terms.min_nodes
        had_finished = self._phase is Phase.RUNNING and link not in self._awaited and not self._failures
        if link == OWN_LINK and self.founded:
            self._end(outcome)
        elif link == OWN_LINK:
            # Nothing has been decided, so the others can gather around another coordinator.
            self._enter(Phase.ENDED)
        elif not was_member or had_finished or self.ended:
            return
        elif self.founded and short and (left or not self._terms.max_restarts):
            self._end(outcome)
        else:
            self._halt(outcome.reason)

    def _admit_spare(self) -> None:
        room = len(self._members) < min(self._terms.max_nodes, len(self._seats))
        undisturbed = len(self._awaited) == len(self._members) and not self._failures
        if self._phase is Phase.RUNNING and room and undisturbed:
            ready = [s for link, s in self._seats.items() if s.loaded and link not in self._members]
            if ready:
                self._halt(f"{some([seat.join.node.name for seat in ready])} joined")

    def _advance(self) -> list[Send]:
        if self._phase is Phase.RUNNING:
            self._judge_workers()
        if self._phase is Phase.GATHERING and self._gathered():
            self._prepare()
        if self._phase is Phase.PREPARING and not self._awaited:
            self._start()
        sends, self._sends = self._sends, []
        return sends

    def _gathered(self) -> bool:
        present = len(self._seats)
        if present < self._terms.min_nodes:
            return False
        quiet = self._clock.time - self._last_arrival
        return self.founded or quiet >= admission.last_call(present, self._terms, self._timings)

    def _prepare(self) -> None:
        newcomers = [(link, seat) for link, seat in self._seats.items() if link not in self._members]
        newcomers.sort(key=lambda item: not item[1].loaded)
        for link, seat in newcomers[: self._terms.max_nodes - len(self._members)]:
            if seat.loaded or not self.founded or len(self._members) < self._terms.min_nodes:
                self._members[link] = seat
        if not self.founded or self._founder.node.rank is not None:
            ordered = sorted(self._members.items(), key=lambda item: ranks.founding_order(item[1].join.node))
            self._members = dict(ordered)
        self._generation += 1
        self._store = None
        self._enter(Phase.PREPARING)
        for index, link in enumerate(self._members):
            self._sends.append(Send(link, m.Prepare(self._generation, hosts_store=index == 0)))

    def _start(self) -> None:
        assert self._store is not None
        assignments = ranks.assign(
            [seat.join for seat in self._members.values()],
            self._store,
            generation=self._generation,
            restarts=self._restarts,
            max_restarts=self._terms.max_restarts,
        )
        self._sends += map(Send, self._members, map(m.Start, assignments))
        self.founded = True
        self._enter(Phase.RUNNING)

    def _judge_workers(self) -> None:
        if not self._failures:
            if not self._awaited:
                self._end(Outcome(0))
            return
        cause = min(self._failures, key=lambda failure: failure.maybe_consequence)
        settled = not self._awaited or self._clock.time - self._first_failure >= SETTLE
        if cause.maybe_consequence and not settled:
            return
        if self._restarts < self._terms.max_restarts:
            self._restarts += 1
            self._halt(f"{cause.headline}; restart {self._restarts} of {self._terms.max_restarts}")
        else:
            others = tuple(sorted({failure.rank for failure in self._failures} - {cause.rank, STORE_RANK}))
            after = f", after {count(self._restarts, 'restart')}" if self._restarts else ""
            self._end(Outcome(cause.status, cause.headline + after, cause, others))

    def _give_up(self) -> None:
        if self._phase is Phase.GATHERING and len(self._seats) >= self._terms.min_nodes:
            self._prepare()
        else:
            reason = f"gave up after {self._timings.join:g} s waiting for {self._pulse().waiting_for}"
            self._end(Outcome(NODE_LOST if self.founded else NEVER_FORMED, reason))

    def _pulse(self) -> m.Pulse:
        if self._phase is Phase.GATHERING:
            return m.Pulse(self._headcount(), short_of_nodes=len(self._seats) < self._terms.min_nodes)
        if silent := self._silent():
            return m.Pulse(f"word from {self._names(silent)}, gone silent")
        if self._phase is Phase.PREPARING and self._waited() >= self._timings.silence:
            return m.Pulse(f"{self._names(sorted(self._awaited))} to load libraries or stop old workers")
        return m.Pulse()

    def _headcount(self) -> str:
        hosts = some([seat.join.node.host for seat in self._seats.values()])
        text = f"more nodes: {len(self._seats)} of {self._terms.nnodes} nodes here ({hosts})"
        if self._founder.node.rank is not None:
            missing = [rank for rank in range(self._terms.max_nodes) if rank not in self._rank_holders]
            text += f", missing --node-rank {some(missing)}"
        return text

    def _names(self, links: list[int]) -> str:
        return some([self._seats[link].join.node.name for link in links])

    def _waited(self) -> float:
        return self._clock.time - self._phase_began

    def _halt(self, reason: str) -> None:
        if self._phase is Phase.RUNNING:
            self._sends += (Send(link, m.Halt(self._generation, reason)) for link in self._members)
        if self._phase is not Phase.GATHERING:
            self._enter(Phase.GATHERING)

    def _end(self, outcome: Outcome) -> None:
        self._sends += (Send(link, m.Finish(outcome)) for link in self._seats)
        self._enter(Phase.ENDED)

    def _enter(self, phase: Phase) -> None:
        self._phase = phase
        self._phase_began = self._clock.time
        self._awaited = set(self._members)
        self._failures = []
