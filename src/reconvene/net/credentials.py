"""What a node proves itself with, and how that changes once its job has members.

A token is the only key of a node that has one. Any other node finds up to two by itself: one from a file in
its user's home, and one from its script. Two nodes talk if they have any key in common. The first members of
a run settle what counts from then on. If they all have the same home key, only that does. If not, the run's
secret becomes one more key, so that any two members have one in common.
"""

import ssl
from dataclasses import dataclass, field, replace

from reconvene.net import sealing

MAX_KEYS = 3
TAG_SIZE = 16
OTHER_KEY = (
    "its key is not ours. With no token, a node needs the job's home directory, or its script if the job's "
    "nodes share no home. Give every node the same secret in RECONVENE_TOKEN or with --token-file, "
    "or another job its own --rdzv-id"
)


@dataclass(frozen=True)
class Tls:
    """A node's TLS settings for each of the two sides of a connection."""

    caller: ssl.SSLContext
    listener: ssl.SSLContext


@dataclass
class Credentials:
    """A node's keys and its TLS settings. All that call or listen for the node share one of these."""

    token: bytes = field(default=b"", repr=False)
    tls: Tls | None = None
    home_key: bytes = field(default=b"", repr=False)
    script_key: bytes = field(default=b"", repr=False)
    run_key: bytes = field(default=b"", repr=False)

    @property
    def keys(self) -> list[bytes]:
        """Returns the keys that count, the strongest first. The directory and TLS alone use an empty one."""
        return [key for key in (self.home_key, self.run_key, self.script_key) if key] or [self.token]

    @property
    def are_found(self) -> bool:
        """Tells whether the node has found its keys by itself, and was given none."""
        return bool(self.home_key or self.script_key)

    @property
    def tags(self) -> tuple[bytes, ...]:
        """Returns a name for each key, which does not give the key away."""
        return tuple(sealing.sign(key, b"tag")[:TAG_SIZE] for key in self.keys)

    @property
    def home(self) -> bytes:
        """Returns the home key's tag, which is empty if there is no such key."""
        return self.tags[0] if self.home_key else b""

    def sign(self, *parts: bytes) -> bytes:
        """Returns a digest that all nodes of a job agree on, and that differs for another token."""
        return sealing.sign(self.token, *parts)

    def follow_run(self, shares_home: bool | None, secret: str) -> None:
        """Keeps the keys that count in a run, given whether its first members had one home, if known."""
        if shares_home and self.home_key:
            self.script_key = self.run_key = b""
        elif shares_home is False and self.are_found:
            self.run_key = sealing.sign(secret.encode(), b"agents")

    def keys_in_run(self, shares_home: bool | None, secret: str) -> list[bytes]:
        """Returns the keys that would count after `follow_run`."""
        later = replace(self)
        later.follow_run(shares_home, secret)
        return later.keys
