"""Nodes that die, are cut off or say goodbye, on hosts in network namespaces."""

import re
import signal
import sys

import psutil
import pytest
import trustme

from tests.scripts import living
from tests.support import need, until
from tests.support.fleet import WAIT_FOR_ALL


@pytest.mark.slow
def test_the_endpoints_node_dies_and_is_reborn(fleet):
    fleet.form("ABC", "1:3", busy=True)
    fleet.kill("A")
    fleet.settles_as("BC")
    fleet.start("A")
    fleet.settles_as("BCA")
    fleet.finish()
    assert [fleet.starts(name) for name in "ABC"] == [[3], [3, 2, 3], [3, 2, 3]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "rest"),
    [("A", "BC"), ("B", "AC")],
    ids=["coordinator", "member"],
)
def test_a_node_is_cut_off_forms_no_group_of_its_own_and_returns(fleet, victim, rest):
    fleet.form("ABC", "1:3", "--rdzv-conf=last_call_timeout=30", busy=True)
    fleet.cut(victim)
    fleet.settles_as(rest)
    assert f"lost {victim} (pid {fleet.agents[victim].pid}): silent for 3 s" in fleet.agents["C"].err
    fleet.agents[victim].wait_for("too few nodes are here to continue safely")
    fleet.heal(victim)
    fleet.settles_as(rest + victim)
    fleet.finish()
    assert fleet.starts(victim) == [3, 3]


@pytest.mark.slow
def test_only_the_coordinators_half_goes_on_after_an_even_split(fleet):
    fleet.form("ABCD", "2:4")
    fleet.cut("CD")
    fleet.settles_as("AB")
    for name in "CD":
        fleet.agents[name].wait_for("too few nodes are here to continue safely")
    fleet.heal("CD")
    until(
        lambda: fleet.starts("C") + fleet.starts("D") != [4, 4] and fleet.starts("A")[-1] == 4, fleet.__repr__
    )
    fleet.finish()
    assert 2 not in fleet.starts("C") + fleet.starts("D")


@pytest.mark.slow
def test_a_loss_alone_starts_a_generation_down_to_the_last_node(fleet):
    fleet.form("ABCD", "1:4")
    for victim, rest in (("C", "ABD"), ("A", "BD"), ("B", "D")):
        fleet.kill(victim)
        fleet.settles_as(rest)
    fleet.finish()
    assert fleet.starts("D") == [4, 3, 2, 1]


@pytest.mark.slow
def test_a_minority_goes_on_when_the_rest_are_provably_dead(fleet):
    # D must see all three deaths while it holds a lease, which by default lasts under three seconds.
    fleet.form("ABCD", "1:4", "--rdzv-conf=keep_alive_interval=200")
    for name in "ABC":
        fleet.agents[name].signal(signal.SIGSTOP)
    for name in "ABC":
        fleet.kill(name)
    fleet.settles_as("D")
    fleet.finish()


@pytest.mark.slow
def test_a_node_that_was_cut_off_does_not_go_on_when_it_finds_the_job_gone(fleet):
    fleet.form("ABC", "1:3", "--rdzv-conf=join_timeout=20")
    fleet.cut("C")
    fleet.settles_as("AB")
    for name in "AB":
        fleet.kill(name)
    fleet.heal("C")
    fleet.ends_with(201)
    assert fleet.starts("C") == [3]
    assert "the job that this node was cut off from" in fleet.agents["C"].err.splitlines()[-1]


@pytest.mark.slow
def test_a_second_run_started_in_a_partition_stops_and_joins_the_first(fleet):
    fleet.form("ABC", "1:3", "--rdzv-conf=last_call_timeout=30")
    fleet.cut("A")
    fleet.kill("A")
    fleet.settles_as("BC")
    fleet.start("A", "--rdzv-conf=last_call_timeout=3")
    fleet.settles_as("A")
    fleet.heal("A")
    fleet.settles_as("BCA")
    fleet.finish()
    assert "this one stops and joins it" in fleet.agents["A"].err


