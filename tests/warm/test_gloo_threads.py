import re

import pytest

pytestmark = pytest.mark.slow

SCRIPT = """
    import threading, time
    import torch
    import torch.distributed as dist
    import kit

    def leave_gloos_thread_busy(group=None):
        def keep_busy(_):
            has_begun.set()
            end = time.thread_time() + 0.05
            while time.thread_time() < end:
                pass
            print("Gloo's thread is done")

        if kit.rank():
            kit.wait_for("asked")
            dist.all_reduce(torch.ones(1), group=group)
        else:
            has_begun = threading.Event()
            work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
            work.get_future().add_done_callback(keep_busy)
            kit.touch("asked")
            has_begun.wait()

    dist.init_process_group("gloo")
"""


def test_a_worker_does_not_end_under_a_gloo_thread_that_still_needs_python(launch, write):
    script = write("w.py", SCRIPT + "    leave_gloos_thread_busy()")
    assert "Gloo's thread is done" in launch("--nproc-per-node=2", script).ends_with(0).out


@pytest.mark.parametrize(
    ("group", "meanwhile"),
    [
        ("None", "pass"),
        ("dist.new_group()", "pass"),
        ("None", "logger = model.logger"),
        ("dist.new_group()", "model._update_process_group(group := dist.new_group())"),
    ],
)
def test_a_model_that_outlives_its_group_frees_it_without_a_deadlock(launch, write, group, meanwhile):
    ending = f"""
    def main():
        group = {group}
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)
        {meanwhile}
        leave_gloos_thread_busy(group)
        dist.destroy_process_group(group)
        del group, model

    main()
    print("main has returned")
    """
    job = launch("--nproc-per-node=2", "--tee=1", write("w.py", SCRIPT + ending)).ends_with(0)
    of_rank_0 = re.findall(r"0\]:(.*)", job.out)
    assert of_rank_0 == ["Gloo's thread is done", "main has returned"], str(job)
