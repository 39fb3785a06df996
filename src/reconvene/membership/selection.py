"""Who is in the next generation, and in which place."""

from collections.abc import Mapping

from reconvene.membership import penalties
from reconvene.membership.consensus import Ledger
from reconvene.membership.seats import Seat
from reconvene.membership.state import JobState


def places(job_state: JobState, ledger: Ledger, willing: Mapping[str, Seat]) -> list[Seat | None]:
    """In the order of rank, with None for a gap. Newcomers fill gaps first, so survivors keep their ranks."""
    policy = job_state.policy
    fit = _fit(job_state, ledger.age, willing)
    taken = [fit.get(entry.node.id) for entry in ledger.roster.by_rank()]
    survivors = sum(seat is not None for seat in taken)
    for gap in job_state.gaps:
        taken.insert(gap, None)
    spares = sorted((s for id, s in fit.items() if id not in ledger.voters), key=lambda s: not s.state.loaded)
    # One that still loads would keep all waiting, so it is only taken if it is needed.
    wanted = max(sum(seat.state.loaded for seat in spares), policy.min_nodes - survivors)
    nodes = [seat.node for seat in (*filter(None, taken), *spares)]
    while wanted < len(spares) and not policy.is_met_by(nodes[: survivors + wanted]):
        wanted += 1
    newcomers = iter(spares[: min(wanted, policy.max_nodes - survivors)])
    filled = [*(seat or next(newcomers, None) for seat in taken), *newcomers]
    if policy.node_counts:
        filled = _cut_to_size(filled, ledger)
    if ledger.roster.entries[0].node.rank is None:
        return filled
    return [*sorted(filter(None, filled), key=lambda seat: seat.node.rank or 0)]


def _cut_to_size(places: list[Seat | None], ledger: Ledger) -> list[Seat | None]:
    """Newcomers give way first, then those with the oldest state or none, then the highest ranks."""
    seats = list(filter(None, places))
    size = max((count for count in ledger.policy.node_counts if count <= len(seats)), default=len(seats))
    seats.sort(key=lambda seat: (seat.node.id not in ledger.voters, -_freshness(seat)))
    kept = {seat.node.id for seat in seats[:size]}
    return [seat if seat and seat.node.id in kept else None for seat in places]


def _fit(job_state: JobState, age: float, willing: Mapping[str, Seat]) -> dict[str, Seat]:
    """Without hosts that are cooling down, as far as the minimum and the workers' state allow."""
    cooling = penalties.cooling(job_state, age)
    fit = {id: seat for id, seat in willing.items() if seat.node.host not in cooling}
    for strikes in sorted(cooling.values(), key=lambda strikes: strikes.count):
        is_short = not job_state.policy.is_met_by([seat.node for seat in fit.values()])
        if is_short or max(map(_freshness, willing.values())) > max(map(_freshness, fit.values())):
            fit |= {id: seat for id, seat in willing.items() if seat.node.host == strikes.host}
    return fit


def _freshness(seat: Seat) -> int:
    """Of its state. A node that was left out still holds that of its last generation."""
    return seat.state.generation if seat.state.summary.holds_state else 0
