"""An ordinary loader goes on where it was, on ranks that this one process plays in turn."""

import itertools
import pickle
import random

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

from reconvene.recovery.data import division, global_batch, position
from reconvene.recovery.data.division import Division
from reconvene.recovery.data.position import LoaderPosition
from reconvene.recovery.data.steps import Split

SAMPLES = 50


class Noisy:
    def __len__(self):
        return SAMPLES

    def __getitem__(self, number):
        return number + torch.rand(()).item() / 4 + random.random() / 4


@pytest.fixture
def become(monkeypatch):
    def take_rank(rank, size):
        for module in (division, global_batch, position):
            monkeypatch.setattr(module, "current_split", lambda _: Split(tuple(range(size)), rank))

    return take_rank


def distributed(rank, size, batch_size=2):
    return DataLoader(range(SAMPLES), batch_size, sampler=DistributedSampler(range(SAMPLES), size, rank))


def prepared(rank, size, batch_size=2):
    from accelerate.data_loader import prepare_data_loader

    loader = DataLoader(range(SAMPLES), batch_size, shuffle=True)
    return prepare_data_loader(loader, None, size, rank, use_seedable_sampler=True, data_seed=1)


def following(loader, saved=None, accumulation=1):
    new = LoaderPosition()
    new.follow(loader)
    new.accumulation = accumulation
    if saved:
        new.load_state_dict(pickle.loads(pickle.dumps(saved)))
    return new, new.begin(lambda: iter(loader))


@pytest.mark.parametrize("make", [distributed, prepared])
@pytest.mark.parametrize(
    "stages",  # Each is the ranks, their batch size, the accumulation, and the batches that they take.
    [
        [(4, 2, 1, 2), (2, 2, 2, None)],
        [(4, 2, 1, 2), (3, 2, 1, None)],
        [(1, 2, 1, 1), (4, 2, 2, None)],
        [(2, 3, 1, 3), (3, 2, 2, 2), (3, 2, 2, 0), (2, 1, 3, 3), (2, 1, 3, None)],
    ],
)
def test_each_sample_is_used_once_through_changes_of_size(become, make, stages):
    saved, used = None, []
    for size, batch_size, accumulation, batches in stages:
        shares = []
        for rank in range(size):
            become(rank, size)
            place, current = following(make(rank, size, batch_size), saved, accumulation)
            assert current.batches % accumulation == 0
            shares.append([each.tolist() for each in itertools.islice(current, batches)])
        saved = place.state_dict()
        used += [list(itertools.chain(*step)) for step in zip(*shares, strict=True)]
    # Only the epoch's last batch is padded, as it is without a change of size.
    before_last = list(itertools.chain(*used[:-1]))
    assert len(before_last) == len(set(before_last)) and {*before_last, *used[-1]} == set(range(SAMPLES))


def shuffled(**options):
    return DataLoader(Noisy(), 4, shuffle=True, **options)


def with_generator():
    return shuffled(generator=torch.Generator().manual_seed(3))


def reading_ahead():
    from accelerate.data_loader import prepare_data_loader

    return prepare_data_loader(shuffled(), None, 1, 0)


def persistent():
    sampler = RandomSampler(range(SAMPLES))
    return DataLoader(range(SAMPLES), 4, sampler=sampler, num_workers=1, persistent_workers=True)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("make", [shuffled, with_generator, reading_ahead, persistent])
@pytest.mark.parametrize("stop", [1, 2, 5, 13, 17])
def test_a_new_process_gets_the_same_batches_and_draws(make, stop):
    def train(saved, steps):
        seen, (place, current) = [], following(make(), saved)
        while len(seen) < steps:
            if (batch := next(current, None)) is None:
                current = place.begin(lambda: iter(place.loader))
            else:
                seen.append((batch.tolist(), torch.rand(()).item()))
        return seen, place.state_dict()

    def from_the_start(steps):
        torch.manual_seed(0)
        random.seed(0)
        return train(None, steps)

    undisturbed, _ = from_the_start(30)
    before, saved = from_the_start(stop)
    assert before + train(saved, 30 - stop)[0] == undisturbed


def test_a_loader_of_each_ranks_own_fits_one_size_and_says_so_at_another(become, capfd):
    become(0, 2)
    place, current = following(DataLoader(range(0, SAMPLES, 2), 2))
    next(current)
    assert not place.fits_any_size
    saved = place.state_dict()
    become(0, 1)
    following(DataLoader(range(SAMPLES), 2), saved)
    assert "the rest of this epoch may repeat or omit samples" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("size", "batch_size", "accumulation", "expected", "line"),
    [
        (2, 2, 2, 4, "with 2 workers the global batch stays 16 samples, by an accumulation of 4"),
        (8, 2, 2, 1, "with 8 workers the global batch stays 16 samples, by an accumulation of 1"),
        (3, 2, 2, 3, "with 3 workers the global batch is 18 samples, where it was 16"),
        (16, 2, 2, 1, "with 16 workers the global batch is 32 samples, where it was 16"),
        (2, 4, 2, 2, ""),  # The script has kept it, by the batch size or by the accumulation.
        (2, 2, 4, 4, ""),
        (4, 2, 2, 2, ""),
    ],
)
def test_the_global_batch_stays_or_a_line_says_what_it_is(
    become, capfd, size, batch_size, accumulation, expected, line
):
    become(0, 4)
    first = global_batch.plan(None, Division(distributed(0, 4)), 2)
    become(0, size)
    second = global_batch.plan(first, Division(distributed(0, size, batch_size)), accumulation)
    global_batch.announce(first, second)
    assert second["accumulation"] == expected
    assert capfd.readouterr().err == (f"reconvene: {line}\n" if line else "")
    become(0, 4)
    assert global_batch.plan(second, Division(distributed(0, 4)), 2)["samples"] == 16
