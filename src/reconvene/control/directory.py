"""Answers "where is this job's coordinator?", for any number of jobs.

The first agent to ask becomes the answer, for as long as it keeps asking. The directory is only a
hint: it authenticates no one, and holds nothing that coordinators cannot register again.
"""

import asyncio
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta, Struct

from reconvene.membership.model import Route
from reconvene.membership.ranks import LOOPBACK, stays_on_one_host
from reconvene.wire.channel import Channel

SERVICE = b"directory"
MAX_JOBS = 1024
MAX_CLAIM_FRAME = 1024
REFRESH = 1.0
EXPIRY = 10.0
# A new directory gives running jobs time to register, and its own host the first claim.
WARM_UP = 1.5


class Claim(Struct, frozen=True, tag=True):
    job: bytes
    port: Annotated[int, Meta(ge=1, le=65535)]
    host: str
    command: str
    confined: bool
    founded: bool


class Yours(Struct, frozen=True, tag=True):
    others_forming: int
    outsider: Claim | None
    """The last agent on another host that asked for this confined job."""


class Elsewhere(Struct, frozen=True, tag=True):
    address: str | None
    """None for the directory's own host, at whichever address the asker reached it."""
    port: int


class Confined(Struct, frozen=True, tag=True):
    host: str


class NotYet(Struct, frozen=True, tag=True):
    reason: str


Answer = Yours | Elsewhere | Confined | NotYet


@dataclass
class Entry:
    claim: Claim
    channel: Channel
    outsider: Claim | None = None


def _is_remote(channel: Channel) -> bool:
    return not stays_on_one_host(Route(channel.far, channel.near))


class Directory:
    def __init__(self) -> None:
        self._entries: dict[bytes, Entry] = {}
        self._warm_at = asyncio.get_running_loop().time() + WARM_UP

    def __len__(self) -> int:
        return len(self._entries)

    async def attend(self, channel: Channel) -> None:
        job = None
        try:
            while True:
                async with asyncio.timeout(EXPIRY):
                    claim: Claim = await channel.receive(Claim, MAX_CLAIM_FRAME)
                if job not in (None, claim.job):
                    return
                job = claim.job
                channel.send(self._answer(claim, channel))
        finally:
            if job in self._entries and self._entries[job].channel is channel:
                del self._entries[job]

    def _answer(self, claim: Claim, channel: Channel) -> Answer:
        entry = self._entries.get(claim.job)
        if entry is None:
            if len(self._entries) >= MAX_JOBS:
                return NotYet(f"it already serves {MAX_JOBS} jobs")
            if (
                _is_remote(channel)
                and not claim.founded
                and asyncio.get_running_loop().time() < self._warm_at
            ):
                return NotYet("it has only just started")
        elif entry.channel is not channel and claim.founded <= entry.claim.founded:
            return self._refer(entry, claim, channel)
        self._entries[claim.job] = Entry(claim, channel)
        forming = sum(not other.claim.founded for job, other in self._entries.items() if job != claim.job)
        return Yours(forming, entry.outsider if entry else None)

    def _refer(self, entry: Entry, claim: Claim, channel: Channel) -> Answer:
        if not entry.claim.confined:
            return Elsewhere(entry.channel.far if _is_remote(entry.channel) else None, entry.claim.port)
        if not _is_remote(channel):
            return Elsewhere(LOOPBACK, entry.claim.port)
        entry.outsider = claim
        return Confined(entry.claim.host)
