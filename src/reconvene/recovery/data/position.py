"""Keeps the place of an ordinary loader, and goes on from there in a new process, also at another size.

A pass is begun again with the random states that it first had, so that it has the same order. Its last batch
is fetched again too, which makes a loader that reads one batch ahead draw for that one what it drew before.
"""

import contextlib
import copy
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Self

from reconvene._compat.attributes import replaced
from reconvene.console import say
from reconvene.recovery import random_states
from reconvene.recovery.data import seeds
from reconvene.recovery.data.division import COLLATOR, Division, skip
from reconvene.recovery.data.steps import current_split
from reconvene.recovery.random_states import RankLocal
from reconvene.text import count

Mark = dict[str, Any]
"""The random states at one moment, as plain values."""
Start = Callable[[], Iterator[Any]]


class LoaderPosition(RankLocal):
    """How far the ranks have come in one loader."""

    def __init__(self) -> None:
        self.loader: Any = None
        self.division = Division(None)
        self.accumulation = 1
        """The batches in a step. After a change of size, a pass goes on from a multiple of this."""
        self.unused = 0
        """It is 1 if the caller has read its last batch ahead, and has not trained on that yet."""
        self.saved: dict[str, Any] | None = None
        """A place that has been loaded, until a pass goes on from it."""
        self._passes: list[weakref.ref[LoaderPass]] = []  # The last one was advanced last.
        self._has_begun = False

    def follow(self, loader: object) -> None:
        """Names the loader of the next passes."""
        if loader is not self.loader:
            self.saved = self.saved if self.is_mid_pass else None  # It was about the earlier one.
            self.loader, self.division, self._has_begun = loader, Division(loader), False

    @property
    def fits_any_size(self) -> bool:
        """Whether all ranks draw from one order, which can be divided anew."""
        return bool(self.division.order)

    @property
    def current(self) -> "LoaderPass | None":
        """The pass that is under way: the latest that has been neither finished nor dropped."""
        passes = (reference() for reference in reversed(self._passes))
        return next((each for each in passes if each and not each.is_over), None)

    @property
    def is_mid_pass(self) -> bool:
        """Whether the next pass goes on with one that had begun."""
        return bool(self.saved and "batches" in self.saved)

    @property
    def skips_best(self) -> bool:
        """Whether `begin` reaches the saved place at once, or no count of batches could name that."""
        has_state = bool(self.saved and self.saved["loader"] and self.saved["layout"] == self._layout())
        return has_state or (self.division.has_indices and self.fits_any_size) or self.done()[1] > 0

    def state_dict(self, *, ends_pass: bool = False) -> dict[str, Any]:
        """Returns the place as plain values, or with `ends_pass` the start of the next pass."""
        if self.saved:
            return self.saved
        place = {"layout": self._layout(), "has_begun": self._has_begun}
        if (current := self.current) and not ends_pass:
            return place | current.describe()
        # torchdata's loader would go on with a pass that was left before its end.
        is_torchdatas = type(self.loader).__module__.startswith("torchdata.")
        return place | {"now": self.mark(), "loader": None if is_torchdatas else self.own_state()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Has the next pass go on from a saved place."""
        self.end_passes()
        self.saved = saved
        if "now" in saved:  # Not at the next pass, as the script may seed the loader before that.
            self._restore(saved["now"] | {"globals": {}})
            if saved["loader"] is not None:
                self.loader.load_state_dict(copy.deepcopy(saved["loader"]))

    def assume(self, batches: int) -> None:
        """Has the next pass skip so many batches, for a checkpoint that says no more than that."""
        self.saved = None
        if batches:
            place = LoaderPass(self, 0).describe() | {"batches": batches, "at_start": self.mark()}
            self.load_state_dict({"layout": self._layout(), "has_begun": False} | place)

    def end_passes(self) -> None:
        """Ends the passes that have begun, although their iterators may still be there."""
        for each in filter(None, (reference() for reference in self._passes)):
            each.close()
        self._passes.clear()

    def done(self) -> tuple[int, int]:
        """Returns how many batches of the next pass count as done, and how many samples come before those."""
        if not (self.saved and self.is_mid_pass):
            return 0, 0
        batches, offset, layout = self.saved["batches"], self.saved["offset"], self.saved["layout"]
        if layout == self._layout():
            return batches, offset
        samples = offset + batches * layout["samples"]
        steps, offset = divmod(samples, self.accumulation * self.division.samples)
        return steps * self.accumulation, offset if self.fits_any_size else 0

    def begin(self, start: Start, *, has_skipped: bool = False) -> "LoaderPass":
        """Returns the next pass, whose batches come from `start()`. That may have skipped what is done."""
        batches, offset = self.done()
        saved, self.saved = self.saved or {}, None
        new = LoaderPass(self, offset)
        self._passes = [*(each for each in self._passes if each()), weakref.ref(new)]
        if saved.get("has_begun") and getattr(self.division.base, "persistent_workers", False):
            mark = self.mark()  # Only the pass that starts them draws their seed.
            iter(self.division.base)
            self._restore(mark)
        new.starts_workers = not saved.get("has_begun", self._has_begun)
        self._has_begun = True
        if "batches" in saved:
            with seeds.preserved():
                if has_skipped:  # Its first batch draws the order, and so is fetched now.
                    self.repeat(new, start, saved | {"unused": 1}, 0)
                else:
                    self.repeat(new, start, saved, batches)
            self._restore({"globals": {}, "own": saved["shared"]})
        else:
            new.open(start)
        new.batches = batches
        return new

    def note_advanced(self, advanced: "LoaderPass") -> None:
        """Makes this pass the one whose place is committed, if the script holds several."""
        self._passes.sort(key=lambda reference: reference() is advanced)

    def mark(self) -> Mark:
        """Returns the states of the global generators and of the loader's own."""
        return {"globals": random_states.read_globals(), "own": self.own_generators()}

    def own_generators(self) -> dict[str, bytes]:
        """Returns the states of the loader's own generators."""
        own = self.division.generators()
        return {name: random_states.as_bytes(each.get_state()) for name, each in own.items()}

    def own_state(self) -> Any:
        """Returns the state of a loader that has one. accelerate's only pretends to."""
        has_state = hasattr(getattr(self.loader, "base_dataloader", self.loader), "load_state_dict")
        return copy.deepcopy(self.loader.state_dict()) if has_state else None

    def _layout(self) -> dict[str, Any]:
        division, ranks = self.division, current_split(None).size
        return {
            "order": division.order,
            "ranks": ranks,
            "samples": division.samples,
            "step": self.accumulation,
        }

    def _restore(self, mark: Mark | None) -> None:
        if not mark:
            return
        random_states.restore_globals(mark["globals"])
        for name, own in self.division.generators().items():
            if name in mark["own"]:
                own.set_state(random_states.as_tensor(mark["own"][name]))

    def repeat(self, new: "LoaderPass", start: Start, saved: dict[str, Any], batches: int) -> None:
        """Opens a pass, and brings it past these batches."""
        division, earlier, layout = self.division, saved["layout"], self._layout()
        is_same = (earlier["ranks"], earlier["samples"]) == (layout["ranks"], layout["samples"])
        if not (is_same or (division.order and division.order == earlier["order"])) and not _rank():
            say(
                f"the loader cannot be redistributed, as it was read by {count(earlier['ranks'], 'worker')} "
                "in another order, so the rest of this epoch may repeat or omit samples"
            )
        if division.order == "LengthGroupedSampler" and saved["group_size"]:
            new.undo.enter_context(replaced(division.sampler, "batch_size", saved["group_size"]))
        # If no batch is done, one is fetched all the same, as the first may draw the order.
        ahead = saved["unused"] if earlier == layout else int(not batches)
        fetched, skipped = batches + ahead, 0
        self._restore(saved["at_start"])
        if earlier == layout and saved["loader"] is not None:
            self.loader.load_state_dict(copy.deepcopy(saved["loader"]))
            skipped = fetched - 1
        elif division.skips_quickly and fetched > 2:
            new.undo.enter_context(division.skipping(skipped := fetched - 2))
        new.open(start)
        self._restore(saved["at_first"])
        skip(new, max(0, fetched - 1 - skipped))
        self._restore(saved["at_last"] if fetched > 1 else None)
        last = list(itertools.islice(new, min(1, fetched)))
        new.held = last if ahead else []


class LoaderPass:
    """One pass over a loader, which counts its batches and notes the random states that they start from."""

    def __init__(self, position: LoaderPosition, offset: int) -> None:
        """Makes a pass that leaves out `offset` samples, which another number of ranks has used."""
        self.batches = 0
        self.is_over = False
        self.starts_workers = True
        self.held: list[Any] = []
        """A batch that has been fetched, and not given yet."""
        self.undo = contextlib.ExitStack()
        weakref.finalize(self, self.undo.close)
        self.undo.enter_context(position.division.without_first(offset))
        self._position = position
        self._offset = offset
        self._batches: Iterator[Any] = iter(())
        self._at_start: Mark | None = None
        self._at_first: Mark | None = None
        self._at_last: Mark | None = None
        self._own_state = None

    def open(self, start: Start) -> None:
        """Notes the random states that decide the order, and then makes the loader's iterator."""
        self._at_start = self._position.mark()
        self._batches = start()

    def close(self) -> None:
        """Leaves the loader as it was given."""
        self.is_over, self._batches = True, iter(())
        self.undo.close()

    def describe(self) -> dict[str, Any]:
        """Returns what is needed to come back to this place."""
        position = self._position
        return {
            "batches": self.batches - position.unused,
            "unused": position.unused + len(self.held),
            "offset": self._offset,
            "has_begun": not self.starts_workers,
            "group_size": getattr(position.division.sampler, "batch_size", None),
            # An evaluation since the last batch has drawn from the same collator.
            "shared": {name: state for name, state in position.own_generators().items() if name == COLLATOR},
            "at_start": self._at_start,
            "at_first": self._at_first,
            "at_last": self._at_last,
            "loader": self._own_state,
        }

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        self._position.note_advanced(self)
        if self.held:
            batch = self.held.pop()
        else:
            self._at_last, self._own_state = self._position.mark(), self._position.own_state()
            self._at_first = self._at_first or self._at_last
            try:
                batch = next(self._batches)
            except StopIteration:
                self.close()
                raise
        self.batches += 1
        return batch


class FollowedLoader:
    """Stands in for a loader in a framework's loop, and takes its passes from a function."""

    def __init__(self, loader: Any, begin: Start) -> None:
        self.loader, self._begin = loader, begin

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return self._begin()


def _rank() -> int:
    return current_split(None).place
