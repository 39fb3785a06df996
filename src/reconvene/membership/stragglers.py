"""Finds the ranks that the others keep waiting for.

In a synchronous job all ranks take equally long for a step, so speed shows nothing. But the others spend
the difference at one place, where the straggler hardly stops.
"""

import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping

from reconvene.constants import IN_A_COLLECTIVE, PROFILE_WINDOW, Profile
from reconvene.membership.context import Context
from reconvene.membership.followers import FollowerTable
from reconvene.reasons import Code, Reason
from reconvene.text import rank_list

MIN_LEAD = 20  # The others must wait for so many percent of the time.
WINDOWS_IN_A_ROW = 3


class StragglerDetector:
    """Names the ranks that have been slow in several profile windows in a row."""

    def __init__(self, context: Context, followers: FollowerTable) -> None:
        self._clock = context.clock
        self._followers = followers
        self._due = context.clock.awake + PROFILE_WINDOW
        self._streaks: Counter[int] = Counter()
        self._judged: Mapping[int, Profile] = {}
        self._named: list[int] = []
        self.finding: Reason | None = None

    def tick(self) -> None:
        """Judges the profiles once in each window. `finding` changes only with the ranks that it names."""
        if self._clock.awake < self._due:
            return
        self._due = self._clock.awake + PROFILE_WINDOW
        followers = self._followers.present.values()
        profiles = {rank: profile for each in followers for rank, profile in each.state.profiles.items()}
        if profiles == self._judged:
            return
        self._judged, slow = profiles, find(profiles)
        self._streaks = Counter({rank: self._streaks[rank] + 1 for rank in slow})
        named = sorted(rank for rank, streak in self._streaks.items() if streak >= WINDOWS_IN_A_ROW)
        if named != self._named:
            self._named, self.finding = named, None
            if named:
                first, *rest = named
                host = next(each.node.host for each in followers if first in each.state.profiles)
                more = Code.MORE_STRAGGLERS(ranks=rank_list(rest)) if rest else None
                self.finding = Code.STRAGGLER(slow[first], more, rank=first, host=host)


def find(profiles: Mapping[int, Profile]) -> dict[int, Reason]:
    """Returns the ranks that were slow in one window, each with the evidence, unless that is most."""
    shares = defaultdict(list)
    for profile in profiles.values():
        for place, share in profile.items():
            shares[place].append(share)
    usual = {
        place: statistics.median_high(seen + [0] * (len(profiles) - len(seen)))
        for place, seen in shares.items()
        if 2 * len(seen) >= len(profiles)
    }
    slow = {}
    for rank, own in profiles.items():
        lead = max((share - own.get(place, 0) for place, share in usual.items()), default=0)
        excess = {place: (share - usual.get(place, 0), share) for place, share in own.items()}
        if own and lead >= MIN_LEAD and (place := max(excess, key=excess.__getitem__)) != IN_A_COLLECTIVE:
            slow[rank] = Code.KEEPS_OTHERS_WAITING(lead=lead, share=own[place], place=place)
    return slow if 2 * len(slow) <= len(profiles) else {}
