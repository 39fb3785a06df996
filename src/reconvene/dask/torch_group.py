"""`reconvene.dask.launch`: the caller's side."""

import math
import os
import queue
import secrets
import threading
import time
import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

from distributed import Client

from reconvene import log
from reconvene.dask import worker_agent
from reconvene.dask.settings import CLOSE_DEADLINE
from reconvene.dask.worker_agent import Charge, News
from reconvene.errors import USAGE
from reconvene.launching import failure_report, preloads, serialization
from reconvene.launching.daemon_pool import CallerConsole
from reconvene.launching.errors import GroupError, GroupTimeout
from reconvene.launching.options import GroupOptions
from reconvene.launching.payload import InitOptions, Work
from reconvene.launching.rank_protocol import now
from reconvene.membership.model import Outcome
from reconvene.reasons import Code
from reconvene.spec import TOKEN_VARIABLE

T = TypeVar("T")

LOOK_EVERY = 0.5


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
    """As `rc.launch`, with the `nproc` ranks spread evenly over the cluster's workers, or over these."""
    __tracebackhide__ = True
    options = GroupOptions(nproc, backend, timeout, max_restarts, (), env, init)
    if not isinstance(client, Client) or client.asynchronous:
        raise TypeError(
            f"the first argument is a distributed.Client that is not asynchronous, not {client!r}"
        )
    if not callable(function):
        raise TypeError(f"the second argument is the function to run, not {function!r}")
    work, contents = Work(function, arguments), serialization.Contents()
    try:
        with serialization.pack(work, contents=contents) as parcel:
            packed = serialization.as_bytes(parcel)
    except Exception:
        work.refuse_flaws()
        raise
    group = _Group(client, _choose(client, workers, nproc), options)
    try:
        group.start(packed, preloads.choose(contents, forms_group=init))
        return group.results()
    finally:
        group.close()


def _workers_of(client: Client) -> Collection[str]:
    try:
        workers: Collection[str] = client.nthreads()
    except (AttributeError, OSError, RuntimeError):
        if client.status == "running" and client.scheduler:
            raise
        raise GroupError("the Dask client is closed, or has lost its scheduler") from None
    return workers


def _choose(client: Client, wanted: Sequence[str] | None, nproc: int) -> list[str]:
    """In the order of their addresses, so that neighbours in rank share a host."""
    present = _workers_of(client)
    if isinstance(wanted, str):
        raise TypeError("workers= takes a list of addresses")
    if unknown := [address for address in wanted or () if address not in present]:
        raise ValueError(f"the cluster has no worker at {unknown[0]!r}")
    if not (chosen := sorted(present) if wanted is None else list(dict.fromkeys(wanted))):
        raise ValueError("there is no Dask worker to run on; see client.wait_for_workers")
    return chosen[:nproc]


