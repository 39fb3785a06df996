"""Recovery under NCCL's rules. Most tests run on the simulation, and with `make test-gpu` on NCCL itself."""

import random
import signal
import textwrap
import time

import psutil
import pytest

from tests.support import SCRIPTS, until

on_both = pytest.mark.parametrize("nccl", ["simulated", pytest.param("real", marks=pytest.mark.gpu)])

# Each rank adds its rank plus 1, so a sum that lacks a rank, or is stale, shows.
PREAMBLE = """\
import datetime, threading
import gpu

def add_up(tensor, group=None):
    tensor.fill_(dist.get_rank() + 1)
    dist.all_reduce(tensor, group=group)

def zeros():
    return torch.zeros(1000, device=gpu.DEVICE)

def seen(event, tensor, **more):
    kit.record(event=event, values=str(sorted(set(tensor.tolist()))), **more)

def die_once_peers_have_queued():
    kit.wait_for(*(f"queued.{rank}" for rank in range(1, dist.get_world_size())))
    die()

kit.record(event="start")
"""
STEPS = """
def steps(state):
    seen("enter", state.sum, steps=state.steps)
    while state.steps < 6:
        is_fatal = state.steps == 3 and rc.generation() == 1
        if is_fatal and kit.rank() == 0:
            die_once_peers_have_queued()
        add_up(state.sum)
        state.steps += 1
        if is_fatal:
            kit.touch(f"queued.{kit.rank()}")
        state.commit()
"""


@pytest.fixture
def nccl():
    return "simulated"


@pytest.fixture
def start(run, nccl):
    def start_job(workers, *parts, flags=("--max-restarts=1",), prefix=()):
        text = PREAMBLE + "".join(map(textwrap.dedent, parts))
        return run(workers, *flags, text=text, env={"NCCL": nccl}, prefix=prefix)

    return start_job


def entries(job):
    """Returns where ranks have entered the function, apart from its very start."""
    return [(each["steps"], each["values"]) for each in job.events("enter") if each["values"] != "[0.0]"]


def assert_only_one_was_replaced(job, workers):
    assert len(job.events("start")) == workers + 1, job


@pytest.mark.slow
@on_both
@pytest.mark.parametrize("api", ["ours", "horovod"])
def test_a_commit_waits_for_its_own_gpu_and_never_takes_an_aborted_result(start, api):
    ending = {
        "ours": "rc.elastic(steps)(rc.State(sum=zeros(), steps=0))",
        "horovod": "import reconvene.horovod.torch as hvd; hvd.init()\n"
        "hvd.elastic.run(steps)(hvd.elastic.TorchState(sum=zeros(), steps=0))",
    }
    job = start(3, STEPS, "gpu.init()\n", ending[api]).ends_with(0)
    assert entries(job) == [(3, "[6.0]")] * 3, job
    assert_only_one_was_replaced(job, 3)


@pytest.mark.slow
def test_a_backend_is_aborted_whatever_its_class_or_wrapper(start):
    job = start(2, STEPS, """
        from types import SimpleNamespace as Wrapper
        dist.ProcessGroupNCCL = type("Another", (), {"get_error": None})
        gpu.simulated_nccl.Group._get_backend = lambda group, _: Wrapper(wrapped_pg=group.communicator)
        gpu.init()
        rc.elastic(steps)(rc.State(sum=zeros(), steps=0))
        """).ends_with(0)  # fmt: skip
    assert entries(job) == [(3, "[3.0]")] * 2, job
    assert_only_one_was_replaced(job, 2)


@pytest.mark.slow
@on_both
def test_the_function_does_not_return_with_work_still_queued(start):
    job = start(2, """
        @rc.elastic
        def train(state):
            add_up(result := zeros())
            state.commit()
            if kit.rank() == 0 and once("stalled"):
                gpu.stall()
                threading.Thread(target=lambda: (kit.wait_for("returning.1"), die())).start()
            add_up(result)
            touch_once_blocked(f"returning.{kit.rank()}", inside="recovery/nccl.py")
            return result

        gpu.init()
        seen("result", train(rc.State()))
        """).ends_with(0)  # fmt: skip
    assert [each["values"] for each in job.events("result")] == ["[3.0]"] * 2, job
    assert_only_one_was_replaced(job, 2)


@pytest.mark.slow
@on_both
def test_a_second_entry_does_not_commit_an_aborted_result(start):
    job = start(2, """
        @rc.elastic
        def train(state):
            seen("enter", state.sum, steps=state.commits)
            add_up(state.sum)
            state.commit()

        gpu.init()
        train(state := rc.State(sum=zeros()))
        if kit.rank() == 0 and once("died"):
            die_once_peers_have_queued()
        add_up(state.sum)
        kit.touch(f"queued.{kit.rank()}")
        train(state)
        """).ends_with(0)  # fmt: skip
    assert entries(job) == [(1, "[3.0]")] * 2, job


