"""A job's state and figures, and the words for them, which are the same in every view."""

import enum
import statistics
from typing import Literal, NamedTuple

from msgspec import Struct

from reconvene.diagnosis.account import ROUNDING, Account
from reconvene.diagnosis.events import TimeKind
from reconvene.diagnosis.ledger import LONG_SAVE
from reconvene.text import as_shown, count, duration

# Progress is overdue after so many usual steps, and at least so many seconds. A stall is said much later.
OVERDUE_STEPS, OVERDUE_AFTER = 10, 5.0
# Goodput is only an upper bound if this share of the time may have been done again unseen.
UNCHECKED_SHARE = 0.005
# It is only a lower bound if this share of the time is unknown.
UNKNOWN_SHARE = 0.02
SAVING = "saving"


class JobPhase(enum.StrEnum):
    """The state of a job, as its user sees it."""

    FORMING = enum.auto()
    RUNNING = enum.auto()
    STALLED = enum.auto()
    PAUSED = enum.auto()
    SUCCEEDED = enum.auto()
    FAILED = enum.auto()


class LastFailure(Struct, frozen=True):
    """The job's latest failure."""

    reason: str
    seconds_ago: float


class CheckpointStatus(Struct, frozen=True):
    """The last good save in the job's folder, and what has gone wrong since."""

    folder: str
    commit: int | None
    seconds_ago: float | None
    error: str


class FailureCost(Struct, frozen=True):
    """What a failure would cost right now. A number is None where nothing tells it."""

    ends_job: bool
    """No restart is left."""
    steps: int | None
    """Those that a worker's failure would have the job do again."""
    seconds: float | None
    """The time for those, and for a usual recovery if there has been one."""
    unsaved_steps: int | None
    """Those that would be lost with all of the job's nodes."""
    unsaved_seconds: float | None


class LiveFacts(NamedTuple):
    """What only the agent of a running job knows."""

    has_restart_left: bool
    is_in_memory: bool
    straggler: str = ""
    checkpoints: CheckpointStatus | None = None


class Overview(Struct, frozen=True):
    """A job's state and figures at one moment."""

    state: JobPhase
    reason: str
    """Why it is in that state. It is empty if the job runs as it should, or has succeeded."""
    seconds: float
    time: dict[TimeKind, float]
    """What those seconds have gone to."""
    seconds_lost: float
    goodput: float | None
    goodput_is_upper_bound: bool
    step: int | None
    steps_per_second: float | None
    seconds_since_progress: float | None
    straggler: str
    last_failure: LastFailure | None
    checkpoints: CheckpointStatus | None
    failure_cost: FailureCost | None


def overview(account: Account, live: LiveFacts | None = None) -> Overview:
    """Returns the overview of an account whose time is all booked."""
    now, time, steps = account.now, account.ledger.seconds, account.steps
    idle = None if account.last_progress is None else max(0.0, now - account.last_progress)
    # Until a second sign, the first step is only known to have been shorter than the time up to the first.
    patience = OVERDUE_STEPS * account.pace or 2 * (account.last_progress or 0.0)
    is_overdue = idle is not None and idle > max(patience, OVERDUE_AFTER)
    state, reason = _state(account, idle if is_overdue else None)
    rate = steps.rate()
    if (is_overdue or state in (JobPhase.STALLED, JobPhase.PAUSED)) and steps.step is not None:
        rate = 0.0
    is_known = now and (time[TimeKind.USEFUL] > ROUNDING or not time[TimeKind.UNKNOWN])
    failure = account.incidents.last_failure
    has_started = account.incidents.generation and not account.end
    return Overview(
        state=state,
        reason=as_shown(reason),
        seconds=round(now, 3),
        time={kind: round(seconds, 3) for kind, seconds in time.items()},
        seconds_lost=round(max(0.0, now - time[TimeKind.USEFUL] - time[TimeKind.UNKNOWN]), 3),
        goodput=round(min(1.0, time[TimeKind.USEFUL] / now), 4) if is_known else None,
        goodput_is_upper_bound=account.unchecked > UNCHECKED_SHARE * now,
        step=steps.step,
        steps_per_second=rate,
        seconds_since_progress=None if idle is None else round(idle, 3),
        straggler=live.straggler if live and state is JobPhase.RUNNING else "",
        last_failure=LastFailure(failure[0], round(now - failure[1], 3)) if failure else None,
        checkpoints=(live and live.checkpoints) or _checkpoints(account),
        failure_cost=_failure_cost(account, live) if live and has_started else None,
    )


