"""`reconvene.dask.connect`, which makes a cluster of a job's ranks."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from distributed import Client, Security

from reconvene.dask import client, event_loops, worker_rank
from reconvene.dask.interrupts import stop_signals_as_exceptions
from reconvene.dask.membership import current_membership
from reconvene.dask.scheduler_rank import scheduling
from reconvene.dask.settings import DEFAULT_TIMEOUT, ClusterSettings, quietly

_first_call: dict[str, object] = {}


@contextlib.contextmanager
def connect(
    protocol: str = "tls",
    *,
    timeout: float = DEFAULT_TIMEOUT,
    security: Security | None = None,
    scheduler_options: Mapping[str, Any] | None = None,
    worker_options: Mapping[str, Any] | None = None,
) -> Iterator[Client]:
    """Under `reconvene run`, makes a cluster of the job's ranks.

    Rank 0 is the scheduler, and gets a client once all workers are there. The other ranks are the workers.
    They never return from this call, and exit with the job.

    Args:
        protocol: "tls", or "tcp" or "ucx", which let in anyone who reaches the cluster.
        timeout: Seconds for the workers to come, and for them to hear from rank 0.
        security: Credentials for TLS. By default Dask's settings count, or else the job's secret.
        scheduler_options: Keywords for `distributed.Scheduler`.
        worker_options: Keywords for `distributed.Worker`.

    Raises:
        RuntimeError: There is no launcher, or the job has only one rank.
        TimeoutError: A rank has not called this in time.
        ValueError: An argument is wrong, or a later call asks for other workers than the first.
    """
    settings = ClusterSettings(protocol, timeout, security, scheduler_options or {}, worker_options or {})
    membership = current_membership()
    credentials = settings.credentials(membership.assignment.secret)
    if not membership.leads:
        raise SystemExit(worker_rank.serve(membership, settings, credentials))
    for_workers = (protocol, repr(security), settings.worker_options)
    if _first_call.setdefault("workers", for_workers) != for_workers:
        raise ValueError(
            "the workers are still in their first connect(), so a later one cannot change "
            "protocol, security or worker_options"
        )
    if membership.world_size < 2:
        raise RuntimeError("rank 0 is the scheduler, so a job of one has no worker; raise --nproc-per-node")
    with (
        quietly(),
        event_loops.in_background() as loop,
        stop_signals_as_exceptions(loop),
        scheduling(membership, settings, credentials, loop) as address,
        client.connected(address, credentials, loop) as connected,
    ):
        yield connected
