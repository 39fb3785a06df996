"""Workers that die, fail, dawdle or finish, on one node."""

import re
import signal
import sys

import psutil
import pytest

from tests.scripts import living
from tests.support import ROOT, SCRIPTS, until
from tests.support.jobs import RARE_GC, RECONVENE, TORCHRUN


@pytest.mark.parametrize(
    "launcher", [RECONVENE, (*RECONVENE, "--no-warm"), TORCHRUN], ids=["warm", "cold", "torchrun"]
)
@pytest.mark.slow
@pytest.mark.plain_python
def test_one_script_runs_under_every_launcher(launch, assert_undisturbed, launcher):
    env = {"STEPS": "45", "CHECKPOINTS": "saved", "EVERY": "20"}
    job = launch("--standalone", "--nproc-per-node=3", SCRIPTS / "regression.py", launcher=launcher, env=env)
    assert len(job.ends_with(0).events("end")) == 3
    assert_undisturbed(job)


@pytest.mark.slow
@pytest.mark.plain_python
def test_the_demo_kills_a_worker_and_ends_as_without_the_kill(launch):
    words = [ROOT / "examples" / "elastic_lm.py", "--steps=24", "--kill-at=12"]
    job = launch("--nproc-per-node=3", "--max-restarts=1", *words).ends_with(0)
    assert "was killed by SIGKILL; recovery 1 of 1" in job.err and "warm start stops" not in job.err
    first, later = re.findall(r"rank 0 is pid (\d+)", job.out)
    assert first == later
    alone = launch(*words, launcher=[sys.executable], prefix=RARE_GC).ends_with(0)
    assert job.out.splitlines()[-1] == alone.out.splitlines()[-1]


def test_a_rank_blocked_on_a_living_peer_is_freed_and_its_own_sockets_are_not_touched(run):
    """Rank 1 never comes, and it is rank 2 that dies. Each time rank 0 is blocked in another call."""
    job = run(3, "--max-restarts=5", text="""
        import socket, threading
        server, pairs, stop = socket.create_server(("127.0.0.1", 0)), [], threading.Event()
        def connect_all_the_time():
            while not stop.wait(0.002) and len(pairs) < 300:
                ours = socket.create_connection(server.getsockname())
                ours.set_inheritable(True)
                pairs.append((ours, server.accept()[0]))
        (thread := threading.Thread(target=connect_all_the_time)).start()
        rc.init()

        @rc.elastic
        def train(state):
            own = dist.new_group([0, 1])
            stop.set()
            calls = [
                dist.barrier,
                lambda: dist.recv(torch.zeros(1), 1),
                lambda: dist.all_reduce(torch.zeros(1), group=own),
                lambda: dist.new_group([0, 1]),
                lambda: torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1)),
            ]
            if (case := kit.restarts()) < len(calls):
                if rc.slot() == 0:
                    try:
                        touch_once_blocked(f"blocked {case}")
                        calls[case]()
                    finally:
                        kit.touch(f"freed {case}")
                elif rc.slot() == 1:
                    kit.wait_for(f"freed {case}")
                else:
                    kit.wait_for(f"blocked {case}")
                    die()
            return total(1)

        result = train(rc.State())
        thread.join()
        for ours, theirs in pairs:
            ours.sendall(b"x")
            assert theirs.recv(1) == b"x"
        kit.record(event="end", result=result)
        """).ends_with(0)  # fmt: skip
    assert [record["result"] for record in job.events("end")] == [3] * 3
    assert job.err.count("was killed") == 5


@pytest.mark.slow
def test_a_rank_that_waits_in_init_keeps_its_process(run):
    job = run(2, "--max-restarts=1", text="""
        kit.record(event="start")
        if kit.rank() == 1 and once("died"):
            kit.wait_for("in_init")
            die()
        if kit.rank() == 0:
            touch_once_blocked("in_init")
        rc.init()
        kit.record(event="end", total=total(1), restarts=kit.restarts())
        """).ends_with(0)  # fmt: skip
    assert sorted(record["RANK"] for record in job.events("start")) == ["0", "1", "1"]
    assert [(record["total"], record["restarts"]) for record in job.events("end")] == [(2, 1)] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "error", ["ValueError('mine')", "ConnectionResetError('mine')", "RuntimeError('mine')"]
)
def test_a_users_own_error_is_real_even_while_a_peer_is_lost(run, error):
    job = run(2, "--max-restarts=5", "--fatal-exit-codes=1", text=f"""
        from reconvene.recovery import runtime
        rc.init()

        @rc.elastic
        def train(state):
            if rc.slot() == 1:
                die()
            try:
                dist.barrier()
            except RuntimeError:
                runtime.current().agent.wait_for_end()
                raise {error}

        train(rc.State())
        """)  # fmt: skip
    assert re.search(r"FAILED: rank 0 (.|\n)*Error: mine", job.ends_with(1).err)


