"""How a node that coordinates finds the job's other nodes, is found by them, and settles who follows whom."""

import itertools
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Protocol

from msgspec import Struct
from msgspec.structs import replace

from reconvene.constants import LOOPBACK
from reconvene.errors import USAGE
from reconvene.membership import directory
from reconvene.membership import events as e
from reconvene.membership import messages as m
from reconvene.membership.clock import NEVER
from reconvene.membership.context import Context
from reconvene.membership.coordinator import Coordinator
from reconvene.membership.members import JobMember
from reconvene.membership.model import Outcome, Route
from reconvene.membership.policy import admission
from reconvene.membership.state import JobState, LogPosition
from reconvene.reasons import Code, Reason

SENIOR_PATIENCE = 0.9  # How long an earlier voter in the succession gets, before the next is called too.
STANDBY_PATIENCE = 0.5  # A standby has this share of the heartbeat timeout to answer a Join.
FIRST_RETRY = 0.02
MAX_RETRY = 0.5
MAX_CALLS = 256
JOIN_TIME = 0.0005  # In a large job, a successor waits this long for each member's Join before it calls any.
# A callee may hold its answer for the heartbeat timeout, to hear from its coordinator. It gets this on top.
ANSWER_MARGIN = 1.0
BACKEND_RETRY = 0.2
TAKEOVER = 1.0  # In a takeover every node coordinates for a moment, so each waits this long to register.


@dataclass
class OutgoingCall:
    """A call to another node that has yet to be answered."""

    address: str
    port: int
    wanted: str | None  # The voter that should answer, or None if we were only told to try there.
    route: Route | None = None
    deadline: float | None = None  # It is set once connected, as a dial has its own.


class LeaderDiscovery:
    """A coordinator's calls to the nodes that do not follow it.

    Without a quorum, it first tries its seniors, the voters before it in the succession, one at a time, as
    one of them should coordinate. So a takeover costs each node a call or two. Only a coordinator that finds
    none, or has a quorum, calls all who are missing: to be found by them, and to learn which have left.
    """

    def __init__(
        self, context: Context, coordinator: Coordinator, pause: float, skip: Collection[str]
    ) -> None:
        self._context = context
        self._coordinator = coordinator
        self._skip = skip  # The coordinators that have just fallen silent.
        self.calls: dict[int, OutgoingCall] = {}
        self.has_no_senior = False  # It has no senior left to wait for.
        self.refusing: set[str] = set()  # The voters whose ports refused our last call: dead, or firewalled.
        self._seniors: deque[JobMember] | None = None
        self._senior_call: int | None = None
        self._next_senior_at = context.clock.awake + pause
        neighbours = context.acceptor.neighbours
        self._all_come_by = context.clock.awake + (0 if neighbours.is_small else neighbours.size * JOIN_TIME)
        self._retry_at: dict[str, float] = {}
        self._retry_delays: dict[str, float] = {}

    def start_over(self) -> None:
        """Forgets whom it has tried, as there is a new job state."""
        self._seniors = None
        self._retry_at.clear()
        self._retry_delays.clear()

    def tick(self) -> None:
        """Gives up the calls that are overdue, and makes those that are due."""
        clock, coordinator = self._context.clock, self._coordinator
        for link, call in list(self.calls.items()):
            if call.deadline and clock.reached(call.deadline):
                self._context.close(link)
                self.end(link)
        self.has_no_senior = not coordinator.missing or coordinator.has_quorum or self._tried_seniors()
        if self.has_no_senior and clock.reached(self._all_come_by):
            self._call_missing()

    def call(self, address: str, port: int, wanted: str | None = None) -> int | None:
        """Calls a node and returns the link, unless a call to that port is open already."""
        if any(call.port == port and call.address == address for call in self.calls.values()):
            return None
        link = self._context.dial(address, port)
        self.calls[link] = OutgoingCall(address, port, wanted)
        return link

    def connected(self, link: int, route: Route) -> None:
        """Says Hello on a call that has gone through."""
        context, call = self._context, self.calls[link]
        call.route = route
        call.deadline = context.clock.awake + context.acceptor.policy.heartbeat_timeout + ANSWER_MARGIN
        context.send(link, m.Hello(context.node.id, context.acceptor.position(self._coordinator.has_quorum)))

    def end(self, link: int, *, dead: bool = False, refused: bool = False) -> OutgoingCall:
        """Returns a call that is over. Its voter is tried again later, unless the answer proves it `dead`."""
        call, clock = self.calls.pop(link), self._context.clock
        if voter := call.wanted:
            self.refusing.discard(voter)
            if refused:
                self.refusing.add(voter)
            if dead:
                self._context.acceptor.note_deaths([voter])
            else:
                delay = self._retry_delays.get(voter, FIRST_RETRY)
                self._retry_at[voter] = clock.awake + delay
                self._retry_delays[voter] = min(2 * delay, MAX_RETRY)
        if link == self._senior_call:
            self._next_senior_at = clock.awake
        self._coordinator.review_soon()
        return call

    def close(self) -> None:
        """Hangs up on all calls."""
        for link in self.calls:
            self._context.close(link)

    def _tried_seniors(self) -> bool:
        """Calls the next senior when that is due, and tells whether all have had their time."""
        context = self._context
        if self._seniors is None:
            members = context.acceptor.membership.members
            self._seniors = deque(itertools.takewhile(lambda each: each.node.id != context.node.id, members))
        while context.clock.reached(self._next_senior_at):
            if not self._seniors:
                return True
            senior = self._seniors.popleft()
            is_skipped = senior.node.id in self._skip or senior.node.id in context.acceptor.dead
            if not is_skipped and (link := self._call_voter(senior)):
                self._senior_call, self._next_senior_at = link, context.clock.awake + SENIOR_PATIENCE
        return False

    def _call_missing(self) -> None:
        def due(member: JobMember) -> float:
            return self._retry_at.get(member.node.id, 0.0)

        busy = {call.wanted for call in self.calls.values()}
        idle = (member for member in self._coordinator.missing if member.node.id not in busy)
        for member in sorted(idle, key=due):
            if len(self.calls) >= MAX_CALLS or not self._context.clock.reached(due(member)):
                return
            self._call_voter(member)

    def _call_voter(self, member: JobMember) -> int | None:
        address: str | None = member.address
        if address == LOOPBACK and not self._context.is_voter:
            address = self._context.coordinator_address  # All voters are on one host, which may not be ours.
        return self.call(address, member.node.port, member.node.id) if address else None


