"""The report with which every node of a failed job ends."""

import textwrap

from reconvene.diagnosis import advice
from reconvene.membership.model import NO_RANK, STORE_RANK, FailureKind, Outcome
from reconvene.text import LISTED, count, rank_list


def summary(name: str, outcome: Outcome, log_folder: str | None) -> str:
    """Returns the lines that say why the job failed, what followed from that, and what to try."""
    cause, remedy = outcome.cause, advice.for_outcome(outcome)
    lines = [f"{name} FAILED: {outcome.reason}" if cause else str(outcome.reason)]
    if cause:
        lines.append(textwrap.indent(cause.last_words, "  | ", lambda _: True))
        lines.append(textwrap.indent(cause.others, "  "))
        lines += _coincident(outcome)
        lines.append(_consequences(outcome))
    if remedy:
        lines.append(f"  try: {remedy}")
    if cause and cause.error_file:
        lines.append(f"  error file on {cause.host}: {cause.error_file}")
    if cause and log_folder:
        lines.append(f"  this node's logs: {log_folder}")
    return "\n".join(filter(None, lines))


def _coincident(outcome: Outcome) -> list[str]:
    """Returns a line for each way in which other ranks have failed by themselves."""
    alike: dict[str, list[int]] = {}
    for rank, how in sorted(outcome.coincident.items()):
        alike.setdefault(str(how), []).append(rank)
    lines = [
        f"  meanwhile: {'each of ' if ranks[1:] else ''}{rank_list(ranks)} {how}"
        for how, ranks in alike.items()
    ]
    if rest := sorted(rank for ranks in list(alike.values())[LISTED:] for rank in ranks):
        lines[LISTED:] = [f"  meanwhile: {rank_list(rest)} failed too"]
    return lines


def _consequences(outcome: Outcome) -> str:
    assert outcome.cause
    if outcome.cause.kind is FailureKind.MISMATCH:
        return ""  # The headline has all ranks.
    lost = [rank for rank in outcome.consequences if rank not in outcome.coincident]
    rest = outcome.world_size - len(outcome.consequences)
    if outcome.cause.rank not in (STORE_RANK, NO_RANK):
        rest -= 1
    parts = [f"{rank_list(lost)} lost a peer"] if lost else []
    # After these, the others have ended by themselves or have been accounted for.
    if rest > 0 and not outcome.cause.others and outcome.cause.kind is not FailureKind.ABORT_AT_EXIT:
        parts.append(f"the job ended for {count(rest, 'other worker')}")
    return f"  as a consequence: {'; '.join(parts)}" if parts else ""