@pytest.mark.slow
def test_recoveries_count_against_max_restarts_and_a_traceback_has_one_prefix(run):
    job = run(3, "--max-restarts=2", text="""
        rc.init()
        kit.record(event="start")

        @rc.elastic
        def train(state):
            total(1)
            if rc.slot() == (1, 2, 0)[kit.restarts()]:
                raise KeyError("bug")
            total(1)

        train(rc.State())
        """).ends_with(1)  # fmt: skip
    assert len(job.events("start")) == 5
    assert re.findall(r"recovery \d of 2", job.err) == ["recovery 1 of 2", "recovery 2 of 2"]
    assert re.search(r"FAILED: rank 0 .* after 2 restarts", job.err)
    assert "[rank0]: KeyError: 'bug'" in job.err and "]: [rank" not in job.err


@pytest.mark.slow
def test_an_error_on_every_rank_is_charged_once_and_all_start_again(run):
    job = run(3, "--max-restarts=1", text="""
        rc.init()

        @rc.elastic
        def train(state):
            kit.meet(f"attempt{kit.restarts()}")
            assert kit.restarts()
            kit.record(event="end", total=total(1))

        train(rc.State())
        """)  # fmt: skip
    assert [record["total"] for record in job.ends_with(0).events("end")] == [3] * 3


@pytest.mark.slow
def test_a_connection_that_breaks_with_no_death_is_recovered_from_and_charged(run):
    job = run(2, "--max-restarts=1", text="""
        import psutil, socket
        rc.init()
        kit.record(event="start")

        @rc.elastic
        def train(state):
            total(1)
            if rc.slot() == 0 and once("broken"):
                for each in psutil.Process().net_connections():
                    if each.raddr and each.raddr.port != int(os.environ["MASTER_PORT"]):
                        with socket.socket(fileno=os.dup(each.fd)) as copy:
                            copy.shutdown(socket.SHUT_RDWR)
            total(1)

        train(rc.State())
        """).ends_with(0)  # fmt: skip
    assert len(job.events("start")) == 2 and "lost its connection to a peer; recovery 1 of 1" in job.err


@pytest.mark.slow
def test_a_busy_worker_is_awaited_past_every_deadline_and_named(run, tmp_path):
    job = run(2, "--max-restarts=1", "--shutdown-timeout=1", "--rdzv-conf=join_timeout=15", text="""
        rc.init()
        kit.record(event="start")

        @rc.elastic
        def train(state):
            if rc.generation() == 1:
                if rc.slot() == 1:
                    die()
                time.sleep(17)
                kit.record(event="slept")
            state.commit()

        train(rc.State())
        """).ends_with(0)  # fmt: skip
    assert "waiting for rank 0, busy in its own code" in job.err
    assert (len(job.events("start")), len(job.events("slept"))) == (3, 1)


@pytest.mark.slow
def test_a_worker_stuck_in_a_teardown_is_replaced_at_no_cost(run):
    job = run(3, "--max-restarts=1", text="""
        rc.init()

        @rc.elastic
        def train(state):
            if rc.generation() == 1:
                total(1)
                if rc.slot() == 1:
                    dist.destroy_process_group = lambda: time.sleep(999)
                kit.meet("prepared")
                if rc.slot() == 2:
                    die()
            total(1)

        train(rc.State())
        """)  # fmt: skip
    assert "was killed for being stuck in a group that had ended" in job.ends_with(0).err


