"""One agent's whole part in membership: `step(now, event)` returns the effects. `events` lists both.

A peer either coordinates or follows. It coordinates when it starts and whenever it loses its coordinator, and
follows as soon as it meets a better one, which `discovery` judges.
"""

from msgspec import Struct
from msgspec.structs import replace

from reconvene.constants import HEARTBEAT
from reconvene.errors import NEVER_FORMED, NODE_LOST, USAGE
from reconvene.membership import discovery
from reconvene.membership import events as e
from reconvene.membership import messages as m
from reconvene.membership.context import OWN_LINK, BackendStatus, Context
from reconvene.membership.coordinator import Coordinator
from reconvene.membership.discovery import Following, Leading, OutgoingCall, Registration
from reconvene.membership.etcd import EtcdElection
from reconvene.membership.local_workers import LocalWorkers
from reconvene.membership.members import Neighbours
from reconvene.membership.model import JobPolicy, Node, Outcome, Route, Timeouts
from reconvene.membership.policy import admission, fixed_size
from reconvene.membership.policy.waiting import WaitTimer
from reconvene.membership.progress import HeardProgress, RankProgress
from reconvene.membership.state import JobState, LogPosition
from reconvene.membership.watches import Standbys, Watches
from reconvene.reasons import Code, Reason

# A node waits this long if its coordinator hangs up without a word, or two could call each other nonstop.
REJOIN_PAUSE = 0.1


class PeerView(Struct, frozen=True):
    """What a peer shows of itself between two steps."""

    run_age: float
    is_member: bool
    waiting_for: Reason | None
    straggler: Reason | None
    progress: RankProgress | None  # The job's, as the coordinator has last told it.
    coordinator: tuple[str, int] | None = None  # The address and port of the node that it follows.
    has_quorum: bool = False  # This and the rest are known only to a node that coordinates.
    lacks_nodes: bool = False
    spares: tuple[Node, ...] = ()


