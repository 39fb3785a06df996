"""Failures, restarts and signals."""

import os
import signal
import sys

import psutil
import pytest

from tests.scripts import living
from tests.support import SCRIPTS, until

both_starts = pytest.mark.parametrize("start", ["--role=warm", "--no-warm"])

LEAVES_CHILDREN = """
    import os, signal, subprocess, sys, kit
    stubborn = ["sh", "-c", "trap '' TERM; echo; exec sleep 1000"]
    for own_session in (False, True):
        subprocess.Popen(stubborn, start_new_session=own_session, stdout=subprocess.PIPE).stdout.readline()
    subprocess.run("setsid sleep 1000 &", shell=True)
    kit.record()
    kit.wait_for("go")
"""
ANSWERS_SIGNALS = """
    import os, signal, sys, kit
    def answer(signum, frame):
        kit.record(got=signal.Signals(signum).name)
        if signum != signal.SIGUSR1 and "STUBBORN" not in os.environ:
            sys.exit(0)
    for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1):
        signal.signal(signum, answer)
    kit.record(ready=True)
    kit.wait_for("go")
"""


@pytest.mark.parametrize(
    ("ending", "status", "told"),
    [
        ("sys.exit(7)", 7, "exited with code 7"),
        ("os.kill(os.getpid(), 9)", 137, "was killed by SIGKILL"),
        ("raise ValueError('bad \\x1b]0;title\\x07 batch')", 1, "| ValueError: bad \\x1b]0;title\\x07 batch"),
    ],
)
def test_the_job_ends_with_the_failed_workers_status(launch, write, ending, status, told):
    script = write("fail.py", f"import os, signal, sys, kit\nif kit.rank() == 1: {ending}\nsignal.pause()")
    summary = launch("--nproc-per-node=3", script).ends_with(status).err.partition("fail.py FAILED: ")[2]
    assert summary.startswith("rank 1 ") and told in summary


def test_the_cause_is_blamed_although_its_peers_die_first(launch, write):
    script = write(
        "leave.py",
        """
        import os, sys, time, torch.distributed as dist, kit
        dist.init_process_group("gloo")
        pids = [None] * 2
        dist.all_gather_object(pids, os.getpid())
        if kit.rank() == 1:
            dist.destroy_process_group()
            while os.path.exists(f"/proc/{pids[0]}"):
                time.sleep(0.01)
            os._exit(7)
        try:
            dist.barrier()
        except RuntimeError as error:
            print(error, file=sys.stderr)
            os._exit(1)
        """,
    )
    assert "rank 0 lost a peer" in launch("--nproc-per-node=2", script).ends_with(7).err


@pytest.mark.slow
@pytest.mark.parametrize(
    "content", ['{"message": {"mess', "[]", '{"message": 3}', "[" * 100_000], ids=range(4)
)
def test_a_malformed_error_file_does_not_hide_the_failure(launch, write, content):
    script = write(
        "fail.py", f"import os\nopen(os.environ['TORCHELASTIC_ERROR_FILE'], 'w').write({content!r})\nexit(3)"
    )
    assert "Traceback" not in launch(script).ends_with(3).err


@pytest.mark.parametrize("flag", ["--standalone", "--no-warm", "--master-port={}"])
@pytest.mark.slow
def test_each_restart_gets_a_fresh_store(launch, write, tmp_path, port, flag):
    script = write(
        "flaky.py",
        """
        import os, torch.distributed as dist, kit
        store, rank, size = next(dist.rendezvous("env://"))
        kit.record(restarts=kit.restarts(), visits=store.add(f"visits/{rank}", 1))
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
        dist.barrier()
        if rank == 1 and kit.restarts() < 2:
            os.kill(os.getpid(), 9)
        dist.barrier()
        dist.destroy_process_group()
        """,
    )
    job = launch(
        "--nproc-per-node=2", "--max-restarts=2", "--log-dir=logs", flag.format(port), script
    ).ends_with(0)
    assert [(r["restarts"], r["visits"]) for r in job.by_rank()] == [(0, 1), (1, 1), (2, 1)] * 2
    assert "was killed by SIGKILL; restart 2 of 2" in job.err
    assert sorted(path.name for path in tmp_path.glob("logs/*/*_?")) == [
        "attempt_0",
        "attempt_1",
        "attempt_2",
    ]


@pytest.mark.slow
def test_restarts_run_out_and_leak_nothing(launch, write):
    script = write("fail.py", "import kit\nkit.record()\nexit(5)")
    flags = ["--max-restarts=60", "--max-backoff=0", "--tee=2"]
    job = launch(*flags, script, prefix=("sh", "-c", 'ulimit -n 48; exec "$@"', "-"))
    assert len(job.ends_with(5).records()) == 61
    assert "after 60 restarts" in job.err and "cannot" not in job.err


def test_a_lost_fork_server_is_replaced(launch, write):
    script = write(
        "w.py", "import os, kit\nkit.record(parent=os.getppid())\nkit.restarts() or kit.wait_for('never')"
    )
    job = launch("--max-restarts=1", script, env={"LOGLEVEL": "INFO"})
    job.wait_for('"parent"')
    # If the fork server died before it had named the worker, the agent would start that again at no cost.
    job.wait_for("rank 0 .* -> ASSIGNED")
    os.kill(job.records()[0]["parent"], signal.SIGKILL)
    assert len({record["parent"] for record in job.ends_with(0).records()}) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "told"), [("reconvene-store", "the workers' store"), ("reconvene-reap", "reaper")]
)
def test_the_loss_of_our_own_process_is_our_failure(launch, name, told):
    job = launch(SCRIPTS / "all_reduce.py", env={"HOLD": "never"})
    job.wait_for("total")
    until(lambda: living.named(job.processes(), name), name)[0].kill()
    assert told in job.ends_with(202).err


