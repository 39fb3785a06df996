"""What a failure costs: a restart, maybe a back-off, and maybe its host's place for a while."""

from collections.abc import Iterable

from msgspec.structs import replace

from reconvene.constants import UNLIMITED_RESTARTS
from reconvene.membership.model import NO_RANK, Failure
from reconvene.membership.state import HostFailures, JobState
from reconvene.reasons import Code, Reason

# We cannot see an unmodified script's progress. A generation that lasts this long is taken to have made some.
PROGRESS = 5.0
QUICK_FAILURES_WITHOUT_BACKOFF = 2
FIRST_BACKOFF = 1.0

FIRST_COOL_DOWN = 10.0
MAX_COOL_DOWN = 600.0
FORGOTTEN_AFTER = 600.0  # A host's failures lapse this long after the last of them, or after its cool-down.
MAX_FAILED_HOSTS = 256


def count_restart(job_state: JobState, cause: Failure, age: float, heals: bool, progressed: bool) -> JobState:
    """Returns the job state with one more restart, its back-off, and the reason that names both."""
    policy, books, number = job_state.policy, job_state.bookkeeping, job_state.restarts + 1
    quick = 0 if progressed or age - books.started_at >= PROGRESS else books.quick_failures + 1
    delay = _doubling(quick - QUICK_FAILURES_WITHOUT_BACKOFF, FIRST_BACKOFF, policy.max_backoff)
    remedy = Code.RECOVERY(number=number) if heals else Code.RESTART(number=number)
    if policy.max_restarts < UNLIMITED_RESTARTS:
        remedy = Code.OF_LIMIT(remedy, limit=policy.max_restarts)
    if delay:
        remedy = Code.BACKOFF(remedy, seconds=delay, starts=quick, within=PROGRESS)
    reason = Code.SEVERAL(cause.headline, remedy)
    counted = replace(_blame(job_state, cause, age), reason=reason, restarts=number)
    return counted.with_bookkeeping(quick_failures=quick, resume_at=age + delay, started_at=age + delay)


def note_progress(job_state: JobState, age: float) -> JobState:
    """Resets the back-off, if a generation that ends without a restart has lasted long enough."""
    if job_state.store and age - job_state.bookkeeping.started_at >= PROGRESS:
        return job_state.with_bookkeeping(quick_failures=0)
    return job_state


def remaining(job_state: JobState, age: float) -> float:
    """Returns the seconds that are left of the back-off."""
    return max(0.0, job_state.bookkeeping.resume_at - age)


def count_failure(
    job_state: JobState, hosts: Iterable[str], age: float, symptom: tuple[int, int] | None = None
) -> JobState:
    """Counts a failure against each host. From its second on, a host is blacklisted for a cool-down."""
    failures = _recent(job_state, age)
    for host in hosts:
        count = failures.pop(host).count + 1 if host in failures else 1
        until = age + _doubling(count - 1, FIRST_COOL_DOWN, MAX_COOL_DOWN)
        failures[host] = HostFailures(host, count, age, until, symptom)
    return job_state.with_bookkeeping(host_failures=tuple(failures.values())[-MAX_FAILED_HOSTS:])


def blacklist(job_state: JobState, age: float) -> dict[str, HostFailures]:
    """Returns the hosts that are in a cool-down."""
    failures = job_state.bookkeeping.host_failures
    return {each.host: each for each in failures if each.until > max(age, each.last)}


def was_blacklisted(job_state: JobState, host: str, age: float) -> bool:
    """Tells whether a host has had a cool-down of late."""
    failures = _recent(job_state, age).get(host)
    return failures is not None and failures.count > 1


def describe(failures: HostFailures) -> Reason:
    """Returns why a host is blacklisted, and for how long."""
    seconds = round(failures.until - failures.last)
    return Code.HOST_BLACKLISTED(host=failures.host, count=failures.count, seconds=seconds)


def _blame(job_state: JobState, cause: Failure, age: float) -> JobState:
    """Counts a failure against its host, unless the same rank failed in the same way on a blacklisted one.

    That shows that neither host is at fault, so the blacklisted one is cleared.
    """
    if cause.rank == NO_RANK:
        return job_state
    symptom, blacklisted = (cause.rank, cause.exit_code), blacklist(job_state, age).values()
    if cleared := [each for each in blacklisted if each.symptom == symptom and each.host != cause.host]:
        rest = tuple(each for each in job_state.bookkeeping.host_failures if each not in cleared)
        return job_state.with_bookkeeping(host_failures=rest)
    return count_failure(job_state, [cause.host], age, symptom)


def _recent(job_state: JobState, age: float) -> dict[str, HostFailures]:
    failures = job_state.bookkeeping.host_failures
    return {each.host: each for each in failures if age - each.until < FORGOTTEN_AFTER}


def _doubling(step: int, first: float, limit: float) -> float:
    return min(first * 2.0 ** min(step - 1, 30), limit) if step > 0 else 0.0
