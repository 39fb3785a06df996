"""The caller's side of `reconvene.dask.launch`, which runs a torch group on a cluster's workers."""

import contextlib
import math
import os
import queue
import secrets
import signal
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from distributed import Client

from reconvene import log
from reconvene.constants import MAX_NODES
from reconvene.dask import worker_agent
from reconvene.dask.settings import CLOSE_DEADLINE
from reconvene.dask.worker_agent import NodeProgress, NodeSpec
from reconvene.errors import LAUNCHER_FAILED
from reconvene.launching import failure_report, group, preloads, serialization
from reconvene.launching.daemon_pool import CallerConsole
from reconvene.launching.errors import GroupError, GroupTimeout
from reconvene.launching.job import RANK_COMMAND
from reconvene.launching.options import GroupOptions
from reconvene.launching.payload import RankOptions, Work, pack_work
from reconvene.launching.rank_protocol import now
from reconvene.membership.model import JobPolicy, Outcome
from reconvene.reasons import Code, Reason
from reconvene.spec import TOKEN_VARIABLE, JobSpec

T = TypeVar("T")

POLL = 0.5

logger = log.get_logger(__name__)


def launch(
    client: Client,
    function: Callable[..., T],
    /,
    *arguments: Any,
    nproc: int,
    workers: Sequence[str] | None = None,
    backend: str | None = None,
    timeout: float | None = None,
    max_restarts: int = 0,
    env: Mapping[str, str] | None = None,
    init: bool = True,
) -> list[T]:
    """Runs a function on a new torch group, whose ranks are spread evenly over a Dask cluster's workers.

    The workers need reconvene and torch, and must reach each other on all ports. Ranks are ordinary processes
    and not tasks, so Dask does not count them as load: turn adaptive scaling off meanwhile. `LOCAL_RANK`
    counts within one Dask worker. If the caller is gone for 120 s, the ranks are stopped.

    A lost Dask worker is a lost node, and the group does not grow again. An elastic function recovers on the
    remaining ranks. Any other function starts again on them, which counts against `max_restarts`.

    The arguments that are not listed here, the results and the errors are those of `rc.launch`.

    Args:
        client: A client of the cluster, which must not be asynchronous.
        workers: The addresses of the workers to use, if not all.
        timeout: Seconds from this call. The `GroupTimeout` has no stacks.
    """
    __tracebackhide__ = True
    options = GroupOptions(nproc, backend, timeout, max_restarts, (), env, init)
    if not isinstance(client, Client) or client.asynchronous:
        raise TypeError(
            f"the first argument is a distributed.Client that is not asynchronous, not {client!r}"
        )
    if not callable(function):
        raise TypeError(f"the second argument is the function to run, not {function!r}")
    contents = serialization.Contents()
    with pack_work(Work(function, arguments), contents) as file:
        work = serialization.as_bytes(file)
    with contextlib.closing(_DaskGroup(client, _choose(client, workers, nproc), options)) as dask_group:
        dask_group.start(work, preloads.choose(contents, forms_group=init))
        return dask_group.results()


def _workers_of(client: Client) -> Collection[str]:
    try:
        workers: Collection[str] = client.nthreads()
    except (AttributeError, OSError, RuntimeError):
        if client.status == "running" and client.scheduler:
            raise
        raise GroupError("the Dask client is closed, or has lost its scheduler") from None
    return workers


def _choose(client: Client, wanted: Sequence[str] | None, nproc: int) -> list[str]:
    """Returns the workers to use, by default sorted by address, so that neighbouring ranks share a host."""
    present = _workers_of(client)
    if isinstance(wanted, str):
        raise TypeError("workers= takes a list of addresses")
    if unknown := [address for address in wanted or () if address not in present]:
        raise ValueError(f"the cluster has no worker at {unknown[0]!r}")
    if not (chosen := sorted(present) if wanted is None else list(dict.fromkeys(wanted))):
        raise ValueError("there is no Dask worker to run on; see client.wait_for_workers")
    if min(len(chosen), nproc) > MAX_NODES:
        raise ValueError(f"a group can span at most {MAX_NODES} Dask workers; choose them with workers=")
    return chosen[:nproc]


