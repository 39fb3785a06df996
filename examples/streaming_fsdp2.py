"""Train the language model of train_lm.py with FSDP2 on streamed text, and lose a worker on the way.

    reconvene run --nproc-per-node=4 --max-restarts=3 examples/streaming_fsdp2.py --kill-at=50

Each worker holds a shard of the model and reads its own files. After the kill all restart, and continue
from their last commit in memory. There is no checkpoint, and no passage is read twice or left out.
"""

import argparse
import os
import signal
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from train_lm import LanguageModel, choose_device

import reconvene as rc

CONTEXT = 64


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train a sharded language model on a stream of text.")
    parser.add_argument("files", nargs="*", type=Path, help="default: the source of Python's library")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=32, help="passages per step, over all workers")
    parser.add_argument("--kill-at", type=int, metavar="STEP", help="the last rank kills itself there, once")
    arguments = parser.parse_args()
    arguments.files = arguments.files or sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    if missing := [path for path in arguments.files if not path.is_file()]:
        parser.error(f"{missing[0]} is no file")
    if all(path.stat().st_size <= CONTEXT for path in arguments.files):
        parser.error(f"no file is longer than {CONTEXT} bytes")
    return arguments


def passages(path: Path) -> Iterator[torch.Tensor]:
    with path.open("rb") as file:
        while len(passage := file.read(CONTEXT + 1)) > CONTEXT:
            yield torch.tensor(list(passage))


@rc.elastic
def train(state: rc.State, arguments: argparse.Namespace) -> None:
    rank = dist.get_rank()
    if rank == 0:
        print(f"starting at step {state.step} on {dist.get_world_size()} workers")
    while state.step < arguments.steps:
        for tokens in state.loader:
            loss = nn.functional.cross_entropy(
                state.model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()
            )
            state.optimizer.zero_grad()
            (loss * state.loader.weight).backward()
            state.optimizer.step()
            state.step += 1
            state.commit()

            if rank == 0 and (state.step % 20 == 0 or state.step in (1, arguments.steps)):
                print(f"step {state.step:4}  loss {loss.item():.4f}")
            if state.step == arguments.kill_at and rc.generation() == 1 and rank == dist.get_world_size() - 1:
                os.kill(os.getpid(), signal.SIGKILL)
            if state.step == arguments.steps:
                break


def main() -> None:
    arguments = parse_arguments()
    device = choose_device()
    rc.init()
    torch.manual_seed(0)
    model = LanguageModel(CONTEXT).to(device)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    state = rc.State(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), lr=5e-3),
        loader=rc.ElasticLoader(rc.Shards(arguments.files, passages), arguments.batch, device=device),
        step=0,
    )
    train(state, arguments)


if __name__ == "__main__":
    main()
