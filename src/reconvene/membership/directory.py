"""Answers "where is this job's coordinator?", for any number of jobs.

The first agent to ask becomes the answer, for as long as it keeps asking and no one outranks it.
The directory is only a hint: it authenticates no one, decides nothing, and holds nothing that
coordinators cannot register again.
"""

from dataclasses import dataclass
from typing import Annotated

import msgspec

from reconvene.constants import LOOPBACK
from reconvene.membership.messages import PeerMessage
from reconvene.membership.state import Standing

MAX_JOBS = 1024
REFRESH = 1.0
EXPIRY = 6.0
# A new directory gives running jobs time to register, and its own host the first claim.
WARM_UP = 1.5


class Claim(PeerMessage, frozen=True):
    job: bytes
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)]
    host: str
    command: str
    confined: bool
    """Its user gave a loopback endpoint, which keeps the job on one machine."""
    standing: Standing


class Lookup(PeerMessage, frozen=True):
    """From someone who is no node, and claims nothing."""

    job: bytes


class Yours(PeerMessage, frozen=True):
    others_forming: int
    outsider: Claim | None
    """The last agent on another host that asked for this confined job."""
    warming_up: bool = False
    """A run of this job may exist that has yet to register."""


class Elsewhere(PeerMessage, frozen=True):
    address: str | None
    """None for the directory's own host, at whichever address the asker reached it."""
    port: int


class Confined(PeerMessage, frozen=True):
    host: str


class NotYet(PeerMessage, frozen=True):
    reason: str


Answer = Yours | Elsewhere | Confined | NotYet


@dataclass
class _Holder:
    claim: Claim
    asker: object
    address: str | None
    at: float
    outsider: Claim | None = None


class Directory:
    def __init__(self, now: float) -> None:
        self._holders: dict[bytes, _Holder] = {}
        self._warm_at = now + WARM_UP

    def __len__(self) -> int:
        return len(self._holders)

    def answer(self, now: float, claim: Claim, asker: object, address: str | None) -> Answer:
        """`address` is None for an asker on the directory's own host."""
        if len(self._holders) >= MAX_JOBS:
            self._holders = {job: each for job, each in self._holders.items() if now - each.at <= EXPIRY}
        holder = self._holders.get(claim.job)
        if holder is None or now - holder.at > EXPIRY:
            if holder is None and len(self._holders) >= MAX_JOBS:
                return NotYet(f"it already serves {MAX_JOBS} jobs")
            if address and not claim.standing.run and now < self._warm_at:
                return NotYet("it has only just started")
        elif holder.asker is not asker:
            held = holder.claim.standing
            if not claim.standing.outranks(msgspec.structs.replace(held, age=held.age + now - holder.at)):
                return self._refer(holder, claim, address)
        self._holders[claim.job] = _Holder(claim, asker, address, now)
        if claim.standing.run:
            return Yours(0, None)
        forming = sum(not other.claim.standing.run for other in self._holders.values())
        return Yours(forming - 1, holder.outsider if holder else None, now < self._warm_at)

    def find(self, now: float, job: bytes, address: str | None) -> Answer:
        holder = self._holders.get(job)
        if holder is None or now - holder.at > EXPIRY:
            return NotYet("it knows no such job")
        return self._refer(holder, None, address)

    def withdraw(self, job: bytes, asker: object) -> None:
        if job in self._holders and self._holders[job].asker is asker:
            del self._holders[job]

    def _refer(self, holder: _Holder, claim: Claim | None, address: str | None) -> Answer:
        if not holder.claim.confined:
            return Elsewhere(holder.address, holder.claim.port)
        if address is None:
            return Elsewhere(LOOPBACK, holder.claim.port)
        holder.outsider = claim or holder.outsider
        return Confined(holder.claim.host)
