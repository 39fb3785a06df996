"""Runs a framework's training for each case in the arguments, first with kills and then undisturbed.

Only a worker's first training is committed, so each case ends in a restart. The test reads `CASE.json`.
"""

import json
import os
import random
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
NEXT_CASE = 3


class Samples(torch.utils.data.Dataset):
    """Each sample has its number, and with `noisy` an augmentation from the global generators."""

    def __init__(self, count, noisy=False):
        self.count, self.noisy = count, noisy

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        inputs = torch.randn(8, generator=torch.Generator().manual_seed(number))
        if self.noisy:
            inputs += 0.1 * torch.rand(8) + 0.1 * random.random()
        return {"inputs": inputs, "number": number}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count, share=(0, 1), shuffles=False):
        self.samples, self.numbers, self.shuffles = Samples(count), range(share[0], count, share[1]), shuffles

    def __iter__(self):
        numbers = random.sample(self.numbers, len(self.numbers)) if self.shuffles else self.numbers
        return map(self.samples.__getitem__, numbers)


def network(dropout=0.2):
    layers = [torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Dropout(dropout), torch.nn.Linear(16, 1)]
    return torch.nn.Sequential(*layers)


def loss_of(net, inputs):
    inputs = inputs.to(next(net.parameters()).dtype)
    return (net(inputs) - inputs.sum(1, keepdim=True)).float().square().mean()


def weights_of(module):
    def whole(parameter):
        if hasattr(parameter, "ds_id"):
            with sys.modules["deepspeed"].zero.GatheredParameters(parameter):
                return parameter.clone()
        return parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter

    return torch.cat([whole(each).detach().flatten().float() for each in module.parameters()]).tolist()


def deepspeed_settings(stage):
    import deepspeed_on_cpu  # noqa: F401

    batches = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    zero = {"stage": stage, "stage3_param_persistence_threshold": 20, "reduce_bucket_size": 1000}
    zero |= {"allgather_bucket_size": 1000, "stage3_prefetch_bucket_size": 100}
    return dict.fromkeys(batches, "auto") | {"zero_optimization": zero}


def pass_cpus_off_as_gpus():
    """accelerate uses FSDP and DeepSpeed only where it believes that there are GPUs."""
    from accelerate import DistributedType, PartialState

    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_GPU)
    PartialState.set_device = lambda state: setattr(state, "device", torch.device("cpu"))


class Run:
    """One training of a case. It notes the samples of each step, and kills rank 1 once at each of `kills`."""

    def __init__(self, case, is_disturbed):
        self.case, self.is_disturbed = case, is_disturbed
        self.folder = os.path.abspath(f"{case}-{'disturbed' if is_disturbed else 'undisturbed'}")
        self.kills = ()
        self._tries = {}
        Path(self.folder).mkdir(exist_ok=True)

    def note(self, step, numbers=()):
        """Call it in each forward pass of the training, with the number of steps that are done."""
        record = {"step": step, "began": self._tries.setdefault(step, time.time()), "rank": RANK}
        record |= {"size": SIZE, "numbers": [*map(int, numbers)]}
        with open(f"{self.folder}/batches", "a") as file:
            file.write(json.dumps(record) + "\n")
        self.strike(step)
        if self.is_disturbed and os.environ.get("PAUSE_AT") == f"{step} of {SIZE}":
            Path(f"paused-{RANK}").touch()
            time.sleep(600)

    def strike(self, moment):
        marker = Path(self.folder, f"killed at {moment}")
        is_due = moment in self.kills or os.environ.get("KILL_AT") == str(moment)
        if self.is_disturbed and RANK == 1 and is_due and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), 9)


def main(train):
    """`train(run)` returns what both runs should agree on."""
    case, *later = [each for each in sys.argv[1:] if not Path(f"{each}.json").exists()]
    results = {"disturbed": train(Run(case, True)), "undisturbed": train(Run(case, False))}
    if dist.is_initialized():
        dist.barrier()
    if RANK == 0:
        Path(f"{case}.json").write_text(json.dumps(results))
        sys.exit(NEXT_CASE if later else 0)
