"""`reconvene.dask.cluster`: a job on an agent daemon, whose rank 0 is only the scheduler."""

import contextlib
import os
import threading
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import dask
from distributed import Client, Security

from reconvene.dask import client, event_loops, worker_rank
from reconvene.dask.membership import current_membership
from reconvene.dask.scheduler_rank import scheduling
from reconvene.dask.settings import CLOSE_DEADLINE, DEFAULT_TIMEOUT, ClusterSettings, quietly
from reconvene.launching import failure_report, preloads
from reconvene.launching.daemon_pool import CallerConsole
from reconvene.launching.errors import GroupError
from reconvene.launching.job import RANK_COMMAND, JobHandle, start_job
from reconvene.launching.options import GroupOptions
from reconvene.launching.payload import Payload, RankHooks, RankOptions, Work
from reconvene.spec import JobSpec

POLL = 0.02
# The ranks inherit the caller's Dask configuration, except for these keys, which its default client has set.
_OF_A_CLIENT = ("scheduler", "get", "shuffle")


@contextlib.contextmanager
def cluster(
    workers: int = 2,
    protocol: str = "tls",
    env: Mapping[str, str] | None = None,
    *,
    timeout: float = DEFAULT_TIMEOUT,
    security: Security | None = None,
    scheduler_options: Mapping[str, Any] | None = None,
    worker_options: Mapping[str, Any] | None = None,
) -> Iterator[Client]:
    """Starts a scheduler and workers in processes of their own on this machine, and yields a client.

    They get the caller's environment variables and Dask configuration. A worker that dies is replaced. The
    arguments that are not listed here are those of `connect`.

    Args:
        workers: The number of workers.
        env: Environment variables for those processes alone. Set `UCX_*` in the caller instead, as it is one
            end of UCX too.

    Raises:
        GroupError: The scheduler has died, or a worker could not start. An exception of theirs is raised
            itself, with this as its cause.
    """
    __tracebackhide__ = True
    if type(workers) is not int or workers < 1:
        raise ValueError(f"workers={workers!r}: expected a whole number, 1 or more")
    settings = ClusterSettings(protocol, timeout, security, scheduler_options or {}, worker_options or {})
    options = GroupOptions(workers + 1, env=env)
    config = {key: value for key, value in dask.config.config.items() if key not in _OF_A_CLIENT}
    work = _ClusterRank(_run_rank, (settings, config, dict(env or {})))
    with (
        _running(work, options) as (address, credentials),
        quietly(),
        event_loops.in_background() as loop,
        client.connected(address, credentials, loop) as connected,
    ):
        yield connected


class _ClusterRank(Work):
    """The work of each rank, whose function can leave things open until the rank's teardown."""

    def set_up(self, cleanup: contextlib.ExitStack) -> None:
        """Passes the rank's teardown on to the function."""
        self.keywords = {"cleanup": cleanup}


def _run_rank(
    settings: ClusterSettings, config: dict[str, Any], env: dict[str, str], cleanup: contextlib.ExitStack
) -> tuple[str, Security]:
    """Runs a worker and exits. But rank 0 returns, and keeps its scheduler until the caller lets it leave."""
    dask.config.update(dask.config.config, config)
    with warnings.catch_warnings(action="ignore"):  # Dask has given these warnings at its import.
        dask.config.update(dask.config.config, dask.config.collect_env(env))
    membership = current_membership()
    credentials = settings.credentials(membership.assignment.secret)
    if not membership.leads:
        worker_rank.exit_now(worker_rank.serve(membership, settings, credentials))
    cleanup.enter_context(quietly())
    loop = cleanup.enter_context(event_loops.in_background())
    return cleanup.enter_context(scheduling(membership, settings, credentials, loop)), credentials


@contextlib.contextmanager
def _running(work: _ClusterRank, options: GroupOptions) -> Iterator[tuple[str, Security]]:
    """Runs the job for as long as the block lasts, and yields the scheduler's address and credentials."""
    __tracebackhide__ = True
    spec = JobSpec(
        RANK_COMMAND,
        str(options.nproc),
        log_dir=os.devnull,
        shutdown_timeout=CLOSE_DEADLINE,
        needs_store=False,
    )
    payload = Payload(work, RankOptions(), RankHooks(), preload=(*preloads.BASE, __name__))
    with contextlib.closing(payload), start_job(spec, options.variables(), payload, CallerConsole()) as job:
        # Rank 0 keeps the deadline for the workers, and imports take as long as they take.
        job.run_until(lambda: job.ranks and job.ranks[0].result, act=lambda: _let_ranks_in(job))
        _raise_if_failed(job)
        found, done = job.ranks[0].open_result(), threading.Event()
        follower = threading.Thread(target=_follow, args=[job, done], name="reconvene-cluster", daemon=True)
        follower.start()
        try:
            yield found
        finally:
            done.set()
            follower.join()  # `_follow` keeps the deadline.
        _raise_if_failed(job)


def _follow(job: JobHandle, done: threading.Event) -> None:
    """Passes output on and lets replacements in until `done` is set, and then ends the job."""
    job.run_until(done.is_set, act=lambda: _let_ranks_in(job))
    job.ranks[0].let_leave()
    job.run_until(act=lambda: _let_ranks_in(job), timeout=3 * CLOSE_DEADLINE)
    if not job.outcome:
        job.stop()
        job.run_until()  # The agent has the deadlines for this.


def _let_ranks_in(job: JobHandle) -> float:
    job.open_barriers(after_function=False)
    return POLL


def _raise_if_failed(job: JobHandle) -> None:
    __tracebackhide__ = True
    if not (outcome := job.outcome) or not outcome.status:
        return
    if not outcome.cause:
        raise GroupError(f"the Dask cluster did not end by itself: {outcome.reason}")
    # Rank 0 serves after its function has returned, so words about the later phases would mislead.
    error = failure_report.of_failure(job, failure_report.DURING_START)
    who = "a Dask worker" if error.rank else "the Dask scheduler"
    error.args = (f"{who} failed: {error}",)
    raise failure_report.as_raised(error, job.ranks)
