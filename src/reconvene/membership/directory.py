"""The directory, which answers "where is this job's coordinator?" for any number of jobs.

The first agent to claim a job becomes the answer, for as long as it keeps claiming and no one outranks it.
The directory is only a hint: it authenticates no one, decides nothing, and holds nothing that coordinators
cannot register again.

Anyone can work out the name of a job with no token. So a claim also has a tag for each of its agent's keys,
and only one that shares a tag can take its place. A new agent that shares none is still sent to the holder,
whose handshake tells both that their keys differ. Otherwise one job's nodes could quietly train as two.
"""

from collections import Counter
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

Tags = Annotated[tuple[bytes, ...], msgspec.Meta(max_length=8)]


class Claim(PeerMessage, frozen=True):
    """An agent's offer to be the coordinator that the directory names."""

    job: bytes
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)]
    host: str
    command: str
    loopback_only: bool  # Its user gave a loopback endpoint, which keeps the job on one machine.
    position: LogPosition
    tags: Tags = (b"",)  # The strongest key's is first. Whoever talks to the directory fills them in.


class Lookup(PeerMessage, frozen=True):
    """The question of someone who is no node, and claims nothing."""

    job: bytes
    tags: Tags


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
    since: float
    outsider: Claim | None = None


class Directory:
    """The claims that hold, by job. An asker's `address` is None if it is on the directory's own host."""

    def __init__(self, now: float) -> None:
        self._holders: dict[bytes, dict[object, _Holder]] = {}  # By the job's name, and then by asker.
        self._warm_at = now + WARM_UP

    def __len__(self) -> int:
        return sum(map(len, self._holders.values()))

    def answer(self, now: float, claim: Claim, asker: object, address: str | None) -> Answer:
        """Grants a claim, or names the agent whose claim holds."""
        named = self._live(now, claim.job)
        own = self._holders.get(claim.job, {}).get(asker)
        holder = _sharing_a_key(sorted(named, key=lambda each: each is not own), claim.tags)
        if holder and holder is not own:
            held = holder.claim.position
            if not claim.position.outranks(msgspec.structs.replace(held, age=held.age + now - holder.at)):
                self.withdraw(claim.job, asker)
                return self._refer(holder, claim, address)
            self.withdraw(claim.job, holder.asker)
        elif not claim.position.run and (other := _with_other_keys(now, named, own)):
            self.withdraw(claim.job, asker)
            return self._refer(other, None, address)
        elif not own and address and not claim.position.run and now < self._warm_at:
            return TryLater(str(Code.DIRECTORY_STARTING()))
        elif not own and not self._make_room(now, address):
            return TryLater(str(Code.DIRECTORY_FULL(jobs=MAX_JOBS)))
        granted = _Holder(claim, asker, address, now, own.since if own else now)
        self._holders.setdefault(claim.job, {})[asker] = granted
        if claim.position.run:
            return Granted(0, None)
        forming = sum(not other.claim.position.run for other in self._all())
        return Granted(forming - 1, own.outsider if own else None, now < self._warm_at)

    def find(self, now: float, lookup: Lookup, address: str | None) -> Answer:
        """Answers a lookup."""
        if holder := _sharing_a_key(self._live(now, lookup.job), lookup.tags):
            return self._refer(holder, None, address)
        return TryLater(str(Code.NO_SUCH_JOB()))

    def withdraw(self, job: bytes, asker: object) -> None:
        """Drops this asker's claim to a job, if it has one."""
        if self._holders.get(job, {}).pop(asker, None) and not self._holders[job]:
            del self._holders[job]

    def _all(self) -> list[_Holder]:
        return [holder for named in self._holders.values() for holder in named.values()]

    def _live(self, now: float, job: bytes) -> list[_Holder]:
        """Returns the claims under one name, and drops those that have expired."""
        for holder in list(self._holders.get(job, {}).values()):
            if now - holder.at > EXPIRY:
                self.withdraw(job, holder.asker)
        return list(self._holders.get(job, {}).values())

    def _make_room(self, now: float, address: str | None) -> bool:
        """Tells whether one more claim fits. The host with the most gives way, so none keeps others out."""
        if len(self) < MAX_JOBS:
            return True
        holders = [holder for job in list(self._holders) for holder in self._live(now, job)]
        if len(holders) < MAX_JOBS:
            return True
        counts = Counter(holder.address for holder in holders)
        ((greediest, most),) = counts.most_common(1)
        if most <= counts[address] + 1:
            return False
        latest = max((each for each in holders if each.address == greediest), key=lambda each: each.since)
        self.withdraw(latest.claim.job, latest.asker)
        return True

    def _refer(self, holder: _Holder, claim: Claim | None, address: str | None) -> Answer:
        if not holder.claim.loopback_only:
            return Redirect(holder.address, holder.claim.port)
        if address is None:
            return Redirect(LOOPBACK, holder.claim.port)
        holder.outsider = claim or holder.outsider
        return LoopbackOnly(holder.claim.host)


def _sharing_a_key(holders: list[_Holder], tags: Tags) -> _Holder | None:
    """Returns the first of those holders that have the strongest key of these."""
    return next((holder for tag in tags for holder in holders if tag in holder.claim.tags), None)


def _with_other_keys(now: float, holders: list[_Holder], own: _Holder | None) -> _Holder | None:
    """Returns the holder that a job which has yet to start gives way to, although they share no key.

    That is one that came first, or a run that has only now registered again, as after a takeover.
    """
    if own is None:
        return next(iter(holders), None)
    is_new = now - own.since < EXPIRY
    return next((each for each in holders if is_new and each is not own and each.claim.position.run), None)