@on_both
@pytest.mark.parametrize("use", ["state.commit()", "assert state.sum.eq(3).all()"], ids=["commit", "assert"])
def test_what_a_peers_abort_releases_is_neither_committed_nor_blamed(start, use):
    job = start(2, f"""
        import atexit

        @atexit.register
        def linger():
            '''This runs after the abort, and keeps the agent from learning of it.'''
            if hasattr(sys, "last_value"):
                kit.touch("aborted")
                give_up = time.monotonic() + 3  # NCCL may also leave the peer waiting.
                while not os.path.exists("tried") and time.monotonic() < give_up:
                    time.sleep(0.01)

        @rc.elastic
        def train(state):
            seen("enter", state.sum, steps=state.commits)
            if rc.generation() > 1:
                return
            add_up(state.sum)
            state.commit()
            kit.meet("committed")
            if kit.rank() == 1:
                add_up(state.sum)
                raise ValueError("the real cause")
            kit.wait_for("aborted")
            try:
                add_up(state.sum)
                {use}
            finally:
                kit.touch("tried")

        gpu.init()
        train(rc.State(sum=zeros()))
        """).ends_with(0)  # fmt: skip
    assert entries(job) == [(1, "[3.0]")] * 2, job
    assert_only_one_was_replaced(job, 2)
    assert "AssertionError" not in job.err


@pytest.mark.slow
@on_both
def test_the_script_does_not_go_on_with_an_aborted_result_but_its_own_work_is_not_interrupted(start):
    job = start(3, """
        @rc.elastic
        def train(state):
            add_up(result := zeros())
            state.commit()
            kit.meet(f"committed in {rc.generation()}")
            if rc.generation() == 1 and kit.rank() == 0:
                kit.wait_for("queued.1")
                die()
            if rc.generation() == 1 and kit.rank() == 2:
                kit.wait_for("freed")
                kit.record(event="own work")
            try:
                add_up(result)
                kit.touch(f"queued.{kit.rank()}")
                seen("logged", result)
            finally:
                kit.touch("freed")

        gpu.init()
        train(rc.State())
        """).ends_with(0)  # fmt: skip
    assert [each["values"] for each in job.events("logged")] == ["[6.0]"] * 3, job
    assert len(job.events("own work")) == 1
    assert_only_one_was_replaced(job, 3)


@pytest.mark.slow
@on_both
def test_waiting_for_an_asynchronous_collective_that_was_aborted_raises(start):
    job = start(2, """
        from reconvene.recovery import runtime

        @rc.elastic
        def train(state):
            add_up(result := zeros())
            state.commit()
            if rc.generation() == 1 and kit.rank() == 0:
                die_once_peers_have_queued()
            work = dist.all_reduce(result, async_op=True)
            if rc.generation() == 1:
                kit.touch("queued.1")
                runtime.current().communicators.wait_for_abort()
            work.wait()
            seen("logged", result)

        gpu.init()
        train(rc.State())
        """).ends_with(0)  # fmt: skip
    assert [each["values"] for each in job.events("logged")] == ["[6.0]"] * 2, job
    assert_only_one_was_replaced(job, 2)


@pytest.mark.slow
@on_both
def test_several_communicators_that_are_all_stuck_are_aborted_together(start):
    job = start(2, """
        @rc.elastic
        def train(state):
            groups = [None, dist.new_group(), dist.new_group()]
            for group in groups:
                add_up(state.sum, group)
                state.commit()
            if kit.rank() == 0 and rc.generation() == 1:
                die_once_peers_have_queued()
            for work in [dist.all_reduce(zeros(), group=group, async_op=True) for group in groups]:
                work.wait()
            kit.touch(f"queued.{kit.rank()}")
            state.commit()

        gpu.init()
        train(rc.State(sum=zeros()))
        """).ends_with(0)  # fmt: skip
    assert_only_one_was_replaced(job, 2)


@pytest.mark.slow
@on_both
@pytest.mark.parametrize("restarts", [0, 1])
def test_a_collective_that_times_out_ends_the_generation(start, restarts):
    job = start(2, """
        @rc.elastic
        def train(state):
            seen("enter", state.sum, steps=state.commits)
            add_up(state.sum)
            state.commit()
            if rc.generation() == 1 and kit.rank() == 0:
                kit.wait_for("freed")
            elif rc.generation() == 1:
                backend = dist.group.WORLD._get_backend(torch.device("cuda"))
                backend._set_default_timeout(datetime.timedelta(seconds=1))
                try:
                    add_up(state.sum)
                    state.commit()
                finally:
                    kit.touch("freed")

        gpu.init()
        train(rc.State(sum=zeros()))
        """, flags=[f"--max-restarts={restarts}"]).ends_with(0 if restarts else 1)  # fmt: skip
    assert "timed out" in job.err and (restarts or "an NCCL collective has timed out" in job.err), job
    assert entries(job) == [(1, "[3.0]")] * 2 * restarts, job
    assert len(job.events("start")) == 2


