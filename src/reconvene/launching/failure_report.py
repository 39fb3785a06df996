"""Which rank caused a group's failure, and the words for it."""

import collections
import enum
import re
import signal
from collections.abc import Callable, Iterable, Mapping, Sequence

from reconvene import log
from reconvene.launching import serialization, stacks
from reconvene.launching.errors import GroupError, GroupTimeout
from reconvene.launching.faults import Fault
from reconvene.launching.job import RankHandle
from reconvene.launching.rank_protocol import RankPhase
from reconvene.membership.model import Outcome
from reconvene.text import signal_name

MAX_SUMMARY = 200
_WHEN = {
    RankPhase.LOADING: " while loading the function",
    RankPhase.FORMING: " while forming the group",
    RankPhase.SETTING_UP: " during set-up",
    RankPhase.RETURNED: " after its function had returned",
    RankPhase.LEAVING: " during teardown",
}
_WAITS = {RankPhase.READY: "waited for the others to set up", RankPhase.RETURNED: "had returned"}


class Fate(enum.IntEnum):
    """The lowest is the likeliest cause."""

    DIED = enum.auto()
    """It could not report, so its peers may have spoken first."""
    RAISED = enum.auto()
    ABORTED = enum.auto()
    """Gloo aborts some processes that lose a peer."""
    SKIPPED = enum.auto()
    REACTED = enum.auto()
    """It made an error of its own out of the loss of a peer."""
    STRUCK = enum.auto()
    LOST_PEER = enum.auto()
    STOPPED = enum.auto()
    FINE = enum.auto()


def of_failure(
    ranks: Sequence[RankHandle], outcome: Outcome, struck: Mapping[RankHandle, Fault], size: int
) -> GroupError:
    judged = next((rank for rank in ranks if outcome.cause and rank.pid == outcome.cause.pid), None)
    if outcome.cause and (judged is None or outcome.cause.alive):
        return GroupError(f"{outcome.reason}\n{outcome.cause.detail}".rstrip())
    for rank in ranks:
        rank.was_stopped |= judged not in (None, rank)
    fates = {rank: fate_of(rank, struck) for rank in ranks}
    cause = judged or min(ranks, key=lambda rank: (fates[rank], rank.raised.time if rank.raised else 0))
    headline = f"rank {cause.number} of {size} {_what(cause, fates[cause], struck)}"
    if outcome.cause:
        headline += "".join(map(str, outcome.reason.parts))
    detail = cause.raised.trace.rstrip() if cause.raised else stacks.read(cause.stack_file)
    aftermath = _aftermath({rank: fate for rank, fate in fates.items() if rank is not cause}, struck)
    error = GroupError("\n".join(filter(None, [headline, detail, aftermath and f"\n{aftermath}"])))
    error.rank, error.exit_code, error.aftermath = cause.number, cause.exit_code, aftermath
    error.rendering = cause.raised and cause.raised.rendering
    return error


def of_timeout(
    headline: str, ranks: Sequence[RankHandle], struck: Mapping[RankHandle, Fault]
) -> GroupTimeout:
    def whereabouts(rank: RankHandle) -> str:
        if not rank.was_stopped:
            return _what(rank, fate_of(rank, struck), struck)
        if rank.phase in _WAITS:
            return _WAITS[rank.phase]
        if stack := stacks.read(rank.stack_file):
            state = "was frozen" if rank in struck else "stood"
            return f"{'had returned, but ' * (rank.phase is RankPhase.LEAVING)}{state} at\n{stack}"
        return f"gave no stack{_WHEN.get(rank.phase, '')}"

    return GroupTimeout("\n\n".join([headline, *_folded((rank, whereabouts(rank)) for rank in ranks)]))


def as_raised(error: GroupError, ranks: Sequence[RankHandle]) -> BaseException:
    parcel = next((rank.exception for rank in ranks if rank.number == error.rank and rank.exception), None)
    return own_or(error, lambda: parcel and serialization.unpack(parcel))


def own_or(error: GroupError, open_own: Callable[[], object]) -> BaseException:
    """The rank's own exception where that can be had, with all that we know as its cause."""
    with log.suppress(Exception):
        own = open_own()
        # These would end the caller.
        if isinstance(own, BaseException) and not isinstance(own, SystemExit | KeyboardInterrupt):
            own.__cause__ = error
            return own
    return error


def fate_of(rank: RankHandle, struck: Mapping[RankHandle, Fault]) -> Fate:
    raised = rank.raised
    heeds_a_signal = not raised or raised.summary.startswith(("SystemExit", "KeyboardInterrupt"))
    if rank in struck and heeds_a_signal:
        return Fate.STRUCK
    if raised:
        if rank.was_stopped and heeds_a_signal:
            return Fate.STOPPED
        if raised.has_lost_peer and not raised.is_minor:
            return Fate.LOST_PEER if raised.is_lost_peer else Fate.REACTED
        return Fate.SKIPPED if raised.is_minor else Fate.RAISED
    if rank.phase is RankPhase.LEAVING and not rank.exit_code:
        return Fate.FINE
    if rank.was_stopped:
        return Fate.STOPPED
    return Fate.ABORTED if rank.exit_code == -signal.SIGABRT else Fate.DIED


def _what(rank: RankHandle, fate: Fate, struck: Mapping[RankHandle, Fault]) -> str:
    when, code = _WHEN.get(rank.phase, ""), rank.exit_code or 0
    if fate is Fate.STRUCK:
        return f"was struck by {struck[rank]}"
    if fate is Fate.FINE:
        return "had returned" if rank.result else "had not begun"
    if fate is Fate.STOPPED:
        return _WAITS.get(rank.phase, "had yet to end") + ", and was stopped"
    if rank.raised:
        summary = rank.raised.summary.partition("\n")[0]
        return f"raised {summary[:MAX_SUMMARY]}{'...' * (len(summary) > MAX_SUMMARY)}{when and f',{when}'}"
    if code < 0:
        return f"was killed by {signal_name(-code)}{when}"
    return f"exited with code {code}{when or ' before its function had returned'}"


def _aftermath(fates: Mapping[RankHandle, Fate], struck: Mapping[RankHandle, Fault]) -> str:
    def lines(chosen: Iterable[tuple[RankHandle, str]], title: str) -> list[str]:
        folded = [f"  {line}" for line in _folded(chosen)]
        return [title, *folded] if folded else []

    words = {rank: _what(rank, fate, struck) for rank, fate in fates.items()}
    lost = [rank for rank, fate in fates.items() if fate is Fate.LOST_PEER]
    if lost:  # Their errors differ in little but a port.
        words |= dict.fromkeys(lost, f"lost a peer, and {words[lost[0]]}")
    follows = {rank for rank, fate in fates.items() if fate in (Fate.REACTED, Fate.LOST_PEER, Fate.STOPPED)}
    return "\n".join(
        lines(((rank, words[rank]) for rank in fates if rank in follows), "As a consequence:")
        + lines(((rank, words[rank]) for rank in fates if rank not in follows), "Meanwhile:")
    )


def _folded(told: Iterable[tuple[RankHandle, str]]) -> list[str]:
    ranks_by_words = collections.defaultdict(list)
    for rank, words in told:
        ranks_by_words[words].append(str(rank.number))
    return [
        f"rank {numbers[0]} {words}" if len(numbers) == 1 else f"ranks {', '.join(numbers)} {_plural(words)}"
        for words, numbers in ranks_by_words.items()
    ]


def _plural(words: str) -> str:
    return re.sub(r"^was |(?<=, and )was (?=stopped$)", "were ", words)
