"""Works until the file `done` exists. With BUSY, it runs collectives all the while; else it is idle.

The file `fail.HOST` makes that host's first worker exit with the code in it, once. So does
`broken.HOST`, at every start.
"""

import contextlib
import importlib
import os
import socket
import sys
import time
from pathlib import Path

import kit

host = socket.gethostname()


def total(value):
    tensor = torch.tensor(int(value))
    torch.distributed.all_reduce(tensor)
    return int(tensor)


def fail_if_told():
    with contextlib.suppress(FileNotFoundError):
        sys.exit(int(Path(f"broken.{host}").read_text()))
    with contextlib.suppress(FileNotFoundError):
        os.rename(f"fail.{host}", f"failed.{host}")
        sys.exit(int(Path(f"failed.{host}").read_text()))


if busy := os.environ.get("BUSY"):
    torch = importlib.import_module("torch")  # Unseen, so that idle jobs' stores do not import it.
    torch.distributed.init_process_group("gloo")
    assert total(1) == int(os.environ["WORLD_SIZE"])
kit.record(
    rank=kit.rank(),
    size=int(os.environ["WORLD_SIZE"]),
    restarts=kit.restarts(),
    store=os.environ["MASTER_PORT"],
)
while not (total if busy else bool)(os.path.exists("done")):
    if os.environ["LOCAL_RANK"] == "0":
        fail_if_told()
    time.sleep(0.02)
if busy:
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
