"""The worker of the GPU benchmark. It prints lines of the form `figure NAME VALUE`."""

import os
import signal
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

import reconvene as rc

KILLS = 3
LOCAL_RANK = int(os.environ["LOCAL_RANK"])


def report(name: str, value: float) -> None:
    print("figure", name, value, flush=True)


def milliseconds(work: Callable[[], object]) -> float:
    """Returns the median time of ten calls in a row, which the host may queue ahead of the GPU."""
    rounds = []
    for _ in range(7):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(10):
            work()
        torch.cuda.synchronize()
        rounds.append(100 * (time.perf_counter() - began))
    return statistics.median(rounds)


def commit() -> None:
    """Trains a transformer of 150 million parameters on 8,192 tokens a step."""
    rc.init()
    layer = torch.nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 12).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    ddp, batch = torch.nn.parallel.DistributedDataParallel(model), torch.randn(8, 1024, 1024, device="cuda")

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = ddp(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    @rc.elastic
    def train(state: rc.State) -> None:
        report("commit", milliseconds(state.commit))
        report("copy", (torch.cuda.memory_allocated() - before) / 1e6)
        report("with", milliseconds(lambda: (step(), state.commit())))

    report("without", milliseconds(step))
    tensors = [*model.state_dict().values(), *(t for each in optimizer.state.values() for t in each.values())]
    report("state", sum(tensor.nbytes for tensor in tensors) / 1e6)
    report("clone", milliseconds(lambda: [tensor.clone() for tensor in tensors]))
    before = torch.cuda.memory_allocated()
    train(rc.State(model=model, optimizer=optimizer))


def steps_until_a_kill(attempt: int, after_step: Callable[[], None]) -> None:
    for step in range(3):
        dist.all_reduce(value := torch.ones(1, device="cuda"))
        assert value.item() == 2
        after_step()
        if step == 0 and attempt and dist.get_rank() == 0:
            report("pause", time.time() - float(Path("killed").read_text()))
    if attempt < KILLS:
        if dist.get_rank() == 1:
            Path("killed").write_text(str(time.time()))
            os.kill(os.getpid(), signal.SIGKILL)
        dist.all_reduce(value)
        value.item()
        after_step()


def recover() -> None:
    rc.init()
    train = rc.elastic(lambda state: steps_until_a_kill(rc.generation() - 1, state.commit))
    train(rc.State(value=torch.ones(1, device="cuda")))


def restart() -> None:
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    store, rank, size = next(dist.rendezvous("env://"))
    dist.init_process_group("nccl", store=dist.PrefixStore(str(attempt), store), rank=rank, world_size=size)
    steps_until_a_kill(attempt, lambda: None)
    dist.destroy_process_group()


if __name__ == "__main__":
    if torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
        # NCCL refuses two ranks on one GPU, unless it takes them for different hosts. They then use sockets.
        os.environ.update(NCCL_HOSTID=f"host-{LOCAL_RANK}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(LOCAL_RANK % torch.cuda.device_count())
    {"commit": commit, "recover": recover, "restart": restart}[sys.argv[1]]()
