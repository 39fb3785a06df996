"""The account of a job's time, from events whose meaning is known to the second."""

import random

import msgspec
import pytest

from reconvene.diagnosis import events as e
from reconvene.diagnosis.account import Account
from reconvene.diagnosis.overview import LiveFacts, figures, overview, tone
from reconvene.diagnosis.timeline import build_timeline

HEADER = e.Log(0.0, e.VERSION, "job", "train.py", "a", 1, 0.0)
NODES = (e.NodeRanks("a", 1, 0, 2), e.NodeRanks("b", 2, 2, 2))
CRASH, HANG = (e.Cause(kind, 3, "b", 1) for kind in ("raised", "hang"))


def generation(at, number=1, *, is_recovery=False):
    return e.Generation(at, number, number - 1, is_recovery, NODES, "run")


def steps(began, first, last, training=1):
    """Steps of a second each. The first shows only when it is over."""
    made = last - first
    return [e.Working(began + 1, first, training), e.Alive(began + made, 0.0, last, training, made)]


def view(logged, now=0.0, live=None):
    return overview(Account(logged).until(now), live)


def spent(logged, now=0.0):
    return {kind: seconds for kind, seconds in view(logged, now).time.items() if seconds}


WORKED = [generation(1), *steps(2, 0, 10)]  # It has 2 s of start, and 10 useful ones.
BEFORE = {"starting": 2, "useful": 10}


def test_a_crash_loop_is_useful_for_its_three_seconds():
    logged = [generation(0), *steps(1, 0, 3), e.Pause(4, "crash 1", CRASH)]
    for number in range(2, 6):
        logged += [generation(6 * number - 8, number), e.Pause(6 * number - 2, f"crash {number}", CRASH)]
    assert spent(logged) == {"starting": 1, "useful": 3, "recovering": 24}
    assert view(logged).goodput == pytest.approx(3 / 28, abs=1e-4) and view(logged).seconds_lost == 25
    assert [each.lost for each in build_timeline(HEADER, Account(logged)).incidents] == [6, 6, 6, 6, 0]


@pytest.mark.parametrize(
    ("then", "now", "rest", "state", "reason"),
    [
        ([], 13, {"unknown": 1}, "running", ""),
        ([], 40, {"unknown": 28}, "running", "no progress for 28.0 s"),
        ([e.Alive(40, 28.0, 10, 1, saving_after=28.0)], 40, {"saving": 28}, "running", "saving"),
        ([e.Stall(75, "stuck", 60)], 80, {"stalled": 68}, "stalled", "stuck"),
        (
            [e.Stall(75, "stuck", 60), e.Alive(90, 0.0, 12, 1, 2)],
            90,
            {"stalled": 76, "useful": 12},
            "running",
            "",
        ),
        (
            [e.Stall(75, "stuck", 60), e.Pause(80, "hung", HANG, 68)],
            81,
            {"stalled": 68, "recovering": 1},
            "paused",
            "hung",
        ),
        ([e.Pause(42, "hung", HANG, 30)], 42, {"stalled": 30}, "paused", "hung"),
        (
            [e.Pause(13, "c joined"), generation(15, 2)],
            18,
            {"paused": 3, "recovering": 2, "unknown": 1},
            "paused",
            "c joined; waiting for the first step since then",
        ),
        (
            [e.Pause(13, "lost", CRASH), e.Wait(14, "for b", True)],
            50,
            {"recovering": 1, "paused": 37},
            "paused",
            "lost; for b",
        ),
        (
            [e.Pause(13, "lost", CRASH), e.Wait(14, "for b", True), e.Wait(40)],
            50,
            {"recovering": 11, "paused": 27},
            "paused",
            "lost",
        ),
        (
            [e.Pause(13, "lost", CRASH), e.Wait(14, "loading")],
            50,
            {"recovering": 38},
            "paused",
            "lost; loading",
        ),
        (
            [e.Alive(16, 4.0, 10, 1, saving_after=3.0), e.End(16, 0, "")],
            99,
            {"saving": 3, "unknown": 1},
            "succeeded",
            "",
        ),
        ([e.End(13, 1, "raised", CRASH, 1.0)], 99, {"stalled": 1}, "failed", "raised"),
    ],
)
def test_what_follows_the_last_progress_decides_what_that_time_was(then, now, rest, state, reason):
    seen = view([*WORKED, *then], now)
    assert (spent([*WORKED, *then], now), seen.state, seen.reason) == (BEFORE | rest, state, reason)
    assert (tone(seen) == "good") == (reason in ("", "saving"))
    assert seen.steps_per_second == 0 or tone(seen) != "warning"


