"""Notices a training loop that reads ahead by itself, where no wrapper shows what it holds.

Such a loop reads more batches before a pass's first commit than before each later one. So does one that
skips a batch, which is why that is only worth a line. With `itertools.pairwise` it is certain.
"""

import gc
import inspect
import itertools
from collections.abc import Iterator

import torch.distributed as dist

from reconvene.console import say
from reconvene.recovery.data.steps import Cursor
from reconvene.recovery.data.wrappers import uncountable

# So many iterators may lie between `pairwise` and the loader.
_MOST_BETWEEN = 8


class Pass:
    """The beginning of one pass over a loader, up to its third commit."""

    def __init__(self, cursor: Cursor) -> None:
        self.cursor = cursor
        """Where the last commit was, or where the pass began."""
        self.counts: list[int] = []
        """How many batches the script got before each commit."""
        self.first_caller: list[int] = []
        self.first_caller_reads_again = False


class LoopCheck:
    """Compares how many batches come before the first commits of each pass."""

    def __init__(self) -> None:
        self._pass: Pass | None = None
        self._may_have_pairwise = True  # The search visits every object, so it is not repeated in vain.
        self._has_spoken = False

    def begin_pass(self, cursor: Cursor) -> Pass:
        """Returns a new pass. The loader's iterator keeps it in a variable, and is known by that."""
        self._pass = Pass(cursor)
        return self._pass

    def skip_pass(self) -> None:
        """Gives up on this pass, as positions no longer tell how many batches were read."""
        self._pass = None

    def note_read(self) -> None:
        """Notes which lines of the script ask for a batch."""
        if not (current := self._pass):
            return
        if not current.first_caller:
            current.first_caller = _lines_on_stack()
        elif current.counts and _lines_on_stack() == current.first_caller:
            current.first_caller_reads_again = True

    def note_commit(self, cursor: Cursor, batch_size: int) -> None:
        """Notes the place that is being committed. Raises RecoveryError if that is surely too far."""
        current = self._pass
        if not current or cursor.epoch != current.cursor.epoch or cursor.position <= current.cursor.position:
            return
        counts = [*current.counts, -(-(cursor.position - current.cursor.position) // batch_size)]
        if len(counts) == 2 and counts[0] == counts[1] + 1 and self._may_have_pairwise:
            if _is_read_by_pairwise(current):
                raise uncountable("itertools.pairwise reads one ahead")
            self._may_have_pairwise = False
        current.cursor, current.counts = cursor, counts
        if len(counts) == 3:
            self._pass = None
            # `if step and step % 10 == 0: commit()` gives 11, 10, 10 too, but reads in only one line.
            is_set_apart = counts[0] == 2 or not current.first_caller_reads_again
            if counts[0] > counts[1] == counts[2] and is_set_apart:
                self._speak(*counts[:2])

    def _speak(self, first: int, later: int) -> None:
        if not self._has_spoken and not (dist.is_initialized() and dist.get_rank()):
            say(
                f"the script took {first} batches from its ElasticLoader before a pass's first commit, and "
                f"{later} before later ones. Each counts as used, so if the loop reads ahead, a recovery "
                "skips what it holds; let the loader read ahead with device= and num_workers="
            )
        self._has_spoken = True


def _lines_on_stack() -> list[int]:
    lines, frame = [], inspect.currentframe()
    while frame:
        if frame.f_globals.get("__package__") != __package__:
            lines.append(frame.f_lineno)
        frame = frame.f_back
    return lines


def _is_read_by_pairwise(current: Pass) -> bool:
    """Tells whether a `pairwise` leads to this pass, through iterators such as `chain` and `enumerate`."""
    found: list[object] = [each for each in gc.get_objects() if type(each) is itertools.pairwise]
    for _ in range(_MOST_BETWEEN + 2):
        inner = {id(each): each for each in gc.get_referents(*found)}
        if id(current) in inner:
            return True
        found = [each for each in inner.values() if issubclass(type(each), Iterator | tuple)]  # As in `zip`.
    return False
