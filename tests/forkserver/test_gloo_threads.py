import re
import sys

import pytest

from tests.support.jobs import RECONVENE, TORCHRUN

pytestmark = pytest.mark.slow

START = """
    import os, threading, time
    import torch
    import torch.distributed as dist
    import kit

    def compute():
        end = time.thread_time() + 0.05
        while time.thread_time() < end:
            pass

    def leave_gloos_thread_in(task, group=None):
        def callback(_):
            has_begun.set()
            task()
            print("Gloo's thread is done")

        if kit.rank():
            kit.wait_for("asked")
            dist.all_reduce(torch.ones(1), group=group)
        else:
            has_begun = threading.Event()
            work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
            work.get_future().add_done_callback(callback)
            kit.touch("asked")
            has_begun.wait()

    dist.init_process_group("gloo")
"""


@pytest.fixture
def said_by_rank_0(launch, write):
    def run(ending, *flags, first=""):
        script = write("w.py", first + START + ending)
        job = launch("--nproc-per-node=2", "--tee=1", *flags, script).ends_with(0)
        return re.findall(r"0\]:(?!\[Gloo\])(.*)", job.out)  # torch 2.8 to 2.10 print each connection.

    return run


def test_a_worker_does_not_end_under_a_gloo_thread_that_still_needs_python(said_by_rank_0):
    assert said_by_rank_0("    leave_gloos_thread_in(compute)") == ["Gloo's thread is done"]


@pytest.mark.parametrize(
    ("flags", "first"),
    [
        (["--no-warm"], ""),
        ([], "    print(end='')"),
        (["--no-python", "sh", "-c", f'{sys.executable} -u "$0"; exit $?'], ""),
    ],
    ids=["cold", "torch is not preloaded", "under a wrapper"],
)
def test_the_guards_protect_a_worker_that_imports_torch_itself(said_by_rank_0, flags, first):
    ending = """
    def main():
        group, is_destroyed = dist.new_group(), threading.Event()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)
        leave_gloos_thread_in(lambda: is_destroyed.wait() and compute(), group)
        dist.destroy_process_group(group)
        is_destroyed.set()
        del group, model

    main()
    print("main has returned")
    dist.barrier()
    kit.rank() or os.remove("asked")
    dist.barrier()
    leave_gloos_thread_in(compute)
    """
    done = "Gloo's thread is done"
    assert said_by_rank_0(ending, *flags, first=first) == [done, "main has returned", done]


@pytest.mark.parametrize(("ending", "status"), [("pass", 0), ("raise ValueError", 1)])
@pytest.mark.parametrize(
    "launcher", [[sys.executable], [*RECONVENE, "--no-warm"], TORCHRUN], ids=["none", "cold", "torchrun"]
)
def test_rc_init_waits_for_that_thread_without_a_warm_start(launch, write, launcher, ending, status):
    script = f"""
    import atexit, threading, time
    import torch
    import torch.distributed as dist
    import reconvene as rc

    def compute(_):
        if threading.current_thread() is not threading.main_thread():
            has_begun.set()
            while not is_at_exit.is_set():
                pass
            end = time.thread_time() + 0.05
            while time.thread_time() < end:
                pass
            is_done.set()

    has_begun, is_at_exit, is_done = threading.Event(), threading.Event(), threading.Event()
    atexit.register(lambda: print("done:", is_done.is_set()))
    rc.init()
    atexit.register(is_at_exit.set)
    group = dist.group.WORLD  # As a model would, it keeps the group and its threads alive.
    while not has_begun.wait(0.01):
        dist.all_reduce(torch.ones(10**6), async_op=True).get_future().add_done_callback(compute)
    {ending}
    """
    assert "done: True" in launch(write("w.py", script), launcher=launcher).ends_with(status).out


@pytest.mark.releases
def test_a_callback_does_not_become_the_last_holder_of_its_group(said_by_rank_0):
    ending = """
    leave_gloos_thread_in(lambda held=dist.group.WORLD: compute())
    dist.destroy_process_group()
    print("destroyed")
    """
    assert said_by_rank_0(ending) == ["Gloo's thread is done", "destroyed"]


@pytest.mark.parametrize(
    ("group", "meanwhile"),
    [
        ("None", "pass"),
        ("dist.new_group()", "pass"),
        ("None", "logger = model.logger"),
        ("dist.new_group()", "model._update_process_group(group := dist.new_group())"),
    ],
)
def test_a_model_that_outlives_its_group_frees_it_without_a_deadlock(said_by_rank_0, group, meanwhile):
    ending = f"""
    def main():
        group, is_destroyed = {group}, threading.Event()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)
        {meanwhile}
        leave_gloos_thread_in(lambda: is_destroyed.wait() and compute(), group)
        dist.destroy_process_group(group)
        is_destroyed.set()
        del group, model

    main()
    print("main has returned")
    """
    assert said_by_rank_0(ending) == ["Gloo's thread is done", "main has returned"]
