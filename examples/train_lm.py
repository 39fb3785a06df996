"""Train a small byte-level transformer language model with plain DistributedDataParallel.

    reconvene run --nproc-per-node=4 examples/train_lm.py [--text FILE]

Nothing here knows about reconvene, so the same command works with torchrun.
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

BYTE_VALUES = 256


class LanguageModel(nn.Module):
    def __init__(self, context: int, width: int = 64, layers: int = 2) -> None:
        super().__init__()
        self.tokens = nn.Embedding(BYTE_VALUES, width)
        self.positions = nn.Parameter(torch.zeros(context, width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, BYTE_VALUES))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        length = tokens.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, device=tokens.device)
        hidden = self.tokens(tokens) + self.positions[:length]
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(hidden)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train a small language model on any file.")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=8, help="sequences per worker and step")
    parser.add_argument(
        "--checkpoint", type=Path, help="save here, and resume from here; all nodes must see it"
    )
    return parse_with_text(parser)


def parse_with_text(parser: argparse.ArgumentParser) -> argparse.Namespace:
    parser.add_argument("--text", type=Path, help="default: the language reference that ships with Python")
    parser.add_argument("--context", type=int, default=64)
    arguments = parser.parse_args()
    try:
        arguments.data = arguments.text.read_bytes() if arguments.text else "".join(topics.values()).encode()
    except OSError as error:
        parser.error(f"cannot read {arguments.text}: {error.strerror}")
    if len(arguments.data) <= arguments.context:
        parser.error(f"the text must be longer than --context, {arguments.context} bytes")
    return arguments


def choose_device() -> torch.device:
    if torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        return torch.device("cpu")
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cuda")


@torch.no_grad()
def continue_text(model: LanguageModel, tokens: torch.Tensor, context: int) -> str:
    for _ in range(120):
        chances = (model(tokens[None, -context:])[0, -1] / 0.6).softmax(-1)
        tokens = torch.cat([tokens, torch.multinomial(chances, 1)])
    return bytes(tokens.tolist()).decode(errors="replace")


def save(path: Path | None, model: nn.Module, optimizer: torch.optim.Optimizer, step: int) -> None:
    if path:
        draft = path.with_name(f"{path.name}.draft")  # A kill during the write must not spoil the last one.
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, draft)
        draft.replace(path)


def resume(path: Path | None, model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """The number of steps that are done."""
    if not (path and path.exists()):
        return 0
    saved = torch.load(path, map_location="cpu")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    return saved["step"]


def train(arguments: argparse.Namespace, device: torch.device) -> None:
    rank, world_size = dist.get_rank(), dist.get_world_size()
    text = torch.frombuffer(bytearray(arguments.data), dtype=torch.uint8)
    windows = text.unfold(0, arguments.context + 1, 1)
    torch.manual_seed(0)
    model = LanguageModel(arguments.context).to(device)
    ddp = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(ddp.parameters(), lr=5e-3)
    done = resume(arguments.checkpoint, model, optimizer)
    sampler = torch.Generator().manual_seed(done * world_size + rank)

    for step in range(done + 1, arguments.steps + 1):
        batch = windows[torch.randint(len(windows), (arguments.batch,), generator=sampler)].long().to(device)
        loss = nn.functional.cross_entropy(ddp(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step in (1, arguments.steps) or step % 20 == 0:
            total = loss.detach().clone()
            dist.all_reduce(total)
            if rank == 0:
                print(f"step {step:4}  loss {total.item() / world_size:.4f}  workers {world_size}")
                save(arguments.checkpoint, model, optimizer, step)
    if rank == 0:
        print(f"sample: {continue_text(model, text[:16].long().to(device), arguments.context)!r}")


def main() -> None:
    arguments = parse_arguments()
    device = choose_device()
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(arguments, device)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
