"""The script of the doctor's job. Ranks exchange results through the store, which needs only node 0."""

import asyncio
import contextlib
import os
import socket
import sys
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import msgspec
import torch
import torch.distributed as dist
from msgspec.structs import replace

from reconvene.doctor import findings, gpus, links, node
from reconvene.doctor.findings import Finding, Grade
from reconvene.ipc.commands import TRANSFER_VARIABLE
from reconvene.net import addresses

T = TypeVar("T")

DEADLINE = timedelta(seconds=120)
ELEMENTS, ROUNDS = 4 * 1024 * 1024, 3


def main() -> None:
    """Runs the checks. Its arguments are the user's script, if any, and `own-gpu` or an empty string."""
    script, has_own_gpu = sys.argv[1], sys.argv[2] == "own-gpu"
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = _connect_to_store()
    node_ranks = _gather(store, "node rank", rank, size, os.environ["GROUP_RANK"], str)
    leaders = [node_ranks.index(each) for each in dict.fromkeys(node_ranks)]  # The first rank of each node.
    if rank in leaders:
        found = asyncio.run(_check_nodes(store, leaders.index(rank), len(leaders), script, has_own_gpu))
        if rank == 0:
            store.set("found", msgspec.json.encode(found).decode())
    store.wait(["found"], DEADLINE + timedelta(seconds=links.DEADLINE * len(leaders) / links.MAX_CONCURRENT))
    found = msgspec.json.decode(store.get("found"), type=list[Finding])
    _save(found, rank in leaders)  # Now, as the all-reduce may end the job.
    if any(each.grade is Grade.ERROR and each.subject not in ("limits", "devices") for each in found):
        found.append(Finding("all-reduce", Grade.WARNING, "not tried, because of the errors above"))
    else:
        found += _all_reduce(store, rank, size)
    _save(found, rank in leaders)


def _connect_to_store() -> dist.Store:
    """Returns a client of the store, after a plain connection: torch would try for minutes, silently."""
    master = addresses.Endpoint(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    try:
        socket.create_connection((master.host, master.port), links.DEADLINE).close()
    except OSError as error:
        why = error.strerror or "no answer"
        text = f"{socket.gethostname()} cannot reach the store on node 0, at {master}: {why}"
        fix = "allow TCP on all ports between the nodes, or choose another network with --local-addr"
        sys.exit(f"{text}\n{fix}")
    return dist.TCPStore(master.host, master.port, timeout=DEADLINE)


async def _check_nodes(
    store: dist.Store, index: int, size: int, script: str, has_own_gpu: bool
) -> list[Finding]:
    own = node.examine(script, has_own_gpu=has_own_gpu)
    async with contextlib.AsyncExitStack() as cleanup:
        if own.address:
            listener = addresses.listen(own.address, 0)
            server = await links.serve(listener, index)
            cleanup.callback(server.close)
            own = replace(own, port=listener.getsockname()[1])
        nodes = await asyncio.to_thread(_gather, store, "node", index, size, own, node.NodeReport)
        probed = await links.probe_all(nodes, index)
        reports = await asyncio.to_thread(_gather, store, "reports", index, size, probed, links.LinkReport)
    return [*node.compare(nodes), *node.summarize(nodes), *links.diagnose(nodes, reports)]


def _gather(store: dist.Store, name: str, index: int, size: int, own: T, kind: type[T]) -> list[T]:
    """Publishes one participant's value under a name, and returns those of all `size` participants."""
    store.set(f"{name} {index}", msgspec.json.encode(own).decode())
    values = store.multi_get([f"{name} {each}" for each in range(size)])
    return [msgspec.json.decode(value, type=kind) for value in values]


def _all_reduce(store: dist.Store, rank: int, size: int) -> Iterator[Finding]:
    """Checks and times a sum on each backend. An exception fails the job, and is reported as any other."""
    by_rank = _gather(store, "gpu", rank, size, gpus.own_gpu_id(), str)
    problem = gpus.why_not_nccl(by_rank)
    backends, devices = "gloo", {"Gloo": "cpu"}
    if not problem:
        backends, devices["NCCL"] = "cpu:gloo,cuda:nccl", f"cuda:{os.environ['LOCAL_RANK']}"
        torch.cuda.set_device(devices["NCCL"])
    elif any(by_rank):
        yield problem
    group_store = dist.PrefixStore("group", store)
    dist.init_process_group(backends, store=group_store, rank=rank, world_size=size, timeout=DEADLINE)
    for backend, device in devices.items():
        times, is_right = [], True
        for _ in range(ROUNDS):
            tensor = torch.full([ELEMENTS], float(rank % 7 + 1), device=device)
            dist.all_reduce(torch.zeros(1))  # A barrier, so that all start the clock together.
            began = time.perf_counter()
            dist.all_reduce(tensor)
            tensor[0].item()  # Waits for the GPU.
            times.append(time.perf_counter() - began)
            is_right &= bool((tensor == sum(each % 7 + 1 for each in range(size))).all())
        hosts = _gather(store, backend, rank, size, "" if is_right else socket.gethostname(), str)
        if wrong := sorted(set(filter(None, hosts))):
            text = f"{backend} gave a wrong sum on {', '.join(wrong)}"
            yield Finding("all-reduce", Grade.ERROR, text, "test their memory and network cards")
        elif size == 1:
            yield Finding("all-reduce", Grade.OK, f"{backend} works, with one worker")
        else:
            bus = links.format_speed(4 * ELEMENTS / min(times) * 2 * (size - 1) / size)
            text = f"{backend}, 16 MiB over {size} workers in {1000 * min(times):.0f} ms: {bus} on the bus"
            yield Finding("all-reduce", Grade.OK, text)
    dist.destroy_process_group()


def _save(found: list[Finding], is_leader: bool) -> None:
    if is_leader:
        Path(os.environ[TRANSFER_VARIABLE], findings.FILE).write_bytes(msgspec.json.encode(found))


if __name__ == "__main__":
    main()
