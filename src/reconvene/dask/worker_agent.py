"""On a Dask worker: the agent of one `launch`, behind calls that Dask never repeats or moves."""

import asyncio
import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from distributed import Worker
from distributed.comm.addressing import get_address_host
from distributed.worker import WORKER_ANY_RUNNING

from reconvene.console import STDERR
from reconvene.constants import LOOPBACK
from reconvene.errors import LAUNCHER_FAILED, USAGE
from reconvene.launching import daemon_pool, serialization
from reconvene.launching.daemon_pool import CallerConsole
from reconvene.launching.group import GRACE
from reconvene.launching.job import RANK_SCRIPT, Job
from reconvene.launching.payload import InitOptions, Payload, RankHooks, Work
from reconvene.launching.rank_protocol import RankPhase, now
from reconvene.membership.model import Outcome
from reconvene.net import addresses
from reconvene.net.addresses import Endpoint
from reconvene.reasons import Code

LOOK_EVERY = 0.02
# How long a question waits for news.
LONG_POLL = 1.0
# Without a question for this long, the caller is taken to be gone.
LEASE = 120.0
MAX_OUTPUT = 4 * 1024 * 1024


@dataclass(frozen=True)
class Charge:
    """One station's part."""

    work: bytes
    manner: InitOptions
    preload: Sequence[str]
    flags: Sequence[str]
    variables: Mapping[str, str]
    policy: Mapping[str, object]
    order: int


@dataclass
class News:
    output: list[tuple[int, bytes]] = field(default_factory=list)
    is_through: bool = False
    """All of its ranks wait at the barrier after the function."""
    outcome: Outcome | None = None
    results: dict[int, bytes] = field(default_factory=dict)
    exception: bytes | None = None
    """If the job's cause was here."""
    world_size: int = 0
    """Of the group that its results are from."""


_stations: dict[tuple[str, str], "_Station"] = {}


def open_station(job: str, dask_worker: Worker) -> str:
    """Returns an endpoint that its agent could serve."""
    host = LOOPBACK if dask_worker.address.startswith("inproc") else get_address_host(dask_worker.address)
    station = _stations[job, dask_worker.address] = _Station(job, dask_worker)
    threading.Thread(target=station.run, name="reconvene-station", daemon=True).start()
    return str(Endpoint(host, station.reserved.getsockname()[1]))


def start(job: str, charge: Charge, dask_worker: Worker) -> None:
    _stations[job, dask_worker.address].charge = charge


async def ask(job: str, is_through: bool, dask_worker: Worker) -> News:
    """`is_through` is what the caller last heard."""
    station = _stations[job, dask_worker.address]
    station.asked_at = now()
    while now() < station.asked_at + LONG_POLL and not station.has_news(is_through):
        await asyncio.sleep(LOOK_EVERY)
    return station.take_news()


def release(job: str, dask_worker: Worker) -> None:
    _stations[job, dask_worker.address].is_released = True


async def close(job: str, dask_worker: Worker) -> None:
    """Returns once its ranks are gone, which the agent's deadlines bound."""
    if station := _stations.get((job, dask_worker.address)):
        station.is_closed = True
        while (job, dask_worker.address) in _stations:
            await asyncio.sleep(LOOK_EVERY)


class _Station(CallerConsole):
    def __init__(self, job: str, worker: Worker) -> None:
        super().__init__()
        self._worker = worker
        self._key = (job, worker.address)
        # Bound but not listening, so the agent can have the port and no one else is given it.
        self.reserved: socket.socket = addresses.bind(None, 0)
        self.charge: Charge | None = None
        self.asked_at = now()
        self.is_released = self.is_closed = False
        self._lock = threading.Lock()
        self._news = News()
        self._held = 0

    def write(self, which: int, data: bytes) -> None:
        with self._lock:
            if self._held <= MAX_OUTPUT:
                self._held += len(data)
                self._news.output.append((which, data))
                if self._held > MAX_OUTPUT:
                    self._news.output.append(
                        (STDERR, b"\nreconvene: output comes too fast, and some is left out\n")
                    )

    def has_news(self, is_through: bool) -> bool:
        news = self._news
        return bool(news.output or news.outcome or news.is_through != is_through)

    def take_news(self) -> News:
        with self._lock:
            news = self._news
            self._news, self._held = replace(news, output=[]), 0
        return news

    def run(self) -> None:
        try:
            with self.reserved:
                self._wait_while(lambda: self.charge is None)
                if self.charge:
                    self._serve(self.charge)
        except Exception as error:
            with self._lock:
                self._news.outcome = Outcome(
                    LAUNCHER_FAILED, Code.TEXT(text=f"{self._worker.address} cannot go on: {error!r}")
                )
        self._wait_while(lambda: True)
        del _stations[self._key]

    @property
    def _is_abandoned(self) -> bool:
        return (
            self.is_closed or now() > self.asked_at + LEASE or self._worker.status not in WORKER_ANY_RUNNING
        )

    def _wait_while(self, condition: Callable[[], bool]) -> None:
        while condition() and not self._is_abandoned:
            time.sleep(LOOK_EVERY)

    def _serve(self, charge: Charge) -> None:
        work = Work(_open_and_run, [charge.work])
        payload = Payload(work, charge.manner, RankHooks(), preload=charge.preload)
        with (
            contextlib.closing(payload),
            daemon_pool.borrowed(self) as resident,
            contextlib.closing(Job(resident, self, payload)) as job,
        ):
            variables = {**os.environ, **charge.variables}
            argv = [*charge.flags, RANK_SCRIPT]
            job.start(
                argv, variables, grace=GRACE, excuse=False, policy=charge.policy, host_order=charge.order
            )
            while not (job.outcome or job.refusal):  # For as long as the function runs.
                job.step(LOOK_EVERY)
                self._open_barriers(job)
                if self._is_abandoned and not job.is_stopping:
                    job.stop()
            self._sum_up(job)

    def _open_barriers(self, job: Job) -> None:
        ranks = job.ranks.values()
        job.open_barriers(after_the_function=self.is_released)
        through = (
            rank.phase >= RankPhase.RETURNED if rank.is_alive else rank.exit_code == 0 for rank in ranks
        )
        with self._lock:
            self._news.is_through = bool(ranks) and all(through)

    def _sum_up(self, job: Job) -> None:
        outcome = job.outcome or Outcome(USAGE, Code.TEXT(text=job.refusal))
        with self._lock:
            for rank in job.ranks.values():
                if rank.result and not outcome.status:
                    self._news.results[rank.number] = serialization.as_bytes(rank.result)
                    self._news.world_size = rank.world_size
                if rank.exception and outcome.cause and outcome.cause.pid == rank.pid:
                    self._news.exception = serialization.as_bytes(rank.exception)
            self._news.outcome = outcome


def _open_and_run(work: bytes) -> object:
    opened: Work = serialization.unpack_bytes(work, in_rank=True)
    return opened.run()