class _DaskGroup:
    """One launch, of which each of these Dask workers is a node."""

    def __init__(self, client: Client, addresses: list[str], options: GroupOptions) -> None:
        self._client = client
        self._options = options
        self._job_id = f"dask-{uuid.uuid4()}"
        self._progress = {address: NodeProgress() for address in addresses}
        """The latest news of each worker that is not lost."""
        self._inbox: queue.SimpleQueue[tuple[str, NodeProgress]] = queue.SimpleQueue()
        self._lost: list[str] = []
        self._is_closed = False

    def start(self, work: bytes, preload: Sequence[str]) -> None:
        """Starts an agent on each worker, and a thread here that polls it."""
        options, addresses = self._options, list(self._progress)
        endpoint = self._client.run(worker_agent.reserve, self._job_id, workers=addresses)[addresses[0]]
        threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")}
        variables = {**threads, **(options.env or {}), TOKEN_VARIABLE: secrets.token_hex(32)}
        policy = JobPolicy(
            job_id=self._job_id,
            max_nodes=len(addresses),
            max_restarts=options.max_restarts,
            max_backoff=0,
            start_slots=options.nproc,
            node_loss_counts_as_restart=True,
        )
        for order, address in enumerate(addresses):
            spec = JobSpec(
                RANK_COMMAND,
                nproc_per_node=str(len(range(order, options.nproc, len(addresses)))),
                policy=policy,
                rdzv_backend="c10d",
                rdzv_endpoint=endpoint,
                rdzv_conf={"is_host": str(order == 0), "join_timeout": str(worker_agent.LEASE)},
                log_dir=os.devnull,
                shutdown_timeout=group.GRACE,
                host_order=order,
            )
            node = NodeSpec(spec, variables, work, RankOptions(options.init, options.backend), preload)
            self._client.run(worker_agent.start, self._job_id, node, workers=[address])
            threading.Thread(target=self._poll, args=[address], name="reconvene-launch", daemon=True).start()

    def results(self) -> list[Any]:
        """Passes output on until the job has ended, and returns the results by rank or raises its error."""
        __tracebackhide__ = True
        timeout, console, is_released = self._options.timeout, CallerConsole(), False
        give_up, next_check = now() + (timeout or math.inf), now() + POLL
        nodes = self._progress.values()
        # Once a failure is known with its exception, a worker that does not answer is not waited for.
        while not (all(node.outcome for node in nodes) or any(node.exception for node in nodes)):
            with log.suppress(queue.Empty):
                address, progress = self._inbox.get(timeout=POLL)
                for which, data in progress.output:
                    console.write(which, data)
                if address in self._progress:
                    self._progress[address] = progress
            if now() > give_up:
                raise GroupTimeout(f"timed out after {timeout:g} s")
            if now() > next_check:
                next_check = now() + POLL
                self._drop_lost_workers()
            if not is_released and all(node.has_returned or node.outcome for node in nodes):
                is_released = True
                self._call_on_each(worker_agent.release)
        return self._open_results()

    def close(self) -> None:
        """Stops whatever ranks are left."""
        self._is_closed = True
        for thread in self._call_on_each(worker_agent.close):
            thread.join(CLOSE_DEADLINE)

    def _drop_lost_workers(self) -> None:
        present = _workers_of(self._client)
        for address, progress in list(self._progress.items()):
            if address not in present and not progress.outcome:
                logger.info("Dask has lost the worker at %s", address)
                del self._progress[address]
                self._lost.append(address)

    def _open_results(self) -> list[Any]:
        __tracebackhide__ = True
        nodes = self._progress.values()
        outcomes = [node.outcome for node in nodes if node.outcome]
        lost = f"Dask lost {', '.join(self._lost)}; " if self._lost else ""
        if not outcomes:
            raise GroupError(f"{lost}no node of the group is left")
        if any(outcome.status == 0 for outcome in outcomes):
            results = {rank: data for node in nodes for rank, data in node.results.items()}
            size = max(1, *(node.world_size for node in nodes))
            if missing := set(range(size)) - results.keys():
                raise GroupError(f"{lost}the result of rank {min(missing)} never came")
            return [serialization.unpack_bytes(results[rank]) for rank in sorted(results)]
        outcome = min(outcomes, key=lambda outcome: outcome.cause is None)
        if not outcome.cause and (refusals := [node.refusal for node in nodes if node.refusal]):
            raise ValueError(refusals[0])
        raise _error_of(outcome, next(filter(None, (node.exception for node in nodes)), None), lost)

    def _poll(self, address: str) -> None:
        progress = NodeProgress()
        while not (progress.outcome or self._is_closed) and address in self._progress:
            try:
                answers = self._client.run(
                    worker_agent.poll, self._job_id, progress.has_returned, workers=[address]
                )
                progress = answers[address]
            except OSError as error:  # The scheduler says whether the worker is lost.
                log.swallowed(error)
                time.sleep(POLL)
                continue
            except Exception as error:
                log.swallowed(error)
                reason = Code.AGENT_FAILED(node=address, error=f"it does not answer: {error!r}")
                progress = NodeProgress(outcome=Outcome(LAUNCHER_FAILED, reason))
            self._inbox.put((address, progress))

    def _call_on_each(self, function: Callable[..., object]) -> list[threading.Thread]:
        """Calls each worker from its own thread, as a call to one that has just been lost is slow to fail."""

        def call(address: str) -> None:
            with log.suppress(Exception):
                self._client.run(function, self._job_id, workers=[address])

        threads = [threading.Thread(target=call, args=[address], daemon=True) for address in self._progress]
        for thread in threads:
            thread.start()
        return threads


def _error_of(outcome: Outcome, exception: bytes | None, lost: str) -> BaseException:
    text = str(outcome.reason)
    if lost:  # An agent stops as for SIGTERM when its Dask worker has gone, but no one has sent that.
        for stop in _stops_in(outcome.reason):
            text = text.replace(str(stop), f"that stopped its agent on {stop.facts['node']}")
    error = GroupError(f"{lost}{text}\n{outcome.cause.detail if outcome.cause else ''}".rstrip())
    if outcome.cause:
        error.rank, error.exit_code = outcome.cause.rank, outcome.cause.exit_code
    return failure_report.original_or(error, lambda: exception and serialization.unpack_bytes(exception))


def _stops_in(reason: Reason) -> Iterator[Reason]:
    if reason.code is Code.STOPPED_BY_SIGNAL and reason.facts["signal"] == signal.SIGTERM.name:
        yield reason
    for part in reason.parts:
        yield from _stops_in(part)
