"""How far a generation has come. Heartbeats pass it round, as some nodes' workers give no sign of it."""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace


class RankProgress(Struct, frozen=True, array_like=True, gc=False):
    """One rank's commits and heartbeats in one generation. Its moments are on the holder's clock."""

    generation: int
    rank: int
    beats: int
    first: float
    last: float
    stepped: float = 0.0  # When it came to its step. The heartbeats since then are of the next one.
    first_step: int | None = None  # The step that it was at before the first.
    step: int | None = None
    training: int = 0  # It tells the steps of one training from those of the script's next.
    saving: float = 0.0  # The seconds that saves have held it up before `last`.
    saving_after: float = 0.0  # The same for those that have ended since.
    save_began: float | None = None  # When the save that holds it up now began.
    is_in_memory: bool = False  # New workers could go on from the last commit.
    saved: int | None = None  # The commit of the last good save.

    def shifted(self, seconds: float) -> "RankProgress":
        """Returns the same on a clock that is so far ahead."""
        began = None if self.save_began is None else self.save_began + seconds
        first, last, stepped = self.first + seconds, self.last + seconds, self.stepped + seconds
        return replace(self, first=first, last=last, stepped=stepped, save_began=began)


def of_job(ranks: Iterable[RankProgress | None], generation: int) -> RankProgress | None:
    """Returns the lowest rank's that counts steps, with the time of the latest progress of any."""
    current = [each for each in ranks if each and each.generation == generation]
    if not current:
        return None
    lowest = min(current, key=lambda each: (each.step is None, each.rank))
    return replace(lowest, last=max(each.last for each in current))


class HeardProgress:
    """What another node has last said of the progress, on this node's clock."""

    def __init__(self) -> None:
        self.progress: RankProgress | None = None
        self._as_sent: RankProgress | None = None

    def hear(self, sent: RankProgress | None, stamp: float, now: float) -> None:
        """Takes it from a message with this stamp. A repeat that is delayed must not pass for progress."""
        if sent != self._as_sent:
            self._as_sent, self.progress = sent, sent and sent.shifted(now - stamp)