def _state(account: Account, overdue: float | None) -> tuple[JobPhase, str]:
    end, wait, incidents = account.end, account.wait.text, account.incidents.listed
    if end and end.job != "goes_on":
        return (JobPhase.FAILED, end.reason) if end.status else (JobPhase.SUCCEEDED, "")
    if not account.incidents.generation:
        return JobPhase.FORMING, wait or "getting ready to start the workers"
    if account.stall:
        return JobPhase.STALLED, wait if account.wait.is_for_nodes else account.stall.text
    why = incidents[-1].reason if incidents else ""
    if not account.is_running:
        return JobPhase.PAUSED, "; ".join(filter(None, (why, wait)))
    if account.last_progress is None and account.has_progress and account.has_paused:
        return JobPhase.PAUSED, "; ".join(filter(None, (why, "waiting for the first step since then")))
    if overdue and account.saving_after < max(LONG_SAVE, overdue / 2):
        return JobPhase.RUNNING, wait or f"no progress for {duration(overdue)}"
    if behind := account.steps.behind:
        return JobPhase.RUNNING, wait or f"{count(behind, 'more step')} must be done again"
    return JobPhase.RUNNING, wait or (SAVING if account.saving_after >= LONG_SAVE else "")


def _checkpoints(account: Account) -> CheckpointStatus | None:
    if saved := account.saved:
        age = round(max(0.0, account.now - saved.at) + saved.age, 3)
        return CheckpointStatus(saved.folder, saved.commit, age, account.save_error)
    return CheckpointStatus("", None, None, account.save_error) if account.save_error else None


def _failure_cost(account: Account, live: LiveFacts) -> FailureCost:
    steps, rate, unsaved = account.steps, account.steps.rate(), None
    if steps.step is not None and (steps.training or account.saved):  # Else the script saves unseen.
        saved = account.saved.commit if account.saved and account.saved.commit <= steps.step else 0
        unsaved = max(0, steps.step - max(saved, steps.first or 0))
    again = 1 if live.is_in_memory or unsaved == 0 else unsaved
    recovery = statistics.median(account.recoveries or (0.0,))
    return FailureCost(
        ends_job=not live.has_restart_left,
        steps=again,
        seconds=round(again / rate + recovery, 3) if rate and again is not None else None,
        unsaved_steps=unsaved,
        unsaved_seconds=round(unsaved / rate, 3) if rate and unsaved is not None else None,
    )


def tone(job: Overview) -> Literal["good", "warning", "bad"]:
    """Returns how a job's state is to be coloured. It is good only if nothing is amiss."""
    if job.state in (JobPhase.STALLED, JobPhase.FAILED):
        return "bad"
    return "warning" if job.reason not in ("", SAVING) else "good"


class Figure(NamedTuple):
    """One of a job's figures in words."""

    name: str
    value: str
    note: str = ""


def figures(job: Overview) -> list[Figure]:
    """Returns the figures that are known of a job."""
    found = [_goodput(job)]
    if job.step is not None:
        found.append(Figure("step", f"{job.step:,}", _speed(job.steps_per_second)))
    if saves := job.checkpoints:
        where = f"in {saves.folder}" if saves.folder else ""
        if saves.commit is None or saves.seconds_ago is None:
            found.append(Figure("last save", "none yet", where))
        else:
            has_ended = job.state in (JobPhase.SUCCEEDED, JobPhase.FAILED)
            when = f"{duration(saves.seconds_ago)} {'before the end' if has_ended else 'ago'}"
            found.append(
                Figure("last save", f"commit {saves.commit}", ", ".join(filter(None, (when, where))))
            )
    if job.failure_cost:
        found.append(_cost(job.failure_cost))
    return found


def _goodput(job: Overview) -> Figure:
    if job.goodput is None:
        if job.step is not None or job.seconds_since_progress is not None:
            return Figure("goodput", "unknown", "until a second step shows how long one takes")
        return Figure("goodput", "unknown", "as no commits and no calls of rc.heartbeat() have been seen")
    bound, note, unknown = "", f"with {duration(job.seconds_lost)} lost", job.time[TimeKind.UNKNOWN]
    if unknown > UNKNOWN_SHARE * job.seconds:
        bound, note = "at least ", f"{note} and {duration(unknown)} unknown"
    if job.goodput_is_upper_bound:
        bound = "about " if bound else "at most "
        note += "; steps that are done again show only with commits or rc.heartbeat(step)"
    return Figure("goodput", f"{bound}{job.goodput:.1%}", note)


def _speed(rate: float | None) -> str:
    if not rate:
        return "" if rate is None else "0 steps a second"
    if rate < 0.1:
        return f"one every {duration(1 / rate)}"
    number = f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"
    return f"{number} {'step' if number == '1' else 'steps'} a second"


def _cost(cost: FailureCost) -> Figure:
    def work(steps: int, seconds: float | None) -> str:
        return count(steps, "step") + (f" ({duration(seconds)})" if seconds else "")

    name, unsaved = "a failure now", ""
    if cost.unsaved_steps is not None:
        unsaved = f"the loss of all nodes costs {work(cost.unsaved_steps, cost.unsaved_seconds)}"
    if cost.ends_job:
        return Figure(name, "ends the job", "; ".join(filter(None, ("as no restart is left", unsaved))))
    if cost.steps is None:
        return Figure(name, "costs a restart", "and all since the script's own last checkpoint")
    is_same = cost.steps == cost.unsaved_steps
    return Figure(
        name, f"costs {work(cost.steps, cost.seconds)}", f"and {unsaved}" if unsaved and not is_same else ""
    )
