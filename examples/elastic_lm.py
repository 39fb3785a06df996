"""Train the language model of train_lm.py so that it survives the loss of a worker, and then lose one.

    reconvene run --nproc-per-node=4 --max-restarts=3 examples/elastic_lm.py --kill-at=100

The others keep their processes and their place in the text. The run ends with the weights that it has
under plain `python`, or without the kill, to within rounding.
"""

import argparse
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset
from train_lm import LanguageModel, choose_device, continue_text, parse_with_text

import reconvene as rc


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train a small language model, and survive failures.")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=32, help="sequences per step, over all workers")
    parser.add_argument("--kill-at", type=int, metavar="STEP", help="the last rank kills itself there, once")
    parser.add_argument(
        "--checkpoints", type=Path, metavar="DIRECTORY", help="save here, and resume from here"
    )
    return parse_with_text(parser)


class Progress:
    """Rank 0's display: a bar on a terminal, and otherwise a line now and then."""

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.on_terminal = sys.stdout.isatty()
        self.last_step_at = time.monotonic()
        self.recovered = False

    def note_recovery(self) -> None:
        self.recovered = True

    def show(self, step: int, loss: float) -> None:
        now, is_first = time.monotonic(), dist.get_rank() == 0
        if self.recovered and is_first:
            pause = now - self.last_step_at
            print(f"continuing at step {step}, {pause:.2f} s later; rank 0 is pid {os.getpid()}")
        self.last_step_at, self.recovered = now, False
        line = (
            f"step {step:4}  loss {loss:.4f}  workers {dist.get_world_size()}  generation {rc.generation()}"
        )
        keeps_line = step in (1, self.steps) or step % 20 == 0
        if is_first and self.on_terminal:
            filled = 24 * step // self.steps
            print(f"[{'#' * filled:.<24}] {line}", end="\n" if keeps_line else "\r")
        elif is_first and keeps_line:
            print(line)


@rc.elastic
def train(state: rc.State, arguments: argparse.Namespace, progress: Progress, device: torch.device) -> None:
    ddp = DistributedDataParallel(state.model)
    while state.step < arguments.steps:
        for (window,) in state.loader:
            tokens = window.long().to(device)
            loss = nn.functional.cross_entropy(ddp(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
            state.optimizer.zero_grad()
            (loss * state.loader.weight).backward()
            state.optimizer.step()
            state.step += 1
            state.commit()

            progress.show(state.step, loss.item())
            if (
                state.step == arguments.kill_at
                and rc.generation() == 1
                and 0 < dist.get_rank() == dist.get_world_size() - 1
            ):
                os.kill(os.getpid(), signal.SIGKILL)
            if state.step == arguments.steps:
                break


def main() -> None:
    arguments = parse_arguments()
    device = choose_device()
    rc.init()
    text = torch.frombuffer(bytearray(arguments.data), dtype=torch.uint8)
    windows = TensorDataset(text.unfold(0, arguments.context + 1, arguments.context))
    torch.manual_seed(0)
    model = LanguageModel(arguments.context).to(device)
    state = rc.State(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), lr=5e-3),
        loader=rc.ElasticLoader(windows, arguments.batch),
        step=0,
    )
    if arguments.checkpoints:
        state.checkpoint_to(arguments.checkpoints, every_seconds=30)
    progress = Progress(arguments.steps)
    state.on_reset(progress.note_recovery)
    if dist.get_rank() == 0 and rc.generation() == 1:
        print(f"rank 0 is pid {os.getpid()}")

    train(state, arguments, progress, device)

    if dist.get_rank() == 0:
        print(f"sample: {continue_text(model, text[:16].long().to(device), arguments.context)!r}")


if __name__ == "__main__":
    main()
