"""`reconvene.dask.connect`."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from distributed import Client, Security

from reconvene.dask import client, worker_rank
from reconvene.dask.interrupts import stop_signals_as_exceptions
from reconvene.dask.membership import post
from reconvene.dask.scheduler_rank import leading
from reconvene.dask.settings import DEFAULT_TIMEOUT, Settings, quietly

_of_the_first_call: dict[str, object] = {}


@contextlib.contextmanager
def connect(
    protocol: str = "tcp",
    *,
    timeout: float = DEFAULT_TIMEOUT,
    security: Security | None = None,
    scheduler_options: Mapping[str, Any] | None = None,
    worker_options: Mapping[str, Any] | None = None,
) -> Iterator[Client]:
    """Under `reconvene run`, makes a cluster of the job's ranks.

    Rank 0 is the scheduler, and gets a client once all workers are there. The other ranks are the workers.
    They never return from here, and exit with the job.
    """
    settings = Settings(protocol, timeout, security, scheduler_options or {}, worker_options or {})
    here = post()
    credentials = settings.credentials(here.assignment.secret)
    if not here.leads:
        raise SystemExit(worker_rank.serve(here, settings, credentials))
    for_workers = (protocol, repr(security), settings.worker_options)
    if _of_the_first_call.setdefault("workers", for_workers) != for_workers:
        raise ValueError(
            "the workers are still in their first connect(), so a later one cannot change "
            "protocol, security or worker_options"
        )
    if here.world_size < 2:
        raise RuntimeError("rank 0 is the scheduler, so a job of one has no worker; raise --nproc-per-node")
    with (
        quietly(),
        client.event_loop() as loop,
        stop_signals_as_exceptions(loop),
        leading(here, settings, credentials, loop) as address,
        client.connected(address, credentials, loop) as connected,
    ):
        yield connected
