"""State that is sharded, or differs by rank, goes through a checkpoint."""

import random
import shutil
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import reconvene as rc
from reconvene.cli.main import main
from reconvene.recovery.checkpoint import planning
from reconvene.recovery.flat_values import FlatValue
from reconvene.recovery.sharing import Sharing
from tests.support.checkpoints import commits

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*torch.jit:DeprecationWarning")
KINDS = ["fsdp2", "hsdp", "tp", "fsdp1", "zero"]


def parallel(kind):
    """Returns a model and its optimizer. All ranks train on one batch, so the size changes no result."""
    torch.manual_seed(0)
    model, size = nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 7)).double(), dist.get_world_size()
    if kind == "fsdp1":
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    elif kind == "tp":
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        parallelize_module(model, init_device_mesh("cpu", (size,)), plan)
    elif kind in ("fsdp2", "hsdp"):
        shape, names = ((size,), ("shard",)) if kind == "fsdp2" else ((size, 1), ("replicate", "shard"))
        fully_shard(model, mesh=init_device_mesh("cpu", shape, mesh_dim_names=names))
    if kind.startswith("zero"):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01, eps=1e-4)
        return model, optimizer
    return model, torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-4)


def train_parallel(kind, folder, steps):
    model, optimizer = parallel(kind)
    state = rc.State(model=model, optimizer=optimizer.optim if kind == "zero_inner" else optimizer)
    batch = torch.linspace(-1, 1, 15, dtype=torch.float64).view(3, 5)
    if folder:
        state.checkpoint_to(folder)

    @rc.elastic
    def train(state):
        began = state.commits
        while state.commits < steps:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            state.commit()
        return began

    began = train(state)
    with torch.no_grad():
        return began, model(batch).flatten().tolist()


@pytest.mark.slow
def test_each_kind_of_sharding_resumes_at_other_sizes_and_is_a_whole_model_to_other_tools(
    distributed, tmp_path
):
    def stage(steps, kinds=KINDS):
        rc.init()
        return {kind: train_parallel(kind, tmp_path / kind, steps) for kind in kinds}

    distributed(3).run(lambda: stage(2))
    distributed(2).run(lambda: stage(2, ["zero_inner"]))
    results = distributed(2).run(lambda: stage(4, [*KINDS, "zero_inner"]))
    _, expected = distributed(2).run(lambda: train_parallel("plain", None, 4))[0]
    for result in results:
        assert result == dict.fromkeys([*KINDS, "zero_inner"], (2, pytest.approx(expected, rel=1e-9)))
    model = nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 7)).double()
    for kind in KINDS:
        assert main(["export", str(tmp_path / kind), str(tmp_path / "weights.pt")]) == 0
        model.load_state_dict(torch.load(tmp_path / "weights.pt"))
        output = model(torch.linspace(-1, 1, 15, dtype=torch.float64).view(3, 5))
        assert output.flatten().tolist() == pytest.approx(expected, rel=1e-9), kind
        dcp_to_torch_save(tmp_path / kind / "commit-000000004", tmp_path / "plain.pt")
        plain = torch.load(tmp_path / "plain.pt")
        assert plain["model.2.weight"].equal(model[2].weight), kind
        assert plain["optimizer.state.2.exp_avg"].shape == (7, 12), kind
    stored = FileSystemReader(tmp_path / "hsdp/commit-000000004").read_metadata().state_dict_metadata
    assert len(stored["model.2.weight"].chunks) == 1


def test_format_2_with_fsdp2_resumes_at_another_size(distributed, saved):
    shutil.copytree(Path(__file__).with_name("format_2_sharded"), saved)

    def function(folder):
        rc.init()
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 2))
        fully_shard(model, mesh=init_device_mesh("cpu", (3,)))
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        state = rc.State(model=model, optimizer=optimizer, generator=torch.Generator())
        state.checkpoint_to(folder)

        @rc.elastic
        def train(state):
            began = state.commits
            while state.commits < 3:
                optimizer.zero_grad()
                model(torch.ones(1, 3)).square().sum().backward()
                optimizer.step()
                state.commit()
            return began, state.generator.initial_seed()

        return train(state), model[1].weight.full_tensor().flatten().tolist()

    (_, expected), *_ = distributed(3).run(lambda: function(saved.with_name("new")))
    assert distributed(3).run(lambda: function(saved)) == [((2, 5), pytest.approx(expected, rel=1e-4))] * 3


def train_with_noise(folder, steps, seed, *, is_sharded=False):
    """Returns the buffers and the next draws at the entry, and the weights at the end."""
    rc.init()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 300), nn.BatchNorm1d(300), nn.Dropout(0.5), nn.Linear(300, 300))
    if is_sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    torch.manual_seed(seed + dist.get_rank())
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    own, equal = random.Random(seed + dist.get_rank()), torch.Generator().manual_seed(seed)
    state = rc.State(model=model, optimizer=optimizer, own=own, equal=equal)
    state.checkpoint_to(folder)

    def now():
        return model[1].running_mean[0].item(), hash(state.own.getstate()[1]), state.equal.initial_seed()

    @rc.elastic
    def train(state):
        at_entry = now()
        while state.commits < steps:
            optimizer.zero_grad()
            model(torch.randn(6, 4) + state.own.random()).square().mean().backward()
            for parameter in () if is_sharded else model.parameters():
                dist.all_reduce(parameter.grad)
            optimizer.step()
            state.commit()
        return at_entry

    at_entry, weight = train(state), model[3].weight
    return at_entry, now(), (weight.full_tensor() if is_sharded else weight).sum().item()