class Peer:
    """The state machine of one node. A one-node job has no registration. Secrets are made from `seed`."""

    def __init__(
        self,
        node: Node,
        policy: JobPolicy,
        timeouts: Timeouts,
        registration: Registration | None,
        now: float,
        seed: bytes = b"",
    ) -> None:
        self.done = False  # It has nothing more to say to anyone.
        self._context = context = Context(node, policy, timeouts, now, seed)
        self._workers = LocalWorkers(context)
        self._was_member = False  # It has been part of a working run.
        self._role: Leading | Following
        self._backend: discovery.RendezvousBackend | None = None
        if registration:
            backend = EtcdElection if policy.uses_etcd else discovery.DirectoryClient
            self._backend = backend(context, registration)
        self._wait = WaitTimer(context)
        self._watches = Watches(context)
        self._standbys = Standbys(context)
        self._heard = HeardProgress()
        self._stack_requests: dict[int, float] = {}  # When each open one was made.
        self._leave_by: float | None = None  # When a node that leaves stops waiting to be voted out.
        self._lead()

    @property
    def wake_at(self) -> float:
        """Returns when the next `Tick` is due."""
        return self._context.clock.wake_at

    @property
    def job_state(self) -> JobState | None:
        """Returns the latest job state that this node knows of."""
        return self._context.acceptor.job_state

    def view(self) -> PeerView:
        """Returns a snapshot of this node's part in the job."""
        context, role = self._context, self._role
        news = (self._wait.reason, self._workers.straggler, self._heard.progress)
        common = (context.acceptor.age, context.is_voter, *news)
        if isinstance(role, Following):
            return PeerView(*common, (role.call.address, role.call.port))
        followers, has_quorum = role.coordinator.followers, role.coordinator.has_quorum
        size = fixed_size.required(followers.known.values()).workers
        lacks_nodes = has_quorum and not admission.is_enough(context.acceptor, followers.nodes(), size=size)
        return PeerView(*common, None, has_quorum, lacks_nodes, tuple(followers.spares()))

    def step(self, now: float, event: e.Event) -> list[e.Effect]:
        """Takes one event, and returns the effects to carry out, in order."""
        context = self._context
        if self.done:
            return [e.StacksCollected(event.request, None)] if isinstance(event, e.CollectStacks) else []
        context.clock.advance(now)
        self._talk_to_self()
        self._handle(event)
        self._talk_to_self()
        if self.done:
            self._collect_stacks()
        else:
            self._watches.tick()
            self._standbys.tick()
        effects, context.effects = context.effects, []
        return effects

    def _talk_to_self(self) -> None:
        while self._context.to_self and not self.done:
            self._receive(OWN_LINK, self._context.to_self.popleft())

    def _handle(self, event: e.Event) -> None:
        role = self._role
        match event:
            case e.Connected(link) | e.Received(link) | e.Closed(link) if link in self._watches.by_link:
                self._watches.handle(event)
                if (dead := self._watches.dead) != self._workers.state.dead:
                    self._workers.note_deaths(dead)
                    self._send_state()
            case e.Connected(link) | e.Received(link) | e.Closed(link) if link in self._standbys.by_link:
                self._standbys.handle(event)
            case e.Connected(link) | e.Closed(link) if link in self._workers.link_probe.calls:
                self._workers.note_call(event)
                if not self._workers.link_probe.calls:
                    self._send_state()
            case e.Received(link, m.OpenWatch()) if link < OWN_LINK:
                self._context.send(link, m.OpenWatch(self._context.node.id))
            case e.Received(link, message):
                self._receive(link, message)
            case e.Tick():
                self._tick()
                self._collect_stacks()
            case e.Connected(link, route) if isinstance(role, Leading) and link in role.discovery.calls:
                role.discovery.connected(link, route)
            case e.Connected(link):
                self._context.close(link)
            case e.Closed():
                self._closed(event)
            case e.Answered():
                self._hear_backend(event)
            case e.CollectStacks(request):
                self._stack_requests[request] = self._context.clock.awake
                self._collect_stacks()
            case _:
                self._report(event)

    # Changing roles.

    def _lead(self, *, skip: tuple[str, ...] = (), pause: float = 0.0) -> None:
        context = self._context
        coordinator = Coordinator(context, BackendStatus(may_bootstrap=self._backend is None))
        self._role = Leading(coordinator, discovery.LeaderDiscovery(context, coordinator, pause, skip))
        context.send(OWN_LINK, self._join(None))

    def _follow(self, link: int, id: str, call: OutgoingCall) -> None:
        self._quit_role()
        self._context.coordinator_address = call.address
        self._role = Following(link, id, call, self._context.clock.awake, {})
        self._context.send(link, self._join(call.route))

    def _quit_role(self, last_message: m.ToFollower | None = None) -> None:
        self._context.to_self.clear()
        if isinstance(self._role, Following):
            for link in (self._role.link, *self._role.callers):
                self._context.close(link)
        else:
            self._role.coordinator.followers.close(last_message)
            self._role.discovery.close()
            if self._backend:
                self._backend.withdraw()

    def _lose_coordinator(self, role: Following, *, silent: bool, tries_standby: bool = True) -> None:
        """Joins the first standby that is connected, or else coordinates until it finds a better node."""
        context = self._context
        context.close(role.link)
        skip = role.silent if role.awaits_standby else ()
        skip += (role.id,) if silent else ()
        if tries_standby and (taken := self._standbys.take(skip=(role.id, *skip))):
            link, standby = taken
            member = standby.member
            call = OutgoingCall(member.address, member.node.port, member.node.id, standby.route)
            context.coordinator_address = call.address
            self._role = Following(link, member.node.id, call, context.clock.awake, role.callers)
            self._role.is_standby, self._role.silent = True, skip
            context.send(link, self._join(call.route))
            return
        has_just_called = not (role.has_answered or role.is_standby)
        self._lead(skip=skip, pause=REJOIN_PAUSE if has_just_called else 0.0)
        self._talk_to_self()
        for link, message in role.callers.items():
            self._receive(link, message)

    def _abandon_run(self, reason: Reason) -> None:
        self._quit_role(m.AbandonRun(reason))
        self._workers.leave_if_draining()
        if self._workers.finished:
            self.done = True
        else:
            self._workers.forget_run(reason)
            self._context.forget_run()
            self._lead()

    def _end(self, outcome: Outcome | None = None, *, with_followers: bool = False) -> None:
        if outcome:
            self._workers.finish(outcome)
        self._quit_role(m.Reject(outcome) if outcome and with_followers else None)
        self.done = True

    def _join(self, route: Route | None) -> m.Join:
        context, acceptor = self._context, self._context.acceptor
        return m.Join(
            node=context.node,
            policy=context.own_policy,
            route=route,
            state=self._workers.state,
            run=acceptor.run,
            number=acceptor.number,
            undecided=acceptor.accepted is not None,
            acked_ago=context.clock.awake - acceptor.acked_at,
            was_member=self._was_member,
            former_commands=context.former_commands if self._was_member and not acceptor.run else (),
            stamp=context.clock.now,
            awake=context.clock.awake,
        )

    # Time.

    def _tick(self) -> None:
        context, role, clock = self._context, self._role, self._context.clock
        clock.wake_at = clock.now + HEARTBEAT
        if context.acceptor.neighbours.size > 1 and (success := self._workers.exit_barrier_outcome()):
            context.say(success.reason)
            self._report(e.Leave(success))
        if self._leave_by is not None and clock.reached(self._leave_by):
            self._end()
        elif reason := self._wait.tick():
            status = NODE_LOST if self._was_member or self._workers.has_run else NEVER_FORMED
            self._end(Outcome(status, reason), with_followers=True)
        elif isinstance(role, Leading):
            self._coordinate(role)
        elif clock.reached(role.heard_at + role.patience(context.acceptor.policy.heartbeat_timeout)):
            self._lose_coordinator(role, silent=True, tries_standby=not role.awaits_standby)

    def _coordinate(self, role: Leading) -> None:
        coordinator = role.coordinator
        if conflict := coordinator.followers.conflict:
            self._end(conflict, with_followers=conflict.status == USAGE)
        elif job_state := coordinator.review():
            self._learn(job_state, self._context.acceptor.age, is_ours=True)
        elif discovery.has_lost_run(self._context, role):
            self._abandon_run(Code.OTHER_NODES_ENDED())
        else:
            coordinator.heartbeat()
            role.discovery.tick()
            self._watches.warn_of_firewalls(coordinator.followers)
            if self._backend:
                self._backend.tick(role)

    def _collect_stacks(self) -> None:
        """Answers each open `CollectStacks` whose stacks have come, or cannot come."""
        coordinator = self._role.coordinator if isinstance(self._role, Leading) and not self.done else None
        for request, asked_at in list(self._stack_requests.items()):
            groups = coordinator.stack_request.poll_or_request(asked_at) if coordinator else None
            if groups is not None or not coordinator:
                del self._stack_requests[request]
                self._context.effects.append(e.StacksCollected(request, groups))

    # Job states.

    def _learn(
        self, job_state: JobState, age: float, *, neighbours: Neighbours | None = None, is_ours: bool = False
    ) -> None:
        role = self._role
        self._context.acceptor.learn(job_state, age, neighbours)
        self._workers.obey(job_state)
        if isinstance(role, Leading):
            role.coordinator.publish(is_ours=is_ours)
            role.discovery.start_over()
        if job_state.outcome:
            self._end()
        elif isinstance(role, Leading) and not role.coordinator.can_be_followed:
            self._quit_role()
            self._lead()

    def _hear_coordinator(self, link: int, message: m.AnyMessage) -> None:
        context, acceptor = self._context, self._context.acceptor
        match message:
            case m.Heartbeat(lease=lease, waiting_for=waiting_for, viable=viable):
                acceptor.take_lease(lease)
                self._was_member |= viable and bool(acceptor.run)
                is_finished = self._workers.finished
                self._wait.update(None if is_finished else waiting_for, viable=viable or is_finished)
                self._workers.hear(message)
                self._heard.hear(message.progress, message.stamp, context.clock.now)
                if link != OWN_LINK:
                    context.spares = message.spares
                    context.send(link, replace(acceptor.acknowledge(message), progress=context.progress))
            case m.RequestStacks(name):
                context.effects.append(e.Inspect(name))
            case m.StallNews(reason):
                self._workers.hear_of_stall(reason)
            case m.Prepare(number, ballot) if number == acceptor.number + 1:
                context.send(link, acceptor.promise(ballot))
            case m.Accept(proposal) if self.job_state and proposal.job_state.number == acceptor.number + 1:
                context.send(link, acceptor.accept(proposal.in_full(self.job_state)))
            case m.Learn():
                self._hear_decision(message)
            case m.Reject(outcome):
                self._end(outcome)
            case m.AbandonRun(reason):
                self._abandon_run(reason)

    def _hear_decision(self, learn: m.Learn) -> None:
        acceptor, workers = self._context.acceptor, self._workers
        job_state = learn.job_state or (acceptor.accepted and acceptor.accepted.job_state)
        if job_state and learn.number > acceptor.number:
            job_state = job_state.in_full(self.job_state) if self.job_state else job_state
            self._learn(job_state, learn.age, neighbours=learn.neighbours)
        if self.done or learn.number != acceptor.number:
            return
        before = workers.state
        workers.take_part(learn)
        if workers.is_gone and learn.node_rank is None:
            self._end()
        elif workers.state is not before:
            self._send_state()

    def _hear_backend(self, event: e.Answered) -> None:
        assert self._backend
        role = self._role if isinstance(self._role, Leading) else None
        match self._backend.answered(event.answer, role):
            case m.StateKey(job_state, age) if role:
                self._learn(job_state, age, is_ours=role.coordinator.has_proposed(job_state))
            case m.AbandonRun(reason):
                self._abandon_run(reason)
            case discovery.EndNode(outcome, with_followers):
                self._end(outcome, with_followers=with_followers)

    def _report(self, report: e.Report) -> None:
        context, before = self._context, self._workers.state
        self._workers.report(report)
        if self._workers.state is not before:
            self._send_state()
        if self._workers.is_gone and self._leave_by is None:
            # A voter stays until a job state leaves it out, so that the others keep their quorum.
            self._leave_by = context.clock.awake + context.timeouts.close
            if not context.is_voter:
                self._end()

    def _send_state(self) -> None:
        link = self._role.link if isinstance(self._role, Following) else OWN_LINK
        self._context.send(link, self._workers.state)

    # Other nodes.

    def _receive(self, link: int, message: m.AnyMessage) -> None:
        role = self._role
        if isinstance(role, Following):
            self._receive_as_follower(role, link, message)
        elif isinstance(message, m.ToCoordinator):
            role.coordinator.receive(link, message)
        elif link == OWN_LINK:
            self._hear_coordinator(link, message)
        elif isinstance(message, m.Hello) and link in role.discovery.calls:
            self._hear_callee(role, link, message)
        elif isinstance(message, m.Hello) and link < OWN_LINK:
            self._answer_call(link, message)
        elif isinstance(message, m.CatchUp):
            self._catch_up(message.job_state, message.age)

    def _receive_as_follower(self, role: Following, link: int, message: m.AnyMessage) -> None:
        if link == role.link and isinstance(message, m.Hello):  # The standby's coordinator is still there.
            self._lose_coordinator(role, silent=False, tries_standby=False)
        elif link == role.link:
            role.heard_at, role.has_answered = self._context.clock.awake, True
            while role.callers:
                self._answer_call(*role.callers.popitem())
            self._hear_coordinator(link, message)
        elif isinstance(message, m.Hello | m.Join) and link < OWN_LINK:
            role.callers[link] = message
        elif isinstance(message, m.NodeState) and isinstance(join := role.callers.get(link), m.Join):
            role.callers[link] = replace(join, state=message)
        elif isinstance(message, m.CatchUp) and not self._context.acceptor.run:
            self._lose_coordinator(role, silent=False)
            self._catch_up(message.job_state, message.age)
        else:
            role.callers.pop(link, None)
            self._context.close(link)

    def _closed(self, event: e.Closed) -> None:
        role, link = self._role, event.link
        if isinstance(role, Following):
            role.callers.pop(link, None)
            if link == role.link:
                self._lose_coordinator(role, silent=False)
        elif link not in role.discovery.calls:
            role.coordinator.disconnect(link)
        else:
            call = role.discovery.end(link, refused=event.ending is e.LinkEnding.REFUSED)
            obstacle = Code.COORDINATOR_AT(address=call.address, port=call.port, error=event.error)
            role.coordinator.note_obstacle(obstacle)
            if event.ending is e.LinkEnding.REJECTED and not self._context.acceptor.run:
                self._end(Outcome(USAGE, Code.CANNOT_JOIN(obstacle, host=self._context.node.host)))

    def _answer_call(self, link: int, caller: m.Hello | m.Join) -> None:
        theirs = caller.position if isinstance(caller, m.Hello) else LogPosition()
        self._context.send(link, discovery.answer(self._context, self._role, theirs))

    def _catch_up(self, job_state: JobState, age: float) -> None:
        if discovery.is_news(self._context, job_state):
            self._learn(job_state, age)

    def _hear_callee(self, role: Leading, link: int, hello: m.Hello) -> None:
        """Brings whichever of the two is behind up to date, and follows a callee that is the better one."""
        context, acceptor, theirs = self._context, self._context.acceptor, hello.position
        is_other_run = bool(acceptor.run and theirs.run and theirs.run != acceptor.run)
        call = role.discovery.end(link, dead=is_other_run or hello.id != role.discovery.calls[link].wanted)
        if is_other_run:
            if discovery.should_yield(context, role.coordinator, hello):
                self._abandon_run(Code.OTHER_RUN(address=call.address))
        elif hello.job_state and acceptor.run:
            self._catch_up(hello.job_state, theirs.age)
        elif acceptor.job_state and theirs.number < acceptor.number and hello.id in acceptor.voters:
            context.send(link, m.CatchUp(acceptor.job_state, acceptor.age))
        leading = self._role  # Learning or giving up may have changed the role.
        if self.done or not isinstance(leading, Leading):
            context.close(link)
        elif discovery.should_follow(context, leading.coordinator.has_quorum, hello):
            self._follow(link, hello.id, call)
        else:
            context.close(link)
            if hello.follows and not leading.coordinator.has_quorum and hello.follows[1] != context.node.port:
                leading.discovery.call(hello.follows[0] or call.address, hello.follows[1])
