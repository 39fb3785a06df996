"""ElasticLoader, with each rank's played in turn."""

import collections
import dataclasses
import itertools
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist

import reconvene as rc
from tests.support import total


@pytest.fixture
def as_rank(monkeypatch):
    def become(rank, size):
        monkeypatch.setattr(dist, "is_initialized", lambda: True)
        monkeypatch.setattr(dist, "get_rank", lambda: rank)
        monkeypatch.setattr(dist, "get_world_size", lambda: size)

    return become


def global_batches(as_rank, sizes, length, batch_size, **options):
    """Each size serves three steps, and hands on only its state."""
    saved, batches = rc.ElasticLoader(range(length), batch_size, **options).state_dict(), []
    for size in itertools.cycle(sizes):
        shares = []
        for rank in range(size):
            as_rank(rank, size)
            loader = rc.ElasticLoader(range(length), batch_size, **options)
            loader.load_state_dict(saved)
            shares.append(
                [(batch.tolist(), loader.indices, loader.weight) for batch in itertools.islice(loader, 3)]
            )
        for step in zip(*shares, strict=True):
            whole = [index for _, indices, _ in step for index in indices]
            for batch, indices, weight in step:
                assert batch == indices or (len(batch), indices, weight) == (1, [], 0)
                assert weight == pytest.approx(len(indices) * size / len(whole))
            batches.append(whole)
        if (saved := loader.state_dict())["epoch"] == 2:
            return batches
    raise AssertionError


@pytest.mark.parametrize(("length", "batch_size"), [(1001, 64), (10, 3), (2, 8), (12, 4)])
def test_global_batches_are_the_same_at_any_size_with_each_sample_once_per_epoch(as_rank, length, batch_size):
    alone = global_batches(as_rank, [1], length, batch_size)
    assert global_batches(as_rank, [4, 3, 2, 4, 7], length, batch_size) == alone
    flat = [index for batch in alone for index in batch]
    assert sorted(flat[:length]) == sorted(flat[length:]) == list(range(length))
    assert length < 10 or flat[:length] != flat[length:]


def test_unshuffled_and_without_the_last_batch(as_rank):
    assert global_batches(as_rank, [2], 5, 2, shuffle=False, drop_last=True) == [[0, 1], [2, 3]] * 2
    assert len(rc.ElasticLoader(range(5), 2)) == 3


@pytest.mark.distributed(world_size=[1, 3])
def test_real_ranks_weigh_their_shares_into_the_mean_of_the_global_batch(world_size):
    loader, means = rc.ElasticLoader(torch.arange(9.0), 4, shuffle=False), []
    for share in loader:
        means.append(total(share.mean().item() * loader.weight) / world_size)
    assert means == pytest.approx([1.5, 5.5, 8])


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}])
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_prefetching_does_not_move_the_place_and_a_rollback_in_the_loop_is_followed(options):
    expected = [batch.tolist() for batch in rc.ElasticLoader(range(40), 4)]
    loader, seen, generator_state = rc.ElasticLoader(range(40), 4, **options), [], torch.get_rng_state()
    seen += [batch.tolist() for batch in itertools.islice(loader, 2)]
    saved = loader.state_dict()
    for step, batch in enumerate(loader):
        seen.append(batch.tolist())
        if step == 1:
            loader.load_state_dict(saved)
    assert seen == expected[:4] + expected[2:] and loader.epoch == 1
    assert torch.equal(torch.get_rng_state(), generator_state)


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        ((iter([]), 1), {}, "with a length"),
        (([], 1), {}, "do not make one batch"),
        (([1], 0), {}, "above 0"),
        (([1], 1), {"batch_size": 1}, "see its global_batch_size"),
        (([1], 1), {"in_order": False}, "in_order"),
    ],
)
def test_mistakes_are_named(arguments, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        rc.ElasticLoader(*arguments, **options)


def test_a_dataset_that_changed_in_mid_epoch_is_refused():
    before = rc.ElasticLoader(range(9), 2)
    next(iter(before))
    with pytest.raises(ValueError, match="has 8 samples, but had 9"):
        rc.ElasticLoader(range(8), 2).load_state_dict(before.state_dict())


class Augmented:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index, torch.rand(()).item(), random.random(), np.random.rand()


@pytest.mark.parametrize("dataset", [Augmented(), torch.utils.data.Subset(Augmented(), range(12))])
@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")
@pytest.mark.releases
def test_augmentation_depends_only_on_seed_epoch_and_sample(as_rank, dataset):
    def epochs(size, **options):
        options |= {"multiprocessing_context": "fork"} if "num_workers" in options else {}
        found = [], []
        for rank in range(size):
            as_rank(rank, size)
            loader = rc.ElasticLoader(dataset, 6, collate_fn=list, **options)
            for samples in found:
                samples.extend(itertools.chain(*loader))
        return list(map(sorted, found))

    def states():
        return torch.get_rng_state().tolist(), random.getstate(), repr(np.random.get_state())

    before, alone = states(), epochs(1)
    assert epochs(3, device="cpu") == epochs(1, num_workers=1) == alone != epochs(1, seed=1)
    assert epochs(2, num_workers=2, persistent_workers=True) == alone
    assert len({draw for samples in alone for sample in samples for draw in sample[1:]}) == 2 * 12 * 3
    assert states() == before


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_getitems_is_asked_once_for_each_whole_share_and_its_draws_repeat():
    class Mixing(Augmented):
        def __getitems__(self, indices):
            calls.append(indices)
            return [(index, random.choice(indices), random.random()) for index in indices]

    def epochs(dataset, **options):
        loader = rc.ElasticLoader(dataset, 6, shuffle=False, collate_fn=list, **options)
        return list(loader), list(loader)

    calls = []
    first, second = epochs(Mixing())
    assert calls == [list(range(6)), list(range(6, 12))] * 2 and first != second
    assert epochs(torch.utils.data.Subset(Mixing(), range(12))) == (first, second)
    assert epochs(Mixing(), num_workers=1, multiprocessing_context="fork") == (first, second)


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_worker_finds_the_scripts_dataset():
    class Together(Augmented):
        def __getitems__(self, indices):
            return [(len(indices), self.worker)] * len(indices)

    def start(worker):
        torch.utils.data.get_worker_info().dataset.worker = worker

    options = {"num_workers": 1, "worker_init_fn": start, "multiprocessing_context": "fork"}
    loader = rc.ElasticLoader(Together(), 6, collate_fn=set, **options)
    assert list(loader) == [{(6, 0)}] * 2


def test_nested_batches_move_to_the_device():
    Pair = collections.namedtuple("Pair", "tensor name")
    Record = dataclasses.make_dataclass("Record", ["pairs"], frozen=True)

    def collate(samples):
        return {"record": Record([Pair(torch.tensor(samples), "a")])}

    batches = rc.ElasticLoader(range(5), 3, device="meta", collate_fn=collate)
    pairs = [batch["record"].pairs[0] for batch in batches]
    assert [(pair.tensor.is_meta, len(pair.tensor), pair.name) for pair in pairs] == [
        (True, 3, "a"),
        (True, 2, "a"),
    ]


@pytest.mark.parametrize("dataset", [range(9), rc.Shards([9], range)], ids=["indices", "stream"])
def test_a_new_batch_size_holds_from_the_next_batch(dataset):
    loader, seen = rc.ElasticLoader(dataset, 2, shuffle=False, device="cpu"), []
    for batch in loader:
        seen.append(batch.tolist())
        loader.global_batch_size = 4
    assert seen == [[0, 1], [2, 3, 4, 5], [6, 7, 8]]
