"""The tables of a worker's states and phases."""

from types import SimpleNamespace

from reconvene.agent.worker import PHASES, TRANSITIONS, Process, WorkerEvent, WorkerState
from reconvene.ipc.worker_protocol import WorkerPhase


def states_after(*events):
    process = Process(0, 0, 0, SimpleNamespace(pid=1), None)
    return [process.apply(WorkerEvent[event]) or process.state.name for event in events]


def test_the_tables_leave_nothing_out():
    assert set(TRANSITIONS) == set(WorkerState) and set(PHASES) == set(WorkerPhase)
    assert all(
        WorkerEvent.DISMISS in row for state, row in TRANSITIONS.items() if state is not WorkerState.DISMISSED
    )


def test_a_survivor_has_its_rank_until_it_has_left():
    assert states_after("ASSIGN", "INTERRUPT", "INTERRUPT", "LEAVE", "ASSIGN") == [
        *("ASSIGNED", "INTERRUPTED", "INTERRUPTED", "IDLE", "ASSIGNED")
    ]


def test_a_replacement_has_nothing_to_leave():
    assert states_after("ASSIGN_PLACEHOLDER", "LEAVE", "ASSIGN") == ["PLACEHOLDER", "PLACEHOLDER", "ASSIGNED"]


def test_a_dismissed_worker_never_comes_back():
    assert set(states_after("DISMISS", *WorkerEvent.__members__)) == {"DISMISSED"}
