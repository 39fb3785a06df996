"""However a job ends, its last commit is saved, and its exit status stays the true one."""

import os
import pty
import re
import signal
import sys

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from tests.scripts import living
from tests.support import until
from tests.support.checkpoints import commits
from tests.support.jobs import RECONVENE, TORCHRUN

# At commit 5, with changes that are not committed, rank 0 is busy and the others are blocked in a collective.
HOLD = """
    if state.steps == 5:
        state.weights += 1000
        kit.record(event="held")
        dist.get_rank() or time.sleep(999)
"""


def at_commit_5(action):
    return f"""
    if state.steps == 5:
        state.weights += 1000
        {action}
    """


def send(job, signum, *, to_all):
    if to_all:
        agent_last = sorted(job.processes(), key=lambda process: process.pid == job.pid)
        living.each_of(agent_last, lambda process: process.send_signal(signum))
    else:
        job.signal(signum)


@pytest.fixture(autouse=True)
def default_sighup():
    """Undoes `nohup`, whose ignored SIGHUP every job would inherit."""
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, inherited)


@pytest.fixture
def assert_saved(saved, tmp_path):
    def check(commit):
        assert [path.name for path in saved.glob("*commit-*")] == [f"commit-{commit:09}"]
        assert (saved / f"commit-{commit:09}/reconvene.json").exists()
        dcp_to_torch_save(saved / f"commit-{commit:09}", tmp_path / "plain.pt")
        assert torch.load(tmp_path / "plain.pt")["weights"].unique().tolist() == [commit]

    return check


@pytest.mark.slow
@pytest.mark.parametrize(
    ("signum", "to_all"),
    [
        pytest.param(signal.SIGINT, False, id="Ctrl-C"),
        pytest.param(signal.SIGHUP, False, id="HUP"),
        pytest.param(signal.SIGHUP, True, id="HUP to all"),
        pytest.param(signal.SIGTERM, True, id="TERM to all"),
    ],
)
def test_a_signal_saves_the_last_commit_though_no_other_comes(count, assert_saved, signum, to_all):
    job = count(3, "--shutdown-timeout=9", step=HOLD)
    job.wait_for("held", times=3)
    send(job, signum, to_all=to_all)
    assert job.ends_with(128 + signum).err.count("saving commit 5") == 1
    assert "Warning" not in job.err
    assert ("KeyboardInterrupt" in job.err) == (signum == signal.SIGINT)
    assert_saved(5)
    if signum == signal.SIGINT:
        (entry,) = count(1, steps=0).ends_with(0).events("enter")
        assert (entry["steps"], entry["weight"]) == (5, 5)


@pytest.mark.parametrize(
    ("launcher", "status"),
    [([*RECONVENE, "--nproc-per-node=2"], 129), ([sys.executable], -1)],
    ids=["run", "python"],
)
@pytest.mark.slow
def test_closing_the_terminal_saves_though_nothing_can_be_printed(
    launch, counting, assert_saved, tmp_path, launcher, status
):
    script = counting(
        step=at_commit_5(
            'kit.meet("held") if "WORLD_SIZE" in os.environ else 0; kit.touch("held"); time.sleep(999)'
        )
    )
    ours, theirs = pty.openpty()
    terminal = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    job = launch(script, launcher=launcher, prefix=["setsid", "--ctty"], **terminal)
    os.close(theirs)
    until((tmp_path / "held").exists, job.__str__)
    os.close(ours)
    job.ends_with(status)
    assert_saved(5)


@pytest.mark.slow
def test_a_script_that_catches_ctrl_c_in_its_elastic_function_goes_on_to_its_end(count, saved):
    step = """
        try:
            state.steps == 5 and (kit.record(event="held"), time.sleep(999))
        except KeyboardInterrupt:
            break
    """
    job = count(2, "--shutdown-timeout=999", step=step)
    job.wait_for("held", times=2)
    job.signal(signal.SIGINT)
    assert len(job.ends_with(130).events("end")) == 2 and commits(saved) == [5]


