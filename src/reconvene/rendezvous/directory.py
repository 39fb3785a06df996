"""Serves the directory over the network."""

import asyncio
import time

from reconvene.membership.directory import EXPIRY, Claim, Directory, Lookup
from reconvene.membership.model import Route
from reconvene.net.channel import Channel

SERVICE = b"directory"
MAX_CLAIM_FRAME = 1024


class DirectoryService:
    """A directory whose claims last as long as their connections."""

    def __init__(self) -> None:
        self.directory = Directory(time.monotonic())

    async def attend(self, channel: Channel) -> None:
        """Answers one caller's lookup, or its claims to one job until it hangs up or falls silent."""
        address = None if Route(channel.far, channel.near).within_one_host else channel.far
        job = None
        try:
            while True:
                async with asyncio.timeout(EXPIRY):
                    claim: Claim | Lookup = await channel.receive(Claim | Lookup, MAX_CLAIM_FRAME)
                if isinstance(claim, Lookup):
                    channel.send(self.directory.find(time.monotonic(), claim, address))
                    return
                if job not in (None, claim.job):
                    return
                job = claim.job
                channel.send(self.directory.answer(time.monotonic(), claim, channel, address))
        finally:
            if job is not None:
                self.directory.withdraw(job, channel)
