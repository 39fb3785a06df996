"""`reconvene.dask.connect`."""

import contextlib
import signal
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from distributed import Client, Security

from reconvene.dask import client, servant
from reconvene.dask.leader import leading
from reconvene.dask.post import post
from reconvene.dask.settings import DEFAULT_TIMEOUT, Settings, quietly
from reconvene.errors import signal_status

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
    credentials = settings.credentials(here.place.secret)
    if not here.leads:
        raise SystemExit(servant.serve(here, settings, credentials))
    for_workers = (protocol, repr(security), settings.worker_options)
    if _of_the_first_call.setdefault("workers", for_workers) != for_workers:
        raise ValueError(
            "the workers are still in their first connect(), so a later one cannot change "
            "protocol, security or worker_options"
        )
    if here.world_size < 2:
        raise RuntimeError("rank 0 is the scheduler, so a job of one has no worker; raise --nproc-per-node")
    with (
        _sigterm_as_exit(),
        quietly(),
        client.event_loop() as loop,
        leading(here, settings, credentials, loop) as address,
        client.connected(address, credentials, loop) as connected,
    ):
        yield connected


@contextlib.contextmanager
def _sigterm_as_exit() -> Iterator[None]:
    """So that a job that is stopped ends in order too."""

    def leave(signum: int, _frame: object) -> NoReturn:
        raise SystemExit(signal_status(signum))

    is_main = threading.current_thread() is threading.main_thread()
    if is_ours := is_main and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, leave)
    try:
        yield
    finally:
        if is_ours and signal.getsignal(signal.SIGTERM) is leave:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
