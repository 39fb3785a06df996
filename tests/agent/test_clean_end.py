"""No shared memory, temporary folder or process stays, however a job ends."""

import signal

import psutil
import pytest

from tests.scripts import living
from tests.support import until

pytestmark = pytest.mark.slow

LOADS = """
    import os, signal, sys, torch, kit
    from multiprocessing import shared_memory
    torch.multiprocessing.set_sharing_strategy(["file_system", "file_descriptor"][kit.rank()])
    # This fails after a restart unless the resource tracker has removed the last one.
    named = shared_memory.SharedMemory(f"named{kit.rank()}", create=True, size=1000)
    loader = torch.utils.data.DataLoader(torch.zeros(1, 250_000).expand(64, -1), batch_size=4, num_workers=1)
    batch = next(batches := iter(loader))
    kit.meet(f"loading {kit.restarts()}")
    kit.record(shared=os.listdir("/dev/shm"), temporary=os.listdir(os.environ["TMPDIR"]))
    if kit.restarts() < int(sys.argv[1]):
        kit.meet(f"recorded {kit.restarts()}")
        if kit.rank() == kit.restarts() % 2:
            os.kill(os.getpid(), signal.SIGKILL)
        signal.pause()
    kit.wait_for("go")
    list(batches)
"""


@pytest.fixture
def start(launch, network, tmp_path):
    """Starts a job on a host whose /dev/shm is a folder of the test's."""
    (tmp_path / "shm").mkdir()
    (host := network.host("A")).run(f"mount --bind {tmp_path}/shm /dev/shm")
    return lambda *words, **options: launch("--nproc-per-node=2", *words, on=host, **options)


def leftovers(tmp_path):
    found = [each.name for folder in ("shm", "t") for each in (tmp_path / folder).iterdir()]
    return [name for name in found if not name.startswith("torchinductor_")]  # A cache, which is to stay.


def assert_had_much_to_leave(job):
    names = " ".join(name for record in job.records() for name in record["shared"] + record["temporary"])
    assert all(kind in names for kind in ("torch_", "named0", "pymp-", "torchelastic_")), job


def test_nothing_stays_after_restarts_and_a_success(start, write, tmp_path):
    (tmp_path / "go").touch()
    job = start("--max-restarts=2", "--max-backoff=0", write("loads.py", LOADS), 2).ends_with(0)
    assert_had_much_to_leave(job)
    assert (len(job.records()), job.processes(), leftovers(tmp_path)) == (6, [], [])


@pytest.mark.parametrize(
    ("signum", "victims"),
    [
        (signal.SIGTERM, ["launcher"]),
        (signal.SIGKILL, ["launcher"]),
        (signal.SIGKILL, ["launcher", "reconvene-reap"]),
        (signal.SIGKILL, ["launcher", "sh"]),
    ],
    ids=["SIGTERM", "SIGKILL", "with the reaper", "with the reaper's shell"],
)
def test_nothing_stays_after_a_signal(start, write, tmp_path, signum, victims):
    script = write(
        "loads.py", "\n    import subprocess; subprocess.run('setsid sleep 999 &', shell=True)" + LOADS
    )
    job = start("--preload=torch", script, 0, env={"TORCHELASTIC_ENABLE_FILE_TIMER": "1"})
    job.wait_for("pid", times=2)
    assert_had_much_to_leave(job)
    processes = [psutil.Process(job.pid), *(living.named(job.processes(), name)[0] for name in victims[1:])]
    for sent in (signal.SIGSTOP, signum, signal.SIGCONT):  # So that none acts on the other's end.
        living.each_of(processes, lambda process, sent=sent: process.send_signal(sent))
    job.wait()
    until(lambda: not job.processes(), job.processes)
    assert leftovers(tmp_path) == []
