import math

import pytest

from benchmarks import table
from benchmarks.rows import Row

EMPTY = "Before.\n<!-- make bench -->\n<!-- end -->\nAfter.\n"


@pytest.mark.parametrize(
    ("row", "cells"),
    [
        (Row("m", 2, " s", "p", 10, ratio_at_most=0.2), ["2 s", "p: 10 s", "0.2", "ratio 0.2"]),
        (
            Row("m", 2.01, " s", "p", 10, ratio_at_most=0.2),
            ["2.01 s", "p: 10 s", "0.201", "ratio 0.2: **missed**"],
        ),
        (Row("m", 0.5, " s", "p", math.inf, at_most=1), ["0.5 s", "p: did not finish", "", "1 s"]),
        (Row("m", math.inf, " s", at_most=1), ["did not finish", "", "", "1 s: **missed**"]),
        (
            Row("m", 1, " s", "p", math.inf, ratio_at_most=1),
            ["1 s", "p: did not finish", "", "ratio 1"],
        ),
        (Row("m", 2015.4, " MB"), ["2,015 MB", "", "", ""]),
        (
            Row("m", [9, 1, 2, 3, 2], " s", "p", range(1, 21), ratio_at_most=0.1),
            ["2 s (1 to 9)", "p: 10.5 s (6 to 15)", "0.19", "ratio 0.1: **missed**"],
        ),
    ],
)
def test_a_row_says_whether_its_target_was_missed(row, cells):
    assert row.cells()[1:] == cells


def test_other_benchmarks_rows_stay_unless_they_are_from_another_machine():
    page = table.updated(EMPTY, "Here:", "ab", {"a": [Row("old", 1, "")], "b": [Row("kept", 1, "")]})
    same, other = (
        table.updated(page, where, "ab", {"a": [Row("new", 1, "")]}) for where in ("Here:", "There:")
    )
    assert same == page.replace("old", "new") and same.startswith("Before.") and same.endswith("After.\n")
    assert "new" in other and "kept" not in other and "Here" not in other