@pytest.mark.parametrize(
    "wait",
    [
        pytest.param("ddp(torch.ones(1)).sum().backward()", marks=pytest.mark.releases),
        "dist.barrier(pair, async_op=True).wait()",
        "dist.irecv(torch.ones(1), 0, pair).wait()",
        "dist.all_reduce(torch.ones(1), group=pair, async_op=True).get_future().wait()",
        "functional.all_reduce(torch.ones(1), 'sum', pair).wait()",
    ],
)
@pytest.mark.slow
def test_a_worker_whose_operation_outlasts_the_cut_is_replaced_wherever_it_waits(run, wait):
    job = run(3, "--max-restarts=1", text=f"""
        import torch.distributed._functional_collectives as functional
        from reconvene.recovery import gloo
        rc.init()
        model = torch.nn.Linear(1, 1)

        @rc.elastic
        def train(state):
            if rc.generation() == 1:
                pair = dist.new_group([0, 1])
                if rc.slot() < 2:
                    ddp = torch.nn.parallel.DistributedDataParallel(model, process_group=pair)
                if rc.slot() == 1:
                    gloo.GlooSockets.cut = lambda _: None  # As if Gloo had lost the operation.
                    kit.touch("waiting")
                    {wait}
                kit.wait_for("waiting")
                if rc.slot() == 2:
                    die()
            total(1)

        train(rc.State(model=model))
        """)  # fmt: skip
    assert re.findall(r"rank (.) .* killed for being stuck in a group", job.ends_with(0).err) == ["1"]


@pytest.mark.slow
def test_a_worker_that_sleeps_beside_a_failed_operation_or_computes_in_backward_is_awaited(run):
    job = run(3, "--max-restarts=1", text="""
        import threading
        rc.init()
        kit.record(event="start")

        def long_backward():
            '''Returns a loss whose one call of `backward` takes about 9 s of CPU, with no Python in it.'''
            weight, seconds = torch.eye(700, requires_grad=True), []
            for _ in range(3):
                product, began = weight @ weight, time.thread_time()
                product.backward(weight)
                seconds.append(time.thread_time() - began)
            return sum((weight @ weight).sum() for _ in range(int(9 / min(seconds))))

        @rc.elastic
        def train(state):
            if rc.generation() == 1:
                if rc.slot() == 0:
                    dist.all_reduce(torch.ones(1), async_op=True)
                    (helper := threading.Thread(target=(future := torch.futures.Future()).wait)).start()
                    kit.wait_for("computed")
                    future.set_result(None)
                    helper.join()
                elif rc.slot() == 1:
                    loss = long_backward()
                    kit.touch("computing")
                    loss.backward()
                    kit.touch("computed")
                else:
                    kit.wait_for("computing")
                    die()
            state.commit()

        train(rc.State())
        """)  # fmt: skip
    assert "stuck" not in job.ends_with(0).err and len(job.events("start")) == 4


@pytest.mark.slow
def test_where_gloos_sockets_are_not_found_that_is_said_and_a_failure_restarts_all(run):
    job = run(3, "--max-restarts=1", text="""
        from reconvene.recovery import gloo
        gloo.watch_backends = lambda _: None  # torchcomms, too, builds its backends out of our sight.
        rc.init()
        kit.record(event="start")

        @rc.elastic
        def train(state):
            state.commit()
            total(1)
            if rc.slot() == 1 and once("died"):
                die()
            total(1)

        train(rc.State())
        """).ends_with(0)  # fmt: skip
    before, restart, _ = job.err.partition("restart 1 of 1")
    assert restart and before.count("a failure will restart all workers: recovery needs Gloo's sockets") == 1
    assert len(job.events("start")) == 6


@pytest.mark.parametrize(
    "call",
    [
        "dist.barrier()",
        "dist.new_group([0])",
        "rc.ProcessSet([0, 1]).group",
        "torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))",
    ],
)
@pytest.mark.slow
def test_a_collective_before_the_function_gets_a_clear_error_in_a_replacement(run, call):
    job = run(2, "--max-restarts=1", text=f"""
        rc.init()
        {call}

        @rc.elastic
        def train(state):
            total(1)
            if rc.slot() == 1:
                die()
            total(1)

        train(rc.State())
        """)  # fmt: skip
    assert re.search(r"FAILED: rank 1 (.|\n)*before the @rc.elastic function", job.ends_with(1).err)


