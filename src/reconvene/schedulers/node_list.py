"""Expands Slurm's short forms for nodes and task counts. A ValueError says what was expected."""

import itertools
import math
import re

MAX_NODES = 100_000
MAX_NAME = 253

_NAME = re.compile(r"(?:[^,\[\]\s]|\[[^\[\]]*\])++")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_REPEAT = re.compile(r"([0-9]{1,9})(?:\(x([0-9]{1,9})\))?")


def expand_nodes(text: str) -> list[str]:
    """Expands `n[08-10],gpu3` to n08, n09, n10 and gpu3. Several brackets in a name give their product."""
    patterns = _NAME.findall(text := text.strip())
    if ",".join(patterns) != text or not patterns:
        raise ValueError("expected names with commas between them, like n[08-10,15],gpu3")
    names: list[str] = []
    for pattern in patterns:
        pieces = re.split(r"\[([^\]]*)\]", pattern)
        brackets = [_ranges(piece) for piece in pieces[1::2]]
        widest = sum(max(len(str(numbers[-1]).zfill(width)) for numbers, width in each) for each in brackets)
        if widest + sum(map(len, pieces[::2])) > MAX_NAME:
            raise ValueError(f"expected names of at most {MAX_NAME} characters")
        if len(names) + math.prod(sum(len(numbers) for numbers, _ in each) for each in brackets) > MAX_NODES:
            raise ValueError(f"expected at most {MAX_NODES} nodes")
        spelled = ([str(n).zfill(width) for numbers, width in each for n in numbers] for each in brackets)
        for chosen in itertools.product(*spelled):
            pieces[1::2] = chosen
            names.append("".join(pieces))
    return names


def expand_counts(text: str) -> list[int]:
    """Expands `2(x3),1` to 2, 2, 2 and 1."""
    counts: list[int] = []
    for item in text.strip().split(","):
        if not (match := _REPEAT.fullmatch(item)) or len(counts) + int(match[2] or 1) > MAX_NODES:
            raise ValueError(f"expected counts like 2(x3),1, for at most {MAX_NODES} nodes")
        counts += [int(match[1])] * int(match[2] or 1)
    return counts


def _ranges(text: str) -> list[tuple[range, int]]:
    """Returns the ranges in one pair of brackets, each with the width that its leading zeros fix."""
    ranges = []
    for item in text.split(","):
        if not (match := _RANGE.fullmatch(item)) or int(match[2] or match[1]) < int(match[1]):
            raise ValueError("expected numbers and rising ranges in brackets, like [08-10,15]")
        ranges.append((range(int(match[1]), int(match[2] or match[1]) + 1), len(match[1])))
    return ranges
