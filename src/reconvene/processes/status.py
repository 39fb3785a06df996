"""What passes between an agent and a worker that has called `rc.init` or `reconvene.dask.connect`.

The worker connects to the socket that LINK_VARIABLE names, proves which worker it is, and then sends its
whole `Status` whenever that changes. The agent sends orders, each an object with one of `Order`'s keys.
"""

import enum
from dataclasses import dataclass

LINK_VARIABLE = "RECONVENE_LINK"


class Phase(enum.StrEnum):
    GATE = enum.auto()
    """In `rc.init`."""
    OUTSIDE = enum.auto()
    WAITING = enum.auto()
    """At an elastic function, with no group."""
    INSIDE = enum.auto()
    FINISHED = enum.auto()
    STOPPED = enum.auto()
    SAVED = enum.auto()


class Duty(enum.StrEnum):
    PEER = enum.auto()
    """One of a group of equals."""
    LEADER = enum.auto()
    """It alone holds state, and its success is the job's."""
    SERVANT = enum.auto()
    """It works for the leader, and once it has `progressed` is replaced at no cost."""


@dataclass(frozen=True)
class Status:
    duty: Duty = Duty.PEER
    notice: str = ""
    """The leader's, for all servants."""
    phase: Phase = Phase.GATE
    generation: int = 0
    """The last that it has taken its place in."""
    left: int = 0
    """The last whose groups it has given up."""
    heals: bool = True
    """False in an elastic function whose state a new worker could not be given."""
    progressed: bool = False
    finishes: int = 0
    has_checkpoint: bool = False
    """Of the commit at which it has stopped."""
    freeing: bool = False
    """It is in a cut collective or a teardown, which should take no time."""
    raised: bool = False
    """It has left the elastic function with an error of its own."""
    broken: str = ""
    """The error with which it lost a peer in this generation."""


@dataclass(frozen=True)
class Place:
    generation: int
    slot: int
    variables: dict[str, str]
    neighbours: dict[str, int]
    """The slot of each rank on this node."""
    address: str
    """This node's, for the job's other nodes."""
    secret: str
    """The same for all of the job's workers. Empty on several nodes without a token."""


class Order(enum.StrEnum):
    HELLO = enum.auto()
    """With the checkpoint signal's number, or 0."""
    FOUND = enum.auto()
    """With a Place in a generation whose workers meet in `rc.init`."""
    ALONE = enum.auto()
    """With a Place to assume on the way to the elastic function."""
    HEAL = enum.auto()
    """With a Place in a generation whose workers meet there."""
    INTERRUPT = enum.auto()
    STOP = enum.auto()
    SAVE = enum.auto()
    RELEASE = enum.auto()
    NOTICE = enum.auto()
    """With the leader's."""
    EXIT = enum.auto()
    """With the status."""
