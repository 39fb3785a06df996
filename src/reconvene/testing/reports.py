"""Puts a rank's failure into pytest's report, in place of the frames that waited for it."""

from typing import Any

import pytest
from _pytest._code.code import ExceptionChainRepr, ReprEntry, ReprFileLocation, ReprTraceback

from reconvene.launching.errors import GroupError


def blame_the_rank(report: pytest.TestReport, raised: BaseException, *, is_marked: bool) -> None:
    failure = raised if isinstance(raised, GroupError) else raised.__cause__
    if not (isinstance(failure, GroupError) and isinstance(report.longrepr, ExceptionChainRepr)):
        return
    ours, theirs = report.longrepr, failure.rendering
    headline = str(failure).partition("\n")[0]
    if isinstance(theirs, ExceptionChainRepr):
        chain = list(theirs.chain)
        crash = theirs.reprcrash and ReprFileLocation(
            theirs.reprcrash.path, theirs.reprcrash.lineno, f"rank {failure.rank}: {theirs.reprcrash.message}"
        )
        notes = "\n".join(filter(None, [headline, failure.aftermath]))
    else:
        file, line, _ = report.location
        crash, notes = ReprFileLocation(file, (line or 0) + 1, headline), ""
        chain = [(_plain(str(failure)), crash, None)]
    # The test's own frames in this process show which of its groups it was.
    chain[-1] = (chain[-1][0], crash, None if is_marked else "The group was run from:")
    if not is_marked:
        chain.append((_without_the_error(ours.reprtraceback), crash, None))
    report.longrepr = ExceptionChainRepr(chain)
    if notes:
        report.longrepr.addsection("ranks", notes)


def _plain(text: str) -> ReprTraceback:
    return ReprTraceback([ReprEntry(text.splitlines(), None, None, None, "value")], None, "value")


def _without_the_error(frames: ReprTraceback) -> ReprTraceback:
    for entry in frames.reprentries[-1:]:
        last: Any = entry
        last.lines = [line for line in last.lines if not line.startswith("E ")]
    return frames
