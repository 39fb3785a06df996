"""One agent's whole part in membership: `step(now, event)` returns the effects.

A peer either coordinates or follows. It coordinates when it starts and whenever it loses its
coordinator, and follows as soon as it meets one that takes `precedence`.
"""

from dataclasses import dataclass

from reconvene.constants import HEARTBEAT
from reconvene.errors import NEVER_FORMED, NODE_LOST, USAGE
from reconvene.membership import arbiter, directory, precedence
from reconvene.membership import events as e
from reconvene.membership import messages as m
from reconvene.membership.advocate import Advocate, Late, Superseded
from reconvene.membership.context import OWN_LINK, Context
from reconvene.membership.coordinator import Coordinator
from reconvene.membership.knocker import Knocker, Listing
from reconvene.membership.member import LocalWorkers
from reconvene.membership.model import JobPolicy, Node, Outcome, Route, Timeouts
from reconvene.membership.search import Call, Search
from reconvene.membership.state import JobState
from reconvene.membership.waiting import Wait
from reconvene.membership.watches import Watches
from reconvene.reasons import Code

# After a coordinator has hung up without a word, so that two nodes cannot chase each other at full speed.
REJOIN_PAUSE = 0.1


@dataclass
class Leading:
    coordinator: Coordinator
    search: Search


@dataclass
class Following:
    link: int
    id: str
    call: Call
    heard: float
    callers: dict[int, m.Hello]
    """Each is answered once we know whether our coordinator is still there."""
    welcomed: bool = False