@dataclass
class Leading:
    """The role of a node that follows no other."""

    coordinator: Coordinator
    discovery: LeaderDiscovery


@dataclass
class Following:
    """The role of a node whose coordinator is another."""

    link: int
    id: str
    call: OutgoingCall
    heard_at: float
    # Each is answered once we know whether our coordinator is still there.
    callers: dict[int, m.Hello | m.Join]
    is_standby: bool = False  # We have sent our Join without asking whether that node coordinates.
    silent: tuple[str, ...] = ()  # The nodes whose silence has led us to that standby.
    has_answered: bool = False  # The coordinator has sent something since our Join.

    @property
    def awaits_standby(self) -> bool:
        """Tells whether it is still open if that node coordinates."""
        return self.is_standby and not self.has_answered

    def patience(self, heartbeat_timeout: float) -> float:
        """Returns for how long that node may be silent."""
        return heartbeat_timeout * STANDBY_PATIENCE if self.awaits_standby else heartbeat_timeout


def answer(context: Context, role: Leading | Following, theirs: LogPosition) -> m.Hello:
    """Returns the Hello for a caller that is so far along."""
    acceptor, id = context.acceptor, context.node.id
    needs_ours = theirs.run and (theirs.run != acceptor.run or theirs.number < acceptor.number)
    job_state = acceptor.job_state if needs_ours else None
    if isinstance(role, Leading):
        position = acceptor.position(role.coordinator.has_quorum)
        return m.Hello(id, position, role.coordinator.can_be_followed, None, job_state)
    address = None if role.call.route and role.call.route.within_one_host else role.call.address
    return m.Hello(id, acceptor.position(False), False, (address, role.call.port), job_state)


def should_follow(context: Context, has_quorum: bool, hello: m.Hello) -> bool:
    """Tells whether to follow a callee. In a run, it must be a voter that has a quorum or is our senior."""
    acceptor, us = context.acceptor, context.node.id
    if not hello.coordinates or hello.id == us:
        return False
    if not acceptor.run:
        return True
    if hello.position.run != acceptor.run or hello.id not in acceptor.voters or has_quorum:
        return False
    return hello.position.has_quorum or hello.id == next(id for id in acceptor.voters if id in (hello.id, us))


def should_yield(context: Context, ours: Coordinator, hello: m.Hello) -> bool:
    """Tells whether to give way to a callee's run of the same job. With etcd, the record says that better."""
    if not (ours.has_quorum or _has_long_lacked_quorum(context, ours)) or context.acceptor.policy.uses_etcd:
        return False
    if not hello.job_state or not hello.position.outranks(context.acceptor.position(ours.has_quorum)):
        return False
    policy, membership = hello.job_state.policy, hello.job_state.membership.unpack()
    other = membership.members[0].node
    return not (
        admission.disagreement(other, policy, context.node, context.own_policy)
        or admission.another_job(other, policy, membership.commands, context.node)
    )


def is_news(context: Context, job_state: JobState) -> bool:
    """Tells whether this node should learn a job state that it has heard of in a call."""
    acceptor = context.acceptor
    if acceptor.run:
        return job_state.run == acceptor.run and job_state.number > acceptor.number
    # The node that started the run may have died before it could tell this one.
    return job_state.membership.unpack().includes(context.node.id)


def has_lost_run(context: Context, role: Leading) -> bool:
    """Tells whether this run can never decide again, as the other voters are gone.

    Refused calls may be a firewall's doing, so they count only once a new node waits to start again.
    """
    acceptor, coordinator = context.acceptor, role.coordinator
    if not acceptor.run or acceptor.policy.uses_etcd or coordinator.has_quorum:
        return False
    present = coordinator.followers.present.items()
    has_newcomer = any(id not in acceptor.voters and not follower.join.was_member for id, follower in present)
    # No newcomer can follow a spare, which has no workers to lose either.
    gone = role.discovery.refusing if has_newcomer or not coordinator.can_be_followed else set()
    is_alone = all(member.node.id in gone for member in coordinator.missing)
    return is_alone and _has_long_lacked_quorum(context, coordinator)


