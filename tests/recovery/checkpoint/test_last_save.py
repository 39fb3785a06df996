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
from tests.support.fleet import WAIT_FOR_ALL
from tests.support.jobs import RECONVENE, SCRIPTS, TORCHRUN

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
    assert "ZeroDivisionError" in count(0, setup=setup, step=at_commit_5("1 / 0")).ends_with(1).err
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
        pytest.param(2, 'kit.meet("all"), die()', 137, id="all are killed", marks=pytest.mark.slow),
        pytest.param(1, "sys.exit(0)", 0, id="it exits with 0", marks=pytest.mark.slow),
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
def test_under_torchrun_a_rank_that_raises_has_all_save_their_own_values(launch, script, saved):
    path = script("""
        rc.init()
        state = rc.State(loss=0)
        state.checkpoint_to("saved", every_commits=3)

        @rc.elastic
        def train(state):
            kit.record(event="enter", rank=dist.get_rank(), loss=state.loss)
            while state.commits < 5:
                state.loss += 1 + dist.get_rank()
                state.commit()
                while state.commits == 3 and not os.path.exists("saved/commit-000000003"):
                    time.sleep(0.01)
                total(1)
                state.commits == 5 and (1 / 0 if dist.get_rank() else total(1))

        train(state)
        """)  # fmt: skip
    job = launch("--standalone", "--nproc-per-node=2", path, launcher=TORCHRUN).ends_with(1)
    assert commits(saved) == [3, 5] and "cannot save" not in job.err
    entries = launch("--nproc-per-node=2", path, launcher=RECONVENE).ends_with(0).events("enter")
    assert sorted((each["rank"], each["loss"]) for each in entries) == [(0, 5), (1, 10)]


@pytest.mark.slow
def test_an_interrupt_in_the_middle_of_a_commit_leaves_the_one_before_to_be_saved(count, assert_saved):
    setup = """
        def copy(targets, sources, real=torch._foreach_copy_):
            if state.steps == 5 and once("interrupted"):
                targets[0][:10] = sources[0][:10]
                raise KeyboardInterrupt
            real(targets, sources)
        torch._foreach_copy_ = copy
    """
    count(0, setup=setup).ends_with(-2)
    assert_saved(4)


@pytest.mark.parametrize("raising", ["rc.slot() == 1", "True"], ids=["one", "all"])
@pytest.mark.slow
def test_with_a_restart_left_nothing_is_saved_and_nothing_is_lost(count, raising):
    step = at_commit_5(f'{raising} and once(f"raised {{rc.slot()}}") and 1 / 0; state.weights -= 1000')
    job = count(2, "--max-restarts=1", steps=7, step=step).ends_with(0)
    assert [(record["steps"], record["weight"]) for record in job.events("enter")[2:]] == [(5, 5)] * 2
    assert "saving commit" not in job.err and "going back" not in job.err


@pytest.fixture
def on_fsync(write):
    """Returns a flag with which every process that is forked, also the saver, runs this code as it saves."""

    def flag(code):
        write("faulty_disk.py", f"""
            import errno, os, kit
            def fsync(descriptor, real=os.fsync):
                if "commit-" in os.readlink(f"/proc/self/fd/{{descriptor}}"):
                    {code}
                real(descriptor)
            os.fsync = fsync
            """)  # fmt: skip
        return "--preload=faulty_disk"

    return flag


@pytest.mark.parametrize("is_skipped", [True, False], ids=["a second Ctrl-C skips it", "it is waited for"])
@pytest.mark.slow
def test_a_last_save_that_takes_longer_than_the_grace(count, on_fsync, saved, tmp_path, is_skipped):
    job = count(2, "--shutdown-timeout=1.5", on_fsync('kit.wait_for("flowing")'), step=HOLD)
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
def test_a_last_save_that_fails_says_so_and_leaves_the_true_cause(count, on_fsync):
    flag = on_fsync('raise OSError(errno.EDQUOT, "Disk quota exceeded")')
    job = count(2, flag, options="timeout=1", step=at_commit_5("rc.slot() and sys.exit(9)")).ends_with(9)
    assert re.search("Disk quota exceeded, .*; it is lost", job.err) and "exited with code 9" in job.err


@pytest.mark.slow
def test_nodes_that_are_all_interrupted_write_one_checkpoint_and_one_that_is_not_needed_writes_none(
    fleet, counting, saved
):
    command = [counting(step='state.steps == 5 and kit.record(event="going")', pause=0.01)]
    fleet.configure("1:3", WAIT_FOR_ALL)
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
    # The mirror rests after commit 0. If it stood at commit 4, that would be saved, as the latest whole one.
    resting = "from reconvene.recovery.memory import mirroring; mirroring.CPU_SHARE *= 1e-7"
    command = [counting(setup=resting, step=HOLD)]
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
def test_a_sharded_state_is_saved_on_a_signal(count, saved, signum, to_all):
    setup = """
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
        state.shards = distribute_tensor(torch.ones(4), init_device_mesh("cpu", (2,)), [Shard(0)])
    """
    job = count(2, setup=setup, step='state.steps == 3 and kit.record(event="going")', pause=0.01)
    job.wait_for("going", times=2)
    send(job, signum, to_all=to_all)
    job.ends_with(128 + signum)
    (commit,) = commits(saved)
    assert commit >= 3 and len(list(saved.glob("commit-*/__[01]_*.distcp"))) == 2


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


