"""Jobs that meet, and record their job states, in a real three-member etcd."""

import base64
import contextlib
import json
import signal

import pytest

from tests.support import SCRIPTS, until
from tests.support.etcd import Etcd

pytestmark = pytest.mark.slow

ON_ETCD = "--rdzv-backend=etcd"
SOON = "--rdzv-conf=last_call_timeout=0"


@pytest.fixture
def stopped_etcd(fleet, tmp_path):
    with contextlib.closing(Etcd(fleet.network, tmp_path / "etcd")) as made:
        fleet.endpoint = made.endpoints
        yield made


@pytest.fixture
def etcd(stopped_etcd):
    stopped_etcd.start()
    return stopped_etcd


def test_a_job_trains_and_survives_its_coordinator_which_then_rejoins(etcd, fleet):
    fleet.form("ABC", "2:3", "--rdzv-backend=etcd-v2", busy=True)
    assert [key.rpartition("/")[2] for key in etcd.stored()] == ["coordinator", "state"]
    fleet.kill("A")
    fleet.settles_as("BC")
    fleet.start("A")
    fleet.settles_as("BCA")
    fleet.finish()
    until(lambda: len(etcd.stored()) == 1, "the coordinator's lease to lapse")


@pytest.mark.parametrize("loss", ["killed", "cut"])
def test_a_job_decides_without_the_member_that_it_used_and_without_etcds_leader(etcd, fleet, loss):
    leader = etcd.hosts[etcd.leader()]
    fleet.endpoint = f"{leader.address},{etcd.endpoints}"
    fleet.form("ABC", "2:3", ON_ETCD)
    if loss == "killed":
        etcd.kill(leader.name)
    else:
        fleet.network.cut(leader)
    fleet.kill("C")
    fleet.settles_as("AB")
    fleet.start("D")
    fleet.settles_as("ABD")
    fleet.finish()


def test_one_node_goes_on_when_three_vanish_at_once_and_they_rejoin_it(etcd, fleet):
    fleet.form("ABCD", "1:4", ON_ETCD)
    fleet.cut("ABC")
    fleet.settles_as("D")
    fleet.heal("ABC")
    until(lambda: all(fleet.starts(name)[1:][-1:] == [4] for name in "ABCD"), lambda: f"all four\n{fleet}")
    fleet.finish()


def test_a_spare_goes_on_when_every_member_dies(etcd, fleet):
    fleet.form("AB", "1:2", ON_ETCD, SOON)
    fleet.start("C").wait_for("this node is a spare")
    fleet.cut("AB")
    fleet.kill("A")
    fleet.kill("B")
    fleet.settles_as("C")
    fleet.finish()


def test_an_outage_stops_no_worker_and_the_job_can_restart_and_end_in_it(etcd, fleet):
    store = fleet.form("ABC", "2:3", ON_ETCD, "--max-restarts=1", "--rdzv-conf=join_timeout=30")
    etcd.kill()
    waiter = fleet.start("D", "--rdzv-conf=join_timeout=6")
    assert "connection refused" in waiter.ends_with(200).err
    del fleet.agents["D"]
    assert fleet.settles_as("ABC") == store
    fleet.tell("fail.B", 7)
    fleet.settles_as("ABC", restarts=1, after=store)
    fleet.finish()
    assert sum("etcd has no record of this job's end" in job.err for job in fleet.agents.values()) == 1


def test_a_success_is_recorded_although_the_member_in_use_falls_silent_at_the_end(etcd, fleet):
    fleet.form("AB", "1:2", ON_ETCD)
    for name in "AB":
        silence = f"nft add rule inet t o ip daddr {etcd.hosts['e1'].address} drop"
        fleet.hosts[name].run(
            "nft 'add table inet t; add chain inet t o {type filter hook output priority 0;}'"
        )
        fleet.hosts[name].run(silence)
    fleet.finish()
    assert "had succeeded before this node came" in fleet.start("C", SOON).ends_with(200).err


def test_a_node_lost_in_an_outage_is_left_out_once_etcd_is_back(etcd, fleet):
    fleet.form("ABC", "2:3", ON_ETCD)
    etcd.kill()
    fleet.kill("A")
    fleet.agents["B"].wait_for("waiting for etcd at .*connection refused.*every member must be here")
    assert fleet.starts("B") == [3]
    etcd.start()
    fleet.settles_as("BC")
    fleet.finish()


def test_a_newcomer_joins_a_job_that_is_cut_off_from_etcd_and_starts_no_other(etcd, fleet):
    fleet.configure("1:3", ON_ETCD, SOON)
    fleet.start("A")
    fleet.settles_as("A")
    fleet.hosts["A"].run("; ".join(f"ip route add blackhole {e.address}" for e in etcd.hosts.values()))
    until(lambda: len(etcd.stored()) == 1, "the coordinator's lease to lapse")
    fleet.start("B")
    fleet.settles_as("AB")
    assert fleet.starts("B") == [2]
    fleet.finish()


@pytest.mark.parametrize("status", [0, 9])
def test_a_member_that_was_cut_off_at_the_end_reads_the_outcome(etcd, fleet, status):
    fleet.form("ABC", "2:3", ON_ETCD)
    fleet.cut("C")
    fleet.settles_as("AB")
    fleet.tell("fail.A" if status else "done", status)
    for name in "AB":
        fleet.agents[name].ends_with(status)
    fleet.heal("C")
    fleet.ends_with(status)


