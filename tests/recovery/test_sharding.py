"""Sharded values are flattened with no collective, and restored at the same size or at another."""

import copy
import types
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import reconvene as rc
from reconvene._compat.torch.fsdp1 import FlatRange
from reconvene.recovery import flat_values
from reconvene.recovery.flat_values import FlatValue
from reconvene.recovery.frozen_base import FrozenBase
from reconvene.recovery.partitions import Partition
from reconvene.recovery.sharding import layouts, resharding
from reconvene.recovery.sharing import Sharing

with warnings.catch_warnings(action="ignore"):  # It uses torch.jit.script.
    from torch.distributed.optim import ZeroRedundancyOptimizer

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*torch.jit:DeprecationWarning")


class Net(nn.Module):
    """Has uneven shards, empty ones, a tied weight and buffers."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(5, 6), nn.Linear(6, 5)
        self.first, self.second, self.head = nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 1)
        self.second.weight = self.first.weight
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("scale", torch.ones(5), persistent=False)

    def forward(self, x):
        self.calls += 1
        self.scale = self.scale * 0.9
        x = self.down(self.up(x * self.scale).tanh()).tanh()
        return self.head(self.second(self.first(x).tanh())) + self.calls


def part_of(**values):
    part = Partition()
    for name, value in values.items():
        part.put(name, value)
    return part


def build(mode, seed=0):
    torch.manual_seed(seed)
    model, size = Net().double(), dist.get_world_size()
    if mode in ("tp", "fsdp2+tp"):
        mesh = init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("dp", "tp"))
        parallelize_module(model, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        if mode == "fsdp2+tp":
            fully_shard(model, mesh=mesh["dp"])
    elif mode in ("fsdp2", "hsdp"):
        shape, names = ((size,), ("shard",)) if mode == "fsdp2" else ((2, size // 2), ("copy", "shard"))
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
        fully_shard(model.up, mesh=mesh)
        fully_shard(model, mesh=mesh)
    elif mode.startswith("fsdp1"):
        options = {"device_id": torch.device("cpu"), "use_orig_params": "flat" not in mode}
        if "pairs" in mode:
            options["process_group"] = dist.new_subgroups(2)[0]
        if "whole" in mode:
            options["sharding_strategy"] = ShardingStrategy.NO_SHARD
        if "kept" in mode:  # The parameters stay gathered from the forward pass to the backward one.
            options["sharding_strategy"] = ShardingStrategy.SHARD_GRAD_OP
        if "mixed" in mode:
            options["mixed_precision"] = MixedPrecision(torch.float32, buffer_dtype=torch.float32)
        model.up = FullyShardedDataParallel(model.up, **options)
        model.down = checkpoint_wrapper(model.down)
        model = FullyShardedDataParallel(model, **options)
    if mode.startswith("zero"):
        group = dist.new_subgroups(2)[0] if "pairs" in mode else None
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, group, lr=0.1)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, foreach=False)
    return part_of(
        model=model, optimizer=optimizer, scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
    )


def batch():
    return torch.linspace(-1, 1, 15, dtype=torch.float64).view(3, 5)


def train(part, steps=2):
    """Returns the losses. All ranks have the same batch, so they do not depend on the sharding."""
    losses = []
    for _ in range(steps):
        part.values["optimizer"].zero_grad()
        (loss := part.values["model"](batch()).square().mean()).backward()
        part.values["optimizer"].step()
        part.values["scheduler"].step()
        losses.append(loss.item())
    return losses


def commit(part):
    return {
        name: value._replace(
            tensors=[tensor.detach().clone() for tensor in value.tensors],
            specs=flat_values.specs_of(value.tensors),
        )
        for name, value in part.flatten().items()
    }


def gather(saved):
    dist.all_gather_object(everyone := [None] * dist.get_world_size(), saved)
    return everyone


def reshard(everyone, part):
    saved = {}
    for name in everyone[0]:
        shares = [each[name] for each in everyone]
        whole = resharding.merge([share._replace(tensors=[]) for share in shares])
        bare = [tensor._replace(path=(), pieces=[]) for tensor in whole.tensors]
        saved[name], places = part.select(name, whole._replace(tensors=bare))
        for target, (number, offsets) in zip(saved[name].tensors, places, strict=True):
            target.fill_(-99)
            for piece in whole.tensors[number].pieces:
                if slices := resharding.overlap(piece.offsets, piece.shape, offsets, target.shape):
                    target[slices[1]] = shares[piece.source].tensors[piece.number][slices[0]]
    part.restore(saved)
    for value in saved.values():  # Nothing may have kept them.
        for tensor in value.tensors:
            tensor.fill_(-99)


@pytest.mark.slow
@pytest.mark.distributed(world_size=4)
@pytest.mark.parametrize(
    "modes",
    [
        ["plain", "fsdp2", "hsdp", "tp", "fsdp2+tp", "plain"],
        ["fsdp2", "fsdp1", "fsdp1 pairs", "fsdp1 whole", "zero", "zero pairs", "fsdp1 kept", "plain", "zero"],
        ["fsdp1 flat", "fsdp1 flat pairs", "fsdp1 flat whole", "fsdp1 flat kept"],
    ],
    ids=["DTensors", "FSDP1 and ZeRO", "flat parameters"],
)
def test_training_goes_on_unchanged_through_each_way_of_sharding(modes):
    expected, everyone = train(build("plain"), 2 * len(modes) + 2), None
    for index, mode in enumerate(modes):
        part = build(mode, seed=index)
        assert (part.sharing("optimizer") is Sharing.SHARDED) == part.holds_groups() == (mode != "plain")
        assert (part.sharing("model") is Sharing.SHARDED) == mode.startswith(("fsdp", "hsdp", "tp"))
        if everyone:
            reshard(everyone, part)
        assert train(part) == pytest.approx(expected[2 * index :][:2], rel=1e-9), mode
        saved = commit(part)
        assert len(saved["model"].buffers) == 2
        assert all(type(tensor) is torch.Tensor for value in saved.values() for tensor in value.tensors)
        everyone, following = gather(saved), train(part)
        part.values["model"](batch())  # It leaves parameters gathered.
        if dist.get_rank() == 0:  # A collective would hang.
            part.restore(part.flatten() | saved)
        for each in (part, build(mode, seed=99)):
            each.restore(saved)
            assert train(each) == following, mode
    whole = resharding.merge([each["model"] for each in everyone])
    state = flat_values.unflatten(whole.treespec, lambda number: whole.tensors[number].shape)[1]
    assert state == {key: value.shape for key, value in Net().state_dict().items()}
    assert len(whole.tensors) == 11


@pytest.mark.distributed(world_size=4)
def test_a_frozen_base_has_one_checksum_however_it_is_sharded():
    def base_of(mode, seed=0):
        base = FrozenBase(dict(build(mode, seed).values["model"].named_parameters()))
        base.add_up(gather(base.shard_sums()))
        return base

    saved = base_of("plain").state_dict()
    for mode in ("fsdp2", "hsdp", "tp", "fsdp2+tp"):
        assert base_of(mode).state_dict() == saved, mode
    with pytest.raises(layouts.LayoutError, match="the frozen weights differently"):
        base_of("fsdp2", seed=1).load_state_dict(saved)


@pytest.mark.distributed(world_size=2)
@pytest.mark.parametrize("mode", ["fsdp2", "fsdp1", "fsdp1 flat"])
def test_a_commit_between_the_forward_and_the_backward_pass_has_the_shards_and_changes_nothing(mode):
    part, expected = build(mode), train(build("plain"), 3)
    train(part, 1)
    before = commit(part)
    part.values["optimizer"].zero_grad()
    loss = part.values["model"](batch()).square().mean()
    for name, value in commit(part).items():
        assert value.shards == before[name].shards
        assert all(torch.equal(value.tensors[each], before[name].tensors[each]) for each in value.shards)
    loss.backward()
    part.values["optimizer"].step()
    part.values["scheduler"].step()
    assert train(part, 1) == pytest.approx(expected[2:], rel=1e-9)


@pytest.mark.distributed(world_size=2)
@pytest.mark.parametrize("mode", ["fsdp1 mixed", "fsdp1 flat mixed", "fsdp1 whole mixed"])
def test_a_rollback_after_a_forward_pass_in_mixed_precision_goes_on_training(mode):
    train(part := build(mode), 1)
    saved, expected = commit(part), train(part)
    part.values["model"](batch())
    part.restore(saved)
    assert train(part) == expected


@pytest.mark.distributed(world_size=2)
def test_a_sharded_module_is_flattened_anew_only_when_its_shards_are_replaced():
    train(part := build("fsdp2"), 1)
    before = part.flatten()
    train(part, 1)
    part.values["model"](batch())
    part.values["model"].scale = before["model"].tensors[-1]
    assert all(part.flatten()[name].tensors is before[name].tensors for name in ("model", "optimizer"))
    part.values["model"].float()
    assert {tensor.dtype for tensor in part.flatten()["model"].tensors} == {torch.float32}


class Average:
    def __init__(self, tensors):
        self.tensors = tensors

    def state_dict(self):
        return {"tensors": self.tensors}

    def load_state_dict(self, state):
        self.tensors = state["tensors"]


@pytest.mark.distributed(world_size=2)
def test_dtensors_in_other_values_are_restored_even_where_a_new_process_has_none_yet():
    def make(mesh, whole):
        def spread(placement):
            return distribute_tensor(whole, mesh, [placement])

        return part_of(
            plain=spread(Shard(1)),
            nested={
                "a": [spread(Replicate()), whole.clone()],
                "b": types.SimpleNamespace(c=spread(Shard(0))),
            },
            average=Average([spread(Shard(0))]),
            lazy=Average([]),
        )

    whole, both = torch.arange(15.0).view(3, 5), init_device_mesh("cpu", (2,))
    part = make(both, whole)
    part.sealed = True
    part.put("later", part.values["plain"] * 2)
    assert part.sharing("lazy") is Sharing.OWN
    part.values["lazy"].tensors.append(part.values["plain"] * 3)
    assert set(map(part.sharing, part.values)) == {Sharing.SHARDED}
    everyone = gather(saved := commit(part))
    alone = init_device_mesh("cpu", (2, 1), mesh_dim_names=("other", "one"))["one"]
    for mesh in (both, DeviceMesh.from_group(alone.get_group(), "cpu")):
        new = make(mesh, torch.zeros(3, 5))
        plain = new.values["plain"]
        if mesh is both:
            new.restore(saved)
        else:
            reshard(everyone, new)
        values = types.SimpleNamespace(**new.values)
        found = [plain, values.nested["a"][0], values.nested["b"].c, *values.average.tensors]
        for tensor in (*found, values.later / 2, values.lazy.tensors[0] / 3):
            assert tensor.device_mesh == mesh and torch.equal(tensor.full_tensor(), whole)
        assert type(values.nested["a"][1]) is torch.Tensor and values.later.placements == (Shard(1),)


@pytest.mark.distributed(world_size=2)
def test_what_cannot_be_committed_or_restored_is_named():
    mesh, fsdp1 = init_device_mesh("cpu", (2,)), build("fsdp1")
    uneven = DTensor.from_local(
        torch.ones(1 + 2 * dist.get_rank()), mesh, [Shard(0)], shape=(4,), stride=(1,)
    )
    overlapping = ZeroRedundancyOptimizer(Net().parameters(), torch.optim.SGD, overlap_with_ddp=True, lr=1)
    for value, words in [
        (DTensor.from_local(torch.ones(2), mesh, [Partial()]), "full_tensor"),
        (uneven, "its placements give"),
        (fsdp1.values["optimizer"], "outermost wrapper"),
        (fsdp1.values["model"].module, "outermost wrapper"),
        (overlapping, "overlap_with_ddp"),
    ]:
        with pytest.raises(rc.RecoveryError, match=f"state.odd cannot be committed.*{words}"):
            part_of(odd=value).flatten()
    for mode in ("fsdp2", "fsdp1", "zero"):
        train(part := build(mode), 1)
        with pytest.raises(rc.RecoveryError, match=r"state\.(model|optimizer) cannot be restored"):
            part.restore(gather(commit(part))[1 - dist.get_rank()])
    with pytest.raises(rc.RecoveryError, match=r"shards of up\.weight do not make up the whole"):
        resharding.merge([commit(build("fsdp2"))["model"]])
    mixed = part_of(mixed={"tensor": distribute_tensor(torch.ones(2), mesh), "seen": dist.get_rank()})
    with pytest.raises(rc.RecoveryError, match="differ in seen"):
        resharding.merge(gather(commit(mixed)["mixed"]))


@pytest.mark.distributed(world_size=2)
def test_the_inner_optimizer_of_zero_is_known_for_one():
    def with_inner(seed):
        whole = build("zero", seed)
        assert whole.optimizers() == [whole.values["optimizer"].optim]
        return whole, part_of(**whole.values | {"optimizer": whole.values["optimizer"].optim})

    (whole, part), (new_whole, new) = with_inner(0), with_inner(1)
    assert part.holds_groups() and part.sharing("optimizer") is Sharing.REPLICATED
    assert [len(set(gather(part.structure(name)))) for name in ("model", "optimizer")] == [1, 2]
    train(whole)
    new.restore(commit(part))
    assert train(new_whole) == train(whole)


@pytest.mark.distributed(world_size=4)
def test_tensor_parallelism_needs_a_loader_with_a_mesh():
    loader = rc.ElasticLoader(range(8), 4)
    with_mesh = copy.copy(loader)
    with_mesh.mesh = init_device_mesh("cpu", (4,), mesh_dim_names=("meant to differ",))
    assert part_of(loader=with_mesh).holds_groups() and not part_of(loader=loader).holds_groups()
    assert part_of(model=nn.parallel.DistributedDataParallel(Net())).holds_groups()
    for mode in ("fsdp2", "hsdp"):
        values = build(mode).values
        copies = [nn.Parameter(each.detach().clone()) for each in values["model"].parameters()]
        average = nn.ParameterList(copies)
        part_of(**values, average=average, loader=loader).check()
    for mode in ("tp", "fsdp2+tp"):
        part_of(**(values := build(mode).values), loader=with_mesh).check()
        with pytest.raises(rc.RecoveryError, match=r"state\.model uses tensor parallelism.*mesh="):
            part_of(**values, loader=loader).check()
        meshes = (each.device_mesh for each in values["model"].parameters() if hasattr(each, "device_mesh"))
        whole = max(meshes, key=lambda mesh: mesh.ndim)
        with pytest.raises(rc.RecoveryError, match="only the data-parallel part"):
            part_of(**values, loader=rc.ElasticLoader(range(8), 4, mesh=whole)).check()


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_any_range_of_a_flat_parameter_is_a_few_blocks_of_the_whole(memory_format):
    whole = torch.arange(24).view(2, 3, 2, 2).contiguous(memory_format=memory_format)
    flat = whole.as_strided((24,), (1,))
    for start in range(25):
        for count in range(25 - start):
            layout = FlatRange(tuple(whole.shape), whole.stride(), start, count, (count,))
            blocks = layouts.split(layout, flat[start : start + count].clone())
            assert len(blocks) <= 7 and sum(block.tensor.numel() for block in blocks) == count
            for tensor, shape, offsets in blocks:
                assert torch.equal(
                    tensor, whole[resharding.overlap((0,) * 4, shape, offsets, tensor.shape)[0]]
                )


def test_blocks_that_only_touch_do_not_overlap_and_a_value_without_tensors_merges():
    assert resharding.overlap((0, 0), (2, 3), (2, 0), (2, 3)) is None
    assert resharding.overlap((), (), (), ()) == ((), ())
    flat = part_of(steps=3).flatten()["steps"]
    assert resharding.merge([flat, FlatValue(flat.treespec, [])]) == (flat.treespec, [])
