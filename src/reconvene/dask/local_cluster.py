"""`reconvene.dask.cluster`: a job on a resident agent, whose rank 0 is only the scheduler."""

import contextlib
import os
import re
import threading
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import dask
from distributed import Client, Security

from reconvene.dask import client, worker_rank
from reconvene.dask.membership import post
from reconvene.dask.scheduler_rank import leading
from reconvene.dask.settings import CLOSE_DEADLINE, DEFAULT_TIMEOUT, Settings, quietly
from reconvene.launching import daemon_pool, failure_report
from reconvene.launching.daemon_pool import CallerConsole
from reconvene.launching.errors import GroupError
from reconvene.launching.job import RANK_SCRIPT, Job
from reconvene.launching.options import GroupOptions
from reconvene.launching.payload import InitOptions, Payload, RankHooks, Work
from reconvene.launching.preloads import BASE
from reconvene.launching.rank_protocol import RankPhase, now

LOOK_EVERY = 0.02
# Rank 0 serves after its function has returned, so this would mislead.
_AS_A_FUNCTION = re.compile(" during teardown| (after|before) its function had returned")
# Set by the caller's default client, which is not the cluster's.
_OF_A_CLIENT = ("scheduler", "get", "shuffle")


@contextlib.contextmanager
def cluster(
    workers: int = 2,
    protocol: str = "tcp",
    env: Mapping[str, str] | None = None,
    *,
    timeout: float = DEFAULT_TIMEOUT,
    security: Security | None = None,
    scheduler_options: Mapping[str, Any] | None = None,
    worker_options: Mapping[str, Any] | None = None,
) -> Iterator[Client]:
    """A scheduler and workers in processes of their own on this machine. `env` is for those alone."""
    __tracebackhide__ = True
    if type(workers) is not int or workers < 1:
        raise ValueError(f"workers={workers!r}: expected a whole number, 1 or more")
    settings = Settings(protocol, timeout, security, scheduler_options or {}, worker_options or {})
    options = GroupOptions(workers + 1, env=env)
    with (
        _running(_Part(settings, env or {}), options) as (address, credentials),
        quietly(),
        client.event_loop() as loop,
        client.connected(address, credentials, loop) as connected,
    ):
        yield connected


class _Part(Work):
    """Of each rank."""

    def __init__(self, settings: Settings, env: Mapping[str, str]) -> None:
        inherited = {key: value for key, value in dask.config.config.items() if key not in _OF_A_CLIENT}
        super().__init__(_take_part, (settings, inherited, dict(env)))

    def set_up(self, cleanup: contextlib.ExitStack) -> None:
        self.keywords = {"cleanup": cleanup}


def _take_part(
    settings: Settings, config: dict[str, Any], env: dict[str, str], cleanup: contextlib.ExitStack
) -> tuple[str, Security]:
    """Rank 0 returns, and keeps its scheduler until the caller lets it leave."""
    dask.config.update(dask.config.config, config)
    with warnings.catch_warnings(action="ignore"):  # Dask has said those as it was imported.
        dask.config.update(dask.config.config, dask.config.collect_env(env))
    here = post()
    credentials = settings.credentials(here.assignment.secret)
    if not here.leads:
        worker_rank.exit_now(worker_rank.serve(here, settings, credentials))
    cleanup.enter_context(quietly())
    loop = cleanup.enter_context(client.event_loop())
    return cleanup.enter_context(leading(here, settings, credentials, loop)), credentials


@contextlib.contextmanager
def _running(part: _Part, options: GroupOptions) -> Iterator[tuple[str, Security]]:
    __tracebackhide__ = True
    console, done = CallerConsole(), threading.Event()
    payload = Payload(part, InitOptions(), RankHooks(), preload=(*BASE, __name__))
    argv = [f"--nproc-per-node={options.nproc}", f"--log-dir={os.devnull}", RANK_SCRIPT]
    with (
        contextlib.closing(payload),
        daemon_pool.borrowed(console) as resident,
        contextlib.closing(Job(resident, console, payload)) as job,
    ):
        job.start(argv, options.variables(), grace=CLOSE_DEADLINE, excuse=False, needs_store=False)
        # Rank 0 keeps the deadline for the workers, and imports take as long as they take.
        while not (0 in job.ranks and job.ranks[0].result):
            _raise_if_failed(job, options)
            _step(job)
        attendant = threading.Thread(target=_attend, args=[job, done], name="reconvene-cluster", daemon=True)
        found = job.ranks[0].open_result()
        attendant.start()
        try:
            yield found
        finally:
            done.set()
            attendant.join()  # It has the deadline.
        _raise_if_failed(job, options)


def _attend(job: Job, done: threading.Event) -> None:
    """Passes output on and lets replacements in, and then sees the job to its end."""
    while not (done.is_set() or job.outcome):
        _step(job)
    job.ranks[0].let_pass(RankPhase.LEAVING)
    give_up = now() + 3 * CLOSE_DEADLINE
    while not job.outcome:  # After a stop, the agent has its deadlines.
        if now() > give_up and not job.is_stopping:
            job.stop()
        _step(job)


def _step(job: Job) -> None:
    job.step(LOOK_EVERY)
    job.open_barriers(after_the_function=False)


def _raise_if_failed(job: Job, options: GroupOptions) -> None:
    __tracebackhide__ = True
    if job.refusal:
        raise ValueError(job.refusal)
    if not (outcome := job.outcome) or not outcome.status:
        return
    if not outcome.cause:
        raise GroupError(f"the Dask cluster did not end by itself: {outcome.reason}")
    ranks = list(job.ranks.values())
    error = failure_report.of_failure(ranks, outcome, {}, options.nproc)
    who = "a Dask worker" if error.rank else "the Dask scheduler"
    error.args = (f"{who} failed: {_AS_A_FUNCTION.sub('', str(error))}",)
    raise failure_report.as_raised(error, ranks)
