"""What a failure costs: a restart, maybe a back-off, and maybe its host's place for a while."""

from collections.abc import Iterable

from msgspec.structs import replace

from reconvene.membership.decree import Decree, Strikes
from reconvene.membership.model import Failure

# We cannot see an unmodified script's progress. A generation that lasts this long is taken to have made some.
PROGRESS = 5.0
QUICK_FAILURES_WITHOUT_BACKOFF = 2
FIRST_BACKOFF = 1.0

FIRST_COOL_DOWN = 10.0
MAX_COOL_DOWN = 600.0
# A host's strikes lapse this long after its last failure or cool-down.
FORGIVEN = 600.0
MAX_HOSTS_WITH_STRIKES = 256


def charge(decree: Decree, cause: Failure, age: float) -> Decree:
    quick = decree.quick_failures + 1 if age - decree.started < PROGRESS else 0
    backoff = _doubling(quick - QUICK_FAILURES_WITHOUT_BACKOFF, FIRST_BACKOFF, decree.terms.max_backoff)
    reason = f"{cause.headline}; restart {decree.restarts + 1} of {decree.terms.max_restarts}"
    if backoff:
        reason += f" in {backoff:g} s, as {quick} starts in a row failed within {PROGRESS:g} s"
    return replace(
        strike(decree, [cause.host], age),
        reason=reason,
        restarts=decree.restarts + 1,
        quick_failures=quick,
        resume=age + backoff,
    )


def strike(decree: Decree, hosts: Iterable[str], age: float) -> Decree:
    """A host's first strike costs it nothing."""
    strikes = {each.host: each for each in decree.strikes if age - each.until < FORGIVEN}
    for host in hosts:
        count = strikes.pop(host).count + 1 if host in strikes else 1
        strikes[host] = Strikes(host, count, age, age + _doubling(count - 1, FIRST_COOL_DOWN, MAX_COOL_DOWN))
    return replace(decree, strikes=tuple(strikes.values())[-MAX_HOSTS_WITH_STRIKES:])


def cooling(decree: Decree, age: float) -> dict[str, Strikes]:
    return {strikes.host: strikes for strikes in decree.strikes if strikes.until > max(age, strikes.last)}


def describe(strikes: Strikes) -> str:
    seconds = strikes.until - strikes.last
    return f"{strikes.host} has failed {strikes.count} times and sits out for {seconds:.0f} s"


def _doubling(step: int, first: float, limit: float) -> float:
    return min(first * 2.0 ** min(step - 1, 30), limit) if step > 0 else 0.0
