"""The model and the data of the soaks, for their workers and for the runs that those are compared with.

The inputs are whole numbers and the loss is a mean distance, so a gradient is a whole number over a known
one. Rounding it therefore removes every trace of how the batch was split and summed.
"""

import math

import torch
from torch import nn

BATCH, SAMPLES, INPUTS = 48, 1451, 8
# Neither divides among 16 ranks, and the second leaves most of them an empty shard.
WIDE, NARROW = 37, 5
# Every batch's size divides this. An epoch's last one has fewer samples than a large job has ranks.
DENOMINATOR = math.lcm(BATCH, SAMPLES % BATCH)

_dice = torch.Generator().manual_seed(1)
FEATURES = torch.randint(-4, 5, (SAMPLES, INPUTS), generator=_dice).double()
TARGETS = torch.randn(SAMPLES, WIDE + NARROW, dtype=torch.float64, generator=_dice)
# Shards of all lengths, of which the first is empty.
_ends = [0, 0, *sorted(torch.randint(SAMPLES, (39,), generator=_dice).tolist()), SAMPLES]
SHARDS = [range(_ends[number], _ends[number + 1]) for number in range(len(_ends) - 1)]


class Ledger(nn.Module):
    """Holds for each sample how often it was used, and the sum of the steps that used it.

    These are parameters, so a sample gets in only by its gradient, and they are sharded and restored as the
    weights are.
    """

    def __init__(self):
        super().__init__()
        self.uses = nn.Parameter(torch.zeros(SAMPLES, 2, dtype=torch.float64))

    def forward(self, samples, step):
        return -(self.uses[samples] @ torch.tensor([1.0, step], dtype=torch.float64)).sum()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.wide = nn.Linear(INPUTS, WIDE, dtype=torch.float64)
        self.narrow = nn.Linear(INPUTS, NARROW, dtype=torch.float64)
        self.ledger = Ledger()

    def forward(self, samples, step, weight=1.0, ranks=1):
        """Returns the loss. Over the ranks, its first term comes to a mean and its second to a sum."""
        outputs = torch.cat([self.wide(FEATURES[samples]), self.narrow(FEATURES[samples])], 1)
        distance = (outputs - TARGETS[samples]).abs().sum(1).mean()
        return distance * weight + self.ledger(samples, step) * (ranks if weight else 0)


def training(model):
    """Returns all that a step changes, by name.

    Descent forgets old errors, so `trace` sums the weights of all steps.
    """
    optimizer = torch.optim.AdamW([*model.wide.parameters(), *model.narrow.parameters()], lr=0.01)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step % 7)),
        "bookkeeper": torch.optim.SGD(model.ledger.parameters(), lr=1 / DENOMINATOR),
        "trace": torch.zeros_like(model.wide.weight.detach()),
    }


def descend(state, loss):
    loss.backward()
    with torch.no_grad():
        for parameter in state.model.parameters():
            parameter.grad.mul_(DENOMINATOR).round_()
        state.optimizer.step()
        state.scheduler.step()
        state.bookkeeper.step()
        state.model.ledger.uses.round_()
        state.trace += state.model.wide.weight
    state.model.zero_grad()


def results(state):
    """Returns the whole weights, trace and ledger as lists. Under FSDP2 it is a collective."""
    tensors = {**state.model.state_dict(), "trace": state.trace}
    return {
        name: (each.full_tensor() if hasattr(each, "full_tensor") else each).flatten().tolist()
        for name, each in tensors.items()
    }
