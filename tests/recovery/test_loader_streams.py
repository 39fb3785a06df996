"""ElasticLoader on streams."""

import dataclasses
import itertools
import json
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist

import reconvene as rc
from reconvene.recovery.data import peers, shards, streamed
from reconvene.testing import kill
from tests.support import total

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")
LENGTHS = [37, 0, 5, 90, 1, 0, 23, 11]


def stream(lengths, opened=None):
    def read(file):
        if opened is not None:
            opened.append(file)
        for number in range(lengths[file]):
            yield file, number, torch.rand(()).item() + random.random() + np.random.rand()

    return rc.Shards(range(len(lengths)), read)


def with_workers(count):
    return {"num_workers": count, "multiprocessing_context": "fork" if count else None}


def everything(lengths):
    return [(file, number) for file, length in enumerate(lengths) for number in range(length)]


def steps(loader, stop=None):
    return [(b, loader.indices, loader.weight, loader.state_dict()) for b in itertools.islice(loader, stop)]


def from_all(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def global_batches(by_rank):
    """Checks that the ranks agree on each step, and returns its real samples."""
    batches = []
    for step in zip(*by_rank, strict=True):
        whole = [sample for batch, indices, _, _ in step for sample in batch[: len(indices)]]
        for batch, indices, weight, saved in step:
            assert [sample[:2] for sample in batch] == indices or (len(batch), indices) == (1, [])
            assert weight == pytest.approx(len(indices) * len(step) / len(whole))
            assert saved == step[0][3]
        batches.append(whole)
    return batches


@pytest.mark.distributed(world_size=3)
@pytest.mark.releases
def test_steps_are_full_with_each_sample_once_and_are_the_same_from_any_saved_place():
    streamed.STEPS_AHEAD, shards.SHUFFLE_BUFFER = 2, 8  # In this rank only, for many rounds and full buffers.
    for lengths, batch_size, drop_last in [(LENGTHS, 8, False), ([61], 4, False), ([2, 9], 2, True)]:
        opened = []

        def new(lengths=lengths, batch_size=batch_size, drop_last=drop_last, opened=opened):
            return rc.ElasticLoader(stream(lengths, opened), batch_size, drop_last=drop_last, collate_fn=list)

        first = steps(loader := new())
        assert sorted(itertools.chain(*from_all(opened))) == list(range(len(lengths)))
        batches = global_batches(from_all(first))
        full, rest = divmod(sum(lengths), batch_size)
        assert list(map(len, batches)) == [batch_size] * full + ([] if drop_last else [rest])
        used = [sample[:2] for batch in batches for sample in batch]
        assert len(set(used)) == len(used) and set(used) <= set(everything(lengths))
        assert loader.epoch == 1 and [step[0][0][:2] for step in steps(loader)] != [
            step[0][0][:2] for step in first
        ]
        for done, (*_, saved) in enumerate(first, 1):
            opened.clear()
            (loader := new()).load_state_dict(json.loads(json.dumps(saved)))
            assert [step[:3] for step in steps(loader)] == [step[:3] for step in first[done:]]
            left = {file for file, _ in set(everything(lengths)) - set(used[: done * batch_size])}
            assert {file for file in opened if lengths[file]} <= left


def test_sizes_and_numbers_of_workers_change_neither_the_samples_nor_their_augmentation(distributed):
    def some_steps(saved, stop, workers):
        loader = rc.ElasticLoader(stream(LENGTHS), 6, collate_fn=list, **with_workers(workers))
        loader.load_state_dict(saved)
        return steps(loader, stop)

    loader = rc.ElasticLoader(stream(LENGTHS), 6, collate_fn=list)
    saved, samples = loader.state_dict(), []
    for size, stop, workers in [(2, 5, 2), (4, 9, 0), (1, None, 3)]:
        by_rank = distributed(size).run(some_steps, saved, stop, workers)
        samples += itertools.chain(*global_batches(by_rank))
        saved = by_rank[0][-1][3]
    assert sorted(samples) == sorted(itertools.chain(*loader))
    assert len({sample[2] for sample in samples}) == sum(LENGTHS)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_run_with_kills_and_a_prefetcher_sees_the_batches_of_an_undisturbed_one(distributed, workers):
    def ahead(batches):
        held = []
        for batch in batches:
            yield from held
            held = [batch]
        yield from held

    def function(wrap):
        loader = rc.ElasticLoader(stream(LENGTHS), 8, collate_fn=list, **with_workers(workers))

        @rc.elastic
        def train(state):
            while loader.epoch < 2:
                for batch in wrap(loader):
                    mean = sum(sample[2] for sample in batch) / len(batch)
                    state.means.append(total(mean * loader.weight))
                    state.commit()
            return state.means

        return train(rc.State(loader=loader, means=[]))

    faults = [
        kill(1, after=rc.State.commit, call=4),
        kill(0, before=peers.trade),
        kill(2, before=total, call=40),
    ]
    expected = distributed(3, max_restarts=1).run(function, iter)
    assert distributed(3, max_restarts=3, faults=faults).run(function, ahead) == expected
    assert len(expected[0]) == 42


@pytest.mark.slow
def test_a_checkpoint_resumes_a_stream_at_another_size(distributed, tmp_path):
    def function(stop):
        loader = rc.ElasticLoader(stream(LENGTHS), 8, collate_fn=list)
        state, used = rc.State(loader=loader), []
        state.checkpoint_to(tmp_path)

        @rc.elastic
        def train(state):
            for _ in itertools.islice(loader, stop):
                used.extend(loader.indices)
                state.commit()

        train(state)
        return used

    by_rank = [
        *distributed(3, max_restarts=1).run(function, 7),
        *distributed(2, max_restarts=1).run(function, None),
    ]
    assert sorted(itertools.chain(*by_rank)) == everything(LENGTHS)


@pytest.mark.distributed(world_size=4)
def test_ranks_that_share_a_place_in_the_mesh_get_the_same_samples(rank):
    from torch.distributed.device_mesh import init_device_mesh

    class Noisy:
        def __len__(self):
            return 21

        def __getitem__(self, index):
            return 0, index, random.random()

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    for dataset, lengths in [(stream(LENGTHS), LENGTHS), (Noisy(), [21])]:
        loader = rc.ElasticLoader(dataset, 4, mesh=mesh["dp"], collate_fn=list)
        got = from_all([batch if loader.weight else [] for batch in loader])
        assert got[0] == got[1] and got[2] == got[3]
        assert sorted(sample[:2] for batch in got[0] + got[2] for sample in batch) == everything(lengths)
        whole = rc.ElasticLoader(dataset, 4, mesh=mesh, collate_fn=list)
        assert steps(whole) == steps(rc.ElasticLoader(dataset, 4, collate_fn=list))
    files = ["a", "b"] if rank else ["b", "a"]
    with pytest.raises(rc.RecoveryError, match="ranks 0 and 1 differ in their stream's files"):
        next(iter(rc.ElasticLoader(rc.Shards(files, list), 4)))


def test_a_stream_is_read_once_leaves_the_global_generators_alone_and_keeps_its_order_if_asked():
    opened, before = (
        [],
        (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
    )
    loader = rc.ElasticLoader(stream(LENGTHS, opened), 10, shuffle=False, device="cpu")
    batches = [next(iter(loader)) for _ in range(17)]
    assert [pair for b in batches for pair in zip(*(c.tolist() for c in b[:2]), strict=True)] == everything(
        LENGTHS
    )
    assert opened == list(range(8))
    assert before == (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_streams_of_datasets_resume_exactly(capfd):
    import datasets
    from datasets.distributed import split_dataset_by_node

    def ids(dataset, saved=None, stop=None, **options):
        loader = rc.ElasticLoader(dataset, 7, **options)
        if saved:
            loader.load_state_dict(saved)
        return [
            each for b in itertools.islice(loader, stop) for each in b["id"].tolist()
        ], loader.state_dict()

    plain = datasets.Dataset.from_dict({"id": range(60)}).to_iterable_dataset(num_shards=5)
    chain = (
        plain.map(lambda row: {"id": row["id"] * 2})
        .filter(lambda row: row["id"] % 3)
        .shuffle(1, buffer_size=8)
    )
    mixed = datasets.interleave_datasets([plain, chain], [0.5, 0.5], seed=0)
    for dataset in (chain, chain.with_format("torch"), chain.skip(3).take(30), mixed):
        (whole, _), (begun, saved) = ids(dataset), ids(dataset, stop=3)
        assert sorted(whole) == sorted(int(row["id"]) for row in dataset)
        assert begun + ids(dataset, saved, **with_workers(1))[0] == whole
    assert "cannot be read shard by shard (TakeExamplesIterable)" in capfd.readouterr().err
    with pytest.raises(ValueError, match="give a seed"):
        ids(plain.shuffle())
    with pytest.raises(ValueError, match="leave out split_dataset_by_node"):
        ids(split_dataset_by_node(plain, 0, 2))


def test_mistakes_are_named():
    class Other(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield 1

    def resumed(dataset):
        (loader := rc.ElasticLoader(dataset, 4)).load_state_dict(saved)
        return list(loader)

    ((*_, saved),) = steps(rc.ElasticLoader(stream([9, 9]), 4), 1)
    for mistake, words in [
        (lambda: rc.ElasticLoader(Other(), 1), r"rc\.Shards"),
        (lambda: rc.Shards("*.txt", open), "a list of files"),
        (lambda: rc.Shards([], open), "at least one file"),
        (lambda: rc.ElasticLoader([1], 1, mesh=[0]), "DeviceMesh"),
        (lambda: len(rc.ElasticLoader(stream([1]), 1)), "no length"),
        (
            lambda: steps(rc.ElasticLoader(stream([0, 3]), 4, drop_last=True)),
            "3 samples do not make one batch",
        ),
        (lambda: resumed(stream([9, 9, 9])), "3 shards are not the 2"),
        (lambda: resumed(stream([2, 2])), "has 2 samples, but 4"),
        (lambda: resumed(range(9)), "saved for a stream"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            mistake()


@pytest.mark.distributed(world_size=2)
def test_ranks_stay_in_step_if_only_some_load_the_place_that_all_are_at(rank):
    expected = steps(rc.ElasticLoader(stream([40, 50]), 2, collate_fn=list))
    loader = rc.ElasticLoader(stream([40, 50]), 2, collate_fn=list)
    begun = steps(loader, 4)
    if rank:  # As on entering the elastic function, where the others take rank 0's.
        loader.load_state_dict(loader.state_dict())
    assert begun + steps(loader) == expected


@pytest.mark.parametrize(
    "file",
    [
        "{0}/{1}.tar?key={0}".format,
        "{}/day={}/part-0".format,
        lambda root, n: (f"{root}/all", n),
        lambda root, n: {"path": f"{root}/{n}.tar", "rows": 5},
        lambda root, n: dataclasses.make_dataclass("File", ["path", "rows"])(f"{root}/all", range(n)),
    ],
    ids=["names", "folders", "tuples", "dicts", "dataclasses"],
)
def test_files_may_move_to_another_folder_but_not_change_their_order(file):
    def loader(root, numbers):
        return rc.ElasticLoader(rc.Shards([file(root, n) for n in numbers], lambda _: range(5)), 2)

    ((*_, saved),) = steps(loader("/here", [1, 2]), 1)
    loader("/over/there", [1, 2]).load_state_dict(saved)
    with pytest.raises(ValueError, match="another order"):
        loader("/here", [2, 1]).load_state_dict(saved)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("shuffles", [False, True])
def test_a_hugging_face_streams_files_may_move_but_not_change_their_order(tmp_path, monkeypatch, shuffles):
    import datasets

    def loader(folder, numbers):
        (tmp_path / folder).mkdir(exist_ok=True)
        files = [tmp_path / folder / f"{number}.txt" for number in numbers]
        for file in files:
            file.write_text("a\nb\nc\n")
        options = {"split": "train", "streaming": True, "cache_dir": tmp_path / "cache"}
        dataset = datasets.load_dataset("text", data_files=list(map(str, files)), **options)
        return rc.ElasticLoader(dataset.shuffle(seed=1) if shuffles else dataset, 2)

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)  # Or it would report each load.
    next(iter(begun := loader("here", [1, 2])))
    loader("there", [1, 2]).load_state_dict(begun.state_dict())
    with pytest.raises(ValueError, match="another order"):
        loader("here", [2, 1]).load_state_dict(begun.state_dict())


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_look_at_the_first_batch_costs_no_sample_and_works_in_a_new_worker(distributed, is_stream):
    def here():
        """A moment for a fault."""

    @rc.elastic
    def train(state, validation):
        for numbers in state.loader:
            if state.commits == 2 and rc.generation() == 1:
                here()
            dist.all_reduce(counts := torch.bincount(numbers, minlength=24))
            state.seen += counts
            state.commit()
        return state.seen.tolist(), total(sum(map(len, validation))), rc.generation()

    def function():
        data = rc.Shards([range(12), range(12, 24)], iter) if is_stream else range(24)
        loader, validation = rc.ElasticLoader(data, 6), rc.ElasticLoader(data, 6)
        sizes = [len(next(iter(each))) for each in (loader, validation)]
        return sizes, *train(rc.State(loader=loader, seen=torch.zeros(24)), validation)

    results = distributed(2, max_restarts=1, faults=[kill(1, before=here)]).run(function)
    assert results == [([3, 3], [1] * 24, 24, 2)] * 2
