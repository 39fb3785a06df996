"""What a stranger can do to a job through the directory."""

from reconvene.membership.directory import (
    EXPIRY,
    MAX_JOBS,
    WARM_UP,
    Claim,
    Directory,
    Granted,
    Lookup,
    LoopbackOnly,
    Redirect,
    TryLater,
)
from reconvene.membership.state import LogPosition

FORMING = LogPosition()
RUNNING = LogPosition("ours", 1, 10.0, True)
OLDEST = LogPosition("theirs", 99, 1e9, True)


def ask(directory, host, tags, position=FORMING, *, job=b"job", now=0.0, loopback_only=False):
    claim = Claim(job, 1, host, "command", loopback_only, position, tuple(map(str.encode, tags.split())))
    return directory.answer(now, claim, (host, job), host)


def test_only_a_holder_of_a_jobs_strongest_key_can_take_its_place_or_look_it_up():
    directory = Directory(-WARM_UP)
    assert isinstance(ask(directory, "ours", "home", RUNNING), Granted)
    assert isinstance(ask(directory, "stranger", "script", OLDEST), Granted)
    assert ask(directory, "latecomer", "home script") == Redirect("ours", 1)
    assert directory.find(0.0, Lookup(b"job", (b"home",)), "desk") == Redirect("ours", 1)
    assert isinstance(directory.find(0.0, Lookup(b"job", (b"guess",)), "desk"), TryLater)
    assert isinstance(ask(directory, "successor", "home", OLDEST), Granted)
    assert ask(directory, "ours", "home", RUNNING) == Redirect("successor", 1) and len(directory) == 2


def test_a_new_node_with_other_keys_is_sent_to_be_told_and_starts_no_second_job():
    directory = Directory(-WARM_UP)
    assert isinstance(ask(directory, "first", "a"), Granted)
    assert ask(directory, "second", "b") == Redirect("first", 1)
    assert isinstance(ask(directory, "back after a takeover", "b", RUNNING), Granted)
    assert ask(directory, "first", "a") == Redirect("back after a takeover", 1)


def test_a_stranger_cannot_end_a_job_that_has_been_forming_for_a_while():
    directory = Directory(-WARM_UP)
    for now in (0.0, EXPIRY):
        ask(directory, "ours", "a", now=now, loopback_only=True)
    assert ask(directory, "stranger", "b", now=EXPIRY) == LoopbackOnly("ours")
    ask(directory, "stranger", "b", OLDEST, now=EXPIRY)
    assert ask(directory, "ours", "a", now=EXPIRY, loopback_only=True) == Granted(0, None)


def test_a_host_that_fills_the_directory_keeps_no_other_out():
    directory = Directory(-WARM_UP)
    ask(directory, "early", "a", RUNNING, job=b"early")
    answers = [ask(directory, "greedy", "a", RUNNING, job=b"%d" % number) for number in range(MAX_JOBS)]
    assert [type(each) for each in answers[-2:]] == [Granted, TryLater]
    assert isinstance(ask(directory, "late", "a"), Granted) and len(directory) == MAX_JOBS
    assert isinstance(ask(directory, "greedy", "a", job=b"more"), TryLater)
    assert directory.find(0.0, Lookup(b"early", (b"a",)), "desk") == Redirect("early", 1)
    assert isinstance(ask(directory, "greedy", "a", job=b"more", now=EXPIRY + 1), Granted)