def test_a_job_that_forms_has_lost_all_its_time():
    seen = view([e.Wait(1, "waiting for more nodes", True)], 30)
    assert (seen.state, seen.reason, seen.goodput, seen.seconds_lost) == (
        "forming",
        "waiting for more nodes",
        0,
        30,
    )


def test_steps_are_done_again_up_to_the_furthest_that_the_job_has_ever_reached():
    logged = [*WORKED, e.Pause(12, "one", CRASH), generation(12, 2), *steps(14, 4, 7)]
    assert view(logged).reason == "3 more steps must be done again"
    logged += [e.Pause(17, "two", CRASH), generation(17, 3), *steps(19, 4, 14)]
    assert spent(logged) == {"starting": 2, "useful": 14, "done_again": 9, "recovering": 4}
    assert [each.lost for each in build_timeline(HEADER, Account(logged)).incidents] == [5, 8]


def test_heartbeats_before_the_first_step_are_of_loading_in_a_script_that_counts_steps():
    def loads(began):
        return [e.Working(began + 1), e.Alive(began + 6, 0.0, beats=6)]

    logged = [generation(0), *loads(0), *steps(7, 0, 3), e.Pause(10, "crash 1", CRASH)]
    logged += [generation(10, 2), *loads(10), e.Pause(16, "crash 2", CRASH)]
    assert spent(logged) == {"starting": 7, "useful": 3, "recovering": 6} and view(logged).step == 3
    logged = [generation(0), *loads(0), e.Pause(6, "crash 1", CRASH), generation(7, 2), *loads(7)]
    logged += [e.Pause(13, "crash 2", CRASH), generation(14, 3), *steps(15, 0, 5)]
    assert spent(logged) == {"starting": 6, "useful": 5, "recovering": 9}
    assert figures(view(logged))[0].value == "25.0%"


def test_nothing_is_lost_or_overdue_while_a_second_long_step_has_yet_to_show_their_length():
    logged = [generation(1), e.Working(611, 0, 1)]
    seen = overview(Account(logged).until(1100, e.Alive(1100, 489.0, 1, 1, 1)))
    assert (seen.goodput, seen.seconds_lost, seen.reason, seen.step) == (None, 1, "", 1)
    assert spent([*logged, e.Alive(1211, 0.0, 2, 1, 2)]) == {"starting": 11, "useful": 1200}


def test_a_generation_with_one_step_of_unknown_length_is_neither_lost_nor_fast():
    one = [generation(1), e.Working(6, 0, 1), e.Alive(6.5, 0.498, 1, 1, 1)]
    assert view(one).steps_per_second is view(one).goodput is None
    logged = [
        *one,
        e.Pause(7, "crash", CRASH),
        generation(7, 2),
        e.Working(10, 1, 1),
        e.Pause(10, "two", CRASH),
    ]
    assert spent(logged) == pytest.approx(
        {"starting": 1, "unknown": 8, "recovering": 1, "useful": 0}, abs=0.01
    )
    logged += [generation(10, 3), *steps(12, 2, 10)]
    assert spent(logged) == pytest.approx({"starting": 5, "recovering": 5, "useful": 10}, abs=0.01)


def test_a_generation_that_succeeds_without_a_step_leaves_goodput_a_lower_bound():
    logged = [*WORKED, e.Pause(12, "crash", CRASH), generation(13, 2), e.End(20, 0, "")]
    assert figures(view(logged))[0][1:] == ("at least 50.0%", "with 3.0 s lost and 7.0 s unknown")


