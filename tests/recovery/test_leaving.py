"""Ranks that leave the elastic function before others, and waits for a rank that is busy."""

import re
import signal
import sys

import pytest

from reconvene.agent.stall_watch import RECOVERY_GRACE
from reconvene.membership.policy.failures import SETTLE
from tests.support import SCRIPTS
from tests.support.checkpoints import commits
from tests.support.jobs import COMMAND

pytestmark = pytest.mark.slow

MISTAKEN = SCRIPTS / "mistaken.py"
LEFT = ", and so left the elastic function while other ranks"
WAITED = f"{LEFT} waited for it in a collective"


@pytest.mark.parametrize(
    ("mistake", "how", "line"),
    [
        pytest.param("return", f"returned at mistaken.py:25{WAITED}", "return", marks=pytest.mark.releases),
        ("exit", f"called sys.exit(0) at mistaken.py:27{WAITED}", "sys.exit(0)"),
        ("catch", f"raised LookupError: no more data at mistaken.py:29{WAITED}", "raise LookupError"),
        ("return from commits", f"returned at mistaken.py:25{LEFT} went on committing", "return"),
    ],
    ids=["return", "exit", "catch", "commits"],
)
def test_a_rank_that_leaves_while_it_is_needed_fails_the_job_with_its_line(launch, mistake, how, line):
    restarts = 0 if mistake == "catch" else 3
    job = launch("--nproc-per-node=2", f"--max-restarts={restarts}", MISTAKEN, mistake).ends_with(1)
    assert re.search(
        rf"FAILED: rank 1 \(.*\) {re.escape(how)}.*\n  \| .* in train: {re.escape(line)}", job.err
    )
    assert "recovery 1" not in job.err and "doctor" not in job.err


