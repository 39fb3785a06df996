"""Builds the `GroupError` for a group that has failed or timed out.

If the coordinator ends the job at a failure, the cause that it names stands. Otherwise the caller ends the
job, and picks the cause here. The coordinator could not: it never hears of an injected fault, a skip, an exit
with 0 before the function has returned, or the error of a rank whose teardown hangs. And it has to guess from
a text whether a rank has lost a peer, where the caller has that rank's own account.
"""

import collections
import math
import signal
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from reconvene import log
from reconvene._compat.torch.frames import BACKWARD
from reconvene.diagnosis import advice
from reconvene.launching import serialization, stacks
from reconvene.launching.errors import GroupError, GroupTimeout
from reconvene.launching.job import JobHandle
from reconvene.launching.rank_handle import RankHandle
from reconvene.launching.rank_protocol import RankPhase
from reconvene.membership import collectives
from reconvene.membership.collectives import RankLog
from reconvene.membership.model import Failure, FailureKind
from reconvene.membership.policy import mismatches
from reconvene.text import MAX_SUMMARY, signal_name

Phrases = Mapping[RankPhase, str]

# The words for the phase in which a rank has ended.
DURING_START: Phrases = {
    RankPhase.LOADING: " while loading the function",
    RankPhase.FORMING: " while forming the group",
    RankPhase.SETTING_UP: " during set-up",
}
_DURING_FUNCTION: Phrases = {
    **DURING_START,
    **dict.fromkeys([RankPhase.READY, RankPhase.RUNNING], ""),
    RankPhase.RETURNED: " after its function had returned",
    RankPhase.LEAVING: " during teardown",
}
# For these the caller has the rank's exception, or its phase and stack. It shows others as the agent does.
_WORDED_HERE = {
    FailureKind.EXIT,
    FailureKind.RAISED,
    FailureKind.CRASH,
    FailureKind.ABORT_AT_EXIT,
    FailureKind.PEER_LOSS,
    FailureKind.TIMEOUT,
}
_WAITS = {RankPhase.READY: "waited for the others to set up", RankPhase.RETURNED: "had returned"}


class MismatchError(GroupError):
    """The ranks' collectives differ. It is raised itself, as their own errors only tell of a lost peer."""


def of_failure(job: JobHandle, phrases: Phrases = _DURING_FUNCTION) -> GroupError:
    """Returns the error of a job that has ended, with its cause and what became of the other ranks."""
    outcome, ranks = job.outcome, job.ranks
    assert outcome
    if outcome.cause and job.spec.policy.ends_at_first_failure:
        if outcome.cause.kind is FailureKind.MISMATCH:
            return _of_mismatch(outcome.cause, ranks, "".join(map(str, outcome.reason.parts)))
        cause = next((rank for rank in ranks if rank.pid == outcome.cause.pid), None)
        if (
            cause is None
            or outcome.cause.alive
            or (cause.was_stopped and not (cause.error or cause.injected_fault))
        ):
            return GroupError(f"{outcome.reason}\n{outcome.cause.detail}".rstrip())
        note = "".join(map(str, outcome.reason.parts))
    elif suspects := _suspects(ranks):
        cause, note = min(suspects, key=_precedence), ""
        if cause.has_only_lost_peer and (mismatch := _mismatch(ranks)):
            return _of_mismatch(mismatch, ranks)
    else:
        return GroupError(str(outcome.reason))
    headline = f"rank {cause.number} of {job.spec.nproc_per_node} {_end_of(cause, 'was', phrases)}{note}"
    detail = cause.raised.trace.rstrip() if cause.raised else stacks.read(cause.stack_file)
    aftermath = _aftermath([rank for rank in ranks if rank is not cause], phrases)
    error = GroupError("\n".join(filter(None, [headline, detail, aftermath and f"\n{aftermath}"])))
    error.rank, error.exit_code, error.aftermath = cause.number, cause.exit_code, aftermath
    error.rendering = cause.raised and cause.raised.rendering
    return error


def of_timeout(headline: str, ranks: Sequence[RankHandle], living: Collection[RankHandle]) -> GroupTimeout:
    """Returns the error of a job whose time ran out, with the stacks of the ranks that were living then."""

    def whereabouts(rank: RankHandle, was: str) -> str:
        if rank not in living:
            return _end_of(rank, was, _DURING_FUNCTION)
        if rank.phase in _WAITS:
            return _WAITS[rank.phase]
        if not (stack := stacks.read(rank.stack_file)):
            return f"gave no stack{_DURING_FUNCTION[rank.phase]}"
        stood = f"{was} frozen at\n{stack}" if rank.injected_fault else f"stood at\n{stack}"
        return f"had returned, but {stood}" if rank.phase is RankPhase.LEAVING else stood

    has_other_cause = any(rank.injected_fault or (rank.error and not rank.has_lost_peer) for rank in ranks)
    if not has_other_cause and (mismatch := _mismatch(ranks)):
        headline += f"\n\n{_of_mismatch(mismatch, ranks)}"
    return GroupTimeout("\n\n".join([headline, *_folded(ranks, whereabouts)]))


def as_raised(error: GroupError, ranks: Sequence[RankHandle]) -> BaseException:
    """Returns the exception to raise in the caller, for an error that one of these ranks may have caused."""
    if isinstance(error, MismatchError):
        return error
    file = next((rank.exception for rank in ranks if rank.number == error.rank and rank.exception), None)
    return original_or(error, lambda: file and serialization.unpack(file))