@pytest.mark.slow
def test_a_communicators_error_ends_the_generation_though_no_one_has_died(start):
    job = start(2, """
        @rc.elastic
        def train(state):
            seen("enter", state.sum, steps=state.commits)
            add_up(state.sum)
            state.commit()
            kit.meet(f"committed in {rc.generation()}")
            if rc.generation() == 1:
                gpu.simulated_nccl.fail()
            add_up(state.sum)
            state.commit()

        gpu.init()
        train(rc.State(sum=zeros()))
        """).ends_with(0)  # fmt: skip
    assert "lost its connection to a peer; recovery 1 of 1" in job.err
    assert entries(job) == [(1, "[3.0]")] * 2 and len(job.events("start")) == 2, job


@pytest.mark.slow
def test_a_worker_whose_abort_is_stuck_is_replaced(start):
    job = start(3, STEPS, """
        from reconvene.recovery import nccl
        if kit.rank() == 1 and once("blocks"):
            gpu.simulated_nccl.blocks_in_abort, nccl.ABORT_DEADLINE = True, 1
        gpu.init()
        rc.elastic(steps)(rc.State(sum=zeros(), steps=0))
        """).ends_with(0)  # fmt: skip
    assert entries(job) == [(3, "[6.0]")] * 3, job
    assert len(job.events("start")) == 5 and "stuck in a group that had ended" in job.err


@pytest.mark.slow
@on_both
@pytest.mark.parametrize("inside", [True, False], ids=["inside", "outside"])
@pytest.mark.plain_python
def test_an_exit_with_an_error_status_does_not_wait_for_peers(start, inside):
    job = start(2, f"""
        def train(state):
            add_up(state.sum)
            state.sum.tolist()
            if kit.rank() == 0:
                signal.pause()
            add_up(state.sum)
            {"raise SystemExit(3)" if inside else "sys.exit(3)"}

        gpu.init()
        {"rc.elastic" if inside else ""}(train)(rc.State(sum=zeros()))
        """, flags=[]).ends_with(3)  # fmt: skip
    assert "rank 1" in job.err


@pytest.mark.slow
@on_both
def test_the_last_commit_is_saved_while_the_gpu_is_stuck_and_resumes_on_its_device(start, tmp_path):
    text = """
        @rc.elastic
        def train(state):
            seen("enter", state.sum, steps=state.commits)
            assert state.sum.device == gpu.DEVICE
            if state.commits == 0:
                add_up(made_inside := zeros())
                state.sum = made_inside
                state.commit()
                kit.meet("committed")
                if kit.rank() == 1:
                    signal.pause()
                add_up(state.sum)
                kit.touch("queued")
                state.commit()

        gpu.init()
        state = rc.State(sum=zeros())
        state.checkpoint_to("saved")
        train(state)
        """
    job = start(2, text)
    until(lambda: (tmp_path / "queued").exists() or not job.running, job.__str__)
    job.signal(signal.SIGHUP)
    job.ends_with(128 + signal.SIGHUP)
    assert entries(start(2, text).ends_with(0)) == [(1, "[3.0]")] * 2


@pytest.mark.slow
def test_a_torch_that_cannot_report_nccls_errors_restarts_all_workers_and_says_so(start):
    job = start(2, STEPS, """
        del gpu.simulated_nccl.Communicator.get_error
        gpu.init()
        assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "3"
        state = rc.State(sum=zeros(), steps=0)
        state.checkpoint_to("saved")
        rc.elastic(steps)(state)
        """).ends_with(0)  # fmt: skip
    assert "a failure restarts all workers" in job.err
    assert entries(job) == [(3, "[3.0]")] * 2 and len(job.events("start")) == 4, job


@pytest.mark.timeout(0)
@pytest.mark.parametrize(
    ("nccl", "kills"),
    [pytest.param("simulated", 200, marks=pytest.mark.slow), pytest.param("real", 12, marks=pytest.mark.gpu)],
)
def test_random_kills_end_with_the_undisturbed_weights(
    launch, request, tmp_path, assert_undisturbed, nccl, kills
):
    dice, kills = random.Random(3), request.config.getoption("--blows") or kills
    flags = ["--nproc-per-node=3", "--max-restarts=1000", "--max-backoff=0"]
    job = launch(*flags, SCRIPTS / "regression.py", env={"NCCL": nccl, "VERBOSE": "1"})
    latest, offset = {}, 0

    def all_have(*events):
        """Returns the three living workers once each has last reported one of these events."""
        nonlocal offset
        records, offset = job.records_from(offset)
        latest.update((each["pid"], each["event"]) for each in records if latest.get(each["pid"]) != "killed")
        assert job.running, job
        pids = [pid for pid, event in latest.items() if event in events]
        return len(pids) == 3 and sorted(pids)

    for _ in range(kills):
        events = dice.choice([["step"], ["step"], ["enter", "step"]])
        victim = dice.choice(until(lambda events=events: all_have(*events), job.__str__))
        time.sleep(dice.random() / 20)  # This chooses the moment of the kill.
        psutil.Process(victim).kill()
        latest[victim] = "killed"
    until(lambda: all_have("step"), job.__str__)
    (tmp_path / "done").touch()
    job.ends_with(0)
    assert len(job.events("start")) == 3 + kills, f"a survivor was replaced\n{job}"
    assert_undisturbed(job)