@pytest.mark.parametrize("victim", "AB", ids=["coordinator", "member"])
@pytest.mark.slow
def test_an_outage_is_ridden_out_when_the_job_needs_the_node(fleet, victim):
    fleet.form("ABC", "3", busy=True)
    fleet.cut(victim)
    fleet.agents["C"].wait_for(f"waiting for an answer from {victim} ")
    fleet.heal(victim)
    fleet.finish()
    assert [fleet.starts(name) for name in "ABC"] == [[3]] * 3


@pytest.mark.slow
def test_an_outage_that_outlasts_the_join_timeout_ends_the_job_on_both_sides(fleet):
    fleet.form("ABC", "3", "--rdzv-conf=join_timeout=15")
    fleet.cut("B")
    fleet.ends_with(201)
    assert "gave up after 15 s waiting for an answer from B" in fleet.agents["C"].err


@pytest.mark.parametrize(("victim", "rest"), [("A", "B"), ("B", "A")], ids=["coordinator", "member"])
@pytest.mark.slow
def test_a_node_that_leaves_hands_over_even_if_its_host_then_vanishes(fleet, victim, rest):
    fleet.form("AB", "1:2", busy=True)
    leaver = fleet.agents.pop(victim)
    leaver.signal(signal.SIGTERM)
    leaver.ends_with(143)
    fleet.cut(victim)
    fleet.settles_as(rest)
    fleet.finish()
    assert re.search(rf"{victim} \(pid \d+\) was stopped by SIGTERM", fleet.agents[rest].err)
    assert leaver.err.count("was stopped by SIGTERM") == 1


@pytest.mark.slow
def test_a_signal_to_every_process_of_a_node_is_a_leave_and_no_failure(fleet):
    fleet.form("ABC", "2:3", busy=True)
    leaver = fleet.agents.pop("B")
    agent_last = sorted(leaver.processes(), key=lambda process: process.pid == leaver.pid)
    living.each_of(agent_last, psutil.Process.terminate)
    leaver.ends_with(143)
    fleet.settles_as("AC")
    fleet.finish()


@pytest.mark.slow
def test_a_static_job_takes_a_replacement_for_any_node(fleet):
    fleet.endpoint += ":29500"
    fleet.configure(2, "--rdzv-backend=static")
    for name, rank in (("A", 0), ("B", 1)):
        fleet.start(name, f"--node-rank={rank}")
    mark = fleet.settles_as("AB")
    for victim, survivor, replacement, rank in (("B", "A", "C", 1), ("A", "C", "A", 0)):
        fleet.kill(victim)
        # The survivor may have waited for that rank before, when the job formed.
        waiting = f"1 of 2 nodes here .*missing --node-rank {rank}"
        fleet.agents[survivor].wait_for(rf"lost {victim} [\s\S]*{waiting}")
        fleet.start(replacement, f"--node-rank={rank}")
        mark = fleet.settles_as("AC", after=mark)
    fleet.finish()


@pytest.mark.slow
def test_a_frozen_node_is_left_out_and_rejoins_when_it_thaws(fleet):
    fleet.form("ABC", "2:3")
    fleet.agents["A"].signal(signal.SIGSTOP)
    fleet.settles_as("BC")
    fleet.agents["A"].signal(signal.SIGCONT)
    fleet.settles_as("BCA")
    fleet.finish()


@pytest.mark.slow
def test_a_wrong_clock_and_an_overloaded_machine_evict_no_one(fleet, launch):
    need("faketime")
    fleet.configure("1:3", WAIT_FOR_ALL)
    fleet.start("A").wait_for("nodes here")
    fleet.start("B", prefix=["faketime", "-f", "+15m"])
    fleet.start("C")
    fleet.settles_as("ABC")

    spin = "import time\nend = time.monotonic() + 5\nwhile time.monotonic() < end: pass"
    for spinner in [launch("-c", spin, launcher=[sys.executable]) for _ in range(16)]:
        spinner.ends_with(0)
    # Then no one runs at all, for longer than the heartbeat timeout.
    frozen = [process for agent in fleet.agents.values() for process in agent.processes()]
    living.each_of(frozen, psutil.Process.suspend)
    launch("5", launcher=["sleep"]).ends_with(0)
    living.each_of(frozen, psutil.Process.resume)

    # A node that comes now is greeted after any eviction would have been decided.
    fleet.start("D").wait_for("this node is a spare")
    fleet.finish()
    assert [fleet.starts(name) for name in "ABCD"] == [[3], [3], [3], []]