@pytest.mark.slow
def test_a_handler_that_raises_during_the_last_save_does_not_cut_it_short(count, assert_saved):
    setup = """
        def interrupt(*_):
            kit.touch("interrupted")
            raise RuntimeError("a DataLoader's worker has died")
        def fsync(descriptor, real=os.fsync):
            if ".distcp" in os.readlink(f"/proc/self/fd/{descriptor}"):
                os.kill(os.getpid(), signal.SIGALRM)
                kit.wait_for("interrupted")
            real(descriptor)
        signal.signal(signal.SIGALRM, interrupt)
        os.fsync = fsync
    """
    assert "ZeroDivisionError" in count(1, setup=setup, step=at_commit_5("1 / 0")).ends_with(1).err
    assert_saved(5)


@pytest.mark.parametrize("loaders", [0, 1])
@pytest.mark.slow
def test_sigterm_to_every_process_of_a_job_that_trains_is_a_preemption(count, saved, loaders):
    setup = f"""
        state.on_stop(lambda: kit.record(event="stopped"))
        batches = iter(torch.utils.data.DataLoader(range(10**9), sampler=range(10**9), num_workers={loaders}))
    """
    step = 'next(batches); state.steps == 3 and kit.record(event="going")'
    job = count(2, setup=setup, step=step, pause=0.01)
    job.wait_for("going", times=2)
    send(job, signal.SIGTERM, to_all=True)
    assert "FAILED" not in job.ends_with(143).err and (loaders or len(job.events("stopped")) == 2)
    assert max(commits(saved)) >= 3


@pytest.mark.slow
def test_an_error_of_the_scripts_own_during_a_preemption_is_still_its_failure(count, saved):
    job = count(2, setup="state.on_stop(lambda: rc.slot() and 1 / 0)", pause=0.01)
    job.wait_for('"enter"', times=2)
    job.signal(signal.SIGTERM)
    assert "raised ZeroDivisionError" in job.ends_with(1).err and commits(saved)


