"""What a cluster is to be like, checked before anything starts."""

import contextlib
import importlib.util
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import dask
from distributed import Security
from distributed.utils import silence_logging_cmgr

from reconvene.net.addresses import Endpoint

DEFAULT_TIMEOUT = 600.0
# The client, the workers and the scheduler each have this long to close.
CLOSE_DEADLINE = 10.0
_SET_BY_JOB = ("host", "port", "interface", "protocol", "scheduler_ip", "scheduler_port")


@dataclass(frozen=True)
class ClusterSettings:
    """The arguments that `cluster` and `connect` share."""

    protocol: str
    timeout: float
    security: Security | None
    scheduler_options: Mapping[str, Any]
    worker_options: Mapping[str, Any]

    def __post_init__(self) -> None:
        if self.protocol not in ("tcp", "tls", "ucx"):
            raise ValueError(f"protocol={self.protocol!r}: expected 'tcp', 'tls' or 'ucx'")
        if self.protocol == "ucx" and not importlib.util.find_spec("distributed_ucxx"):
            raise ModuleNotFoundError(
                "protocol='ucx' needs distributed-ucxx: pip install distributed-ucxx-cu12 (or -cu13)",
                name="distributed_ucxx",
            )
        if self.security is not None and not (isinstance(self.security, Security) and self.protocol == "tls"):
            raise ValueError("security= takes a distributed.Security, and goes with protocol='tls'")
        if self._makes_certificates and not importlib.util.find_spec("cryptography"):
            raise ModuleNotFoundError(
                "protocol='tls' needs certificates in security=, or pip install cryptography to make them",
                name="cryptography",
            )
        if not (isinstance(self.timeout, int | float) and self.timeout > 0):
            raise ValueError(f"timeout={self.timeout!r}: expected a positive number of seconds")
        for name, options in (("scheduler", self.scheduler_options), ("worker", self.worker_options)):
            if taken := [key for key in (*_SET_BY_JOB, "security") if key in options]:
                raise ValueError(f"{name}_options cannot set {taken[0]}, which comes from the job")

    @property
    def _makes_certificates(self) -> bool:
        has_some = self.security or dask.config.get("distributed.comm.tls.ca-file", None)
        return self.protocol == "tls" and not has_some

    def credentials(self, secret: str) -> Security:
        """Returns the user's credentials, Dask's configured ones, or else ones made from the job's secret."""
        if self.protocol != "tls":
            return Security()
        if not self._makes_certificates:
            return self.security or Security(require_encryption=True)
        from reconvene.dask.certificates import security_from

        return security_from(secret)

    def any_port_on(self, host: str) -> str:
        """Returns an address on which to listen at any free port."""
        return f"{self.protocol}://{Endpoint(host, 0)}"


def quietly() -> contextlib.AbstractContextManager[object]:
    """Returns a context in which Dask logs only warnings, unless the user has set its logging up."""
    if dask.config.get("logging", None):
        return contextlib.nullcontext()
    return silence_logging_cmgr(logging.WARNING)
