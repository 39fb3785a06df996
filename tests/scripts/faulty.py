"""An ordinary script that does not use reconvene's API. Usage: faulty.py RANK=FAULT ...

At its third step, each of these ranks meets the function of that name.
"""

import atexit
import ctypes
import datetime
import os
import re
import signal
import sys
import threading
import time

import kit
import torch
import torch.distributed as dist


def raises():
    raise ValueError("bad batch")


def raises_and_skips_finalization():
    """A cold worker that Python finalizes right after a collective can be aborted by Gloo's threads."""
    atexit.register(os._exit, 1)
    raises()


def raises_once_gloo_is_idle():
    """A cold worker that ends right after a collective may abort instead."""
    from reconvene.worker.gloo_threads import wait_until_idle

    wait_until_idle()
    raises()


def raises_and_exits_slowly():
    dist.destroy_process_group()
    atexit.register(time.sleep, 999)
    raises()


def raises_with_a_thread_left():
    threading.Thread(target=time.sleep, args=[999]).start()
    raises()


def raises_and_cleans_up_slowly():
    try:
        raises()
    finally:
        dist.destroy_process_group()
        time.sleep(999)


def raises_into_a_barrier():
    try:
        raises()
    finally:
        dist.barrier()


def has_a_bad_sample():
    list(torch.utils.data.DataLoader([{}], num_workers=1, collate_fn=lambda batch: batch[0]["image"]))


def raises_about_a_server():
    raise ConnectionResetError(104, "Connection reset by peer")


def lacks_a_module():
    import not_installed  # noqa: F401


def exits():
    print("giving up", file=sys.stderr)
    sys.exit(7)


def exits_early():
    sys.exit(0)


def is_killed():
    os.kill(os.getpid(), signal.SIGKILL)


def is_terminated():
    os.kill(os.getpid(), signal.SIGTERM)


def crashes():
    ctypes.string_at(0)


def aborts():
    os.abort()


def aborts_at_exit():
    atexit.register(os.abort)


def eats_memory():
    with open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")
    return [b"x" * 2**24 for _ in range(256)]


def skips():
    return "skip"


def sleeps():
    time.sleep(999)


def holds_the_gil():
    re.match("(a+)+$", "a" * 99 + "b")


def freezes():
    os.kill(os.getpid(), signal.SIGSTOP)


def takes_another_collective():
    dist.recv(torch.zeros(1), 0)


def goes_on():
    kit.touch("going")
    while True:
        dist.all_reduce(torch.ones(1))


faults = dict(word.split("=") for word in sys.argv[1:])
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=600))
kit.meet("formed")
dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=float(os.environ.get("PATIENCE", 600))))
for step in range(5):
    print(f"step {step} of rank {kit.rank()}")
    if step == 2 and globals().get(faults.get(str(kit.rank())), lambda: None)() == "skip":
        continue
    dist.all_reduce(torch.ones(1))
kit.touch(f"finished.{kit.rank()}")
if "skips" in faults.values():
    kit.wait_for("finished.0")
dist.destroy_process_group()