@pytest.mark.parametrize("is_sharded", [False, True], ids=["replicated", "sharded"])
def test_dropout_generators_and_buffers_come_back_to_their_ranks(distributed, tmp_path, is_sharded):
    def run(size, folder, steps, seed):
        return distributed(size).run(
            lambda: train_with_noise(tmp_path / folder, steps, seed, is_sharded=is_sharded)
        )

    expected, first, resumed = run(2, "whole", 4, 10), run(2, "saved", 2, 10), run(2, "saved", 4, 20)
    assert first[0][1] != first[1][1] and [each[0] for each in resumed] == [each[1] for each in first]
    assert [each[1:] for each in resumed] == [each[1:] for each in expected]
    *stayed, (buffer, own, equal) = (each[0] for each in run(3, "saved", 4, 30))
    assert stayed == [each[1] for each in resumed]
    assert (buffer, own, equal) == (stayed[0][0], hash(random.Random(32).getstate()[1]), 10)
    files = [path.name.split("_")[2] for path in (tmp_path / "saved/commit-000000004").glob("*.distcp")]
    assert sorted(files) == (["0", "1", "all"] if is_sharded else ["0", "all"])


class Stream:
    """Each rank reads every so many of the numbers."""

    def __init__(self):
        self.next = dist.get_rank()

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def read_stream(folder, steps):
    rc.init()
    state = rc.State(stream=Stream(), seen=[], large=torch.zeros(100_000))
    state.checkpoint_to(folder)

    @rc.elastic
    def train(state):
        while state.commits < steps:
            state.seen.append(state.stream.next)
            state.large += state.stream.next
            state.stream.next += dist.get_world_size()
            state.commit()

    train(state)
    return state.seen, state.large.unique().item()


def test_a_stream_for_each_rank_goes_on_where_it_was(distributed, saved):
    distributed(2).run(lambda: read_stream(saved, 2))
    assert distributed(2).run(lambda: read_stream(saved, 4)) == [([0, 2, 4, 6], 12), ([1, 3, 5, 7], 16)]


@pytest.mark.parametrize(("saving", "names"), [(3, "state.large, state.seen"), (1, "state.stream differs")])
def test_what_differs_by_rank_is_refused_at_another_size_on_all_ranks(distributed, saved, saving, names):
    def refusal():
        with pytest.raises(rc.RecoveryError, match=f"the state needs {saving} workers, as {names}"):
            read_stream(saved, 4)

    distributed(saving).run(lambda: read_stream(saved, 2))
    distributed(2).run(refusal)
    assert commits(saved) == [2]


def test_a_large_model_that_only_a_checkpoint_finds_to_differ_is_saved_for_each_rank(distributed, saved):
    def function():
        rc.init()
        model = nn.Linear(300, 300, bias=False)
        (state := rc.State(model=model)).checkpoint_to(saved, every_commits=100)

        @rc.elastic
        def train(state):
            at_entry = model.weight[-1, -1].item()
            has_saved = torch.tensor(0)
            while not has_saved:
                if state.commits == 99:  # No sample has this element.
                    model.weight.data[-1, -1] = dist.get_rank()
                state.commit()
                dist.all_reduce(has_saved.fill_(len(commits(saved))), dist.ReduceOp.MIN)
                time.sleep(0.1 if state.commits >= 100 else 0)
            return at_entry

        return train(state)

    distributed(2).run(function)
    assert 100 <= commits(saved)[0] < 200
    assert distributed(2).run(function) == [0, 1]


def test_the_keys_do_not_grow_with_the_ranks():
    def summary(rank):
        values = {("", "model"): FlatValue(b"same", []), ("", "random"): FlatValue(b"%d" % rank, [])}
        sharings = dict(zip(values, [Sharing.REPLICATED, Sharing.RANDOM], strict=True))
        return planning.summarize(planning.RankValues(rank, ("",), values, sharings, {}, (), (), {}))

    plan = planning.Plan([summary(rank) for rank in range(1000)], 1000)
    assert [task.keyed for task in plan.tasks.values()] == [[("", "model")], *[[]] * 999]
    assert all(task.own == [("", "random")] for task in plan.tasks.values())
    assert plan.is_possible and not plan.outlines[""].per_rank


def test_shards_that_cannot_be_unpickled_are_kept_for_each_rank():
    def summary(rank):
        values = {("", "model"): FlatValue(b"cnowhere\nModel\n.", [])}
        sharings = dict.fromkeys(values, Sharing.SHARDED)
        return planning.summarize(planning.RankValues(rank, ("",), values, sharings, {}, (), (), {}))

    plan = planning.Plan([summary(0), summary(1)], 2)
    assert [task.own for task in plan.tasks.values()] == [[("", "model")]] * 2
    assert plan.is_possible and plan.outlines[""].per_rank == ["model"]
