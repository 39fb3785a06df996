"""One node's workers: the orders that job states mean for them, and their state for the coordinator."""

import textwrap

from msgspec.structs import replace

from reconvene.membership import events as e
from reconvene.membership import messages as m
from reconvene.membership.context import Context
from reconvene.membership.link_probe import LinkProbe
from reconvene.membership.model import Assignment, Failure, FailureKind, HeldRanks, Leaver, LoopStage, Outcome
from reconvene.membership.policy import backoff, placement
from reconvene.membership.state import JobState
from reconvene.reasons import Code, Reason

MAX_FAILED_RANKS = 64


class LocalWorkers:
    """Turns job states into orders for this node's agent, and the agent's reports into a `NodeState`."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.state = m.NodeState()
        self.has_run = False
        self.finished = False
        self.straggler: Reason | None = None
        self.link_probe = LinkProbe(context)
        self._has_said_stall = False
        self._leaver: Leaver | None = None
        self._stopped = False
        self._active = False  # The agent has been told to prepare or start, and not to halt since.
        self._running = False
        self._ticket = 0
        self._last_reason: Reason | None = None
        self._last_cause: Failure | None = None
        self._stage = LoopStage.OUTSIDE
        self._released = (0, 0)
        self._exited_at = 0.0
        self._discarded = 0

    @property
    def is_gone(self) -> bool:
        """Tells whether this node has its outcome, and no worker."""
        return self.finished and (self._stopped or not self.has_run)

    def report(self, report: e.Report) -> None:
        """Brings `state` up to date. It stays the same object if the report is stale or changes nothing."""
        state = self.state
        match report:
            case e.Loaded():
                self.state = replace(state, loaded=True)
            case e.Prepared(self._ticket, store) if self._active:
                self.state = replace(state, prepared=True, store=store)
            case e.WorkerFailed(self._ticket, failure) if self._active:
                self.state = _with_failure(state, failure)
            case e.Stalled(state.generation, seconds, stall):
                if (seconds, stall) != (state.stalled, state.stall):
                    self.state = replace(state, stalled=seconds, stall=stall)
                if stall and not state.stall:
                    self.link_probe.start()
                    self.state = replace(self.state, broken_links=self.link_probe.result)
            case e.Inspected(stack_request, stack_groups, collectives):
                state = replace(state, stack_request=stack_request, stack_groups=stack_groups)
                self.state = replace(state, collectives=collectives)
            case e.Profiled(state.generation, profiles) if profiles != state.profiles:
                self.state = replace(state, profiles=profiles)
            case e.Progressed(progress):
                self._context.progress = progress
            case e.WorkersExited(state.generation) if self._running:
                self.state = replace(state, exited=True)
                self._exited_at = self._context.clock.awake
                if (limit := self._context.timeouts.exit_barrier) is not None:
                    self._context.clock.wake_in(limit)
            case e.SummaryChanged(summary):
                self.state = replace(state, summary=summary)
            case e.NodesWithdrawn(count) if count > state.withdrawn_nodes:
                self.state = replace(state, withdrawn_nodes=count)
            case e.Stopped():
                self._stopped = True
            case e.Drain(request) if not self.finished:
                self.state = replace(state, drain=request)
                if not self._context.is_voter:
                    self.leave_if_draining()
            case e.Leave(outcome) if not self.finished:
                self.state = replace(state, leaving=outcome)
                self.finish(outcome)

    def note_deaths(self, node_ids: tuple[str, ...]) -> None:
        """Adds to `state` all the voters that this node's watches know to be dead."""
        self.state = replace(self.state, dead=node_ids)

    def note_call(self, event: e.Connected | e.Closed) -> None:
        """Takes the outcome of one of the probe's calls, and after the last adds its result to `state`."""
        self.link_probe.handle(event)
        if (result := self.link_probe.result) is not None:
            self.state = replace(self.state, broken_links=result)

    def obey(self, job_state: JobState) -> None:
        """Gives the orders that a new job state has for every node, member or not."""
        reason, released = job_state.reason, job_state.released
        # A node that is leaving says why as it exits, and need not say it twice.
        is_own_end = self.state.drain and reason == Code.LIST(self.state.drain.outcome.reason)
        if reason and reason != self._last_reason and not (self.finished or job_state.outcome or is_own_end):
            self._context.say(
                _with_stacks(reason, None if job_state.cause == self._last_cause else job_state.cause)
            )
        self._last_reason, self._last_cause = reason, job_state.cause
        self._has_said_stall &= job_state.store is not None
        if self._running and released[0] == self.state.generation and released > self._released:
            self._released = released
            self._context.effects.append(e.Release())
        if job_state.outcome:
            self.finish(job_state.outcome)
        elif job_state.discarded > self._discarded:
            self._discarded = job_state.discarded
            self._active |= self.has_run and not self.finished  # Even a spare may have workers.
            self._halt(e.Keep.NONE)
        elif job_state.pause != self.state.pause:
            self._halt(e.Keep.ALL if job_state.recovering else e.Keep.SURVIVORS)
        elif self._running:
            self._advance(job_state)

    def take_part(self, learn: m.Learn) -> None:
        """Gives the orders that follow from this node's own place in the latest job state."""
        job_state, assignment, state = self._context.acceptor.job_state, learn.assignment, self.state
        if learn.node_rank is None:
            self.leave_if_draining()
        elif self.finished or job_state is None or (job_state.recovering and assignment is None):
            return  # A node that coordinates only itself works out no assignments.
        elif job_state.store is None and state.pause != job_state.pause:
            self._active, self._ticket = True, self._ticket + 1
            state = replace(
                state, failure=None, failed_ranks=(), coincident={}, stack_groups=(), collectives=()
            )
            self.state = replace(state, pause=job_state.pause, prepared=False)
            delay, hosts_store = backoff.remaining(job_state, learn.age), learn.node_rank == 0
            order = e.PrepareWorkers(
                self._ticket, job_state.restarts, hosts_store, assignment, delay, job_state
            )
            self._context.effects.append(order)
        elif job_state.store and assignment and assignment.generation > state.generation:
            self._start(job_state, assignment)

    def hear(self, heartbeat: m.Heartbeat) -> None:
        """Passes on what is new in a heartbeat."""
        if heartbeat.straggler and heartbeat.straggler != self.straggler:
            self._context.say(heartbeat.straggler)
        self.straggler = heartbeat.straggler
        if heartbeat.announcement is not None:
            self._announce(heartbeat.announcement)
        if heartbeat.has_progress and self._has_said_stall:
            self._has_said_stall = False
            self._context.say(Code.GOES_ON())
        if (leaver := heartbeat.leaver if self._running else None) != self._leaver:
            self._leaver = leaver
            self._context.effects.append(e.MindLeaver(leaver))

    def hear_of_stall(self, reason: Reason) -> None:
        """Says why the job stands still, unless an earlier coordinator has had that said."""
        if not (self._has_said_stall or self.finished):
            self._has_said_stall = reason.has(Code.STALLED)
            self._context.say(reason)

    def exit_barrier_outcome(self) -> Outcome | None:
        """Returns a success once this node has waited `--exit-barrier-timeout` for the others to end."""
        limit = self._context.timeouts.exit_barrier
        has_succeeded = self._running and self.state.exited and not self.state.failure
        if limit is None or not has_succeeded or not self._context.clock.reached(self._exited_at + limit):
            return None
        return Outcome(0, Code.LEFT_EXIT_BARRIER(node=self._context.node.name, seconds=limit))

    def leave_if_draining(self) -> None:
        """Cuts a drain short, as the job does not need this node's workers."""
        if self.state.drain:
            self.report(e.Leave(self.state.drain.outcome))

    def forget_run(self, reason: Reason) -> None:
        """Stops the workers, and drops all that belongs to the run."""
        self._active = True  # Even a spare may have workers, whose commits mean nothing in another run.
        self._context.say(reason)
        self._running = False
        self._halt(e.Keep.NONE, ends_run=True)
        self._announce("")
        self._released, self._discarded, self._has_said_stall = (0, 0), 0, False
        self.state = m.NodeState(loaded=self.state.loaded)

    def finish(self, outcome: Outcome) -> None:
        """Gives the agent its outcome, unless it has one."""
        if not self.finished:
            self.finished, self._active, self._running = True, False, False
            self._context.effects.append(e.Finish(outcome))

    def _start(self, job_state: JobState, assignment: Assignment) -> None:
        self._running = self.has_run = True
        self._stage = LoopStage.OUTSIDE
        ranks = HeldRanks(assignment.first_rank, assignment.local_ranks)
        state = replace(self.state, loaded=True, generation=assignment.generation, ranks=ranks)
        self.state = replace(state, exited=False, stalled=0.0, stall=None, profiles={})
        if size := placement.new_size(job_state, assignment):
            self._context.say(size)
        self._context.effects.append(e.Start(assignment, job_state))
        self._advance(job_state)

    def _announce(self, announcement: str) -> None:
        if announcement != self._context.announcement:
            self._context.announcement = announcement
            self._context.effects.append(e.Announce(announcement))

    def _advance(self, job_state: JobState) -> None:
        if job_state.stage > self._stage:
            self._stage = job_state.stage
            self._context.effects.append(e.Advance(job_state.stage))

    def _halt(self, keep: e.Keep, *, ends_run: bool = False) -> None:
        if self._running and self._last_reason is None and not self._context.is_voter:
            self._context.say(Code.LEFT_OUT())
        if self._active:
            self._active = self._running = False
            self._context.effects.append(e.Halt(keep, ends_run))


def _with_failure(state: m.NodeState, failure: Failure) -> m.NodeState:
    if not state.failure or failure.precedence < state.failure.precedence:
        state = replace(state, failure=failure)
    if not failure.maybe_consequence and len(state.failed_ranks) < MAX_FAILED_RANKS:
        state = replace(state, coincident={**state.coincident, failure.rank: failure.how})
    return replace(state, failed_ranks=(*state.failed_ranks, failure.rank)[:MAX_FAILED_RANKS])


def _with_stacks(reason: Reason, cause: Failure | None) -> Reason:
    """Adds the stacks of a hang, which no worker has printed."""
    if not cause or cause.kind not in (FailureKind.HANG, FailureKind.ABSENT):
        return reason
    blocks = (textwrap.indent(cause.detail, "  | "), textwrap.indent(cause.others, "  "))
    return Code.WITH_STACKS(reason, stacks="".join(f"\n{block}".rstrip() for block in blocks))