def test_a_latecomer_does_not_run_a_finished_job_again_but_a_rerun_does(etcd, fleet, tmp_path):
    fleet.form("AB", "1:2", ON_ETCD)
    fleet.finish()
    late = fleet.start("C", SOON).ends_with(200)
    assert "had succeeded before this node came" in late.err and not late.records()
    del fleet.agents["C"]
    (tmp_path / "done").unlink()
    fleet.form("AB", "1:2", ON_ETCD)
    fleet.finish()


def test_a_job_that_was_stopped_starts_anew_and_its_first_node_is_told_how_it_ended(etcd, fleet):
    fleet.form("AB", "2", ON_ETCD)
    fleet.agents["B"].signal(signal.SIGTERM)
    fleet.ends_with(143)
    fleet.start("A").wait_for("last run with this id ended with status 143: B .* stopped by SIGTERM")
    fleet.start("B")
    fleet.settles_as("AB")
    fleet.finish()


def test_jobs_share_an_etcd_and_a_node_on_a_members_host_is_found_by_that_name(etcd, fleet, launch):
    member, other = etcd.hosts["e1"], fleet.hosts["A"]
    member.learn("e1", "127.0.1.1")
    other.learn("e1", member.address)
    flags = ("--nnodes=2", ON_ETCD, "--rdzv-endpoint=e1")
    jobs = []
    for job_id in ("one", "two"):
        jobs.append(launch(*flags, f"--rdzv-id={job_id}", SCRIPTS / "all_reduce.py", on=member))
        jobs[-1].wait_for("1 of 2 nodes here")
    jobs += [launch(*flags, f"--rdzv-id={id}", SCRIPTS / "all_reduce.py", on=other) for id in ("one", "two")]
    for job in jobs:
        job.ends_with(0)


def test_tls_a_user_and_a_password(stopped_etcd, fleet, write):
    etcd, folder = stopped_etcd, stopped_etcd.folder
    etcd.use_tls()
    etcd.start()
    etcd.require_user("trainer", "open, sesame", "/jobs/")
    trusting = f"ca_cert={folder}/ca.pem"
    known = f"{trusting},ssl_cert={folder}/client.pem"
    right = f"{known},user=trainer,etcd_prefix=/jobs"
    password = {"RECONVENE_ETCD_PASSWORD": "open, sesame"}
    fleet.configure("2", ON_ETCD)
    for conf, env, complaint in [
        ("protocol=https", {}, "its certificate is not trusted"),
        (trusting, {}, "it wants a client certificate"),
        (known, {}, "it wants a user and password"),
        (right, {"RECONVENE_ETCD_PASSWORD": "wrong"}, "invalid user ID or password"),
        (f"{known},user=trainer", password, "user 'trainer' may not read and write under /reconvene/"),
    ]:
        assert complaint in fleet.start("A", f"--rdzv-conf={conf}", env=env).ends_with(2).err
    etcd.kill("e3")
    wrong = fleet.start("A", f"--rdzv-conf={right}", env={"RECONVENE_ETCD_PASSWORD": "wrong"})
    assert "invalid user ID or password" in wrong.ends_with(2).err
    etcd.start("e3")
    script = write("job.py", "import os, kit; kit.record(sees='RECONVENE_ETCD_PASSWORD' in os.environ)")
    fleet.start("A", f"--rdzv-conf={right}", env=password, command=[script]).wait_for("1 of 2 nodes here")
    etcd.control("user", "add", "other:other")  # Which voids all tokens.
    secret = write("password", "open, sesame\n")
    fleet.start("B", f"--rdzv-conf={right},password_file={secret}", command=[script])
    fleet.ends_with(0)
    assert [record["sees"] for record in fleet.agents["A"].records()] == [False]


def test_a_value_that_the_job_did_not_write_is_not_believed(etcd, fleet, tmp_path):
    fleet.form("AB", "2", ON_ETCD)
    fleet.finish()
    (key,) = [key for key in etcd.stored() if key.endswith("/state")]
    (stored,) = json.loads(etcd.control("get", key, "--write-out=json"))["kvs"]
    genuine = base64.b64decode(stored["value"])
    assert b"default" not in genuine and b"succeeded" not in genuine.lower()
    (tmp_path / "genuine").write_bytes(genuine)
    for is_deleted_first in (False, True):  # Even the job's own value holds only where it was written.
        if is_deleted_first:
            etcd.control("del", key)
        etcd.control("put", key, stdin=tmp_path / "genuine")
        assert f"the key {key} was not written by this job" in fleet.start("A").ends_with(2).err
    etcd.control("put", key, "x" * 100)
    assert f"the key {key} was not written by this job" in fleet.start("A").ends_with(2).err


def test_with_no_token_a_stranger_is_told_and_an_ended_jobs_record_is_no_obstacle(etcd, fleet, tmp_path):
    def start(name, script):
        env = {"RECONVENE_TOKEN": "", "XDG_STATE_HOME": str(tmp_path / name)}
        return fleet.start(name, command=[script], env=env)

    (edited := tmp_path / "edited.py").write_text((SCRIPTS / "member.py").read_text() + "# Edited.\n")
    fleet.configure("2", ON_ETCD)
    for name in "AB":
        start(name, SCRIPTS / "member.py")
    mark = fleet.settles_as("AB")
    assert "RECONVENE_TOKEN or with --token-file" in start("C", edited).ends_with(2).err
    assert fleet.settles_as("AB") == mark
    del fleet.agents["C"]
    for name in "AB":
        fleet.kill(name)
    for name in "CD":
        start(name, edited)
    fleet.settles_as("CD")
    fleet.finish()
