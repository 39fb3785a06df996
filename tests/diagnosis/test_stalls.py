"""What a job says with no flag when it stands still."""

import json
import re
import signal
import sys
import urllib.request

import pytest

from tests.support import SCRIPTS, need, until
from tests.support.goodput import status
from tests.support.jobs import COMMAND

MISTAKEN = SCRIPTS / "mistaken.py"
SHORT = {"PYTHONPATH": f"{SCRIPTS}/short_stalls:{SCRIPTS}", "STALL_AFTER": "3"}
STALLED = r"the job has stalled, with no progress for \d+ s: "
GOES_ON = "the job makes progress again"


def last_stall(job):
    """A start that stands still on a busy machine may have been one too."""
    return job.err[job.err.rindex("the job has stalled") :]


@pytest.mark.slow
def test_a_rank_that_loops_is_named_on_every_node_until_the_job_goes_on(fleet, launch, tmp_path):
    fleet.configure("2")
    for name in "AB":
        fleet.start(name, command=[MISTAKEN, "loop"], env=SHORT)
    for job in fleet.agents.values():
        job.wait_for(STALLED + r"rank 1 \(local rank 0 on B.*\n.*odd one out.*\n(    .*\n)*    mistaken.py:3")
        assert re.search(r"rank 0 on A: waiting in a collective\n(.*\n)*.*backward", last_stall(job))
    seen = status(launch, on=fleet.hosts["B"])
    assert seen["state"] == "stalled" and re.match(STALLED + "rank 1 ", seen["reason"])
    assert seen["seconds_lost"] >= 3
    shown = launch("status", launcher=COMMAND, on=fleet.hosts["A"]).ends_with(0).out
    assert "mistaken.py  stalled" in shown and re.search(f"why +{STALLED}rank 1 ", shown)
    fleet.tell("go on")
    for job in fleet.agents.values():
        until(lambda job=job: GOES_ON in last_stall(job), job.__str__)
        assert job.err.count("in train: while") + job.err.count("in train: pass") == 1
    assert status(launch, on=fleet.hosts["B"])["state"] == "running"
    fleet.finish()
    for log in tmp_path.glob(".state/reconvene/*.jsonl"):
        lines = map(json.loads, log.read_text().splitlines())
        *_, stall, progress = (each for each in lines if each["event"] in ("stall", "progress"))
        assert "rank 1 " in stall["text"] and "mistaken.py:3" in stall["stacks"]
        assert progress["event"] == "progress"


@pytest.mark.slow
def test_a_minute_without_progress_is_a_stall_and_ends_nothing(launch, write, port):
    script = """
        import kit, reconvene as rc
        rc.heartbeat(), rc.heartbeat()
        kit.wait_for("go on")
    """
    job = launch(f"--dashboard-address={port}", write("w.py", script))
    job.wait_for(r"no progress for 60 s: rank 0 .* is stuck\n.*\n    w.py:4 in <module>: kit.wait_for")
    metrics = urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()
    assert re.search(r"^reconvene_stalled\S* 1.0$", metrics, re.MULTILINE)
    assert float(re.search(r"^reconvene_lost_seconds_total\S* (.*)", metrics, re.MULTILINE)[1]) >= 59
    write("go on", "")
    job.ends_with(0)


@pytest.mark.parametrize("moment", ["training", "forming"])
@pytest.mark.slow
def test_the_broken_link_between_two_members_is_named(fleet, write, moment):
    need("nft")
    script = """
        import sys, time, kit, torch, torch.distributed as dist
        kit.touch(f"started.{kit.rank()}")
        kit.wait_for(*["cut"] * (sys.argv[1] == "forming"))
        dist.init_process_group("gloo")
        while not time.sleep(0.05):
            dist.all_reduce(torch.ones(1))
            kit.touch("training")
    """
    fleet.configure("3")
    for name in "ABC":
        fleet.start(name, command=[write("w.py", script), moment], env=SHORT)
    awaited = ["training"] if moment == "training" else [f"started.{rank}" for rank in range(3)]
    until(lambda: all(map(fleet.has, awaited)), fleet.__repr__)
    if moment == "forming":  # Waiting for the cut must not be the stall that is found.
        fleet.agents["A"].wait_for(STALLED)
    b, c = fleet.hosts["B"], fleet.hosts["C"]
    rules = f"type filter hook input priority 0; ip saddr {c.address} drop;"
    b.run(f"echo 'table ip cut {{ chain c {{ {rules} }}; }}' | nft -f -")
    fleet.tell("cut")
    for job in fleet.agents.values():
        job.wait_for(STALLED + f".*B cannot reach C at {c.address}: no answer")
        assert "A cannot reach" not in job.err


HANGS_NOISILY = """
    import ctypes, hashlib, os, sys, threading, time, kit, torch, torch.distributed as dist

    def track():
        while not time.sleep(0.05):
            print(hashlib.sha256(bytes(10**5)).hexdigest(), file=open(f"log.{kit.rank()}", "a"))

    class Endless(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield from track()

    def like_cuda():
        ctypes.CDLL(None).prctl(15, b"cuda-EvtHandlr")
        time.sleep(999)

    dist.init_process_group("gloo")
    threading.Thread(target=track, daemon=True).start()
    if kit.rank() == 1:
        next(iter(torch.utils.data.DataLoader(Endless(), num_workers=1)))
    if kit.rank() == 2:
        os.nice(19)
        while kit:
            pass
    if kit.rank() == 3:
        os.nice(19)
        threading.Thread(target=like_cuda, daemon=True).start()
        ctypes.CDLL(None).pthread_spin_lock(ctypes.byref(ctypes.c_int(0)))
    dist.barrier()
"""


