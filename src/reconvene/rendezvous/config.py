"""The settings by which a node finds its job."""

import ssl
from dataclasses import dataclass, field

from reconvene.membership.model import JobPolicy, Timeouts
from reconvene.net.addresses import Endpoint, is_loopback
from reconvene.net.credentials import Credentials


@dataclass(frozen=True)
class Etcd:
    """How to reach an etcd cluster, and log in to it."""

    members: tuple[Endpoint, ...]
    tls: ssl.SSLContext | None = None
    prefix: str = "/reconvene"
    user: str = ""
    password: str = field(default="", repr=False)

    def __str__(self) -> str:
        return ",".join(map(str, self.members))


@dataclass(frozen=True)
class Rendezvous:
    """How this node finds the others."""

    policy: JobPolicy
    endpoint: Endpoint | None = None
    etcd: Etcd | None = None  # It takes the endpoint's place. A one-node job has neither.
    node_rank: int | None = None
    local_address: str | None = None
    hosts_endpoint: bool | None = None  # With None, the endpoint's address decides.
    timeouts: Timeouts = field(default_factory=Timeouts)
    credentials: Credentials = field(default_factory=Credentials)

    @property
    def loopback_only(self) -> bool:
        """Tells whether the user asked for a job within this machine."""
        if self.etcd:
            return not self.local_address and all(is_loopback(member.host) for member in self.etcd.members)
        return self.endpoint is None or is_loopback(self.endpoint.host)

    @property
    def meeting_place(self) -> str:
        """Returns the endpoint or etcd's members as text. A one-node job has none."""
        return str(self.endpoint or self.etcd or "")

    @property
    def job_name(self) -> bytes:
        """Returns a name for the job that does not give its id away, and that differs for another token."""
        return self.credentials.sign(b"job", self.policy.job_id.encode())