@pytest.mark.parametrize(
    ("workers", "action", "status"),
    [
        pytest.param(2, "rc.slot() == 0 and die()", 137, id="a peer is killed"),
        pytest.param(2, "rc.slot() == 1 and 1 / 0", 1, id="a peer raises", marks=pytest.mark.slow),
        pytest.param(3, "sys.exit(7)", 7, id="all exit", marks=pytest.mark.slow),
        pytest.param(1, "1 / 0", 1, id="the only one raises", marks=pytest.mark.slow),
        pytest.param(
            1,
            "os.kill(os.getpid(), 15), time.sleep(999)",
            143,
            id="the only one is terminated",
            marks=pytest.mark.slow,
        ),
        pytest.param(2, "rc.slot() and time.sleep(999)", 203, id="a hang", marks=pytest.mark.slow),
        pytest.param(0, "1 / 0", 1, id="python raises", marks=pytest.mark.slow),
        pytest.param(
            0,
            "os.kill(os.getpid(), 2), time.sleep(999)",
            -2,
            id="python is interrupted",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            0,
            "os.kill(os.getpid(), 1), time.sleep(999)",
            -1,
            id="python is hung up on",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_failure_with_no_restart_left_saves_the_last_commit(count, assert_saved, workers, action, status):
    count(workers, *["--hang-timeout=8"] * (status == 203), step=at_commit_5(action)).ends_with(status)
    assert_saved(5)


@pytest.mark.slow
def test_under_torchrun_the_survivors_of_a_kill_save(launch, counting, assert_saved):
    script = counting(step=at_commit_5("dist.get_rank() or die()"))
    job = launch("--standalone", "--nproc-per-node=3", script, launcher=TORCHRUN).ends_with(1)
    assert job.err.count("saving commit 5") == 1
    assert_saved(5)


@pytest.mark.slow
def test_an_interrupt_in_the_middle_of_a_commit_loses_neither_that_nor_the_one_before(count, assert_saved):
    setup = """
        def copy(targets, sources, real=torch._foreach_copy_):
            if state.steps == 5 and once("interrupted"):
                targets[0][:10] = sources[0][:10]
                raise KeyboardInterrupt
            real(targets, sources)
        torch._foreach_copy_ = copy
    """
    count(0, setup=setup).ends_with(-2)
    assert_saved(5)


@pytest.mark.parametrize(("raising", "saves"), [("rc.slot() == 1", 0), ("True", 1)], ids=["one", "all"])
@pytest.mark.slow
def test_with_a_restart_left_a_worker_saves_only_if_it_is_the_last_to_hold_the_state(count, raising, saves):
    step = at_commit_5(f'{raising} and once(f"raised {{rc.slot()}}") and 1 / 0; state.weights -= 1000')
    job = count(2, "--max-restarts=1", steps=7, step=step).ends_with(0)
    assert [(record["steps"], record["weight"]) for record in job.events("enter")[2:]] == [(5, 5)] * 2
    assert job.err.count("saving commit") == saves and "going back" not in job.err


STALLED = """
    def fsync(descriptor, real=os.fsync):
        if "commit-" in os.readlink(f"/proc/self/fd/{descriptor}"):
            kit.wait_for("flowing")
        real(descriptor)
    os.fsync = fsync
"""


@pytest.mark.parametrize("is_skipped", [True, False], ids=["a second Ctrl-C skips it", "it is waited for"])
@pytest.mark.slow
def test_a_last_save_that_takes_longer_than_the_grace(count, saved, tmp_path, is_skipped):
    job = count(2, "--shutdown-timeout=1.5", setup=STALLED, step=HOLD)
    job.wait_for("held", times=2)
    job.signal(signal.SIGINT)
    job.wait_for("to save the last commit; a second Ctrl-C skips that")
    if is_skipped:
        job.signal(signal.SIGINT)
    else:
        (tmp_path / "flowing").touch()
    job.ends_with(130)
    assert commits(saved) == ([] if is_skipped else [5])


@pytest.mark.slow
def test_a_last_save_that_fails_says_so_and_leaves_the_true_cause(count):
    setup = STALLED.replace('kit.wait_for("flowing")', 'raise OSError(errno.EDQUOT, "Disk quota exceeded")')
    job = count(2, options="timeout=1", setup=setup, step=at_commit_5("rc.slot() and sys.exit(9)")).ends_with(
        9
    )
    assert re.search("Disk quota exceeded, .*; it is lost", job.err) and "exited with code 9" in job.err


@pytest.mark.slow
def test_nodes_that_are_all_interrupted_write_one_checkpoint_and_one_that_is_not_needed_writes_none(
    fleet, counting, saved
):
    command = [counting(step='state.steps == 5 and kit.record(event="going")', pause=0.01)]
    fleet.configure("1:3", "--rdzv-conf=last_call_timeout=60")
    agents = [fleet.start(name, command=command) for name in "ABC"]
    agents[0].wait_for("going")
    agents[0].signal(signal.SIGINT)
    agents[0].ends_with(130)
    for agent in agents[1:]:  # One that is still being healed would save its earlier generation's commit too.
        agent.wait_for('"enter"', times=2)
    assert not commits(saved)
    for agent in agents[1:]:
        agent.signal(signal.SIGINT)
    said = "".join(agent.ends_with(130).err for agent in agents[1:])
    # One rank may be a commit ahead of the other.
    assert len(commits(saved)) == said.count("saving commit") in (1, 2) and "cannot" not in said


@pytest.mark.slow
def test_a_node_that_gives_up_waiting_for_another_saves(fleet, counting, assert_saved):
    command = [counting(step=HOLD)]
    fleet.configure(2, "--rdzv-conf=join_timeout=20")
    for agent in [fleet.start(name, command=command) for name in "AB"]:
        agent.wait_for("held")
    fleet.kill("A")
    fleet.ends_with(201)
    assert_saved(5)


@pytest.mark.parametrize("behind", [0, 1])
@pytest.mark.slow
def test_the_parts_of_process_sets_are_saved_at_one_commit_though_a_rank_is_behind(run, tmp_path, behind):
    text = f"""
        rc.init()
        state = rc.State(steps=0)
        ours = state.part([rc.ProcessSet([0]), rc.ProcessSet([1])][rc.slot()], steps=0)
        state.checkpoint_to("saved", keep=1)

        @rc.elastic
        def train(state):
            kit.record(event="enter", steps=[state.commits, state.steps, ours.steps])
            while not os.path.exists("resumed"):
                if state.steps == (4 if rc.slot() == {behind} else 5):
                    kit.record(event="held"), time.sleep(999)
                state.steps, ours.steps = state.steps + 1, ours.steps + 1
                state.commit()

        train(state)
    """
    job = run(2, text=text)
    job.wait_for("held", times=2)
    job.signal(signal.SIGINT)
    job.ends_with(130)
    (tmp_path / "resumed").touch()
    assert [record["steps"] for record in run(2, text=text).ends_with(0).events("enter")] == [[4, 4, 4]] * 2


@pytest.mark.parametrize(
    ("signum", "to_all"), [(signal.SIGINT, False), (signal.SIGTERM, True)], ids=["Ctrl-C", "TERM to all"]
)
@pytest.mark.slow
def test_a_sharded_state_is_saved_at_its_next_commit(count, saved, signum, to_all):
    setup = """
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
        state.shards = distribute_tensor(torch.ones(4), init_device_mesh("cpu", (2,)), [Shard(0)])
    """
    job = count(2, setup=setup, step='state.steps == 3 and kit.record(event="going")', pause=0.01)
    job.wait_for("going", times=2)
    send(job, signum, to_all=to_all)
    job.ends_with(128 + signum)
    (commit,) = commits(saved)
    assert commit >= 3 and len(list(saved.glob("commit-*/*.distcp"))) == 2


@pytest.mark.slow
def test_the_state_is_saved_when_a_failure_in_a_later_elastic_function_restarts_all_workers(run):
    job = run(2, "--max-restarts=1", text="""
        rc.init()
        rc.elastic(lambda state: None)(rc.State())
        (state := rc.State()).checkpoint_to("saved")

        @rc.elastic
        def train(state):
            kit.record(event="enter", commits=state.commits)
            while state.commits < 5:
                total(1)
                state.commits == 3 and rc.slot() == 1 and once("died") and (kit.wait_for("at 3"), die())
                state.commits == 3 and rc.slot() == 0 and kit.touch("at 3")
                total(1)
                state.commit()

        train(state)
        """).ends_with(0)  # fmt: skip
    assert [record["commits"] for record in job.events("enter")] == [0, 0, 3, 3]


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "killed"])
@pytest.mark.slow
def test_agents_that_were_started_from_a_list_of_hosts_save_when_their_launcher_ends(
    launch, counting, saved, signum
):
    job = launch("-H", "localhost:1,127.0.0.1:1", counting(step=HOLD), launcher=RECONVENE)
    job.wait_for("held", times=2)
    job.signal(signum)
    until(lambda: not job.processes(), job.__str__)
    assert commits(saved) == [5]


@pytest.mark.slow
def test_a_function_under_launch_saves_when_a_peer_is_killed(launch, write, saved):
    script = write("s.py", """
        import os, time, torch, torch.distributed as dist, reconvene as rc

        @rc.elastic
        def train(state):
            for _ in range(5):
                state.commit()
            dist.barrier()
            os.kill(os.getpid(), 9) if dist.get_rank() else time.sleep(999)

        def main():
            rc.init()
            (state := rc.State(weights=torch.ones(3))).checkpoint_to("saved")
            train(state)

        rc.launch(main, nproc=2)
        """)  # fmt: skip
    assert "SIGKILL" in launch(script, launcher=[sys.executable]).ends_with(1).err and commits(saved) == [5]