@pytest.mark.slow
def test_a_death_during_set_up_starts_all_again_so_its_collectives_work(run):
    job = run(3, "--max-restarts=1", text="""
        rc.init()
        if rc.slot() == 1 and once("died"):
            kit.wait_for("in barrier 0", "in barrier 2")
            die()
        touch_once_blocked(f"in barrier {rc.slot()}")
        dist.barrier()
        kit.record(event="end", total=rc.elastic(lambda state: total(1))(rc.State()))
        """)  # fmt: skip
    assert [record["total"] for record in job.ends_with(0).events("end")] == [3] * 3


@pytest.mark.slow
def test_with_min_workers_the_rest_go_on_while_a_replacement_sets_up(run, tmp_path):
    job = run(3, "--max-restarts=1", "--min-workers=2", text="""
        rc.init()
        if rc.generation() > 1 or kit.restarts():
            kit.wait_for("set up")

        @rc.elastic
        def train(state):
            local = os.environ["LOCAL_RANK"]
            kit.record(event="enter", slot=rc.slot(), size=total(1), local=local, at=state.steps)
            while rc.generation() < 3:
                if rc.slot() == 1 and once("died"):
                    die()
                total(1)
                state.steps += 1
                state.commit()
                if state.steps == 30:
                    kit.touch("set up")

        train(rc.State(steps=0))
        """).ends_with(0)  # fmt: skip
    entries = [(each["size"], each["slot"], each["RANK"], each["local"]) for each in job.events("enter")]
    assert sorted(entry for entry in entries if entry[0] == 2) == [(2, 0, "0", "0"), (2, 2, "1", "2")]
    assert len({each["at"] for each in job.events("enter")[-3:]}) == 1 and job.events("enter")[-1]["at"] >= 30


@pytest.mark.slow
def test_a_job_can_finish_without_a_replacement_that_is_still_setting_up(run):
    job = run(2, "--max-restarts=1", "--min-workers=1", text="""
        rc.init()
        if kit.restarts():
            signal.pause()

        @rc.elastic
        def train(state):
            total(1)
            if rc.slot() == 1:
                die()
            return total(1)

        kit.record(event="end", total=train(rc.State()))
        """)  # fmt: skip
    assert [record["total"] for record in job.ends_with(0).events("end")] == [1]