def _has_long_lacked_quorum(context: Context, coordinator: Coordinator) -> bool:
    """Tells whether a coordinator without a quorum has been so for longer than a takeover explains."""
    return context.clock.reached(coordinator.no_quorum_since + context.acceptor.policy.heartbeat_timeout)


class Registration(Struct, frozen=True):
    """Where a job's coordinator makes itself known, and under which key."""

    endpoint: str
    job: bytes
    loopback_only: bool


class EndNode(Struct, frozen=True):
    """A backend's finding that this node must end."""

    outcome: Outcome
    with_followers: bool = True  # It is False if the finding may not hold for the nodes that follow it.


# What a backend's answer leaves for the peer to do: learn a job state, give up its run, end, or nothing.
BackendVerdict = m.StateKey | m.AbandonRun | EndNode | None


class RendezvousBackend(Protocol):
    """A peer's dealings with the directory or with etcd. It informs the coordinator by a `BackendStatus`."""

    def tick(self, role: Leading) -> None:
        """Asks the next question, if one is due and none is open."""

    def withdraw(self) -> None:
        """Stops speaking for a coordinator that has quit."""

    def answered(self, answer: Any, role: Leading | None) -> BackendVerdict:
        """Takes the answer to the open question. There is no role if this node follows another by now."""


class DirectoryClient:
    """The backend that registers with the directory.

    It never stops doing so. Thus newcomers find the job after a takeover, and a restarted endpoint node joins
    the running job and starts no second run.
    """

    def __init__(self, context: Context, registration: Registration) -> None:
        self._context = context
        self._registration = registration
        self._asked_at = NEVER
        self._is_waiting = self._is_connected = False
        self._is_stale = False  # The open claim was made for a coordinator that has quit since.

    def tick(self, role: Leading) -> None:
        """Claims the job, or renews the claim."""
        context, coordinator, status = self._context, role.coordinator, role.coordinator.status
        acceptor, node, registration = context.acceptor, context.node, self._registration
        # A coordinator that is slow to answer may also serve the directory, and must not get more to do.
        is_settled = acceptor.run or role.discovery.calls or (status.may_bootstrap and not status.too_early)
        due = self._asked_at + (directory.REFRESH if is_settled else BACKEND_RETRY)
        if acceptor.run and not self._is_connected:
            # Until a successor has registered, a newcomer could start a second run.
            due = NEVER if coordinator.has_quorum else max(due, coordinator.no_quorum_since + TAKEOVER)
        if not self._is_waiting and context.clock.reached(due):
            self._asked_at, self._is_waiting, self._is_connected = context.clock.awake, True, True
            position = acceptor.position(coordinator.has_quorum)
            claim = directory.Claim(
                registration.job, node.port, node.host, node.command, registration.loopback_only, position
            )
            context.effects.append(e.AskDirectory(claim))

    def withdraw(self) -> None:
        """Gives the claim up."""
        self._is_stale = self._is_waiting
        if self._is_connected:
            self._is_connected = False
            self._context.effects.append(e.Withdraw())

    def answered(self, answer: directory.Answer, role: Leading | None) -> BackendVerdict:
        """Calls the coordinator that the directory names, or tells ours whether it may start a run."""
        is_stale, self._is_waiting, self._is_stale = self._is_stale, False, False
        if role is None:
            return None
        if isinstance(answer, directory.Redirect) and answer.address:
            role.discovery.call(answer.address, answer.port)
        if is_stale or self._context.acceptor.run:
            return None
        node, status, endpoint = self._context.node, role.coordinator.status, self._registration.endpoint
        match answer:
            case directory.Granted(outsider=outsider) if outsider and outsider.command == node.command:
                return EndNode(Outcome(USAGE, Code.JOB_ON_LOOPBACK(host=node.host, other=outsider.host)))
            case directory.LoopbackOnly(host):
                return EndNode(Outcome(USAGE, Code.JOB_ON_LOOPBACK(host=host, other=node.host)))
            case directory.Granted():
                too_early = answer.warming_up and not self._registration.loopback_only
                status = replace(status, may_bootstrap=True, too_early=too_early, hint=self._hint(answer))
            case directory.Redirect():
                status = replace(status, may_bootstrap=False)
            case directory.TryLater(error):
                status = replace(status, obstacle=Code.ENDPOINT_AT(endpoint=endpoint, error=error))
        role.coordinator.update_status(status)
        return None

    def _hint(self, answer: directory.Granted) -> Reason | None:
        if answer.others_forming:
            return Code.OTHER_JOB_FORMING()
        if self._registration.loopback_only:
            return Code.ENDPOINT_IS_LOOPBACK(
                endpoint=self._registration.endpoint, host=self._context.node.host
            )
        return None
