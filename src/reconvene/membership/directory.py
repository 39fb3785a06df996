"""The directory, which answers "where is this job's coordinator?" for any number of jobs.

The first agent to claim a job becomes the answer, for as long as it keeps claiming and no one outranks it.
The directory is only a hint: it authenticates no one, decides nothing, and holds nothing that coordinators
cannot register again.
"""

from dataclasses import dataclass
from typing import Annotated

import msgspec

from reconvene.constants import LOOPBACK
from reconvene.membership.messages import PeerMessage
from reconvene.membership.state import LogPosition
from reconvene.reasons import Code

MAX_JOBS = 1024
REFRESH = 1.0
EXPIRY = 6.0
WARM_UP = 1.5  # A new directory gives running jobs time to register, and its own host the first claim.


class Claim(PeerMessage, frozen=True):
    """An agent's offer to be the coordinator that the directory names."""

    job: bytes
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)]
    host: str
    command: str
    loopback_only: bool  # Its user gave a loopback endpoint, which keeps the job on one machine.
    position: LogPosition


class Lookup(PeerMessage, frozen=True):
    """The question of someone who is no node, and claims nothing."""

    job: bytes


class Granted(PeerMessage, frozen=True):
    """The answer that the claim holds."""

    others_forming: int  # How many other jobs here have yet to start a run.
    outsider: Claim | None  # The last claim to this loopback-only job from another host.
    warming_up: bool = False  # A run of this job may exist that has yet to register.


class Redirect(PeerMessage, frozen=True):
    """The answer that the coordinator is at this address."""

    address: str | None  # None means the directory's own host, at whichever address the asker reached it.
    port: int


class LoopbackOnly(PeerMessage, frozen=True):
    """The answer that the job is on this host, and cannot be reached from another."""

    host: str


class TryLater(PeerMessage, frozen=True):
    """The lack of an answer, for now."""

    error: str  # It is text, as a network's errors are, and as the directory is not trusted with codes.


Answer = Granted | Redirect | LoopbackOnly | TryLater


@dataclass
class _Holder:
    """The claim that holds for one job."""

    claim: Claim
    asker: object
    address: str | None
    at: float
    outsider: Claim | None = None


class Directory:
    """The claims that hold, by job. An asker's `address` is None if it is on the directory's own host."""

    def __init__(self, now: float) -> None:
        self._holders: dict[bytes, _Holder] = {}
        self._warm_at = now + WARM_UP

    def __len__(self) -> int:
        return len(self._holders)

    def answer(self, now: float, claim: Claim, asker: object, address: str | None) -> Answer:
        """Grants a claim, or names the agent whose claim holds."""
        if len(self._holders) >= MAX_JOBS:
            self._holders = {job: each for job, each in self._holders.items() if now - each.at <= EXPIRY}
        holder = self._holders.get(claim.job)
        if holder is None or now - holder.at > EXPIRY:
            if holder is None and len(self._holders) >= MAX_JOBS:
                return TryLater(str(Code.DIRECTORY_FULL(jobs=MAX_JOBS)))
            if address and not claim.position.run and now < self._warm_at:
                return TryLater(str(Code.DIRECTORY_STARTING()))
        elif holder.asker is not asker:
            held = holder.claim.position
            if not claim.position.outranks(msgspec.structs.replace(held, age=held.age + now - holder.at)):
                return self._refer(holder, claim, address)
        self._holders[claim.job] = _Holder(claim, asker, address, now)
        if claim.position.run:
            return Granted(0, None)
        forming = sum(not other.claim.position.run for other in self._holders.values())
        return Granted(forming - 1, holder.outsider if holder else None, now < self._warm_at)

    def find(self, now: float, job: bytes, address: str | None) -> Answer:
        """Answers a lookup."""
        holder = self._holders.get(job)
        if holder is None or now - holder.at > EXPIRY:
            return TryLater(str(Code.NO_SUCH_JOB()))
        return self._refer(holder, None, address)

    def withdraw(self, job: bytes, asker: object) -> None:
        """Drops the claim to a job, if it is this asker's."""
        if job in self._holders and self._holders[job].asker is asker:
            del self._holders[job]

    def _refer(self, holder: _Holder, claim: Claim | None, address: str | None) -> Answer:
        if not holder.claim.loopback_only:
            return Redirect(holder.address, holder.claim.port)
        if address is None:
            return Redirect(LOOPBACK, holder.claim.port)
        holder.outsider = claim or holder.outsider
        return LoopbackOnly(holder.claim.host)