def original_or(error: GroupError, load_original: Callable[[], object]) -> BaseException:
    """Returns the rank's own exception, with the error as its cause, or the error if that cannot be had."""
    with log.suppress(Exception):
        original = load_original()
        # These two would end the caller.
        if isinstance(original, BaseException) and not isinstance(original, SystemExit | KeyboardInterrupt):
            original.__cause__ = error
            return original
    return error


def _mismatch(ranks: Sequence[RankHandle]) -> Failure | None:
    """Returns the first collective on which the ranks differ, as the failure of the odd one."""
    logs = [
        RankLog(rank.number, rank.local_rank, "", rank.pid, collectives.pack(rank.status_file.collectives))
        for rank in ranks
        if rank.status_file
    ]
    blocked = {
        rank.number for rank in ranks if rank.has_lost_peer or BACKWARD in stacks.read(rank.stack_file)
    }
    return mismatches.as_failure(logs, blocked=blocked)


def _of_mismatch(cause: Failure, ranks: Sequence[RankHandle], note: str = "") -> GroupError:
    """Returns the error for unequal collectives, with what to try."""
    headline = f"rank {cause.rank} of {len(ranks)} {cause.how}{note}"
    lines = [headline, cause.detail, f"try: {advice.for_failure(cause)}"]
    error = MismatchError("\n".join(filter(None, lines)))
    error.rank = cause.rank
    error.exit_code = next((rank.exit_code for rank in ranks if rank.number == cause.rank), None)
    return error


def _suspects(ranks: Sequence[RankHandle]) -> list[RankHandle]:
    """Returns the ranks that have failed or were struck, or else those that raised as they were stopped."""
    failed = [rank for rank in ranks if rank.has_failed or rank.is_fault_victim]
    return failed or [rank for rank in ranks if rank.raised]


def _precedence(rank: RankHandle) -> tuple[object, ...]:
    """Returns a key by which the likeliest cause is lowest.

    First come a rank's own error or death, then a skip, then an error that a rank has made of a lost peer,
    then an injected fault, and last the mere loss of a peer. Among equals the earliest comes first.
    """
    # A rank that times out hangs up on its other peers, which may then report first.
    has_timed_out = rank.failure is not None and rank.failure.kind is FailureKind.TIMEOUT
    # One that died could not report, so its peers may have spoken first. But Gloo aborts some of those.
    died_at = math.inf if rank.exit_code == -signal.SIGABRT else 0
    return (
        rank.has_only_lost_peer,
        rank.is_fault_victim,
        rank.has_lost_peer,
        rank.has_skipped,
        rank.has_lost_peer and not has_timed_out,
        rank.raised.time if rank.raised else died_at,
    )


def _end_of(rank: RankHandle, was: str, phrases: Phrases) -> str:
    """Says what became of a rank. `was` is that word or its plural."""
    when, code = phrases.get(rank.phase, ""), rank.exit_code or 0
    if rank.is_fault_victim:
        return f"{was} struck by {rank.injected_fault}"
    if rank.failure and (rank.failure.kind not in _WORDED_HERE or rank.failure.alive):
        return str(rank.failure.how)
    if rank.error:
        summary = rank.error.summary.partition("\n")[0]
        if len(summary) > MAX_SUMMARY:
            summary = f"{summary[:MAX_SUMMARY]}..."
        return f"raised {summary},{when}" if when else f"raised {summary}"
    if _has_left_in_order(rank):
        return "had returned" if rank.result else "had not begun"
    if rank.was_stopped or rank.is_alive:
        return f"{_WAITS.get(rank.phase, 'had yet to end')}, and {was} stopped"
    if code < 0:
        return f"{was} killed by {signal_name(-code)}{when}"
    if rank.phase in phrases and not when:
        when = " before its function had returned"
    return f"exited with code {code}{when}"


def _has_left_in_order(rank: RankHandle) -> bool:
    return rank.phase is RankPhase.LEAVING and not rank.exit_code and not rank.raised


def _aftermath(ranks: Sequence[RankHandle], phrases: Phrases) -> str:
    """Says what became of the ranks other than the cause."""
    cut_off = [rank for rank in ranks if rank.error and rank.has_only_lost_peer]

    def end_of(rank: RankHandle, was: str) -> str:
        if rank in cut_off:  # Their errors differ in little but a port, so the first stands for all.
            return f"lost a peer, and {_end_of(cut_off[0], was, phrases)}"
        return _end_of(rank, was, phrases)

    sections: dict[str, list[RankHandle]] = {"As a consequence:": [], "Meanwhile:": []}
    for rank in ranks:
        was_stopped = rank.was_stopped and not (rank.has_failed or _has_left_in_order(rank))
        follows = (rank.has_lost_peer or was_stopped) and not rank.is_fault_victim
        sections["As a consequence:" if follows else "Meanwhile:"].append(rank)
    return "\n".join("\n  ".join([title, *_folded(each, end_of)]) for title, each in sections.items() if each)


def _folded(ranks: Iterable[RankHandle], describe: Callable[[RankHandle, str], str]) -> list[str]:
    """Returns one sentence for each set of ranks that have the same description."""
    alike = collections.defaultdict(list)
    for rank in ranks:
        alike[describe(rank, "was")].append(rank)
    sentences = []
    for words, each in alike.items():
        numbers = ", ".join(str(rank.number) for rank in each)
        is_plural = len(each) > 1
        sentences.append(
            f"ranks {numbers} {describe(each[0], 'were')}" if is_plural else f"rank {numbers} {words}"
        )
    return sentences
