"""The doctor's script. Ranks compare notes through the store, which needs no link but to node 0."""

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
from reconvene.ipc.commands import MAILBOX_VARIABLE
from reconvene.net import addresses

T = TypeVar("T")

DEADLINE = timedelta(seconds=120)
ELEMENTS, ROUNDS = 4 * 1024 * 1024, 3


def main() -> None:
    script, has_own_gpu = sys.argv[1], sys.argv[2] == "own-gpu"
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = _reach_store()
    firsts = _gather(store, "first", rank, size, os.environ["GROUP_RANK"], str)
    leaders = [firsts.index(each) for each in dict.fromkeys(firsts)]
    if rank in leaders:
        found = asyncio.run(_among_nodes(store, leaders.index(rank), len(leaders), script, has_own_gpu))
        if rank == 0:
            store.set("found", msgspec.json.encode(found).decode())
    store.wait(["found"], DEADLINE + timedelta(seconds=links.DEADLINE * len(leaders) / links.AT_ONCE))
    found = msgspec.json.decode(store.get("found"), type=list[Finding])
    _hand_in(found, rank in leaders)
    if any(each.grade is Grade.ERROR and each.subject not in ("limits", "devices") for each in found):
        found.append(Finding("all-reduce", Grade.WARNING, "not tried, because of the errors above"))
    else:
        found += _all_reduce(store, rank, size)
    _hand_in(found, rank in leaders)


def _reach_store() -> dist.Store:
    """torch would try for minutes, and not say what it met."""
    place = addresses.Endpoint(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    try:
        socket.create_connection((place.host, place.port), links.DEADLINE).close()
    except OSError as error:
        why = error.strerror or "no answer"
        text = f"{socket.gethostname()} cannot reach the store on node 0, at {place}: {why}"
        sys.exit(
            f"{text}\nallow TCP on all ports between the nodes, or choose another network with --local-addr"
        )
    return dist.TCPStore(place.host, place.port, timeout=DEADLINE)


async def _among_nodes(
    store: dist.Store, index: int, size: int, script: str, has_own_gpu: bool
) -> list[Finding]:
    own = node.examine(script, has_own_gpu=has_own_gpu)
    async with contextlib.AsyncExitStack() as cleanup:
        if own.address:
            listener = addresses.listen(own.address, 0)
            cleanup.callback((await links.answer(listener, links.name_of(index))).close)
            own = replace(own, port=listener.getsockname()[1])
        nodes = await asyncio.to_thread(_gather, store, "node", index, size, own, node.Node)
        made = await links.call_all(nodes, index)
        calls = await asyncio.to_thread(_gather, store, "calls", index, size, made, links.Calls)
    return [*node.compare(nodes), *node.well(nodes), *links.judge(nodes, calls)]


def _gather(store: dist.Store, name: str, index: int, size: int, own: T, kind: type[T]) -> list[T]:
    store.set(f"{name} {index}", msgspec.json.encode(own).decode())
    return [
        msgspec.json.decode(each, type=kind) for each in store.multi_get([f"{name} {i}" for i in range(size)])
    ]


def _all_reduce(store: dist.Store, rank: int, size: int) -> Iterator[Finding]:
    """An error here is the job's, and is reported as any other."""
    by_rank = _gather(store, "gpu", rank, size, gpus.own(), str)
    obstacle = gpus.why_not_nccl(by_rank)
    if obstacle and any(by_rank):
        yield obstacle
    has_gpus = obstacle is None
    backends = {"Gloo": "cpu"} | ({"NCCL": f"cuda:{os.environ['LOCAL_RANK']}"} if has_gpus else {})
    if has_gpus:
        torch.cuda.set_device(backends["NCCL"])
    group_store = dist.PrefixStore("group", store)
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if has_gpus else "gloo",
        store=group_store,
        rank=rank,
        world_size=size,
        timeout=DEADLINE,
    )
    for backend, device in backends.items():
        times, is_right = [], True
        for _ in range(ROUNDS):
            tensor = torch.full([ELEMENTS], float(rank % 7 + 1), device=device)
            dist.all_reduce(torch.zeros(1))
            began = time.perf_counter()
            dist.all_reduce(tensor)
            tensor[0].item()
            times.append(time.perf_counter() - began)
            is_right &= bool((tensor == sum(each % 7 + 1 for each in range(size))).all())
        hosts = _gather(store, backend, rank, size, "" if is_right else socket.gethostname(), str)
        if wrong := sorted(set(filter(None, hosts))):
            text = f"{backend} gave a wrong sum on {', '.join(wrong)}"
            yield Finding("all-reduce", Grade.ERROR, text, "test their memory and network cards")
        elif size == 1:
            yield Finding("all-reduce", Grade.OK, f"{backend} works, with one worker")
        else:
            bus = links.rate(4 * ELEMENTS / min(times) * 2 * (size - 1) / size)
            text = f"{backend}, 16 MiB over {size} workers in {1000 * min(times):.0f} ms: {bus} on the bus"
            yield Finding("all-reduce", Grade.OK, text)
    dist.destroy_process_group()


def _hand_in(found: list[Finding], is_leader: bool) -> None:
    if is_leader:
        Path(os.environ[MAILBOX_VARIABLE], findings.FILE).write_bytes(msgspec.json.encode(found))


if __name__ == "__main__":
    main()
