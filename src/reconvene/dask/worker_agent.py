"""A Dask worker's side of `launch`: its agent, behind calls that Dask never repeats or moves."""

import asyncio
import contextlib
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from distributed import Worker
from distributed.comm.addressing import get_address_host
from distributed.worker import WORKER_ANY_RUNNING

from reconvene import log
from reconvene.console import STDERR
from reconvene.constants import LOOPBACK
from reconvene.errors import LAUNCHER_FAILED
from reconvene.launching import serialization
from reconvene.launching.daemon_pool import CallerConsole
from reconvene.launching.job import RANK_COMMAND, JobHandle, JobRefused, start_job
from reconvene.launching.payload import Payload, RankHooks, RankOptions
from reconvene.launching.rank_protocol import RankPhase, now
from reconvene.membership.model import Outcome
from reconvene.net import addresses
from reconvene.net.addresses import Endpoint
from reconvene.reasons import Code
from reconvene.spec import JobSpec

POLL = 0.02
# How long `poll` waits for news.
LONG_POLL = 1.0
# Without a `poll` for this long, the caller is taken to be gone.
LEASE = 120.0
MAX_OUTPUT = 4 * 1024 * 1024
_OVERFLOW = b"\nreconvene: output comes too fast, and some is left out\n"


@dataclass(frozen=True)
class NodeSpec:
    """One Dask worker's part in a launch."""

    spec: JobSpec
    variables: Mapping[str, str] = field(repr=False)
    work: bytes = field(repr=False)
    options: RankOptions
    preload: Sequence[str]


@dataclass
class NodeProgress:
    """How far one Dask worker's part has come, with its output since the last `poll`."""

    output: list[tuple[int, bytes]] = field(default_factory=list)
    has_returned: bool = False
    """Whether all of its ranks have reached the barrier after the function."""
    outcome: Outcome | None = None
    refusal: str = ""
    """Why the job cannot run there as specified."""
    results: dict[int, bytes] = field(default_factory=dict)
    world_size: int = 0
    """The size of the group that its results are from."""
    exception: bytes | None = None
    """The pickled exception, if the job's cause was there."""


_nodes: dict[tuple[str, str], "_DaskNode"] = {}


def reserve(job_id: str, dask_worker: Worker) -> str:
    """Makes the worker a node of the job, and returns an endpoint that its agent could serve."""
    host = LOOPBACK if dask_worker.address.startswith("inproc") else get_address_host(dask_worker.address)
    node = _nodes[job_id, dask_worker.address] = _DaskNode(job_id, dask_worker)
    threading.Thread(target=node.run, name="reconvene-dask-node", daemon=True).start()
    return str(Endpoint(host, node.reserved.getsockname()[1]))


def start(job_id: str, spec: NodeSpec, dask_worker: Worker) -> None:
    """Has the node start its agent."""
    _nodes[job_id, dask_worker.address].spec = spec


async def poll(job_id: str, has_returned: bool, dask_worker: Worker) -> NodeProgress:
    """Waits a while for news, and returns the node's progress. `has_returned` is what was last heard."""
    node = _nodes[job_id, dask_worker.address]
    node.polled_at = now()
    while now() < node.polled_at + LONG_POLL and not node.has_news(has_returned):
        await asyncio.sleep(POLL)
    return node.take_progress()


def release(job_id: str, dask_worker: Worker) -> None:
    """Opens the barrier after the function."""
    _nodes[job_id, dask_worker.address].is_released = True


async def close(job_id: str, dask_worker: Worker) -> None:
    """Stops the node's ranks and waits until they are gone, which the agent's deadlines bound."""
    if node := _nodes.get((job_id, dask_worker.address)):
        node.is_closed = True
        while (job_id, dask_worker.address) in _nodes:
            await asyncio.sleep(POLL)


class _DaskNode(CallerConsole):
    """Runs one job's agent from a thread of a Dask worker, and keeps its news for the next `poll`."""

    def __init__(self, job_id: str, worker: Worker) -> None:
        super().__init__()
        self._worker = worker
        self._key = (job_id, worker.address)
        # Bound but not listening, so the agent can have the port and no one else is given it.
        self.reserved = addresses.bind(None, 0)
        self.spec: NodeSpec | None = None
        self.polled_at = now()
        self.is_released = self.is_closed = False
        self._lock = threading.Lock()
        self._progress = NodeProgress()
        self._buffered = 0

    def write(self, which: int, data: bytes) -> None:
        """Keeps output for the caller, up to `MAX_OUTPUT`."""
        with self._lock:
            if self._buffered <= MAX_OUTPUT:
                self._buffered += len(data)
                self._progress.output.append((which, data))
                if self._buffered > MAX_OUTPUT:
                    self._progress.output.append((STDERR, _OVERFLOW))

    def has_news(self, has_returned: bool) -> bool:
        """Tells whether there is anything that the caller has not heard."""
        progress = self._progress
        return bool(progress.output or progress.outcome or progress.has_returned != has_returned)

    def take_progress(self) -> NodeProgress:
        """Returns the progress, and forgets its output."""
        with self._lock:
            progress = self._progress
            self._progress, self._buffered = replace(progress, output=[]), 0
        return progress

    def run(self) -> None:
        """Waits for the specification, runs the job, and stays until the caller is done with it."""
        try:
            with self.reserved:
                self._wait_while(lambda: self.spec is None)
                if self.spec:
                    self._run_job(self.spec)
        except Exception as error:
            log.swallowed(error)
            reason = Code.AGENT_FAILED(node=self._worker.address, error=repr(error))
            with self._lock:
                self._progress.refusal = str(error) if isinstance(error, JobRefused) else ""
                self._progress.outcome = Outcome(LAUNCHER_FAILED, reason)
        self._wait_while(lambda: True)
        del _nodes[self._key]

    @property
    def _is_abandoned(self) -> bool:
        has_caller = not self.is_closed and now() <= self.polled_at + LEASE
        return not has_caller or self._worker.status not in WORKER_ANY_RUNNING

    def _wait_while(self, condition: Callable[[], bool]) -> None:
        while condition() and not self._is_abandoned:
            time.sleep(POLL)

    def _run_job(self, node: NodeSpec) -> None:
        spec = replace(node.spec, command=RANK_COMMAND)  # Its path is this host's.
        payload = Payload(node.work, node.options, RankHooks(), preload=node.preload)
        variables = {**os.environ, **node.variables}
        with contextlib.closing(payload), start_job(spec, variables, payload, self) as job:
            job.run_until(act=lambda: self._act(job))
            self._collect(job)

    def _act(self, job: JobHandle) -> float:
        job.open_barriers(after_function=self.is_released)
        returned = [
            rank.phase >= RankPhase.RETURNED if rank.is_alive else not rank.exit_code for rank in job.ranks
        ]
        with self._lock:
            self._progress.has_returned = bool(returned) and all(returned)
        if self._is_abandoned and not job.is_stopping:
            job.stop()
        return POLL

    def _collect(self, job: JobHandle) -> None:
        outcome = job.outcome
        assert outcome
        with self._lock:
            for rank in job.ranks:
                if rank.result and not outcome.status:
                    self._progress.results[rank.number] = serialization.as_bytes(rank.result)
                    self._progress.world_size = rank.world_size
                if rank.exception and outcome.cause and outcome.cause.pid == rank.pid:
                    self._progress.exception = serialization.as_bytes(rank.exception)
            self._progress.outcome = outcome