@pytest.mark.parametrize("stall", [[], [e.Stall(90, "stuck", 70)]])
def test_heartbeats_since_the_last_commit_are_lost_with_the_generation(stall):
    def beats(at, step, count, into_step):
        return e.Alive(at, 0.0, step, 1, count, into_step=into_step)

    logged = [generation(0), e.Working(3, 0, 1), beats(15, 1, 13, 3.0), beats(20, 1, 5, 8.0)]
    assert spent(logged) == {"starting": 2, "useful": 18} and view(logged).steps_per_second == 0.1
    lost = {"starting": 2, "useful": 10, "done_again": 8, "stalled": 70}
    assert spent([*logged, *stall, e.End(90, 1, "hung", HANG, 70)]) == lost
    assert spent([*Account([*logged, *stall]).digest(), e.Pause(90, "hung", HANG, 70)]) == lost
    logged += [*stall, e.Pause(90, "hung", HANG, 70)]
    assert spent(logged) == lost
    logged += [generation(90, 2), e.Working(93, 1, 1), beats(97, 1, 5, 7.0)]
    assert view(logged).steps_per_second is None
    logged += [e.Pause(97, "crash", CRASH)]
    assert spent(logged) == {"starting": 2, "useful": 10, "done_again": 13, "stalled": 70, "recovering": 2}
    assert [each.lost for each in build_timeline(HEADER, Account(logged)).incidents] == [80, 5]


def test_an_evaluation_before_a_failure_is_unknown_in_a_script_without_commits():
    logged = [generation(0), *steps(0, 0, 10, training=0), e.Alive(15, 0.0, 10, 0, 5, into_step=5.0)]
    assert spent(logged) == {"useful": 15}
    assert spent([*logged, e.Pause(15, "crash", CRASH)]) == {"useful": 10, "unknown": 5}


def test_a_scripts_next_training_is_not_done_again():
    other, same_again = e.Alive(17, 0.0, 5, 2, 5), [e.Alive(14, 0.0, 2, 1, 2), e.Alive(17, 0.0, 5, 1, 3)]
    assert spent([*WORKED, other]) == spent([*WORKED, *same_again]) == {"starting": 2, "useful": 15}


def test_without_any_sign_goodput_is_unknown_and_what_is_known_is_still_counted():
    logged = [
        generation(1),
        e.Stall(80, "stuck", 60),
        e.StallEnded(90),
        e.Pause(100, "crash", CRASH),
        generation(102, 2),
    ]
    assert spent(logged, 110) == {"starting": 1, "unknown": 37, "stalled": 70, "recovering": 2}
    seen = view(logged, 110)
    assert (seen.state, seen.goodput, seen.seconds_lost, figures(seen)[0].value) == (
        "running",
        None,
        73,
        "unknown",
    )
    # The first sign shows that the script had not got to its steps before.
    assert spent([*logged, *steps(110, 0, 5)]) == {
        "starting": 30,
        "stalled": 70,
        "recovering": 10,
        "useful": 5,
    }


def test_heartbeats_without_steps_give_only_an_upper_bound_after_a_restart():
    def beats(began):
        return [e.Working(began + 1), e.Alive(began + 10, 0.0, beats=10)]

    once = [generation(0), *beats(0), e.Pause(10, "crash", CRASH)]
    assert figures(view(once))[0].value == "100.0%"
    assert figures(view([*once, generation(10, 2), *beats(15)]))[0].value == "at most 80.0%"
    assert figures(view([*once, generation(10, 2, is_recovery=True), *beats(15)]))[0].value == "80.0%"


