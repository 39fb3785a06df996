"""`srun reconvene run` on a real Slurm cluster of three nodes."""

import contextlib
import json
import os
import re
import sys
from pathlib import Path

import pytest

from tests.scripts import living
from tests.support import SCRIPTS, until
from tests.support.goodput import report
from tests.support.jobs import RECONVENE
from tests.support.manual import blocks
from tests.support.slurm import NODES, Slurm

pytestmark = pytest.mark.slow

PLACE = """
    import os, socket, kit
    names = "LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK GROUP_WORLD_SIZE WORLD_SIZE SLURM_PROCID".split()
    kit.record(place=[socket.gethostname(), *(int(os.environ[name]) for name in names)])
"""


@pytest.fixture
def slurm(network, launch):
    with contextlib.closing(Slurm(network)) as made:
        made.start()
        yield made


@pytest.fixture
def submit(slurm, launch):
    def start(*words, env=None):
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        return launch(*words, launcher=(), on=slurm.head, env={**slurm.env, "PATH": path, **(env or {})})

    return start


def sizes(job):
    return [record["size"] for record in job.records()]


def test_no_flags_are_needed(submit):
    job = submit("srun", "--nodes=3", *RECONVENE, SCRIPTS / "placed.py").ends_with(0)
    seen = [(each["host"], each["total"], each["TORCHELASTIC_RUN_ID"]) for each in job.by_rank()]
    assert seen == [(node, 3, "slurm-1.0") for node in NODES]


def test_each_task_is_a_worker_and_tasks_on_one_node_see_one_node(submit, write):
    job = submit("srun", "-N2", "-n3", "--distribution=cyclic", *RECONVENE, write("job.py", PLACE)).ends_with(
        0
    )
    assert [record["place"] for record in job.by_rank()] == [
        ["n08", 0, 2, 0, 2, 3, 0],
        ["n09", 0, 1, 1, 2, 3, 1],
        ["n08", 1, 2, 0, 2, 3, 2],
    ]


def test_each_worker_finds_a_gpu_of_its_own_however_tasks_are_bound(submit):
    show = ("--no-python", "sh", "-c", "echo $LOCAL_RANK ${CUDA_VISIBLE_DEVICES-0,1,2,3}")
    for flags in (
        "-n2 --gpus-per-task=2",
        "-n4 --gpus-per-task=h100:1",
        "-n4 --gpus-per-node=4 --gpu-bind=closest",
    ):
        lines = submit("srun", "-N1", *flags.split(), *RECONVENE, *show).ends_with(0).out.splitlines()
        used = [visible.split(",")[int(local_rank) :][:1] for local_rank, visible in map(str.split, lines)]
        assert sorted(used) == [["0"], ["1"], ["2"], ["3"]], flags


@pytest.mark.parametrize(
    ("flags", "world_sizes"),
    [
        (["--nproc-per-node=2"], [4] * 4),
        (["--standalone"], [1, 1]),
        (["--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=n09:1234", "--rdzv-id=mine"], [2, 2]),
        (["--master-addr=n09", "--rdzv-backend=static"], [2, 2]),
    ],
)
def test_flags_win(submit, write, flags, world_sizes):
    job = submit("srun", "-N2", *RECONVENE, *flags, write("job.py", PLACE)).ends_with(0)
    assert [record["place"][5] for record in job.records()] == world_sizes


def test_steps_and_jobs_on_the_same_nodes_stay_apart(submit, write):
    step = f"srun --overlap -N2 reconvene run --master-port=25000 {SCRIPTS / 'member.py'}"
    script = write("two.sh", f"{step} & one=$!; {step} && wait $one")
    jobs = [submit("salloc", "-N2", "-w", "n[08-09]", "sh", script) for _ in range(2)]
    for job in jobs:
        until(lambda job=job: len(job.records()) == 4, job.__str__)
    records = [record for job in jobs for record in job.records()]
    assert {record["size"] for record in records} == {2}
    assert len({record["store"] for record in records}) == 4
    write("done", "")
    for job in jobs:
        job.ends_with(0)


