import contextlib
import os
import signal
import time
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist

import reconvene as rc
from reconvene.errors import LAUNCHER_FAILED
from reconvene.testing import delay, freeze, kill
from tests.support import total


def sums_until_a_loss():
    sums = []
    with contextlib.suppress(RuntimeError):
        while len(sums) < 9:
            sums.append(total())
    return sums


def train():
    rc.init()
    state = rc.State(steps=0, total=0)

    @rc.elastic
    def loop(state):
        while state.steps < 10:
            state.total += total()
            state.steps += 1
            state.commit()

    first = rc.generation()
    loop(state)
    return state.total, first, rc.generation()


@pytest.mark.parametrize(
    ("moment", "sums"),
    [
        ({}, 0),
        ({"before": total, "call": 3}, 2),
        ({"before": dist.all_reduce}, 0),
        ({"before": torch.tensor}, 0),
    ],
)
def test_survivors_go_on_after_a_kill_at_its_moment(distributed, moment, sums):
    survivor, killed = distributed(2, faults=[kill(1, **moment)]).run(sums_until_a_loss)
    assert killed is None
    assert survivor in ([2] * sums, [2] * (sums - 1))  # A reset may overtake the last message.


def test_a_kill_after_a_call_lets_that_call_finish(distributed, tmp_path):
    def save(number):
        (tmp_path / str(number)).touch()

    assert distributed(1, faults=[kill(0, after=save, call=2)]).run(lambda: [*map(save, range(5))]) == [None]
    assert sorted(os.listdir(tmp_path)) == ["0", "1"]


def test_a_kill_at_a_time_needs_no_help_from_the_rank(distributed):
    import ctypes

    assert distributed(1, faults=[kill(0, at=0.1)]).run(lambda: ctypes.PyDLL(None).sleep(1000)) == [None]


def test_a_signal_that_the_rank_handles(distributed):
    def function():
        heard = []
        signal.signal(signal.SIGTERM, lambda *_: heard.append(True))
        total()
        return heard

    assert distributed(2, faults=[kill(1, before=total, signal=signal.SIGTERM)]).run(function) == [[], [True]]


def test_a_rank_that_outlives_its_signal_can_still_fail(distributed):
    def function():
        signal.signal(signal.SIGTERM, lambda *_: None)
        assert total() == 2

    with pytest.raises(AssertionError, match="1 == 2"):
        distributed(1, faults=[kill(0, before=total, signal=signal.SIGTERM)]).run(function)


def test_a_kill_that_survivors_do_not_handle_is_the_cause(distributed):
    with pytest.raises(
        rc.GroupError, match=r"^rank 1 of 2 was struck by the kill of rank 1 before call 1 of total"
    ):
        distributed(2, faults=[kill(1, before=total)]).run(total)


def test_a_struck_rank_may_exit_with_the_launchers_own_status(distributed):
    def function():
        signal.signal(signal.SIGTERM, lambda *_: os._exit(LAUNCHER_FAILED))
        total()

    assert distributed(1, faults=[kill(0, before=total, signal=signal.SIGTERM)]).run(function) == [None]


@pytest.mark.parametrize("fault", [kill, freeze])
@pytest.mark.releases
def test_an_elastic_function_recovers_and_the_replacement_is_spared(distributed, fault):
    faults = [fault(2, after=rc.State.commit, call=3)]
    assert distributed(3, max_restarts=1, faults=faults).run(train) == [(30, 1, 2), (30, 1, 2), (30, 2, 2)]


def test_a_plain_function_is_restarted_on_every_rank(distributed):
    def function():
        restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        if restarts == 0 and dist.get_rank() == 0:
            time.sleep(1000)
        return 0 if restarts == 0 and dist.get_rank() == 1 else total(restarts)

    assert distributed(3, max_restarts=1, faults=[kill(2, before=total)]).run(function) == [3, 3, 3]


def test_more_kills_than_restarts(distributed):
    faults = [kill(1, before=total, call=2), kill(1, before=total, call=4)]
    with pytest.raises(
        rc.GroupError, match=r"^rank 1 of 2 was struck by .* call 4 of total, after 1 restart"
    ):
        distributed(2, max_restarts=1, faults=faults).run(train)


def test_a_rank_that_is_frozen_for_good_does_not_hold_the_group_up(distributed):
    def moment():
        pass

    def function():
        pid = total(os.getpid() * dist.get_rank())
        moment()
        while psutil.Process(pid).status() != psutil.STATUS_STOPPED:
            time.sleep(0.01)
        with pytest.raises(RuntimeError, match=r"(?i)time"):
            dist.all_reduce(torch.zeros(1), async_op=True).wait(timedelta(seconds=0.1))
        return pid

    pid, frozen = distributed(2, faults=[freeze(1, before=moment)]).run(function)
    assert frozen is None and not psutil.pid_exists(pid)


@pytest.mark.parametrize("fault", [freeze, delay])
def test_a_held_rank_goes_on_afterwards(distributed, fault):
    def function():
        began = time.monotonic()
        return total(), time.monotonic() - began

    _, (result, held) = distributed(2, faults=[fault(1, 0.5, before=total)]).run(function)
    assert result == 2 and held >= 0.5


def test_deadlines_hold_in_a_test_that_fakes_the_time(distributed, monkeypatch):
    with monkeypatch.context() as patcher, pytest.raises(rc.GroupTimeout):
        patcher.setattr(time, "monotonic", lambda: 100.0)
        distributed(1, timeout=0.2).run(time.sleep, 1000)


def test_a_fault_that_never_strikes_fails_the_test(distributed):
    with pytest.raises(rc.GroupError, match="ended before the kill of rank 0 after call 2 of total"):
        distributed(1, faults=[kill(0, after=total, call=2)]).run(total)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: kill(0, before=total, at=1), "one moment"),
        (lambda: kill(0, after=1.5), "for a time, use at="),
        (lambda: kill(0, call=2), "call= counts"),
        (lambda: kill(0, before=total, call=0), "counted from 1"),
        (lambda: kill(0, before=os.fwalk), "choose a plain function"),
        (lambda: delay(0, -1), "number of seconds"),
        (lambda: rc.launch(total, nproc=2, faults=[kill(2)]), "the ranks are 0 to 1"),
        (lambda: rc.launch(total, nproc=2, faults=kill(0)), "takes a list"),
    ],
)
def test_mistakes_are_named(mistake, words):
    with pytest.raises((TypeError, ValueError), match=words):
        mistake()
