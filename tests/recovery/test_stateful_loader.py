"""torchdata's StatefulDataLoader gives after a restore what it would have given without a State."""

import itertools
import pickle
import random
import types

import pytest
import torch
from torch.utils.data import DistributedSampler, IterableDataset, SubsetRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from reconvene.recovery import random_states
from reconvene.recovery.sharing import Sharing
from tests.recovery.test_values import commit, part_of

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")


class SavesItsEpoch(IterableDataset):
    epoch = position = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        for number in random.Random(self.epoch).sample(range(99), 4)[self.position :]:
            self.position += 1
            yield number
        self.position = 0

    def state_dict(self):
        return {"epoch": self.epoch, "position": self.position}

    def load_state_dict(self, saved):
        vars(self).update(saved)


OPTIONS = {
    "a plain sampler": lambda: {"dataset": range(8), "sampler": DistributedSampler(range(8), 2, 0)},
    "a stateful one": lambda: {"dataset": range(8), "sampler": StatefulDistributedSampler(range(8), 2, 0)},
    "one that draws": lambda: {"dataset": range(8), "sampler": SubsetRandomSampler(range(4))},
    "a stream": lambda: {"dataset": SavesItsEpoch()},
}


def train(values):
    """Yields what it has done before each commit."""
    loader = values["loader"]
    while values["epoch"] < 4:
        for each in (loader.sampler, loader.dataset):
            getattr(each, "set_epoch", int)(values["epoch"])
        yield from ((batch.item(), torch.rand(1).item()) for batch in loader)
        values["epoch"] += 1
        yield "the epoch has ended"


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("commits", [0, 6, 10], ids=["at the entry", "in an epoch", "after an epoch"])
def test_it_resumes_in_the_order_of_its_epoch(commits, options, workers):
    def values():
        return {"loader": StatefulDataLoader(**OPTIONS[options](), num_workers=workers), "epoch": 1}

    part = part_of(**values(), **random_states.values())
    commit(part)
    torch.manual_seed(0)
    expected = list(train(values()))
    torch.manual_seed(0)
    begun = list(itertools.islice(training := train(part.values), commits))
    saved = pickle.dumps(commit(part))
    assert begun + list(training) == expected
    for resumed in (part, part_of(**values(), **random_states.values())):
        resumed.restore(pickle.loads(saved))
        commit(resumed)
        assert begun + list(train(resumed.values)) == expected


def test_an_iterator_that_the_script_holds_goes_back_too():
    batches = iter(loader := StatefulDataLoader(range(5), batch_size=None))
    part = part_of(loader=loader)
    assert next(batches) == 0
    for rest in ([1, 2], [3, 4]):
        saved = pickle.dumps(commit(part))
        next(batches)
        part.restore(pickle.loads(saved))
        assert list(itertools.islice(batches, 2)) == rest
    assert not list(batches)


def test_inside_an_object_of_the_scripts_it_still_fits_only_one_size():
    loader = StatefulDataLoader(range(4))
    data = types.SimpleNamespace(state_dict=lambda: {"train": loader.state_dict()}, load_state_dict=print)
    other = types.SimpleNamespace(state_dict=dict, load_state_dict=print)
    part = part_of(data=data, other=other)
    assert (part.sharing("data"), part.sharing("other")) == (Sharing.PER_RANK, Sharing.OWN)
