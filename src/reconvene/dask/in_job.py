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
    """Makes a Dask cluster of the ranks that `reconvene run` has started.

    Rank 0 is the scheduler, and gets a client once all workers are there. The other ranks are the workers.
    They never return from this call, and exit with the job by SystemExit, or at once if a task still runs.
    Rank 0 may connect again later, with the same protocol and worker options.

    A worker that dies is replaced. That does not count against `--max-restarts`, unless it failed to start.
    If rank 0 fails or its node is lost, the job fails or starts again from the top. Below the minimum number
    of nodes, rank 0 has `join_timeout` to finish. SIGTERM raises SystemExit in the `with` block.

    At the end the client closes, then the workers, then the scheduler, and each has 10 s. Running tasks are
    not waited for. The client never reconnects.

    The scheduler is a thread of rank 0, so code there that holds the GIL holds it up. Do not call `rc.init`
    in the same script. Set `PYTHONHASHSEED` if tasks on different nodes rely on `hash()` of text.

    Args:
        protocol: "tls", "tcp" or "ucx". The last two let in anyone who reaches the cluster, and UCX listens
            on every interface. It needs `distributed-ucxx-cu12` or `-cu13`, and `UCX_TLS=tcp` without a GPU.
        timeout: Seconds for the workers to come, and for them to hear from rank 0.
        security: Credentials for TLS. By default Dask's settings are used, or else a certificate that is
            derived from the job's secret. A second client needs `security=client.security`.
        scheduler_options: Keywords for `distributed.Scheduler`. `{"dashboard": True}` serves Dask's dashboard
            to anyone who reaches it. Otherwise that port has only `/health` and `/metrics`.
        worker_options: Keywords for `distributed.Worker`. `nthreads` and `memory_limit` default to the rank's
            share of the node. There is no nanny, so no worker is killed for its memory, and `restart_workers`
            is refused.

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