class _Group:
    def __init__(self, client: Client, addresses: list[str], options: GroupOptions) -> None:
        self._client = client
        self._options = options
        self._job = f"dask-{uuid.uuid4()}"
        self._latest = {address: News() for address in addresses}
        """Of the workers that are not lost."""
        self._inbox: queue.SimpleQueue[tuple[str, News]] = queue.SimpleQueue()
        self._lost: list[str] = []
        self._is_closed = False

    def start(self, work: bytes, preload: Sequence[str]) -> None:
        options, addresses = self._options, list(self._latest)
        endpoint = self._client.run(worker_agent.open_station, self._job, workers=addresses)[addresses[0]]
        threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")}
        variables = {**threads, **(options.env or {}), TOKEN_VARIABLE: secrets.token_hex(32)}
        policy = {"start_slots": options.nproc, "node_loss_counts_as_restart": True}
        manner = InitOptions(options.init, options.backend)
        for order, address in enumerate(addresses):
            flags = [
                *("--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}", f"--rdzv-id={self._job}"),
                f"--rdzv-conf=is_host={order == 0},join_timeout={worker_agent.LEASE}",
                f"--nnodes=1:{len(addresses)}",
                f"--nproc-per-node={len(range(order, options.nproc, len(addresses)))}",
                *(f"--max-restarts={options.max_restarts}", "--max-backoff=0", f"--log-dir={os.devnull}"),
            ]
            charge = Charge(work, manner, preload, flags, variables, policy, order)
            self._client.run(worker_agent.start, self._job, charge, workers=[address])
            threading.Thread(
                target=self._listen, args=[address], name="reconvene-launch", daemon=True
            ).start()

    def results(self) -> list[Any]:
        __tracebackhide__ = True
        timeout, console, is_released = self._options.timeout, CallerConsole(), False
        give_up, next_roll_call = now() + (timeout or math.inf), now() + LOOK_EVERY
        while not self._has_ended():
            with log.suppress(queue.Empty):
                address, news = self._inbox.get(timeout=LOOK_EVERY)
                for which, data in news.output:
                    console.write(which, data)
                if address in self._latest:
                    self._latest[address] = news
            if now() > give_up:
                raise GroupTimeout(f"timed out after {timeout:g} s")
            if now() > next_roll_call:
                next_roll_call = now() + LOOK_EVERY
                self._call_roll()
            if not is_released and all(news.is_through or news.outcome for news in self._latest.values()):
                is_released = True
                self._on_each(worker_agent.release)
        return self._open()

    def close(self) -> None:
        self._is_closed = True
        for thread in self._on_each(worker_agent.close):
            thread.join(CLOSE_DEADLINE)

    def _has_ended(self) -> bool:
        """Once a failure is known with its exception, a worker that does not answer is not waited for."""
        latest = self._latest.values()
        return all(news.outcome for news in latest) or any(news.exception for news in latest)

    def _call_roll(self) -> None:
        present = _workers_of(self._client)
        for address in [
            each for each, news in self._latest.items() if each not in present and not news.outcome
        ]:
            del self._latest[address]
            self._lost.append(address)

    def _open(self) -> list[Any]:
        __tracebackhide__ = True
        latest = self._latest.values()
        outcomes = [news.outcome for news in latest if news.outcome]
        lost = f"Dask lost {', '.join(self._lost)}; " if self._lost else ""
        if not outcomes:
            raise GroupError(f"{lost}no node of the group is left")
        if any(outcome.status == 0 for outcome in outcomes):
            results = {rank: data for news in latest for rank, data in news.results.items()}
            size = max(1, *(news.world_size for news in latest))
            if missing := set(range(size)) - results.keys():
                raise GroupError(f"{lost}the result of rank {min(missing)} never came")
            return [serialization.unpack_bytes(results[rank]) for rank in sorted(results)]
        outcome = min(outcomes, key=lambda outcome: outcome.cause is None)
        raise _error_of(outcome, next(filter(None, (news.exception for news in latest)), None), lost)

    def _listen(self, address: str) -> None:
        news = News()
        while not (news.outcome or self._is_closed) and address in self._latest:
            try:
                news = self._client.run(worker_agent.ask, self._job, news.is_through, workers=[address])[
                    address
                ]
            except OSError as error:  # The roll call says whether the worker is lost.
                log.swallowed(error)
                time.sleep(LOOK_EVERY)
                continue
            except Exception as error:
                news = News(outcome=Outcome(1, Code.TEXT(text=f"{address} does not answer: {error!r}")))
            self._inbox.put((address, news))

    def _on_each(self, function: Callable[..., object]) -> list[threading.Thread]:
        """Apart, since a call to a worker that has just been lost takes its time to fail."""

        def call(address: str) -> None:
            with log.suppress(Exception):
                self._client.run(function, self._job, workers=[address])

        threads = [threading.Thread(target=call, args=[address], daemon=True) for address in self._latest]
        for thread in threads:
            thread.start()
        return threads


def _error_of(outcome: Outcome, exception: bytes | None, lost: str) -> BaseException:
    if outcome.status == USAGE and not outcome.cause:
        return ValueError(str(outcome.reason))
    # That is how an agent is told that its Dask worker has gone.
    reason = (
        str(outcome.reason).replace("stopped by SIGTERM to", "that stopped its agent on")
        if lost
        else outcome.reason
    )
    error = GroupError(f"{lost}{reason}\n{outcome.cause.detail if outcome.cause else ''}".rstrip())
    if outcome.cause:
        error.rank, error.exit_code = outcome.cause.rank, outcome.cause.exit_code
    return failure_report.own_or(error, lambda: exception and serialization.unpack_bytes(exception))
