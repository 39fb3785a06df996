"""What the parts of one peer share."""

import hmac
import itertools
from collections import deque

from msgspec import Struct
from msgspec.structs import replace

from reconvene.membership import events as e
from reconvene.membership.clock import Clock
from reconvene.membership.consensus import Acceptor
from reconvene.membership.messages import AnyMessage
from reconvene.membership.model import JobPolicy, Node, Timeouts
from reconvene.membership.progress import RankProgress
from reconvene.reasons import Code, Reason

OWN_LINK = 0  # A node that coordinates follows itself over this link.


class BackendStatus(Struct, frozen=True):
    """What a coordinator knows from the directory or etcd."""

    may_bootstrap: bool = False  # It is the one that starts a run, if there is none.
    too_early: bool = False  # A run may exist that is not yet known, or these nodes may be late for one.
    obstacle: Reason = Code.COORDINATOR()  # What keeps it from starting or joining a run.
    hint: Reason | None = None  # Why the other nodes may not be coming.
    is_unfinished: bool = False  # etcd has a run on record that never ended.
    holds_leader_key: bool = False
    etcd_trouble: Reason | None = None


class Context:
    """A peer's identity, clock and acceptor, and the effects of the step that it is taking."""

    def __init__(self, node: Node, policy: JobPolicy, timeouts: Timeouts, now: float, seed: bytes) -> None:
        self.node = node
        self._seed = seed
        self.own_policy = policy
        self.timeouts = timeouts
        self.clock = Clock(now)
        self.acceptor = Acceptor(self.clock, policy, node.id)
        self.coordinator_address: str | None = None  # Where the last coordinator that this node followed was.
        self.spares = 0  # How many spares that coordinator had.
        self.announcement = ""  # The last that this node's workers were given.
        self.progress: RankProgress | None = None  # That of this node's workers.
        self.former_run = ""  # The last run that this node has given up.
        self.former_commands: tuple[str, ...] = ()
        self.effects: list[e.Effect] = []
        self.to_self: deque[AnyMessage] = deque()
        self._links = itertools.count(OWN_LINK + 1)
        self._runs = itertools.count(1)
        self._later_ids = (f"{node.id}.{number}" for number in itertools.count(1))

    @property
    def is_voter(self) -> bool:
        """Tells whether this node is a member in the latest job state that it knows."""
        return self.acceptor.neighbours.position is not None

    def new_run_name(self) -> str:
        """Returns an unused name, as etcd may have recorded a run of ours that we never heard of again."""
        return f"{self.node.id}/{next(self._runs)}"

    def secret_of(self, run: str) -> str:
        """Returns the secret for a run that this node starts."""
        return hmac.digest(self._seed, run.encode(), "sha256").hex()

    def send(self, link: int, message: AnyMessage) -> None:
        """Queues a message for another node, or for this one."""
        if link == OWN_LINK:
            self.to_self.append(message)
        else:
            self.effects.append(e.Send(link, message))

    def dial(self, address: str, port: int) -> int:
        """Calls another node, and returns the number of the new link."""
        link = next(self._links)
        self.effects.append(e.Dial(link, address, port))
        return link

    def close(self, link: int) -> None:
        """Closes a link, unless it is this node's own."""
        if link != OWN_LINK:
            self.effects.append(e.Close(link))

    def say(self, reason: Reason) -> None:
        """Tells the user."""
        self.effects.append(e.Say(reason))

    def forget_run(self) -> None:
        """Drops the run and the id. A node that forgets its votes must never vote under its old id again."""
        self.node = replace(self.node, id=next(self._later_ids))
        self.former_run, self.progress = self.acceptor.run, None
        self.former_commands = (self.node.command, *self.acceptor.membership.commands)
        self.acceptor = Acceptor(self.clock, self.own_policy, self.node.id)
