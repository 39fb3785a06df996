"""recovery_worker.py's job under torchft: a lighthouse and four replicas, tuned to notice a loss quickly."""

import datetime
import multiprocessing
import os
import time

import torch
import torch.distributed as dist
import torchft
from torchft.coordination import LighthouseServer

REPLICAS = 4
HEARTBEAT_MS = 50
HEARTBEAT_TIMEOUT_MS = 200


def replica(rank: int, lighthouse: str) -> None:
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    model = torch.nn.Linear(64, 64)
    inner = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    def load(saved: dict) -> None:
        model.load_state_dict(saved["model"])
        inner.load_state_dict(saved["optimizer"])

    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(datetime.timedelta(seconds=1)),
        load_state_dict=load,
        state_dict=lambda: {"model": model.state_dict(), "optimizer": inner.state_dict()},
        min_replica_size=REPLICAS - 1,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=lighthouse,
        replica_id=f"replica_{rank}",
        heartbeat_interval=datetime.timedelta(milliseconds=HEARTBEAT_MS),
    )
    optimizer = torchft.Optimizer(manager, inner)
    while True:
        before = manager.current_step()
        optimizer.zero_grad()
        model(torch.randn(8, 64)).square().mean().backward()
        # Its DistributedDataParallel fails an assertion after a collective has failed.
        for work in [manager.allreduce(parameter.grad) for parameter in model.parameters()]:
            work.wait()
        optimizer.step()
        if manager.current_step() > before:
            os.write(
                1, f"step {rank} {os.getpid()} {manager.num_participants()} {time.monotonic()}\n".encode()
            )
        time.sleep(0.01)


if __name__ == "__main__":
    server = LighthouseServer("[::]:0", REPLICAS - 1, 100, 10, HEARTBEAT_TIMEOUT_MS)
    spawn = multiprocessing.get_context("spawn")
    for process in [spawn.Process(target=replica, args=[rank, server.address()]) for rank in range(REPLICAS)]:
        process.start()
    time.sleep(3600)