@pytest.mark.slow
def test_loader_workers_that_outlive_their_rank_do_not_hide_its_death(run):
    job = run(2, "--max-restarts=1", text="""
        rc.init()

        class Slow(torch.utils.data.Dataset):
            def __len__(self):
                return 8
            def __getitem__(self, index):
                if index >= 2 and rc.generation() == 1 and rc.slot() == 1:
                    signal.signal(signal.SIGTERM, signal.SIG_IGN)
                    kit.touch("stuck")
                    time.sleep(999)
                return index

        @rc.elastic
        def train(state):
            for batch in state.loader:
                if rc.slot() == 1 and once("died"):
                    kit.wait_for("stuck")
                    die()
                state.seen += total(int(batch.sum()))
                state.commit()

        train(state := rc.State(loader=rc.ElasticLoader(Slow(), 2, shuffle=False, num_workers=2), seen=0))
        kit.record(event="end", seen=state.seen)
        """, env={"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "8"})  # fmt: skip
    assert [record["seen"] for record in job.ends_with(0).events("end")] == [28, 28]


@pytest.mark.parametrize("helper", ["reconvene-store", "fork_server"])
@pytest.mark.slow
def test_the_loss_of_one_of_our_own_processes_is_survived(launch, tmp_path, assert_undisturbed, helper):
    env = {"PAUSE": "0.01", "CHECKPOINTS": "saved", "EVERY": "5"}
    job = launch("--nproc-per-node=2", "--max-restarts=1", SCRIPTS / "regression.py", env=env)
    until(lambda: list(tmp_path.glob("saved/commit-*")), "a checkpoint")
    (store,) = living.named(job.processes(), "reconvene-store")
    psutil.Process(store.ppid() if helper == "fork_server" else store.pid).send_signal(signal.SIGKILL)
    job.wait_for('"enter", "generation": 2', times=2)
    (tmp_path / "done").touch()
    assert len(job.ends_with(0).events("start")) == (4 if helper == "fork_server" else 2)
    assert job.events("enter")[-1]["steps"] >= 5
    assert_undisturbed(job)


@pytest.mark.slow
def test_later_calls_recover_if_a_new_worker_can_join_them_and_restart_otherwise(run):
    job = run(2, "--max-restarts=2", text="""
        rc.init()
        kit.record(event="start")

        def step(name):
            total(1)
            if rc.slot() == 1 and once(name):
                die()
            total(1)

        @rc.elastic
        def epoch(state):
            if state.epoch == 2:
                step("in a later epoch")
            state.epoch += 1

        state = rc.State(epoch=0)
        while state.epoch < 4:
            epoch(state)
        rc.elastic(lambda state: step("in another function"))(state)
        kit.record(event="end", epoch=state.epoch)
        """).ends_with(0)  # fmt: skip
    assert sorted(record["RANK"] for record in job.events("start")) == list("00111")
    assert "recovery 1 of 2" in job.err and "restart 2 of 2" in job.err


@pytest.mark.slow
def test_a_worker_that_is_slow_to_exit_is_still_the_cause(run):
    job = run(2, text="""
        import atexit
        atexit.register(lambda: rc.slot() and time.sleep(5))
        rc.init()

        @rc.elastic
        def train(state):
            total(1)
            sys.exit(7) if rc.slot() else total(1)

        train(rc.State())
        """)  # fmt: skip
    assert "FAILED: rank 1" in job.ends_with(7).err


@pytest.mark.slow
def test_a_frozen_worker_is_found_behind_a_shell_wrapper(launch, script):
    text = """
        rc.init()

        @rc.elastic
        def train(state):
            total(1)
            if rc.slot() and once("frozen"):
                os.kill(os.getpid(), signal.SIGSTOP)
            total(1)

        train(rc.State())
    """
    wrapper = ["--no-python", "sh", "-c", '"$@"; exit $?', "-", sys.executable, script(text)]
    assert "frozen for 3 s" in launch("--nproc-per-node=2", "--max-restarts=1", *wrapper).ends_with(0).err


FREEZES_BEFORE_INIT = """
    if os.environ.get("FREEZES", os.environ["RANK"]) == "1" and once("frozen"):
        os.kill(os.getpid(), signal.SIGSTOP)
    rc.init()

    @rc.elastic
    def train(state):
        kit.record(event="enter", size=dist.get_world_size())
        while total(1) < 2:
            state.commit()

    train(rc.State())
"""


@pytest.mark.slow
def test_a_worker_that_is_frozen_before_its_init_is_replaced(run):
    assert "frozen for 3 s" in run(2, "--max-restarts=1", text=FREEZES_BEFORE_INIT).ends_with(0).err


@pytest.mark.slow
def test_a_joining_nodes_only_worker_is_replaced_if_it_is_frozen_before_its_init(fleet, script):
    fleet.configure("1:2", "--max-restarts=1", "--rdzv-conf=last_call_timeout=0")
    command = [script(FREEZES_BEFORE_INIT)]
    fleet.start("A", command=command).wait_for('"enter"')
    joiner = fleet.start("B", command=command, env={"FREEZES": "1"})
    fleet.ends_with(0)
    assert "frozen for 3 s" in joiner.err and [each["size"] for each in joiner.events("enter")] == [2]


@pytest.mark.slow
def test_replacements_that_were_forked_ahead_have_their_own_randomness_and_name(run):
    job = run(2, "--max-restarts=3", text="""
        import living, psutil, random
        rc.init()
        throws = [random.random(), torch.rand(1).item()]
        kit.record(event="start", throws=throws, name=psutil.Process().name())

        @rc.elastic
        def train(state):
            total(1)
            if rc.slot() and rc.generation() < 3:
                while not living.named(psutil.Process().parent().children(), "reconvene-ahead"):
                    time.sleep(0.02)
                die()
            total(1)

        train(rc.State())
        """).ends_with(0)  # fmt: skip
    starts = job.events("start")
    assert len({throw for record in starts for throw in record["throws"]}) == 8
    assert len({record["name"] for record in starts}) == 1