class Peer:
    def __init__(
        self, node: Node, policy: JobPolicy, timeouts: Timeouts, listing: Listing | None, now: float
    ) -> None:
        """A one-node job has no listing."""
        self.context = context = Context(node, policy, timeouts, now)
        self.member = LocalWorkers(context)
        self.veteran = False
        """It has been part of a working run."""
        self.done = False
        """It has nothing more to say to anyone."""
        self.role: Leading | Following
        self._knocker = listing and (Advocate if policy.uses_etcd else Knocker)(context, listing)
        self.wait = Wait(context)
        self._watches = Watches(context)
        self._firewalled: set[str] = set()
        self._leave_by: float | None = None
        self._lead()

    @property
    def wake_at(self) -> float:
        return self.context.clock.wake_at

    def step(self, now: float, event: e.Event) -> list[e.Effect]:
        context = self.context
        if not self.done:
            context.clock.advance(now)
            self._talk_to_self()
            self._handle(event)
            self._talk_to_self()
        if not self.done:
            self._watches.tick()
        effects, context.effects = context.effects, []
        return effects

    def _talk_to_self(self) -> None:
        while self.context.to_self and not self.done:
            self._receive(OWN_LINK, self.context.to_self.popleft())

    def _handle(self, event: e.Event) -> None:
        role = self.role
        match event:
            case e.Connected(link) | e.Received(link) | e.Closed(link) if link in self._watches.by_link:
                self._watches.handle(event)
                if (dead := self._watches.dead) != self.member.state.dead:
                    self._report(e.SawDeaths(dead))
            case e.Received(link, m.Watch()) if link < OWN_LINK:
                self.context.send(link, m.Watch(self.context.node.id))
            case e.Received(link, message):
                self._receive(link, message)
            case e.Tick():
                self._tick()
            case e.Connected(link, route) if isinstance(role, Leading) and link in role.search.calls:
                role.search.connected(link, route)
            case e.Connected(link):
                self.context.close(link)
            case e.Closed():
                self._closed(event)
            case e.Answered(answer):
                self._answered(answer)
            case e.Ruled(answer):
                self._ruled(answer)
            case _:
                self._report(event)

    # Changing roles.

    def _lead(self, *, skip: str = "", pause: float = 0.0) -> None:
        context = self.context
        coordinator = Coordinator(context)
        coordinator.may_found = self._knocker is None
        search = Search(context, coordinator, not_before=context.clock.awake + pause, skip=skip)
        self.role = Leading(coordinator, search)
        context.send(OWN_LINK, self._join(None))

    def _follow(self, link: int, id: str, call: Call) -> None:
        self._quit_role()
        self.context.coordinator_address = call.address
        self.role = Following(link, id, call, self.context.clock.awake, {})
        self.context.send(link, self._join(call.route))

    def _quit_role(self, farewell: m.ToMember | None = None) -> None:
        self.context.to_self.clear()
        if isinstance(self.role, Following):
            for link in (self.role.link, *self.role.callers):
                self.context.close(link)
        else:
            self.role.coordinator.seats.close(farewell)
            self.role.search.close()
            if self._knocker:
                self._knocker.withdraw()

    def _lose_coordinator(self, role: Following, *, silent: bool) -> None:
        self.context.close(role.link)
        self._lead(skip=role.id if silent else "", pause=0.0 if role.welcomed else REJOIN_PAUSE)
        self._talk_to_self()
        for link, hello in role.callers.items():
            self._answer(link, hello)

    def _give_up_run(self, reason: str) -> None:
        self._quit_role(m.Disband(reason))
        self.member.let_go()
        if self.member.finished:
            self.done = True
        else:
            self.member.forget_run(reason)
            self.context.forget_run()
            self._lead()

    def _end(self, outcome: Outcome | None = None, *, for_all: bool = False) -> None:
        if outcome:
            self.member.finish(outcome)
        self._quit_role(m.Dismiss(outcome) if outcome and for_all else None)
        self.done = True

    def _join(self, route: Route | None) -> m.Join:
        context, ledger = self.context, self.context.ledger
        return m.Join(
            node=context.node,
            policy=context.own_policy,
            route=route,
            state=self.member.state,
            run=ledger.run,
            number=ledger.number,
            undecided=ledger.accepted is not None,
            vouched_ago=context.clock.awake - ledger.vouched,
            veteran=self.veteran,
            former_commands=() if ledger.run or not self.veteran else context.former_commands,
            stamp=context.clock.now,
        )

    # Time.

    def _tick(self) -> None:
        context, role = self.context, self.role
        clock = context.clock
        clock.wake_at = clock.now + HEARTBEAT
        if len(context.ledger.voters) > 1 and (success := self.member.exit_barrier_outcome()):
            context.say(success.reason)
            self._report(e.Leave(success))
        if self._leave_by is not None and clock.reached(self._leave_by):
            self._end()
        elif reason := self.wait.tick():
            self._end(
                Outcome(
                    NODE_LOST if self.veteran or self.member.has_run else NEVER_FORMED, Code.TEXT(text=reason)
                ),
                for_all=True,
            )
        elif isinstance(role, Leading):
            self._coordinate(role.coordinator, role.search)
        elif clock.reached(role.heard + context.ledger.policy.heartbeat_timeout):
            self._lose_coordinator(role, silent=True)

    def _coordinate(self, coordinator: Coordinator, search: Search) -> None:
        if conflict := coordinator.seats.conflict:
            self._end(conflict, for_all=conflict.status == USAGE)
        elif job_state := coordinator.review():
            self._learn(job_state, self.context.ledger.age, news=False)
        elif self._is_stranded(coordinator, search):
            self._give_up_run("the job's other nodes have ended, and may have gone on without this one first")
        else:
            coordinator.pulse()
            search.tick()
            self._warn_of_firewalls(coordinator)
            if self._knocker:
                self._knocker.tick(coordinator, search)

    def _warn_of_firewalls(self, coordinator: Coordinator) -> None:
        for node, since in self._watches.refusals():
            seat = coordinator.seats.present.get(node.id)
            if seat and seat.echoed > since and node.id not in self._firewalled:
                self._firewalled.add(node.id)
                self.context.say(
                    f"port {node.port} of {node.name} refuses calls although that node is alive; open the "
                    "firewall between the nodes, or the job may not survive the loss of its coordinator"
                )

    def _is_stranded(self, coordinator: Coordinator, search: Search) -> bool:
        """Tells whether this run can never decide again, as the other voters are gone.

        Refused calls may be a firewall's doing, so they count only once a new node waits to start again.
        """
        ledger = self.context.ledger
        if not ledger.run or ledger.policy.uses_etcd or coordinator.in_office:
            return False
        seats = coordinator.seats.present.items()
        has_newcomer = any(id not in ledger.voters and not seat.join.veteran for id, seat in seats)
        # No newcomer can follow a spare, which has no workers to lose either.
        gone = search.refusing if has_newcomer or not coordinator.can_be_followed else set()
        is_alone = all(entry.node.id in gone for entry in coordinator.missing)
        return is_alone and self._adrift(coordinator)

    def _adrift(self, coordinator: Coordinator) -> bool:
        """Out of office for longer than a takeover explains."""
        deadline = coordinator.out_of_office_since + self.context.ledger.policy.heartbeat_timeout
        return not coordinator.in_office and self.context.clock.reached(deadline)

    # JobStates.

    def _learn(self, job_state: JobState, age: float, *, news: bool = True) -> None:
        context, role = self.context, self.role
        context.ledger.learn(job_state, age)
        self.member.obey(job_state)
        if isinstance(role, Leading):
            role.coordinator.announce(news=news)
            role.search.start_over()
        if job_state.outcome:
            self._end()
        elif isinstance(role, Leading) and not role.coordinator.can_be_followed:
            self._quit_role()
            self._lead()

    def _hear_coordinator(self, link: int, message: m.AnyMessage) -> None:
        context, ledger = self.context, self.context.ledger
        match message:
            case m.Pulse(stamp, lease, waiting_for, viable, spares, straggler):
                ledger.lease = max(ledger.lease, lease)
                self.veteran |= viable and bool(ledger.run)
                self.wait.update(
                    "" if self.member.finished else waiting_for, viable=viable or self.member.finished
                )
                self.member.hear_of(straggler)
                if link != OWN_LINK:
                    ledger.vouched, context.spares = context.clock.awake, spares
                    context.send(link, m.Alive(stamp, context.clock.now))
            case m.Inquire(name):
                context.effects.append(e.Inspect(name))
            case m.Canvass(number, ballot) if number == ledger.number + 1:
                context.send(link, ledger.promise(ballot))
            case m.Propose(proposal) if ledger.job_state and proposal.job_state.number == ledger.number + 1:
                context.send(link, ledger.vote(proposal.in_full(ledger.job_state)))
            case m.Commit():
                self._commit(link, message)
            case m.Dismiss(outcome):
                self._end(outcome)
            case m.Disband(reason):
                self._give_up_run(reason)

    def _commit(self, link: int, commit: m.Commit) -> None:
        ledger = self.context.ledger
        if commit.number > ledger.number and (
            job_state := commit.job_state or (ledger.accepted and ledger.accepted.job_state)
        ):
            self._learn(job_state, commit.age)
        if self.done or commit.number != ledger.number:
            return
        state = self.member.state
        self.member.take_part(commit)
        if self.member.is_gone and commit.node_rank is None:
            self._end()
        elif self.member.state is not state:
            self.context.send(link, self.member.state)

    def _report(self, report: e.Report) -> None:
        context, state = self.context, self.member.state
        self.member.report(report)
        if self.member.state is not state:
            context.send(self.role.link if isinstance(self.role, Following) else OWN_LINK, self.member.state)
        if self.member.is_gone and self._leave_by is None:
            # A voter stays until a job state leaves it out, so that the others keep their quorum.
            self._leave_by = context.clock.awake + context.timeouts.close
            if context.node.id not in context.ledger.voters:
                self._end()

    # Other nodes.

    def _receive(self, link: int, message: m.AnyMessage) -> None:
        role = self.role
        if isinstance(role, Following):
            if link == role.link:
                role.heard, role.welcomed = self.context.clock.awake, True
                while role.callers:
                    self._answer(*role.callers.popitem())
                self._hear_coordinator(link, message)
            elif isinstance(message, m.Hello) and link < OWN_LINK:
                role.callers[link] = message
            elif isinstance(message, m.News) and not self.context.ledger.run:
                self._lose_coordinator(role, silent=False)
                self._hear_news(message.job_state, message.age)
            else:
                self.context.close(link)
        elif isinstance(message, m.ToCoordinator):
            role.coordinator.receive(link, message)
        elif link == OWN_LINK:
            self._hear_coordinator(link, message)
        elif isinstance(message, m.Hello) and link in role.search.calls:
            self._meet(role, link, message)
        elif isinstance(message, m.Hello) and link < OWN_LINK:
            self._answer(link, message)
        elif isinstance(message, m.News):
            self._hear_news(message.job_state, message.age)

    def _closed(self, event: e.Closed) -> None:
        role, link = self.role, event.link
        if isinstance(role, Following):
            role.callers.pop(link, None)
            if link == role.link:
                self._lose_coordinator(role, silent=False)
        elif link not in role.search.calls:
            role.coordinator.disconnect(link)
        else:
            call = role.search.end(link, refused=event.ending is e.Ending.REFUSED)
            role.coordinator.obstacle = where = (
                f"the coordinator at {call.address} port {call.port}: {event.why}"
            )
            if event.ending is e.Ending.REJECTED and not self.context.ledger.run:
                self._end(Outcome(USAGE, Code.TEXT(text=f"{self.context.node.host} cannot join {where}")))

    def _answer(self, link: int, caller: m.Hello) -> None:
        context, role, ledger = self.context, self.role, self.context.ledger
        job_state = precedence.job_state_for(ledger, caller.standing)
        if isinstance(role, Leading):
            standing = ledger.standing(role.coordinator.in_office)
            context.send(
                link, m.Hello(context.node.id, standing, role.coordinator.can_be_followed, None, job_state)
            )
        else:
            call = role.call
            follows = (None if call.route and call.route.within_one_host else call.address, call.port)
            context.send(link, m.Hello(context.node.id, ledger.standing(False), False, follows, job_state))

    def _hear_news(self, job_state: JobState, age: float) -> None:
        if precedence.is_news(self.context, job_state):
            self._learn(job_state, age)

    def _meet(self, role: Leading, link: int, hello: m.Hello) -> None:
        """The answer to a call of ours."""
        context, ledger, theirs = self.context, self.context.ledger, hello.standing
        strangers = bool(ledger.run and theirs.run and theirs.run != ledger.run)
        call = role.search.end(link, dead=strangers or hello.id != role.search.calls[link].wanted)
        if strangers:
            ours = role.coordinator
            if (ours.in_office or self._adrift(ours)) and precedence.should_yield(
                context, ours.in_office, hello
            ):
                self._give_up_run(
                    f"another run of this job goes on at {call.address}; this one stops and joins it"
                )
        elif hello.job_state and ledger.run:
            self._hear_news(hello.job_state, theirs.age)
        elif ledger.job_state and theirs.number < ledger.number and hello.id in ledger.voters:
            context.send(link, m.News(ledger.job_state, ledger.age))
        if self.done or not isinstance(self.role, Leading):
            context.close(link)
        elif precedence.should_follow(context, self.role.coordinator.in_office, hello):
            self._follow(link, hello.id, call)
        else:
            context.close(link)
            if (
                hello.follows
                and not self.role.coordinator.in_office
                and hello.follows[1] != context.node.port
            ):
                self.role.search.call(hello.follows[0] or call.address, hello.follows[1])

    def _answered(self, answer: directory.Answer) -> None:
        assert isinstance(self._knocker, Knocker)
        leading = self.role if isinstance(self.role, Leading) else None
        clash = self._knocker.answered(answer, leading.coordinator if leading else None)
        if clash:
            self._end(Outcome(USAGE, Code.TEXT(text=clash)), for_all=True)
        elif leading and isinstance(answer, directory.Elsewhere) and answer.address:
            leading.search.call(answer.address, answer.port)

    def _ruled(self, answer: arbiter.Answer) -> None:
        assert isinstance(self._knocker, Advocate)
        if not isinstance(role := self.role, Leading):
            self._knocker.note(answer)
            return
        match self._knocker.answered(answer, role.coordinator, role.search):
            case arbiter.Record(job_state, age):
                self._learn(job_state, age, news=not role.coordinator.has_proposed(job_state))
            case Superseded(reason):
                self._give_up_run(reason)
            case Late(outcome):
                self._end(outcome)
            case Outcome() as outcome:
                self._end(outcome, for_all=True)