@pytest.mark.slow
@both_starts
def test_no_descendant_survives_a_killed_launcher_and_no_other_job_is_touched(launch, write, tmp_path, start):
    script = write("parent.py", LEAVES_CHILDREN)
    victim, bystander = (
        launch("--nproc-per-node=2", start, script, start_new_session=True) for _ in range(2)
    )
    for job in (victim, bystander):
        job.wait_for("pid", times=2)
    until(lambda: len(living.named(bystander.processes(), "sleep")) == 6, "six children")
    os.killpg(victim.pid, signal.SIGKILL)
    until(lambda: not victim.processes(), victim.processes)
    assert len(living.named(bystander.processes(), "sleep")) == 6
    (tmp_path / "go").touch()
    assert bystander.ends_with(0).processes() == []


@both_starts
@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT"])
def test_a_signal_is_passed_on_and_is_the_status_even_if_workers_exit_0(launch, write, start, name):
    job = launch("--nproc-per-node=2", "--max-restarts=3", start, write("w.py", ANSWERS_SIGNALS))
    job.wait_for("ready", times=2)
    job.signal(signal.Signals[name])
    assert job.ends_with(128 + signal.Signals[name]).out.count(f'"got": "{name}"') == 2


@both_starts
def test_sigint_ends_the_workers_of_a_job_that_a_shell_started_in_the_background(launch, write, start):
    script = write("w.py", "import kit\nkit.record(ready=True)\nkit.wait_for('never')")
    job = launch(start, script, prefix=("sh", "-c", "trap '' INT QUIT; exec \"$@\"", "-"))
    job.wait_for("ready")
    job.signal(signal.SIGINT)
    assert "killing" not in job.ends_with(128 + signal.SIGINT).err


def test_sighup_under_nohup_is_ignored_and_sigusr1_is_forwarded(launch, write, tmp_path):
    job = launch("--nproc-per-node=2", write("w.py", ANSWERS_SIGNALS), prefix=("nohup",))
    job.wait_for("ready", times=2)
    job.signal(signal.SIGHUP)
    job.signal(signal.SIGUSR1)
    job.wait_for("SIGUSR1", times=2)
    (tmp_path / "go").touch()
    assert "SIGHUP" not in job.ends_with(0).out


def test_a_worker_that_ignores_the_signal_is_killed_after_the_grace(launch, write):
    job = launch("--shutdown-timeout=0.2", write("w.py", ANSWERS_SIGNALS), env={"STUBBORN": "1"})
    job.wait_for("ready")
    job.signal(signal.SIGTERM)
    assert "killing rank 0" in job.ends_with(143).err


@pytest.mark.slow
def test_a_second_interrupt_kills_at_once(launch, write):
    job = launch("--shutdown-timeout=1000", write("w.py", ANSWERS_SIGNALS), env={"STUBBORN": "1"})
    job.wait_for("ready")
    job.signal(signal.SIGINT)
    job.wait_for("waiting up to 1000 s for rank 0")
    job.signal(signal.SIGINT)
    job.ends_with(130)


@pytest.mark.slow
def test_a_schedulers_signal_to_every_process_leaves_time_to_save(launch, write):
    script = write(
        "save.py",
        """
        import signal, torch.distributed as dist, kit
        signal.signal(signal.SIGTERM, lambda *_: kit.touch("told"))
        dist.init_process_group("gloo")
        kit.record(ready=True)
        kit.wait_for("told", "everyone-told")
        dist.barrier(dist.new_group())
        kit.record(saved=True)
        """,
    )
    job = launch("--nproc-per-node=2", script)
    job.wait_for("ready", times=2)
    living.each_of(job.processes(), psutil.Process.terminate)
    write("everyone-told", "")
    assert job.ends_with(143).out.count("saved") == 2


@pytest.mark.slow
def test_a_signal_during_imports_ends_the_job(launch, write, tmp_path):
    write("site-packages/slow.py", "import signal\nopen('importing', 'w').close()\nsignal.pause()")
    job = launch(write("w.py", "import slow"), env={"PYTHONPATH": "site-packages"})
    until((tmp_path / "importing").exists, "the import to begin")
    job.wait_for("waiting for libraries to load")
    job.signal(signal.SIGTERM)
    assert job.ends_with(143).processes() == []


@pytest.mark.slow
def test_a_script_behind_a_shell_wrapper_gets_one_signal_and_the_whole_grace(launch, write):
    write("w.py", ANSWERS_SIGNALS + "    kit.record(saved=True)")
    job = launch("--no-python", "sh", "-c", f"{sys.executable} w.py; true", env={"STUBBORN": "1"})
    job.wait_for("ready")
    job.signal(signal.SIGTERM)
    job.wait_for("waiting up to 30 s for rank 0")
    write("go", "")
    assert [job.ends_with(143).out.count(word) for word in ("SIGTERM", "saved")] == [1, 1]


def test_sigusr1_spares_a_workers_children(launch, write):
    start = "    import subprocess; child = subprocess.Popen(['cat'], stdin=subprocess.PIPE)"
    job = launch(
        write("w.py", f"{start}{ANSWERS_SIGNALS}    child.communicate(); sys.exit(child.returncode)")
    )
    job.wait_for("ready")
    job.signal(signal.SIGUSR1)
    job.wait_for("SIGUSR1")
    write("go", "")
    job.ends_with(0)