@pytest.mark.parametrize("nccl", ["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def test_a_rank_that_returns_is_named_although_a_collective_on_nccl_does_not_block(run, nccl):
    job = run(2, env={"NCCL": nccl}, text="""
        import gpu
        gpu.init()

        @rc.elastic
        def train(state):
            for step in range(5):
                if step == 3 and dist.get_rank() == 1:
                    return
                dist.all_reduce(state.sum)
                state.commit()

        train(rc.State(sum=torch.zeros(10, device=gpu.DEVICE)))
        """).ends_with(1)  # fmt: skip
    assert re.search(rf"FAILED: rank 1 .* returned at train.py:\d+{WAITED}", job.err)


def test_horovod_names_a_rank_that_returns_but_not_one_that_has_joined(launch, write):
    script = """
        import time, torch, horovod.torch as hvd
        hvd.init()

        @hvd.elastic.run
        def train(state, joins):
            for _ in range(3 if hvd.rank() else 30):
                hvd.allreduce(torch.ones(1)), state.commit(), time.sleep(0.1)
            if joins:
                hvd.join(), state.commit()
                time.sleep(0 if hvd.rank() else 3.5)

        train(state := hvd.elastic.TorchState(), True)
        print("joined", flush=True)
        train(state, False)
    """
    job = launch("horovodrun", "-np", 2, sys.executable, write("w.py", script), launcher=COMMAND)
    assert job.wait() and job.out.count("joined") == 2
    assert re.search(rf"rank 1 .* returned at w.py:\d+{WAITED}", job.err), job


def test_every_node_names_a_rank_that_has_left_on_another(fleet):
    fleet.configure("2")
    for name in "AB":
        fleet.start(name, command=[MISTAKEN, "return"])
    fleet.ends_with(1)
    for job in fleet.agents.values():
        assert re.search(r"FAILED: rank 1 \(local rank 0 on B.* returned at mistaken.py:25", job.err)


def test_a_rank_that_will_never_return_is_named_once_the_others_have(run):
    job = run(2, "--max-restarts=1", text="""
        rc.init()

        @rc.elastic
        def train(state):
            total(1), state.commit()
            if dist.get_rank() == 1:
                1 / 0 if rc.generation() == 1 else sys.exit(0)

        try:
            train(rc.State())
        except ZeroDivisionError:
            dist.barrier()
        """).ends_with(1)  # fmt: skip
    waited = f"{LEFT} waited for it to return too"
    assert re.search(rf"rank 1 .* raised ZeroDivisionError.*{waited}; re\w+ 1", job.err)
    assert re.search(rf"FAILED: rank 1 .* called sys.exit\(0\) at train.py:\d+{waited}", job.err)


def test_ranks_may_end_at_different_moments(run):
    job = run(3, text="""
        rc.init()

        @rc.elastic
        def train(state):
            pair = dist.new_group([0, 1])
            total(1), state.commit()
            if state.tries == 0:  # All raise, one of them late, and all come back.
                state.tries = 1
                time.sleep(3.5 if dist.get_rank() == 0 else 0)
                raise LookupError
            if dist.get_rank() < 2:  # Two evaluate together, and one saves while the other waits for it.
                for _ in range(35):
                    total(1, pair), time.sleep(0.1)
                time.sleep(3.5 if dist.get_rank() == 0 else 0)
                total(1, pair), state.commit()
            if dist.get_rank() == 0:  # As in torch.distributed.checkpoint, for a thread that writes.
                import threading
                threading.Timer(4, (written := torch.futures.Future()).set_result, [0]).start()
                written.wait()

        state = rc.State(tries=0)
        try:
            train(state)
        except LookupError:
            train(state)
        kit.record(event="end", total=total(1))
        """).ends_with(0)  # fmt: skip
    assert [record["total"] for record in job.events("end")] == [3, 3, 3]


def test_the_wait_at_a_return_ends_at_the_groups_timeout_and_the_busy_rank_is_replaced(run):
    job = run(2, "--max-restarts=1", text="""
        import datetime
        kit.meet("imported")
        rc.init(timeout=datetime.timedelta(seconds=6))

        @rc.elastic
        def train(state):
            total(1), state.commit()
            while dist.get_rank() == 1 and rc.generation() == 1:
                time.sleep(999)

        train(rc.State())
        """).ends_with(0)  # fmt: skip
    assert re.search(
        r"rank 1 .* did not come, and rank 0 .* gave up waiting; recovery 1.*\n(.*\n)*.*999", job.err
    )
    assert "waited 6 s for all ranks to finish the elastic function" in job.err
    assert "was killed for being still busy after a peer had given up waiting" in job.err


def test_a_rank_that_a_peer_has_missed_gets_its_whole_grace_before_it_is_killed(run):
    job = run(2, "--max-restarts=2", text="""
        import datetime
        rc.init()

        @rc.elastic
        def train(state):
            kit.record(event="enter", at=time.monotonic())
            total(1), state.commit()
            if rc.generation() <= 2 and dist.get_rank() == 1:
                time.sleep(999)
            elif rc.generation() <= 2:
                options = dist.AllreduceOptions()
                options.timeout = datetime.timedelta(seconds=1.5)  # The pause then begins between two looks.
                kit.record(event="wait", at=time.monotonic())
                dist.group.WORLD.allreduce([torch.zeros(1)], options).wait()

        train(rc.State())
        """).ends_with(0)  # fmt: skip
    entries = sorted(each["at"] for each in job.events("enter"))[2::2]
    pauses = [entry - wait["at"] for wait, entry in zip(job.events("wait"), entries, strict=True)]
    assert len(pauses) == 2 and min(pauses) > 1.5 + SETTLE + RECOVERY_GRACE, job
    assert job.err.count("was killed for being still busy after a peer had given up waiting") == 2, job


DEADLOCKED = """
    import datetime, threading
    kit.meet("imported")
    rc.init(timeout=datetime.timedelta(seconds={timeout}))
    state = rc.State(steps=0)
    state.checkpoint_to("saved")

    @rc.elastic
    def train(state):
        while state.steps < 5:
            if state.steps == 3 and rc.generation() == 1 and rc.slot():
                kit.meet("committed")
                if rc.slot() == 2:
                    die()
                while True:
                    rc.heartbeat(), time.sleep(0.1)
            if state.steps == 3:
                kit.touch("committed.0")
            state.steps += total(1) // 3
            state.commit()

    train(state)
"""


def test_a_recovery_replaces_a_busy_rank_at_the_groups_timeout(run):
    job = run(3, "--max-restarts=1", text=DEADLOCKED.format(timeout=14)).ends_with(0)
    assert re.search(r"rank 1 .* was killed for being busy .* 14 s, in the same incident", job.err)


def test_a_recovery_shows_a_deadlocked_ranks_stack_and_sigterm_has_the_last_commit_saved(run, saved):
    # Neither a third of this timeout nor all of it may be waited for.
    job = run(3, "--max-restarts=1", "--shutdown-timeout=900", text=DEADLOCKED.format(timeout=900))
    job.wait_for(r"waiting for rank 1, busy in its own code.*\n  rank 1 .*\n(.*\n)*.*time.sleep\(0.1\)")
    job.signal(signal.SIGTERM)
    job.ends_with(143)
    assert commits(saved) == [3]


def test_the_wait_at_a_stop_ends_at_the_groups_timeout_and_the_last_commit_is_saved(run, saved):
    job = run(2, "--shutdown-timeout=900", text="""
        import datetime
        kit.meet("imported")
        rc.init(timeout=datetime.timedelta(seconds=6))
        state = rc.State()
        state.checkpoint_to("saved")

        @rc.elastic
        def train(state):
            state.commit(), kit.record()
            while dist.get_rank() == 0:
                state.commit(), time.sleep(0.05)
            time.sleep(999)

        train(state)
        """)  # fmt: skip
    job.wait_for("RANK", 2)
    job.signal(signal.SIGTERM)
    assert re.search(r"FAILED: rank 1 .* did not come", job.ends_with(1).err)
    assert "waited 6 s for all ranks to stop at a commit" in job.err and len(commits(saved)) == 1


def test_a_new_worker_that_hangs_before_the_elastic_function_is_replaced_at_the_groups_timeout(run):
    job = run(2, "--max-restarts=2", text="""
        import datetime
        kit.meet("imported")
        rc.init(timeout=datetime.timedelta(seconds=6))
        if os.path.exists("died") and not os.path.exists("hung"):
            kit.touch("hung"), time.sleep(999)

        @rc.elastic
        def train(state):
            total(1), state.commit()
            if rc.slot() == 1 and not os.path.exists("died"):
                kit.touch("died"), die()
            kit.record(total=total(1))

        train(rc.State())
        """).ends_with(0)  # fmt: skip
    assert "was killed for being busy for longer than the group's timeout of 6 s; recovery 2" in job.err
    assert [record["total"] for record in job.records()] == [2, 2]


def test_a_process_sets_collective_ends_at_the_groups_timeout(run):
    job = run(2, text="""
        import datetime
        kit.meet("imported")
        rc.init(timeout=datetime.timedelta(seconds=6))
        both = rc.ProcessSet([0, 1])

        @rc.elastic
        def train(state):
            total(1, both.group) if dist.get_rank() == 0 else time.sleep(999)

        train(rc.State())
        """).ends_with(1)  # fmt: skip
    assert re.search(r"FAILED: rank 1 .* did not come", job.err)
