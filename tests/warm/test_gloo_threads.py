import pytest


@pytest.mark.slow
def test_a_worker_does_not_end_under_a_gloo_thread_that_still_needs_python(launch, write):
    script = """
        import threading, time
        import torch
        import torch.distributed as dist
        import kit

        def keep_gloos_thread_busy(_):
            has_begun.set()
            end = time.thread_time() + 0.05
            while time.thread_time() < end:
                pass
            print("Gloo's thread is done")

        dist.init_process_group("gloo")
        if kit.rank():
            kit.wait_for("asked")
            dist.all_reduce(torch.ones(1))
        else:
            has_begun = threading.Event()
            work = dist.all_reduce(torch.ones(1), async_op=True)
            work.get_future().add_done_callback(keep_gloos_thread_busy)
            kit.touch("asked")
            has_begun.wait()
    """
    assert "Gloo's thread is done" in launch("--nproc-per-node=2", write("w.py", script)).ends_with(0).out