@pytest.mark.parametrize(
    ("live", "said"),
    [
        (
            LiveFacts(True, True),
            ("costs 1 step (3.0 s)", "and the loss of all nodes costs 14 steps (14.0 s)"),
        ),
        (LiveFacts(True, False), ("costs 14 steps (16.0 s)", "")),
        (
            LiveFacts(False, True),
            ("ends the job", "as no restart is left; the loss of all nodes costs 14 steps (14.0 s)"),
        ),
    ],
)
def test_the_cost_of_a_failure_goes_by_memory_the_last_save_and_earlier_recoveries(live, said):
    logged = [
        *WORKED,
        e.Saved(12, 6, "folder"),
        e.Pause(12, "crash", CRASH),
        generation(13, 2),
        *steps(14, 10, 20),
    ]
    *_, step, save, cost = figures(view(logged, live=live))
    assert (step[1:], save[1:], cost[1:]) == (
        ("20", "1 step a second"),
        ("commit 6", "12.0 s ago, in folder"),
        said,
    )


def random_job(dice):
    """Any order of what an agent can log."""
    at, number, step, is_running, is_working = 0.0, 0, 0, False, False
    for serial in range(80):
        at += dice.choice([0.1, 1.0, 7.0])
        cause, choice = dice.choice([None, CRASH, HANG, e.Cause("node_lost", None, "a", 0)]), dice.random()
        if choice < 0.15 and number:
            is_running = is_working = False
            yield e.Pause(at, f"pause {serial}", cause, dice.choice([0.0, 5.0]))
        elif choice < 0.25:
            yield e.Wait(at, *dice.choice([(f"wait {serial}", True), (f"wait {serial}", False), ()]))
        elif not is_running:
            number, is_running, step = number + 1, True, max(0, step - dice.choice([0, 1, 30]))
            yield generation(at, number)
        elif choice < 0.35:
            yield dice.choice([e.Stall(at, f"stall {serial}", 3.0, host="b"), e.StallEnded(at)])
        elif not is_working:
            is_working = True
            yield e.Working(at, step, 1)
        else:
            step += 100
            yield e.Alive(at, 0.05, step, 1, 100, dice.choice([0.0, 0.02]), 0.0, dice.choice([0.0, 0.04]))


@pytest.mark.parametrize("seed", range(40))
def test_the_sums_are_the_spans_and_the_run_time_and_a_digest_keeps_them(seed):
    logged = list(random_job(dice := random.Random(seed)))
    whole = build_timeline(HEADER, Account(logged).until(999))
    time = whole.overview.time
    assert [span.start for span in whole.spans] == [0, *(span.end for span in whole.spans[:-1])]
    assert sum(time.values()) == pytest.approx(whole.spans[-1].end, abs=0.01) == 999
    assert {kind: sum(span.seconds.get(kind, 0) for span in whole.spans) for kind in time} == pytest.approx(
        time, abs=0.01
    )
    by_incidents = sum(time[kind] for kind in ("done_again", "stalled", "paused", "recovering"))
    assert sum(each.lost for each in whole.incidents) == pytest.approx(by_incidents, abs=0.05)
    for cut in dice.sample(range(20, 80), 10):
        short = build_timeline(HEADER, Account([*Account(logged[:cut]).digest(), *logged[cut:]]).until(999))
        assert short.overview.time == pytest.approx(time, abs=0.3), cut  # A first step's length is a guess.
        for name in ("state", "step"):
            assert getattr(short.overview, name) == getattr(whole.overview, name)
        for name in ("incident_count", "generation_count", "restarts"):
            assert getattr(short, name) == getattr(whole, name), (cut, name)
        assert {each.name: each.failures for each in short.hosts} == {
            each.name: each.failures for each in whole.hosts
        }


@pytest.mark.parametrize("seed", range(20))
def test_updates_add_up_to_the_whole_timeline(seed):
    account, shown, settled, revision = Account(), {}, 0.0, 0
    for event in random_job(random.Random(seed)):
        account.add(event)
        present = account.until(event.at + 0.05)
        since = settled if revision == present.revision else 0.0
        news, whole = build_timeline(HEADER, present, since=since), build_timeline(HEADER, present)
        for name, key in (("spans", "start"), ("generations", "start"), ("incidents", "since")):
            shown[name] = [each for each in shown.get(name, []) if getattr(each, key) < since] + getattr(
                news, name
            )
            assert msgspec.to_builtins(shown[name]) == msgspec.to_builtins(getattr(whole, name)), (
                name,
                event,
            )
        settled, revision = news.settled, present.revision
