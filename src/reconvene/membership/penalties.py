"""What a failure costs: a restart, maybe a back-off, and maybe its host's place for a while."""

from collections.abc import Iterable

from msgspec.structs import replace

from reconvene.membership.decree import Decree, Strikes
from reconvene.membership.model import NO_RANK, UNLIMITED_RESTARTS, Failure

# We cannot see an unmodified script's progress. A generation that lasts this long is taken to have made some.
PROGRESS = 5.0
QUICK_FAILURES_WITHOUT_BACKOFF = 2
FIRST_BACKOFF = 1.0

FIRST_COOL_DOWN = 10.0
MAX_COOL_DOWN = 600.0
# A host's strikes lapse this long after its last failure or cool-down.
FORGIVEN = 600.0
MAX_HOSTS_WITH_STRIKES = 256


def charge(decree: Decree, cause: Failure, age: float, in_process: bool, progressed: bool) -> Decree:
    quick = 0 if progressed or age - decree.started >= PROGRESS else decree.quick_failures + 1
    backoff = _doubling(quick - QUICK_FAILURES_WITHOUT_BACKOFF, FIRST_BACKOFF, decree.terms.max_backoff)
    remedy = "recovery" if in_process else "restart"
    reason = f"{cause.headline}; {remedy} {decree.restarts + 1}"
    if decree.terms.max_restarts < UNLIMITED_RESTARTS:
        reason += f" of {decree.terms.max_restarts}"
    if backoff:
        reason += f" in {backoff:g} s, as {quick} starts in a row failed within {PROGRESS:g} s"
    return replace(
        blame(decree, cause, age),
        reason=reason,
        restarts=decree.restarts + 1,
        quick_failures=quick,
        resume=age + backoff,
        started=age + backoff,
    )


def credit(decree: Decree, age: float) -> Decree:
    """For a generation that ends without a failure."""
    return replace(decree, quick_failures=0) if decree.store and age - decree.started >= PROGRESS else decree


def blame(decree: Decree, cause: Failure, age: float) -> Decree:
    """A failure that follows its rank from a benched host to another is no host's fault."""
    if cause.rank == NO_RANK:
        return decree
    symptom = (cause.rank, cause.exit_code)
    wronged = [s for s in cooling(decree, age).values() if s.symptom == symptom and s.host != cause.host]
    if wronged:
        return replace(decree, strikes=tuple(each for each in decree.strikes if each not in wronged))
    return strike(decree, [cause.host], age, symptom)


def strike(
    decree: Decree, hosts: Iterable[str], age: float, symptom: tuple[int, int] | None = None
) -> Decree:
    """A host's first strike costs it nothing."""
    strikes = _current(decree, age)
    for host in hosts:
        count = strikes.pop(host).count + 1 if host in strikes else 1
        until = age + _doubling(count - 1, FIRST_COOL_DOWN, MAX_COOL_DOWN)
        strikes[host] = Strikes(host, count, age, until, symptom)
    return replace(decree, strikes=tuple(strikes.values())[-MAX_HOSTS_WITH_STRIKES:])


def has_sat_out(decree: Decree, host: str, age: float) -> bool:
    strikes = _current(decree, age).get(host)
    return strikes is not None and strikes.count > 1


def _current(decree: Decree, age: float) -> dict[str, Strikes]:
    return {each.host: each for each in decree.strikes if age - each.until < FORGIVEN}


def cooling(decree: Decree, age: float) -> dict[str, Strikes]:
    return {strikes.host: strikes for strikes in decree.strikes if strikes.until > max(age, strikes.last)}


def describe(strikes: Strikes) -> str:
    seconds = strikes.until - strikes.last
    return f"{strikes.host} has failed {strikes.count} times and sits out for {seconds:.0f} s"


def _doubling(step: int, first: float, limit: float) -> float:
    return min(first * 2.0 ** min(step - 1, 30), limit) if step > 0 else 0.0
