"""What a failure costs: a restart, maybe a back-off, and maybe its host's place for a while."""

from collections.abc import Iterable

from msgspec.structs import replace

from reconvene.constants import UNLIMITED_RESTARTS
from reconvene.membership.model import NO_RANK, Failure
from reconvene.membership.state import JobState, Strikes

# We cannot see an unmodified script's progress. A generation that lasts this long is taken to have made some.
PROGRESS = 5.0
QUICK_FAILURES_WITHOUT_BACKOFF = 2
FIRST_BACKOFF = 1.0

FIRST_COOL_DOWN = 10.0
MAX_COOL_DOWN = 600.0
# A host's strikes lapse this long after its last failure or cool-down.
FORGIVEN = 600.0
MAX_HOSTS_WITH_STRIKES = 256


def charge(job_state: JobState, cause: Failure, age: float, in_process: bool, progressed: bool) -> JobState:
    quick = 0 if progressed or age - job_state.started >= PROGRESS else job_state.quick_failures + 1
    backoff = _doubling(quick - QUICK_FAILURES_WITHOUT_BACKOFF, FIRST_BACKOFF, job_state.policy.max_backoff)
    remedy = "recovery" if in_process else "restart"
    reason = f"{cause.headline}; {remedy} {job_state.restarts + 1}"
    if job_state.policy.max_restarts < UNLIMITED_RESTARTS:
        reason += f" of {job_state.policy.max_restarts}"
    if backoff:
        reason += f" in {backoff:g} s, as {quick} starts in a row failed within {PROGRESS:g} s"
    return replace(
        blame(job_state, cause, age),
        reason=reason,
        restarts=job_state.restarts + 1,
        quick_failures=quick,
        resume=age + backoff,
        started=age + backoff,
    )


def credit(job_state: JobState, age: float) -> JobState:
    """For a generation that ends without a failure."""
    return (
        replace(job_state, quick_failures=0)
        if job_state.store and age - job_state.started >= PROGRESS
        else job_state
    )


def blame(job_state: JobState, cause: Failure, age: float) -> JobState:
    """A failure that follows its rank from a benched host to another is no host's fault."""
    if cause.rank == NO_RANK:
        return job_state
    symptom = (cause.rank, cause.exit_code)
    wronged = [s for s in cooling(job_state, age).values() if s.symptom == symptom and s.host != cause.host]
    if wronged:
        return replace(job_state, strikes=tuple(each for each in job_state.strikes if each not in wronged))
    return strike(job_state, [cause.host], age, symptom)


def strike(
    job_state: JobState, hosts: Iterable[str], age: float, symptom: tuple[int, int] | None = None
) -> JobState:
    """A host's first strike costs it nothing."""
    strikes = _current(job_state, age)
    for host in hosts:
        count = strikes.pop(host).count + 1 if host in strikes else 1
        until = age + _doubling(count - 1, FIRST_COOL_DOWN, MAX_COOL_DOWN)
        strikes[host] = Strikes(host, count, age, until, symptom)
    return replace(job_state, strikes=tuple(strikes.values())[-MAX_HOSTS_WITH_STRIKES:])


def has_sat_out(job_state: JobState, host: str, age: float) -> bool:
    strikes = _current(job_state, age).get(host)
    return strikes is not None and strikes.count > 1


def _current(job_state: JobState, age: float) -> dict[str, Strikes]:
    return {each.host: each for each in job_state.strikes if age - each.until < FORGIVEN}


def cooling(job_state: JobState, age: float) -> dict[str, Strikes]:
    return {strikes.host: strikes for strikes in job_state.strikes if strikes.until > max(age, strikes.last)}


def describe(strikes: Strikes) -> str:
    seconds = strikes.until - strikes.last
    return f"{strikes.host} has failed {strikes.count} times and sits out for {seconds:.0f} s"


def _doubling(step: int, first: float, limit: float) -> float:
    return min(first * 2.0 ** min(step - 1, 30), limit) if step > 0 else 0.0
