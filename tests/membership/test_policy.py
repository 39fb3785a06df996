"""What failures cost, on hosts in network namespaces."""

import signal

import pytest


@pytest.mark.slow
def test_one_count_for_the_job_and_one_restart_for_an_incident(fleet):
    fleet.form("ABC", "3", "--max-restarts=2", busy=True)
    for restarts, name in enumerate("AB", 1):
        fleet.tell(f"fail.{name}", 7)
        fleet.settles_as("ABC", restarts=restarts)
    fleet.tell("fail.C", 8)
    fleet.ends_with(8)
    assert "exited with code 8, after 2 restarts" in fleet.agents["A"].err


@pytest.mark.slow
def test_five_preemptions_are_free_and_then_a_bug_is_counted(fleet):
    fleet.form("ABC", "2:3", "--max-restarts=1", busy=True)
    order = "ABC"
    for signum in (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGKILL, signal.SIGTERM):
        victim, rest = order[0], order[1:]
        fleet.agents[victim].signal(signum)
        fleet.agents[victim].wait()
        fleet.settles_as(rest)
        fleet.start(victim)
        fleet.settles_as(order := rest + victim)
    fleet.tell("fail.B", 7)
    fleet.settles_as(order, restarts=1)
    fleet.finish()


@pytest.mark.slow
@pytest.mark.parametrize(("code", "ends"), [(42, True), (65, True), (43, False)])
def test_a_fatal_exit_code_is_not_restarted(fleet, code, ends):
    fleet.form("AB", "1:2", "--max-restarts=5", "--fatal-exit-codes=42,64-70")
    fleet.tell("fail.B", code)
    if ends:
        fleet.ends_with(code)
        assert fleet.starts("A") == [2] and "which --fatal-exit-codes lists" in fleet.agents["A"].err
    else:
        fleet.settles_as("AB", restarts=1)
        fleet.finish()


@pytest.mark.slow
def test_a_host_that_keeps_failing_sits_out_for_longer_each_time(fleet):
    fleet.form("ABC", "2:3", "--max-restarts=2")
    fleet.tell("broken.B", 5)
    fleet.agents["A"].wait_for("B has failed 2 times and is left out for 10 s")
    fleet.agents["B"].wait_for("waiting for a cool-down to end")
    fleet.agents["A"].wait_for("B has failed 3 times and is left out for 20 s")
    fleet.settles_as("AC", restarts=2)
    fleet.finish()


@pytest.mark.slow
def test_a_failing_host_stays_if_the_minimum_needs_it_and_the_loop_backs_off(fleet):
    fleet.configure("2:3", "--max-restarts=4", "--rdzv-conf=last_call_timeout=0")
    fleet.tell("broken.B", 5)
    for name in "AB":
        fleet.start(name)
    fleet.ends_with(5)
    said = fleet.agents["A"].err
    assert fleet.starts("B") == [2] * 5 and "is left out for" not in said
    assert "restart 2 of 4\n" in said and "restart 3 of 4 in 1 s" in said and "restart 4 of 4 in 2 s" in said


def test_one_lost_worker_does_not_ban_its_neighbours(fleet):
    fleet.configure("1:2", "--max-restarts=1", "--nproc-per-node=2")
    for name in "AB":
        fleet.start(name)
    host = fleet.agents["B"]
    host.wait_for("RANK", times=2)
    victim = next(process for process in host.processes() if process.pid == host.records()[0]["pid"])
    victim.kill()
    host.wait_for('"size": 4, "restarts": 1', times=2)
    fleet.finish()
    assert fleet.starts("B") == [4] * 4