@pytest.mark.slow
def test_an_unmodified_script_is_seen_to_hang_although_its_threads_and_children_log_and_spin(launch, write):
    job = launch("--nproc-per-node=4", write("w.py", HANGS_NOISILY), env=SHORT)
    job.wait_for(STALLED + r"(.*\n)+.*DataLoader\(Endless.*\n.*\n.*worker is here:\n.*yield from track")
    assert all(line in last_stall(job) for line in ("pthread_spin_lock", "dist.barrier()", "rank 2 on"))


HANGS_IN_ITS_DATASET = """
    import queue, kit, torch, torch.distributed as dist

    class Stuck(torch.utils.data.Dataset):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return queue.Queue().get() if index == 2 else index

    if __name__ == "__main__":
        dist.init_process_group("gloo")
        workers, context = [(0, None), (3, "fork"), (3, "forkserver")][kit.rank()]
        list(torch.utils.data.DataLoader(Stuck(), num_workers=workers, multiprocessing_context=context))
"""


@pytest.mark.slow
def test_the_stack_of_the_one_dataloader_worker_that_hangs_is_shown(launch, write):
    job = launch("--nproc-per-node=3", write("w.py", HANGS_IN_ITS_DATASET), env=SHORT)
    stuck = r" +w.py:\d+ in Stuck.__getitem__: return queue.*\n +threading.py.*$"
    in_worker = rf"^ranks 1-2.*\n(  .*\n)+  its DataLoader worker is here:\n{stuck}"
    in_rank = rf"^rank 0.*\n.*DataLoader\(.*\n{stuck}"
    shown = []

    def all_are_in_place():
        shown.append(launch("status", "--stacks", job.pid, launcher=COMMAND).ends_with(0).out)
        return all(re.search(each, shown[-1], re.MULTILINE) for each in (in_worker, in_rank))

    job.wait_for(STALLED)
    until(all_are_in_place, lambda: f"the stacks\n{shown[-1]}")
    assert shown[-1].count("DataLoader worker") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "wait",
    ["subprocess.run(['sleep', '999'])", "while open(__file__).read(): sleep(1)", "queue.Queue().get()"],
)
def test_a_wait_for_a_child_a_flag_or_an_item_that_never_comes_is_a_stall(launch, write, wait):
    script = f"""
        import queue, subprocess, threading
        from time import sleep

        def track():
            while not sleep(0.2):
                print("alive", flush=True)

        threading.Thread(target=track, daemon=True).start()
        {wait}
    """
    launch(write("w.py", script), env=SHORT).wait_for(STALLED + r"(.*\n)+.*" + re.escape(wait))


WORKS_QUIETLY = """
    import subprocess, sys, time, kit, torch, torch.distributed as dist
    import reconvene as rc

    dist.init_process_group("gloo")
    print("formed", file=sys.stderr)
    for _ in range(25):  # Nothing but its collectives shows these steps.
        dist.all_reduce(torch.ones(1)); time.sleep(0.2)
    subprocess.run("for _ in $(seq 25); do echo compiling >> log; sleep 0.2; done", shell=True)
    for pause in [0.6] * 5 + [4.5]:  # That is under ten of its steps.
        rc.heartbeat()
        time.sleep(pause)
    print("done", file=sys.stderr)
"""


@pytest.mark.slow
def test_a_quiet_job_that_works_is_not_taken_for_stalled(launch, write):
    job = launch("--nproc-per-node=2", write("w.py", WORKS_QUIETLY), env=SHORT).ends_with(0)
    assert "stalled" not in job.err.partition("formed")[2].partition("done")[0]


@pytest.mark.slow
def test_horovods_ranks_stall_although_they_warn_of_it_themselves(launch, write):
    script = """
        import time, torch, horovod.torch as hvd
        hvd.init()
        while hvd.rank() == 1:
            time.sleep(999)
        hvd.allreduce(torch.ones(1))
    """
    env = SHORT | {"STALL_AFTER": "4", "HOROVOD_STALL_CHECK_TIME_SECONDS": "4"}
    job = launch("horovodrun", "-np", 2, sys.executable, write("w.py", script), launcher=COMMAND, env=env)
    job.wait_for(STALLED + r"rank 1 .*\n.*\n.*time.sleep\(999\)")
    job.signal(signal.SIGTERM)
    job.wait()


@pytest.mark.slow
def test_a_launched_function_stalls_but_an_idle_dask_cluster_does_not(launch, write):
    script = """
        import time, kit, reconvene as rc, reconvene.dask

        def work():
            if kit.rank() == 1:
                kit.wait_for("go on")

        if __name__ == "__main__":
            with reconvene.dask.cluster(1):
                rc.launch(work, nproc=2)
    """
    job = launch(write("w.py", script), launcher=[sys.executable], env=SHORT)
    job.wait_for(STALLED + r"rank 1 .*\n.*\n(.*\n)*.*kit.wait_for")
    write("go on", "")
    assert "distributed" not in job.ends_with(0).err
