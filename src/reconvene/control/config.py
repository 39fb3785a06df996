from dataclasses import dataclass, field

from reconvene.membership.model import Terms, Timings
from reconvene.wire.addresses import Endpoint, is_loopback
from reconvene.wire.handshake import Credentials


@dataclass(frozen=True)
class Rendezvous:
    """How this node finds the others."""

    terms: Terms
    endpoint: Endpoint | None = None
    """None in a one-node job, which touches no endpoint."""
    node_rank: int | None = None
    local_address: str | None = None
    hosts_endpoint: bool | None = None
    """None decides by address."""
    timings: Timings = field(default_factory=Timings)
    credentials: Credentials = field(default_factory=Credentials)

    @property
    def confined(self) -> bool:
        """The user asked for a job within this machine."""
        return self.endpoint is None or is_loopback(self.endpoint.host)

    @property
    def job_key(self) -> bytes:
        """Names the job without giving away its id, and apart from jobs with other tokens."""
        return self.credentials.sign(b"job", self.terms.job_id.encode())