@pytest.mark.slow
def test_a_leavers_last_save_comes_before_the_next_start(fleet, write):
    script = """
        import os, signal, socket, time, kit
        def save(*_):
            if socket.gethostname() == "A":
                time.sleep(2)
                kit.touch("saved")
            os._exit(1)
        signal.signal(signal.SIGTERM, save)
        kit.record(found=os.path.exists("saved"))
        kit.wait_for("done")
    """
    fleet.configure("1:2")
    leaver, survivor = (fleet.start(name, command=[write("saving.py", script)]) for name in "AB")
    leaver.wait_for("RANK")
    survivor.wait_for("RANK")
    leaver.signal(signal.SIGTERM)
    survivor.wait_for("RANK", times=2)
    assert [record["found"] for record in survivor.records()] == [False, True]


@pytest.mark.slow
def test_a_firewall_that_refuses_calls_is_named_and_makes_no_two_groups(fleet):
    need("nft")
    rule = "type filter hook input priority 0; tcp flags == syn reject with tcp reset;"
    for name in "BC":
        fleet.hosts[name].run(f"echo 'table inet wall {{ chain in {{ {rule} }}; }}' | nft -f -")
    fleet.form("ABC", "1:3")
    fleet.agents["A"].wait_for("refuses calls although that node is alive", times=2)
    fleet.kill("A")
    for name in "BC":
        fleet.agents[name].wait_for("too few nodes are here to continue safely")
        assert fleet.starts(name) == [3]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "going_on"),
    [("ABC", "BC"), ("AB", "A")],
    ids=["1:3", "1:2"],
)
def test_a_firewall_that_begins_to_reject_on_the_coordinators_host_makes_no_two_groups(
    fleet, names, going_on
):
    need("nft")
    fleet.form(names, f"1:{len(names)}")
    fleet.hosts["A"].reject()
    fleet.settles_as(going_on)
    (waiting,) = set(names) - set(going_on)
    fleet.agents[waiting].wait_for("too few nodes are here to continue safely")
    fleet.hosts["A"].admit()
    fleet.settles_as(going_on + waiting)
    fleet.finish()
    assert fleet.starts(waiting) == [len(names)] * 2


@pytest.mark.parametrize(("victim", "rest"), [("A", "B"), ("B", "A")], ids=["coordinator", "member"])
@pytest.mark.parametrize("tls", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["plain", "tls"])
def test_one_of_two_goes_on_at_once_when_the_other_is_killed(fleet, tmp_path, victim, rest, tls):
    # Silence would take ten minutes to count, so only the proof of death lets this test end.
    flags = ["--rdzv-conf=keep_alive_interval=200"]
    if tls:
        (authority := trustme.CA()).cert_pem.write_to_path(tmp_path / "ca.pem")
        authority.issue_cert("node").private_key_and_cert_chain_pem.write_to_path(tmp_path / "node.pem")
        flags += ["--tls-ca=ca.pem", "--tls-cert=node.pem"]
    fleet.form("AB", "1:2", *flags)
    fleet.agents[victim].signal(signal.SIGSTOP)
    if victim == "B":  # It is to die with a heartbeat unread, which resets that link. A gets none.
        host = fleet.hosts[victim]
        links = f"ss -Htn state established '( src {host.address} )'"
        until(lambda: any(row.split()[0] != "0" for row in host.run(links).splitlines()), "a heartbeat")
    fleet.kill(victim)
    fleet.settles_as(rest)
    assert f"lost {victim} " in fleet.agents[rest].err and "it has ended" in fleet.agents[rest].err
    fleet.finish()