def test_a_step_on_some_of_the_allocations_nodes_and_a_command_outside_any_step(submit, write):
    script = f"srun -N2 -n2 -r1 reconvene run {write('job.py', PLACE)}; reconvene run job.py"
    write("batch.sh", f"#!/bin/sh\n{script}\n")
    submit("sbatch", "--wait", "-N3", "--output=log", "batch.sh").ends_with(0)
    log = submit("cat", "log").ends_with(0)
    places = sorted((record["place"][0], record["place"][5]) for record in log.records())
    assert places == [("n08", 1), ("n09", 2), ("n10", 2)]


def test_in_an_interactive_shell_a_command_is_a_job_of_its_own_and_srun_starts_a_step(submit, write):
    write("job.py", "import os\nprint(os.environ['WORLD_SIZE'], file=open('sizes', 'a'))")
    typed = "[ $SLURM_PROCID = 1 ] || { reconvene run job.py; srun --overlap -N2 reconvene run job.py; }"
    in_a_terminal = "import pty, sys; sys.exit(bool(pty.spawn(sys.argv[1:])))"
    submit("python", "-c", in_a_terminal, "srun", "-N2", "--pty", "sh", "-c", typed).ends_with(0)
    assert submit("cat", "sizes").ends_with(0).out.split() == ["1", "2", "2"]


def test_in_a_worker_a_command_is_a_job_of_its_own_and_sbatch_starts_another(submit, write):
    write("job.py", "import os\nprint(os.environ['WORLD_SIZE'], file=open('sizes', 'a'))")
    write("next.sh", "#!/bin/sh\nsrun reconvene run job.py\n")
    inside = "[ $RANK = 1 ] || { reconvene run job.py; sbatch --wait -N2 next.sh; }"
    submit("srun", "-N2", *RECONVENE, "--no-python", "sh", "-c", inside).ends_with(0)
    assert submit("cat", "sizes").ends_with(0).out.split() == ["1", "2", "2"]


@pytest.mark.parametrize(("script", "why"), [("regression.py", "checkpoint_to"), ("outside.py", "not in an")])
def test_a_job_that_saved_nothing_is_not_requeued_and_says_so(slurm, submit, write, script, why):
    write("regression.py", (SCRIPTS / "regression.py").read_text())
    write(
        "outside.py",
        "import time, kit, reconvene as rc\nrc.init()\nkit.record(event='step')\ntime.sleep(999)",
    )
    job = submit("srun", "-N2", *RECONVENE, "--requeue", script, env={"VERBOSE": "1", "PAUSE": "0.05"})
    job.wait_for('"event": "step"', 2)
    slurm.run("scancel", "--signal=USR1", "1")
    assert re.search(f"job 1 is not requeued, as nothing was saved: .*{why}", job.ends_with(138).err)


def test_a_failure_is_the_status_of_srun(submit, write):
    script = write("job.py", "import sys, time, kit\nsys.exit(7) if kit.rank() == 2 else time.sleep(999)")
    job = submit("srun", "-N3", *RECONVENE, script).ends_with(7)
    assert job.err.count("rank 2 (local rank 0 on n10") == 3


@pytest.mark.parametrize("node", ["n08", "n10"])
def test_with_no_kill_the_job_survives_a_node(slurm, submit, write, node):
    job = submit("srun", "--no-kill", "-N3", *RECONVENE, SCRIPTS / "member.py")
    until(lambda: sizes(job) == [3] * 3, job.__str__)
    slurm.run("scontrol", "update", f"nodename={node}", "state=down", "reason=test")
    until(lambda: sizes(job)[3:] == [2, 2], job.__str__)
    write("done", "")
    job.wait()
    assert re.findall(r"srun: error: (\w+): task \d", job.err) == [node]


