"""Which rank a report names, given what the agent and the ranks have said. No process is started."""

import contextlib
import signal
from types import SimpleNamespace

import pytest

from reconvene.launching import failure_report
from reconvene.launching.faults import kill
from reconvene.launching.job import RANK_COMMAND
from reconvene.launching.payload import Raised
from reconvene.launching.rank_handle import RankHandle
from reconvene.launching.rank_protocol import RankPhase
from reconvene.membership.model import Failure, FailureKind, JobPolicy, Outcome
from reconvene.spec import JobSpec


def raised(time, *, lost=False, reacted=False, skip=False):
    return Raised(time, "Error: x", "trace", lost, lost or reacted, False, False, skip, None)


LOST = {"raised": raised(1, lost=True), "kind": FailureKind.PEER_LOSS}
REACTED = {"raised": raised(1, reacted=True), "kind": FailureKind.PEER_LOSS}
SKIPPED = {"raised": raised(2, skip=True), "kind": FailureKind.RAISED}
STRUCK = {"exit_code": -signal.SIGKILL, "injected_fault": kill(1), "kind": FailureKind.EXIT}
STOPPED = {"exit_code": -signal.SIGTERM, "was_stopped": True}


def report(*descriptions):
    with contextlib.ExitStack() as cleanup:
        ranks = []
        for number, description in enumerate(descriptions):
            fields = {"exit_code": 1, "phase": RankPhase.RUNNING, **description}
            if kind := fields.pop("kind", None):
                follows = kind is FailureKind.PEER_LOSS
                fields["failure"] = Failure(
                    number, number, "", number, fields["exit_code"], kind=kind, maybe_consequence=follows
                )
            ranks.append(RankHandle(number, number, len(descriptions), number, None, None, **fields))
            cleanup.enter_context(ranks[-1].stack_file)
        spec = JobSpec(RANK_COMMAND, str(len(ranks)), policy=JobPolicy(ends_at_first_failure=False))
        return failure_report.of_failure(SimpleNamespace(spec=spec, ranks=ranks, outcome=Outcome(143)))


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        pytest.param(LOST, STRUCK, id="a fault that only cuts others off"),
        pytest.param(STRUCK, REACTED, id="a survivor's own error"),
        pytest.param({**LOST, "raised": raised(0, lost=True)}, REACTED, id="an error made of the loss"),
        pytest.param(REACTED, SKIPPED, id="a skip"),
        pytest.param(SKIPPED, {"raised": raised(3), "kind": FailureKind.RAISED}, id="an error after a skip"),
        pytest.param(LOST, {"exit_code": 0}, id="an exit that the agent takes for a success"),
        pytest.param(LOST, {**STOPPED, "raised": raised(2)}, id="an error whose teardown hangs"),
        pytest.param({"raised": raised(2)}, {"raised": raised(1)}, id="the earlier error"),
        pytest.param({"exit_code": -signal.SIGABRT, "kind": FailureKind.PEER_LOSS}, STRUCK, id="Gloo aborts"),
    ],
)
def test_the_cause(other, cause):
    assert (report(other, cause).rank, report(cause, other).rank) == (1, 0)


def test_a_lack_of_memory_is_named_without_restarts():
    error = report(STOPPED, {"exit_code": -signal.SIGKILL, "kind": FailureKind.OUT_OF_MEMORY}, STOPPED)
    assert str(error) == (
        "rank 1 of 3 ran out of memory, and was killed by SIGKILL\n\n"
        "As a consequence:\n  ranks 0, 2 had yet to end, and were stopped"
    )