SHARDED = """
    import enum
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from own_module import Limits

    class Stage(enum.Enum):
        WARM_UP = 1

    class Settings:
        def __init__(self):
            self.stage, self.limits, self.names = Stage.WARM_UP, Limits(1, torch.ones(2)), {"a", "b", "c"}

    def make():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 5)).double()
        return model, lambda: torch.optim.Adam([{"params": model.parameters(), "stage": Stage.WARM_UP}], 0.01)

    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.ones(2, 5, dtype=torch.float64)).square().mean().backward()
        optimizer.step()

    rc.init()
    model, make_optimizer = make()
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    state = rc.State(model=model, optimizer=make_optimizer(), settings=Settings())
    state.checkpoint_to("saved")

    @rc.elastic
    def train(state):
        kit.record(event="enter", commits=state.commits)
        while state.commits < 8:
            step(model, state.optimizer)
            state.commit()
            if state.commits == 5:
                total(1)
                ENDING

    train(state)
    other, make_optimizer = make()
    optimizer = make_optimizer()
    for _ in range(8):
        step(other, optimizer)
    assert torch.allclose(model[0].weight.full_tensor(), other[0].weight, rtol=1e-9)
    assert state.settings.stage is Stage.WARM_UP and state.settings.limits.high.sum() == 2
"""


@pytest.fixture
def assert_resumes(run, write):
    """That a job of another size goes on from this commit of SHARDED, to the undisturbed weights."""
    write("own_module.py", "import collections\nLimits = collections.namedtuple('Limits', 'low high')")

    def check(commit):
        job = run(1, text=SHARDED.replace("ENDING", "pass")).ends_with(0)
        assert [record["commits"] for record in job.events("enter")] == [commit]
        assert "for the lease" not in job.err

    return check


@pytest.mark.slow
def test_a_sharded_state_is_saved_though_all_workers_are_killed(run, assert_resumes, events):
    job = run(3, text=SHARDED.replace("ENDING", 'kit.meet("all"), die()')).ends_with(137)
    assert job.err.count("saving commit 5") == 1 and "cannot" not in job.err
    assert [event["commit"] for event in events("saved")] == [5]
    assert_resumes(5)


@pytest.mark.parametrize("is_lost", [True, False], ids=["one is lost", "both are interrupted"])
@pytest.mark.slow
def test_a_sharded_state_on_two_nodes_is_saved(fleet, script, assert_resumes, saved, is_lost):
    # Commits go on until one is mirrored, and change nothing.
    ending = """
                from reconvene.recovery.memory import worker_memory
                from reconvene.recovery.runtime import current
                def is_mirrored():
                    headers = (file.header() for file in worker_memory.of(current()).files.mirrors)
                    return any(header and header.version.commit == 5 for header in headers)
                while total(int(is_mirrored())) < 2:
                    state._state_store.commits -= 1
                    state.commit()
                    time.sleep(0.05)
                kit.record(event="held"), time.sleep(999)
    """
    command = [script(SHARDED.replace("ENDING", ending.strip()))]
    fleet.configure(2, "--rdzv-conf=join_timeout=20")
    agents = [fleet.start(name, command=command) for name in "AB"]
    for agent in agents:
        agent.wait_for("held")
    if is_lost:
        fleet.kill("B")
    for agent in fleet.agents.values():
        agent.signal(signal.SIGINT)
    fleet.ends_with(130)
    assert "cannot" not in "".join(agent.err for agent in agents) and commits(saved) == [5]
    assert not list(saved.glob(".lease/savers/*"))
    assert_resumes(5)


@pytest.mark.slow
def test_a_state_whose_exception_the_script_catches_is_saved_before_another_takes_the_memory(run, saved):
    job = run(2, text="""
        rc.init()

        @rc.elastic
        def train(state):
            state.commit()
            total(1)
            raise LookupError

        (state := rc.State()).checkpoint_to("saved")
        try:
            train(state)
        except LookupError:
            rc.elastic(lambda state: [state.commit() for _ in range(3)])(rc.State())
        """).ends_with(0)  # fmt: skip
    assert commits(saved) == [1] and job.err.count("saving commit") == 1 and "cannot" not in job.err


@pytest.mark.slow
def test_values_that_a_saver_cannot_unpickle_are_saved(count, write, tmp_path, assert_saved):
    write("arguments.py", """
        import os, sys
        "RANK" in os.environ or sys.exit(2)

        class Arguments:
            pass
        """)  # fmt: skip
    setup = """
        import arguments
        class Scaled:
            def __reduce__(self):
                return torch.mul, (torch.ones(2), 2)
        torch.serialization.add_safe_globals([torch.mul])
        state.arguments, state.scaled = arguments.Arguments(), Scaled()
    """
    importable = {"PYTHONPATH": f"{tmp_path}:{SCRIPTS}"}
    count(1, setup=setup, step=at_commit_5("die()"), env=importable).ends_with(137)
    assert_saved(5)


@pytest.mark.slow
def test_a_cold_saver_reaches_the_folder_with_the_scripts_driver_and_credentials(
    count, write, saved, assert_saved
):
    write("vault.py", """
        import os
        from fsspec.implementations.local import LocalFileSystem

        class Vault(LocalFileSystem):
            def __init__(self, key, **options):
                assert (key, os.environ["VAULT_USER"]) == ("hunter2", "ann")
                super().__init__(**options)

            @classmethod
            def _strip_protocol(cls, path):
                return str(path).removeprefix("vault://")
        """)  # fmt: skip
    job = count(
        1,
        "--no-warm",
        folder=f'"vault://{saved}"',
        options='storage_options={"key": "hunter2"}',
        setup="""
            import fsspec, vault
            fsspec.register_implementation("vault", vault.Vault)
            os.environ["VAULT_USER"] = "ann"
        """,
        step=at_commit_5("die()"),
        env={"LOGLEVEL": "DEBUG"},
    ).ends_with(137)
    assert "hunter2" not in job.err
    assert_saved(5)