def test_with_a_range_a_silent_node_is_left_out_before_slurm_notices(slurm, submit, network, write):
    job = submit("srun", "--no-kill", "-N3", *RECONVENE, "--nnodes=2:3", SCRIPTS / "member.py")
    until(lambda: sizes(job)[-3:] == [3] * 3, job.__str__)
    before = len(sizes(job))
    network.cut(slurm.hosts["n08"])
    until(lambda: sizes(job)[before:] == [2, 2], job.__str__)
    network.heal(slurm.hosts["n08"])
    until(lambda: sizes(job)[before + 2 :] == [3] * 3, job.__str__)
    write("done", "")
    job.ends_with(0)


def test_a_job_does_not_shrink_or_wait_for_long_when_only_an_agent_is_killed(submit):
    job = submit("srun", "-N2", *RECONVENE, SCRIPTS / "member.py")
    until(lambda: sizes(job) == [2, 2], job.__str__)
    (agent,) = living.such_that(
        job.processes(),
        lambda it: it.environ().get("SLURM_PROCID") == "1" and it.cmdline()[: len(RECONVENE)] == [*RECONVENE],
    )
    agent.kill()
    job.wait()
    assert "gave up after 20 s waiting for the scheduler to let the job shrink: lost n09" in job.err
    assert "task 0: Exited with exit code 201" in job.err
    assert sizes(job) == [2, 2]


def test_the_manuals_job_file_saves_on_its_signal_is_requeued_and_resumes(
    slurm, submit, launch, write, tmp_path
):
    (text,) = blocks("docs/guides/slurm.md", "sh")
    write("job.sh", re.sub(r"#SBATCH --gpus.*\n", "", text))
    with_id = 'event="start", id=os.environ["RECONVENE_JOB_ID"]'
    write("train.py", (SCRIPTS / "regression.py").read_text().replace('event="start"', with_id))
    log = tmp_path / "slurm-1.out"

    def events(name):
        lines = re.findall(r'^\{"RANK".*\}$', log.read_text(), re.MULTILINE) if log.exists() else []
        return [record for record in map(json.loads, lines) if record["event"] == name]

    env = {"CHECKPOINTS": "checkpoints", "VERBOSE": "1", "PAUSE": "0.05"}
    submit("sbatch", "--nodes=2", "job.sh", env=env).ends_with(0)
    until(lambda: events("step"), lambda: f"a step\n{log.read_text()}")
    assert "NumCPUs=16" in slurm.run("scontrol", "show", "job", "1")
    # Slurm sends --signal when the limit draws near, which it looks for twice a minute.
    slurm.run("scontrol", "update", "job=1", "TimeLimit=5")
    until(lambda: "Restarts=1" in slurm.run("scontrol", "show", "job", "1"), lambda: log.read_text()[-3000:])
    slurm.run("scontrol", "update", "job=1", "TimeLimit=60")
    until(lambda: len(events("enter")) == 4, lambda: slurm.run("scontrol", "show", "job", "1"))
    (saved,) = (tmp_path / "checkpoints").glob("commit-*")
    last = int(saved.name.removeprefix("commit-"))
    before_the_signal = log.read_text().partition("requeued job 1")[0]
    assert last == max(map(int, re.findall(r'"step": (\d+)', before_the_signal)))
    assert [record["steps"] for record in events("enter")] == [0, 0, last, last]
    assert len({record["id"] for record in events("start")}) == 1
    write("done", "")
    until(lambda: "JobState=COMPLETED" in slurm.run("scontrol", "show", "job", "1"), "the job's end")

    whole = report(launch)
    assert (whole["logs"], whole["overview"]["state"], whole["generation_count"]) == (4, "succeeded", 2)
    (requeue,) = whole["incidents"]
    assert "SIGUSR1" in requeue["reasons"][0] and "to be started again" in requeue["reasons"][1]
    assert whole["overview"]["time"]["paused"] > 0 and whole["overview"]["time"]["done_again"] == 0


def test_a_dask_cluster_of_the_steps_tasks(submit, write):
    write("done", "")
    job = submit("srun", "-N3", *RECONVENE, SCRIPTS / "dask_job.py").ends_with(0)
    assert "crossed 2" in job.out and "ERROR" not in job.err
    assert [name[:3] for name in job.records()[-1]["workers"]] == ["n09", "n10"]
