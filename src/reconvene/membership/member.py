"""One node's workers: the orders that decrees mean for them, and their state for the coordinator."""

from msgspec.structs import replace

from reconvene.membership import events as e
from reconvene.membership import messages as m
from reconvene.membership.context import Context
from reconvene.membership.decree import Decree
from reconvene.membership.model import Outcome
from reconvene.membership.wording import count

MAX_FAILED_RANKS = 64


class Member:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.state = m.State()
        self.has_run = False
        self.finished = False
        self._running = False
        self._ticket = 0
        self._preparing = 0

    def report(self, report: e.Report) -> None:
        state = self.state
        match report:
            case e.Loaded():
                self.state = replace(state, loaded=True)
            case e.Prepared(self._ticket, store) if self._preparing:
                self.state = replace(state, prepared=self._preparing, store=store)
            case e.WorkerFailed(state.generation, failure) if self._running:
                is_cause = not state.failure or state.failure.maybe_consequence > failure.maybe_consequence
                ranks = (*state.failed_ranks, failure.rank)[:MAX_FAILED_RANKS]
                self.state = replace(
                    state, failure=failure if is_cause else state.failure, failed_ranks=ranks
                )
            case e.WorkersExited(state.generation) if self._running:
                self.state = replace(state, exited=True)
            case e.Leave(outcome) if not self.finished:
                self.state = replace(state, leaving=outcome)
                self.finish(outcome)

    def obey(self, decree: Decree) -> None:
        if decree.outcome:
            self.finish(decree.outcome)
        elif decree.store is None or decree.generation != self.state.generation:
            self._halt(decree.reason)

    def take_part(self, commit: m.Commit) -> None:
        decree, assignment = self._context.ledger.decree, commit.assignment
        if self.finished or commit.node_rank is None or decree is None:
            return
        if decree.store is None and self._preparing != decree.number:
            self._ticket, self._preparing = self._ticket + 1, decree.number
            self._context.effects.append(e.Prepare(self._ticket, hosts_store=commit.node_rank == 0))
        elif assignment and assignment.generation > self.state.generation:
            self._running = self.has_run = True
            self.state = m.State(loaded=True, generation=assignment.generation)
            if assignment.generation > 1 and decree.terms.max_nodes > 1:
                size = f"{count(assignment.world_size, 'worker')} on {count(assignment.node_count, 'node')}"
                self._context.say(f"going on with {size}; this is node {assignment.node_rank}")
            self._context.effects.append(e.Start(assignment))

    def forget_run(self, reason: str) -> None:
        self._halt(reason)
        self._preparing = 0
        self.state = m.State(loaded=self.state.loaded, leaving=self.state.leaving)

    def finish(self, outcome: Outcome) -> None:
        if not self.finished:
            self.finished, self._running = True, False
            self._context.effects.append(e.Finish(outcome))

    def _halt(self, reason: str) -> None:
        if not self.finished and (reason or self._running):
            self._context.say(reason or "the job has gone on without this node")
        if self._running:
            self._running = False
            self._context.effects.append(e.Halt())
