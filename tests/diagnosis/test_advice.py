"""What to try after a failure is chosen by codes, whatever the words."""

import pytest

from reconvene.diagnosis import advice
from reconvene.errors import NEVER_FORMED, NODE_LOST
from reconvene.membership import stack_groups
from reconvene.membership.model import Outcome
from reconvene.membership.policy.hang_analysis import cause_of_hang
from reconvene.membership.policy.view import listed
from reconvene.membership.stack_groups import RankActivity, StackGroup
from reconvene.reasons import Code

SILENT = Code.SILENT_NODES(Code.NODE(host="b", pid=1))
LOST = listed([Code.NODE_ENDED(node="b")])
MORE = Code.MORE_NODES(here=1, needed=2, hosts="a")


def gave_up(*waits):
    return Code.GAVE_UP(*waits, seconds=600.0)


def assert_begins(text, beginning):
    assert text.startswith(beginning) and bool(text) == bool(beginning)


@pytest.mark.parametrize(
    ("status", "reason", "expected"),
    [
        (NEVER_FORMED, gave_up(MORE), "look at the other nodes"),
        (NEVER_FORMED, Code.ALREADY_SUCCEEDED(), ""),
        (NODE_LOST, gave_up(SILENT), "look at that node"),
        (NODE_LOST, gave_up(MORE, LOST), "look at that node"),
        (NODE_LOST, gave_up(MORE, Code.NODE_SILENT(node="b", seconds=3.0)), "look at that node"),
        (NODE_LOST, gave_up(MORE), ""),
        (NODE_LOST, gave_up(MORE, Code.RAISED(error="ValueError: a; lost b")), ""),
        (NODE_LOST, gave_up(Code.NO_QUORUM(SILENT)), ""),
        (NODE_LOST, gave_up(Code.SCHEDULER_TO_SHRINK(LOST)), ""),
        (NODE_LOST, Code.NO_RESTART_LEFT(LOST), ""),
        (0, Code.SUCCEEDED(), ""),
    ],
)
def test_after_an_outcome_with_no_cause(status, reason, expected):
    assert_begins(advice.for_outcome(Outcome(status, reason)), expected)


def groups_of(ranks):
    return stack_groups.fold(
        StackGroup((rank,), RankActivity(word.partition(":")[0]), word, "h", 0, 1)
        for rank, word in enumerate(ranks.split())
    )


@pytest.mark.parametrize(
    ("ranks", "how", "expected"),
    [
        ("waiting raised", "raised ", ""),
        ("waiting frozen frozen", "is frozen (likewise rank 2), and the job made no progress for 5 s", ""),
        ("waiting exited", "has exited before a collective", "every rank must"),
        ("waiting waiting waiting:barrier", "waits in a different collective", "every rank must"),
        ("waiting busy busy", "does not come to a collective", "every rank must"),
        ("waiting waiting busy", "is the odd one out", "if it is only slow there"),
        ("busy", "is stuck", "if it is only slow there"),
        ("busy busy", "the job made no progress for 5 s, and no rank stands out", "if it is only slow there"),
    ],
)
def test_after_a_hang(ranks, how, expected):
    cause = cause_of_hang(groups_of(ranks), 5.0, attempt=0)
    assert str(cause.how).startswith(how)
    assert_begins(advice.for_failure(cause), expected)


def test_the_odd_group_is_known_without_reading_its_title():
    groups = groups_of("waiting waiting busy")
    assert list(stack_groups.sections(groups, groups[0])) == [
        ("rank 2 on h, the odd one out: not in a collective", "  busy", True),
        ("ranks 0-1: waiting in a collective", "  waiting", False),
    ]
