"""What the parts of one peer share."""

import itertools
from collections import deque

import msgspec

from reconvene.membership import events as e
from reconvene.membership.clock import Clock
from reconvene.membership.consensus import Ledger
from reconvene.membership.messages import AnyMessage
from reconvene.membership.model import JobPolicy, Node, Timeouts
from reconvene.reasons import Code, Reason

# Joins a node's member to its own coordinator.
OWN_LINK = 0


class Context:
    def __init__(self, node: Node, policy: JobPolicy, timeouts: Timeouts, now: float) -> None:
        self.node = node
        self.own_policy = policy
        self.timeouts = timeouts
        self.clock = Clock(now)
        self.ledger = Ledger(self.clock, policy)
        self.coordinator_address: str | None = None
        """Where the last coordinator that this node followed was."""
        self.spares = 0
        """How many that coordinator had."""
        self.former_run = ""
        self.former_commands: tuple[str, ...] = ()
        self.effects: list[e.Effect] = []
        self.to_self: deque[AnyMessage] = deque()
        self._links = itertools.count(OWN_LINK + 1)
        self._foundings = itertools.count(1)
        self._lives = (f"{node.id}.{life}" for life in itertools.count(1))

    def name_a_run(self) -> str:
        """Never the same twice, as an arbiter may have recorded a founding that we never heard of again."""
        return f"{self.node.id}/{next(self._foundings)}"

    def send(self, link: int, message: AnyMessage) -> None:
        if link == OWN_LINK:
            self.to_self.append(message)
        else:
            self.effects.append(e.Send(link, message))

    def dial(self, address: str, port: int) -> int:
        link = next(self._links)
        self.effects.append(e.Dial(link, address, port))
        return link

    def close(self, link: int) -> None:
        if link != OWN_LINK:
            self.effects.append(e.Close(link))

    def say(self, text: str | Reason) -> None:
        self.effects.append(e.Say(Code.TEXT(text=text) if isinstance(text, str) else text))

    def forget_run(self) -> None:
        """A node that forgets its votes must never cast one under its old name."""
        self.node = msgspec.structs.replace(self.node, id=next(self._lives))
        self.former_run = self.ledger.run
        self.former_commands = (self.node.command, *self.ledger.roster.commands)
        self.ledger = Ledger(self.clock, self.own_policy)
