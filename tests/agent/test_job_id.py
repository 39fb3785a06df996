"""RECONVENE_JOB_ID, by which trackers tell one job from another."""

import re
import socket
import sys

from tests.support import SCRIPTS

RECORD = "import os, kit\nkit.record(id=os.environ['RECONVENE_JOB_ID'])\n"


def ids(*jobs):
    return [record["id"] for job in jobs for record in job.records() if "id" in record]


def test_it_lasts_through_a_restart_and_is_new_for_the_same_command(launch, write):
    script = write("w.py", RECORD + "kit.meet(kit.restarts())\nexit(not kit.restarts())")
    flags = ["--rdzv-backend=c10d", "--rdzv-endpoint=localhost:0", "--rdzv-id=same", "--max-restarts=1"]
    first = ids(launch("--nproc-per-node=2", *flags, script).ends_with(0))
    second = ids(launch("--nproc-per-node=2", "--no-warm", *flags, script).ends_with(0))
    assert first == first[:1] * 4 and re.fullmatch("[0-9a-f]{16}", first[0]) and first[0] not in second


def test_it_is_the_same_on_a_joiner_and_outlasts_the_first_node(fleet, write):
    command = [write("w.py", RECORD + (SCRIPTS / "member.py").read_text().replace("torch", "nothing"))]
    fleet.configure("2:3")
    jobs = [fleet.start("A", command=command)]
    jobs[0].wait_for("nodes here")
    jobs.append(fleet.start("B", command=command))
    jobs[1].wait_for('"size": 2')
    jobs.append(fleet.start("C", command=command))
    jobs[2].wait_for('"size": 3')
    fleet.kill("A")
    jobs[2].wait_for('"size": 2')
    fleet.finish()
    assert len(set(ids(*jobs))) == 1


def test_a_given_one_is_kept_but_not_by_a_job_that_a_worker_starts(launch, write):
    write("inner.py", RECORD)
    start = f"import subprocess\nsubprocess.run([{sys.executable!r}, '-m', 'reconvene', 'run', 'inner.py'])"
    job = launch(write("w.py", RECORD + start), env={"RECONVENE_JOB_ID": "mine \r"}).ends_with(0)
    outer, inner = ids(job)
    assert outer == "mine" and re.fullmatch("[0-9a-f]{16}", inner)


def test_a_slurm_step_has_the_same_one_after_a_requeue_and_no_other_has(launch, write):
    script = write("w.py", RECORD)
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": socket.gethostname()}
    step |= {"SLURM_STEP_TASKS_PER_NODE": "1", "SLURM_NODEID": "0", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
    others = [{"SLURM_JOB_ID": "8"}, {"SLURM_STEP_ID": "1"}, {"SLURM_CLUSTER_NAME": "other"}]
    jobs = [launch(script, env=step | each) for each in ({}, {"SLURM_RESTART_COUNT": "1"}, *others)]
    jobs.append(launch(script, "--another-rate", env=step))
    first, requeued, *rest = ids(*(job.ends_with(0) for job in jobs))
    assert first == requeued and len({first, *rest}) == 5
