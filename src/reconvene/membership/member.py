"""One node's workers: the orders that job states mean for them, and their state for the coordinator."""

import textwrap

from msgspec.structs import replace

from reconvene.membership import events as e
from reconvene.membership import messages as m
from reconvene.membership.context import Context
from reconvene.membership.model import Assignment, Failure, FailureKind, LoopStage, Outcome
from reconvene.membership.state import JobState
from reconvene.reasons import Code
from reconvene.text import count

MAX_FAILED_RANKS = 64
MAX_COINCIDENT = 4


def _stacks(cause: Failure | None) -> str:
    """No worker has printed these."""
    if not cause or cause.kind not in (FailureKind.HANG, FailureKind.ABSENT):
        return ""
    return (
        f"\n{textwrap.indent(cause.detail, '  | ')}".rstrip()
        + f"\n{textwrap.indent(cause.others, '  ')}".rstrip()
    )


class LocalWorkers:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.state = m.NodeState()
        self.has_run = False
        self.finished = False
        self.stopped = False
        self.straggler = ""
        self._active = False
        """Its agent has been told to prepare or start, and not to halt since."""
        self._running = False
        self._ticket = 0
        self._said = self._announcement = ""
        self._stage = LoopStage.OUTSIDE
        self._released = (0, 0)
        self._exited_at = 0.0

    def report(self, report: e.Report) -> None:
        state = self.state
        match report:
            case e.Loaded():
                self.state = replace(state, loaded=True)
            case e.Prepared(self._ticket, store) if self._active:
                self.state = replace(state, prepared=True, store=store)
            case e.WorkerFailed(self._ticket, failure) if self._active:
                is_cause = not state.failure or failure.precedence < state.failure.precedence
                ranks = (*state.failed_ranks, failure.rank)[:MAX_FAILED_RANKS]
                is_own = not failure.maybe_consequence and len(state.coincident) < MAX_COINCIDENT
                self.state = replace(
                    state,
                    failure=failure if is_cause else state.failure,
                    failed_ranks=ranks,
                    coincident=state.coincident | ({failure.rank: failure.how} if is_own else {}),
                )
            case e.Stalled(state.generation, seconds) if seconds != state.stalled:
                self.state = replace(state, stalled=seconds)
            case e.Inspected(stack_request, stack_groups):
                self.state = replace(state, stack_request=stack_request, stack_groups=stack_groups)
            case e.Profiled(state.generation, profiles) if profiles != state.profiles:
                self.state = replace(state, profiles=profiles)
            case e.WorkersExited(state.generation) if self._running:
                self.state = replace(state, exited=True)
                self._exited_at = self._context.clock.awake
                if (limit := self._context.timeouts.exit_barrier) is not None:
                    self._context.clock.wake_in(limit)
            case e.SummaryChanged(roll):
                self.state = replace(state, summary=roll)
            case e.NodesWithdrawn(withdrawn) if withdrawn > state.withdrawn:
                self.state = replace(state, withdrawn=withdrawn)
            case e.SawDeaths(ids):
                self.state = replace(state, dead=ids)
            case e.Stopped():
                self.stopped = True
            case e.Drain(goodbye) if not self.finished:
                self.state = replace(state, goodbye=goodbye)
                if self._context.node.id not in self._context.ledger.voters:
                    self.let_go()
            case e.Leave(outcome) if not self.finished:
                self.state = replace(state, leaving=outcome)
                self.finish(outcome)

    def obey(self, job_state: JobState) -> None:
        effects = self._context.effects
        if job_state.reason and job_state.reason != self._said and not (self.finished or job_state.outcome):
            self._context.say(job_state.reason + _stacks(job_state.cause))
        self._said = job_state.reason
        self._post(job_state.announcement)
        if (
            self._running
            and job_state.released[0] == self.state.generation
            and job_state.released > self._released
        ):
            self._released = job_state.released
            effects.append(e.Release())
        if job_state.outcome:
            self.finish(job_state.outcome)
        elif job_state.pause != self.state.pause:
            self._halt(e.Keep.ALL if job_state.recovering else e.Keep.SURVIVORS)
        elif self._running:
            self._advance(job_state)

    def take_part(self, commit: m.Commit) -> None:
        job_state, assignment, state = self._context.ledger.job_state, commit.assignment, self.state
        if commit.node_rank is None:
            self.let_go()
        elif self.finished or job_state is None or (job_state.recovering and assignment is None):
            return  # A node that coordinates only itself works out no assignments.
        elif job_state.store is None and state.pause != job_state.pause:
            self._active, self._ticket = True, self._ticket + 1
            state = replace(state, failure=None, failed_ranks=(), coincident={}, stack_groups=())
            self.state = replace(state, pause=job_state.pause, prepared=False)
            delay = max(0.0, job_state.resume - commit.age)
            self._context.effects.append(
                e.PrepareWorkers(
                    self._ticket, job_state.restarts, commit.node_rank == 0, assignment, delay, job_state
                )
            )
        elif job_state.store and assignment and assignment.generation > state.generation:
            self._start(job_state, assignment)

    @property
    def is_gone(self) -> bool:
        return self.finished and (self.stopped or not self.has_run)

    def exit_barrier_outcome(self) -> Outcome | None:
        """Returns a success once this node has waited `--exit-barrier-timeout` for the others to end."""
        limit = self._context.timeouts.exit_barrier
        has_succeeded = self._running and self.state.exited and not self.state.failure
        if limit is None or not has_succeeded or not self._context.clock.reached(self._exited_at + limit):
            return None
        name = self._context.node.name
        return Outcome(
            0, Code.TEXT(text=f"{name} is done, and leaves after waiting {limit:g} s for the other nodes")
        )

    def hear_of(self, straggler: str) -> None:
        if straggler and straggler != self.straggler:
            self._context.say(straggler)
        self.straggler = straggler

    def let_go(self) -> None:
        """The job does not need this node's workers, so a goodbye need not wait."""
        if self.state.goodbye:
            self.report(e.Leave(self.state.goodbye.outcome))

    def forget_run(self, reason: str) -> None:
        self._active = True  # Even a spare may have workers, whose commits mean nothing in another run.
        self._context.say(reason)
        self._running = False
        self._halt(e.Keep.NONE)
        self._post("")
        self._released = (0, 0)
        self.state = m.NodeState(loaded=self.state.loaded)

    def finish(self, outcome: Outcome) -> None:
        if not self.finished:
            self.finished, self._active, self._running = True, False, False
            self._context.effects.append(e.Finish(outcome))

    def _start(self, job_state: JobState, assignment: Assignment) -> None:
        self._running = self.has_run = True
        self._stage = LoopStage.OUTSIDE
        self.state = replace(
            self.state, loaded=True, generation=assignment.generation, exited=False, stalled=0.0, profiles={}
        )
        if assignment.generation > 1 and job_state.policy.max_nodes > 1:
            size = f"{count(assignment.world_size, 'worker')} on {count(assignment.node_count, 'node')}"
            going_on = Code.TEXT(text=f"going on with {size}")
            self._context.say(Code.SEVERAL(going_on, Code.THIS_IS_NODE(node_rank=assignment.node_rank)))
        elif assignment.generation > 1 and job_state.policy.min_workers:
            self._context.say(f"going on with {count(assignment.world_size, 'worker')}")
        self._context.effects.append(e.Start(assignment, job_state))
        self._advance(job_state)

    def _post(self, announcement: str) -> None:
        if announcement != self._announcement:
            self._announcement = announcement
            self._context.effects.append(e.Announce(announcement))

    def _advance(self, job_state: JobState) -> None:
        if job_state.stage > self._stage:
            self._stage = job_state.stage
            self._context.effects.append(e.Advance(job_state.stage))

    def _halt(self, keep: e.Keep) -> None:
        if self._running and not self._said and self._context.node.id not in self._context.ledger.voters:
            self._context.say("the job has gone on without this node")
        if self._active:
            self._active = self._running = False
            self._context.effects.append(e.Halt(keep))
