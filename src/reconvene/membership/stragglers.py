"""Ranks that the others keep waiting for.

In a synchronous job all ranks take equally long for a step, so speed shows nothing. But the others spend
the difference at one place, where the straggler hardly stops.
"""

import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping

from reconvene.constants import IN_A_COLLECTIVE, PROFILE_WINDOW, Profile
from reconvene.membership.context import Context
from reconvene.membership.seats import Seats
from reconvene.text import rank_list

# In percent of the time.
LEAD = 20
WINDOWS_IN_A_ROW = 3


class Stragglers:
    def __init__(self, context: Context, seats: Seats) -> None:
        self._context = context
        self._seats = seats
        self._due = context.clock.awake + PROFILE_WINDOW
        self._streaks: Counter[int] = Counter()
        self._judged: Mapping[int, Profile] = {}
        self._named: list[int] = []
        self.remark = ""

    def tick(self) -> None:
        if self._context.clock.awake < self._due:
            return
        self._due = self._context.clock.awake + PROFILE_WINDOW
        seats = self._seats.present.values()
        profiles = {rank: each for seat in seats for rank, each in seat.state.profiles.items()}
        if profiles == self._judged:
            return
        self._judged, slow = profiles, find(profiles)
        self._streaks = Counter({rank: self._streaks[rank] + 1 for rank in slow})
        named = sorted(rank for rank, streak in self._streaks.items() if streak >= WINDOWS_IN_A_ROW)
        if named != self._named:
            self._named, self.remark = named, ""
            if named:
                host = next(seat.node.host for seat in seats if named[0] in seat.state.profiles)
                self.remark = f"rank {named[0]} on {host} is a straggler: {slow[named[0]]}"
                self.remark += f"; likewise {rank_list(named[1:])}" if named[1:] else ""


def find(profiles: Mapping[int, Profile]) -> dict[int, str]:
    """The evidence against each, by rank."""
    shares = defaultdict(list)
    for profile in profiles.values():
        for place, share in profile.items():
            shares[place].append(share)
    usual = {
        place: statistics.median_high(some + [0] * (len(profiles) - len(some)))
        for place, some in shares.items()
        if 2 * len(some) >= len(profiles)
    }
    slow = {}
    for rank, own in profiles.items():
        lead = max((share - own.get(place, 0) for place, share in usual.items()), default=0)
        excess = {place: (share - usual.get(place, 0), share) for place, share in own.items()}
        if own and lead >= LEAD and (place := max(excess, key=excess.__getitem__)) != IN_A_COLLECTIVE:
            slow[rank] = f"the others wait for it {lead}% of the time, and it spends {own[place]}% at {place}"
    return slow if 2 * len(slow) <= len(profiles) else {}
