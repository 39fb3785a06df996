"""Finds nodes whose workers add up to a size, in a number that the job may have."""

import itertools
from collections.abc import Callable, Sequence

MAX_MIXES = 10_000  # So many mixes of unequal nodes are tried, as a coordinator must not stand still.
MAX_STEPS = 50_000  # A search ends after so many, for the same reason.


def adding_up_to(workers: Sequence[int], size: int, counts: range) -> list[int] | None:
    """Returns the indexes of nodes that have exactly that many workers, the earliest if it can, or None."""
    if size < 0:
        return None
    indexes = range(len(workers))
    largest_first = sorted(indexes, key=lambda index: -workers[index])
    for order in (indexes, largest_first, largest_first[::-1]):  # With unequal nodes, their number varies.
        chosen = _earliest([workers[index] for index in order], size)
        if chosen is None:
            return None
        if len(chosen) in counts:
            return [order[place] for place in chosen]
    return _any_mix(workers, size, counts)


def search(
    workers: Sequence[int], size: int, counts: range, is_allowed: Callable[[frozenset[int], int], bool]
) -> frozenset[int] | None:
    """Returns indexes as `adding_up_to` does. `is_allowed` gets each set with the index last added."""
    sums = _sums(workers, size)
    stack: list[tuple[int, int, frozenset[int]]] = [(0, size, frozenset())]
    for _ in range(MAX_STEPS):
        if not stack:
            break
        index, rest, chosen = stack.pop()
        if not rest and len(chosen) in counts:
            return chosen
        if rest > 0 and sums[index] >> rest & 1 and len(chosen) + 1 < counts.stop:
            stack.append((index + 1, rest, chosen))
            if workers[index] <= rest and is_allowed(more := chosen | {index}, index):
                stack.append((index + 1, rest - workers[index], more))
    return None


def _sums(workers: Sequence[int], size: int) -> list[int]:
    """Returns for each index, as bits, the sums up to the size that the nodes from there on can make."""
    mask = (2 << size) - 1
    sums = itertools.accumulate(reversed(workers), lambda bits, n: (bits | bits << n) & mask, initial=1)
    return list(sums)[::-1]


def _earliest(workers: Sequence[int], size: int) -> list[int] | None:
    """Returns the earliest indexes that make up the size, however many those are."""
    chosen = []
    for index, later in enumerate(_sums(workers, size)[1:]):
        if (rest := size - workers[index]) >= 0 and later >> rest & 1:
            chosen.append(index)
            size = rest
    return None if size else chosen


def _any_mix(workers: Sequence[int], size: int, counts: range) -> list[int] | None:
    """Tries each number of nodes of each kind. That of the commonest kind follows from the others."""
    kinds: dict[int, list[int]] = {}
    for index, each in enumerate(workers):
        kinds.setdefault(each, []).append(index)
    if not kinds:
        return None
    *rarer, last = sorted(kinds, key=lambda kind: len(kinds[kind]))
    mixes = itertools.product(*(range(min(len(kinds[kind]), size // kind) + 1) for kind in rarer))
    for mix in itertools.islice(mixes, MAX_MIXES):
        numbers = dict(zip(rarer, mix, strict=True))
        numbers[last], left = divmod(size - sum(kind * number for kind, number in numbers.items()), last)
        if not left and 0 <= numbers[last] <= len(kinds[last]) and sum(numbers.values()) in counts:
            return sorted(index for kind, number in numbers.items() for index in kinds[kind][:number])
    return None
