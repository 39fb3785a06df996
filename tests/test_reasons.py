"""Reason codes: that the source uses each one as its wording asks, and that reasons travel."""

import ast

import msgspec
import pytest

from reconvene.ipc import framing
from reconvene.membership.model import Failure, FailureKind, Outcome
from reconvene.membership.policy.view import listed
from reconvene.reasons import Code, Reason, joined
from reconvene.text import LISTED, short_list
from tests.support import ROOT


def name_of_code(node):
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "Code":
        return node.attr
    return None


@pytest.fixture(scope="module")
def calls():
    """Every place in the source that makes a reason: the code's name, the call, and where it is."""
    found = []
    for path in (ROOT / "src").rglob("*.py"):
        if "Code." not in (source := path.read_text()):
            continue
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Call) and (name := name_of_code(node.func)):
                found.append((name, node, f"{path}:{node.lineno}"))
    return found


def test_every_call_gives_exactly_the_facts_that_its_wording_names(calls):
    for name, call, place in calls:
        code = Code[name]
        assert {keyword.arg for keyword in call.keywords} == code.fact_names, place
        takes_parts = "{parts}" in code.wording or "{items}" in code.wording
        assert bool(call.args) == takes_parts, place


def test_no_code_is_unused(calls):
    is_default = {Outcome(0).reason.code.name}
    assert set(Code.__members__) - {name for name, _, _ in calls} - is_default == set()


def test_every_wording_can_be_shown():
    for code in Code:
        assert "{" not in str(code(Code.FROZEN(), **dict.fromkeys(code.fact_names, "fact")))


def test_a_reason_with_other_facts_is_refused_where_it_is_made_or_received():
    with pytest.raises(TypeError, match="EXITED takes"):
        Code.EXITED(status=1)
    with pytest.raises(msgspec.ValidationError, match="EXITED takes"):
        msgspec.msgpack.decode(msgspec.msgpack.encode({"code_name": "EXITED"}), type=Reason)


def test_facts_are_never_read_as_wording():
    assert str(Code.REPLACED(Code.RAISED(error="KeyError: {0}"))) == "raised KeyError: {0}, and is replaced"


@pytest.mark.parametrize("number", [1, LISTED, LISTED + 2])
def test_a_list_of_reasons_is_as_short_as_any_other(number):
    reasons = [Code.NODE_ENDED(node=node) for node in range(number)]
    assert str(listed(reasons)) == short_list(reasons) and len(listed(reasons).parts) <= LISTED


def test_no_reasons_make_none():
    assert listed([]) is joined(None, None) is None
    assert joined(None, Code.FROZEN()) == Code.FROZEN()


def test_an_outcome_travels_between_agents_and_between_local_processes():
    cause = Failure(1, 0, "b", 9, 0, kind=FailureKind.HANG, finding=Code.HANG(Code.FROZEN(), seconds=2.0))
    reason = Code.WORKER_FAILED(Code.FATAL_EXIT_CODE(), failure=cause.headline)
    outcome = Outcome(1, reason, cause, (2,), {2: Code.EXITED(code=3)}, 4)
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(outcome), type=Outcome) == outcome
    assert framing.decode(framing.encode(outcome), Outcome) == outcome
    assert str(reason) == (
        "rank 1 (local rank 0 on b, pid 9) is frozen, and the job made no progress for 2 s, "
        "which --fatal-exit-codes lists"
    )


def test_a_code_travels_by_its_name_so_that_a_new_one_moves_no_other():
    assert msgspec.to_builtins(Code.TIMED_OUT())["code_name"] == "TIMED_OUT"
    with pytest.raises(msgspec.ValidationError, match="no such reason code"):
        msgspec.convert({"code_name": "FROM_A_LATER_RELEASE"}, Reason)
