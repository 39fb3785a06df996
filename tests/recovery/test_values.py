"""How a part flattens, classifies and restores its values, in one process."""

import copy
import pickle
import random
import sys

import numpy
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import reconvene as rc
from reconvene.recovery import flat_values, gpus, random_states
from reconvene.recovery.partitions import Partition
from reconvene.recovery.sharing import Sharing

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")  # torchdata calls it.


def part_of(**values):
    part = Partition()
    for name, value in values.items():
        part.put(name, value)
    return part


def commit(part):
    return {
        name: value._replace(tensors=[tensor.detach().clone() for tensor in value.tensors])
        for name, value in part.flatten().items()
    }


def trained():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.ModuleList([nn.ReLU(), nn.Linear(1, 1)]))
    optimizer = torch.optim.AdamW([{"params": model[0].parameters()}, {"params": model[1].parameters()}])
    model[:2](torch.randn(3, 2)).sum().backward()
    optimizer.step()
    return model, optimizer


def summary(flat):
    """Returns a value's content, with its tensors' addresses."""
    value = flat_values.unflatten(flat.treespec, lambda number: f"at {flat.tensors[number].data_ptr()}")
    return repr(value), flat.buffers


class WithExtraState(nn.Linear):
    def get_extra_state(self):
        return self.in_features


def first_state(optimizer):
    return next(iter(optimizer.state.values()))


CHANGES = {
    "a mode": lambda model, _: model[1].eval(),
    "a frozen parameter": lambda model, _: model[0].bias.requires_grad_(False),
    "an equal parameter": lambda model, _: setattr(model[2][1], "bias", copy.deepcopy(model[2][1].bias)),
    "an equal buffer": lambda model, _: setattr(model[1], "num_batches_tracked", torch.tensor(1)),
    "a first buffer": lambda model, _: model[2][0].register_buffer("seen", torch.ones(1)),
    "persistence": lambda model, _: model[1].register_buffer("running_var", model[1].running_var, False),
    "a removed module": lambda model, _: model[2].__delitem__(0),
    "a class": lambda model, _: setattr(model[0], "__class__", WithExtraState),
    "a parametrization": lambda model, _: nn.utils.parametrizations.weight_norm(model[0]),
    "a hook": lambda model, _: model[0].register_state_dict_post_hook(lambda _, found, *__: found.clear()),
    "a patch": lambda model, _: setattr(model, "state_dict", model[0].state_dict),
    "a rate": lambda _, optimizer: optimizer.param_groups[1].update(lr=0.5),
    "a rate as a tensor": lambda _, optimizer: optimizer.param_groups[1].update(lr=torch.ones(())),
    "a new setting": lambda _, optimizer: optimizer.param_groups[0].update(names=["a"]),
    "a group": lambda model, optimizer: optimizer.add_param_group({"params": model[2].parameters()}),
    "an order": lambda _, optimizer: optimizer.param_groups[0]["params"].reverse(),
    "an equal step": lambda _, optimizer: first_state(optimizer).update(step=torch.ones(())),
    "a list": lambda _, optimizer: first_state(optimizer).update(history=[1]),
    "a counter": lambda _, optimizer: optimizer.state.update(steps=3),
    "no state": lambda _, optimizer: optimizer.state.clear(),
    "an optimizer's hook": lambda _, optimizer: optimizer.register_state_dict_post_hook(lambda *_: {"a": 1}),
}


@pytest.mark.releases
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_flattening_again_sees_every_change(change):
    model, optimizer = trained()
    part = part_of(model=model, optimizer=optimizer)
    before = list(map(summary, part.flatten().values()))
    change(model, optimizer)
    expected = list(map(summary, part_of(model=model, optimizer=optimizer).flatten().values()))
    assert list(map(summary, part.flatten().values())) == expected != before


def test_what_changes_within_a_module_or_an_optimizer_is_not_remembered():
    model, optimizer = trained()
    model[0].__class__ = WithExtraState
    first_state(optimizer)["history"] = history = []
    named = torch.optim.SGD([{"params": model.parameters(), "notes": history}])
    part = part_of(model=model, optimizer=optimizer, named=named)
    before = part.flatten()
    model[0].in_features = 7
    history.append(1)
    assert all(value.treespec != before[name].treespec for name, value in part.flatten().items())


def test_the_same_tensors_come_in_the_same_list():
    (model, optimizer), (hooked, _) = trained(), trained()
    hooked.register_state_dict_pre_hook(lambda *_: None)
    part = part_of(model=model, optimizer=optimizer, hooked=hooked, total=torch.ones(1), steps=0)
    before = part.flatten()
    model.eval()
    optimizer.param_groups[0]["lr"] = 0.5
    optimizer.step()
    part.sealed = True
    part.put("steps", 1)
    for name, value in part.flatten().items():
        assert value.tensors is before[name].tensors and value.buffers is before[name].buffers
        assert value.shards is before[name].shards
    assert len(before["hooked"].buffers) == len(before["model"].buffers) == 3
    content = flat_values.unflatten((flat := part.flatten()["optimizer"]).treespec, flat.tensors.__getitem__)[
        1
    ]
    assert content == optimizer.state_dict()


def test_non_persistent_buffers_are_restored_where_that_is_safe():
    model = nn.Linear(1, 1)
    with torch.inference_mode():
        constant = torch.ones(2)
    buffers = {"hidden": torch.zeros(2), "cache": torch.zeros(2), "constant": constant, "lazy": None}
    for name, buffer in (buffers | {"expanded": torch.zeros(1).expand(3)}).items():
        model.register_buffer(name, buffer, persistent=False)
    saved = commit(part := part_of(model=model))
    assert list(flat_values.unflatten(saved["model"].treespec, int)[1]) == ["weight", "bias"]
    assert saved["model"].buffers == {2, 3}
    model.hidden, model.cache, model.lazy = torch.ones(2), torch.ones(5), torch.ones(1)
    part.restore(saved, from_disk=True)  # The script may compute them differently by now.
    assert model.hidden.tolist() == [1, 1]
    part.restore(saved)
    assert (model.hidden.tolist(), model.cache.tolist(), model.lazy.tolist()) == ([0, 0], [1] * 5, [1])


def test_a_module_that_keeps_what_it_loads_gets_a_copy():
    class Resizing(nn.Module):
        def _load_from_state_dict(self, state, prefix, *_):
            self.queue = state[prefix + "queue"]

    (model := Resizing()).register_buffer("queue", torch.ones(2))
    (part := part_of(model=model)).restore(saved := commit(part))
    saved["model"].tensors[0].zero_()
    assert model.queue.tolist() == [1, 1]


class Counter:
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def test_a_value_is_shared_as_its_type_says():
    model, optimizer = trained()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    kinds = {
        Sharing.REPLICATED: [model, optimizer, model[0].bias, {"a": model, "b": scheduler}],
        Sharing.COMMON: [
            1,
            [],
            torch.ones(1),
            scheduler,
            torch.amp.GradScaler("cpu"),
            rc.ElasticLoader("ab", 1),
        ],
        Sharing.OWN: [Counter(), [model, Counter()], [model, torch.Generator()]],
        Sharing.RANDOM: [
            torch.Generator(),
            [random.Random(), numpy.random.default_rng()],
            numpy.random.RandomState(),
            *random_states.values().values(),
        ],
        Sharing.PER_RANK: [DataLoader("ab"), DistributedSampler("ab", 2, 0)],
    }
    for kind, values in kinds.items():
        assert [part_of(value=value).sharing("value") for value in values] == [kind] * len(values)


def test_structures_are_equal_if_the_states_fit():
    def structures(width, layer):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, width))
        part = part_of(optimizer=torch.optim.SGD(model[layer].parameters()), model=model)
        return part.structure("model"), part.structure("optimizer")

    first = structures(1, 0)
    for other, expected in [((1, 0), [True, True]), ((3, 0), [False, True]), ((1, 1), [True, False])]:
        assert [a == b for a, b in zip(first, structures(*other), strict=True)] == expected


def test_generators_go_on_from_a_commit_under_their_old_names():
    python, new, old = random.Random(1), numpy.random.default_rng(1), numpy.random.RandomState(1)
    part = part_of(python=python, others={"new": new, "old": old}, **random_states.values())
    draws = [
        *(python.random, new.random, old.randn, random.random, random.gauss),
        *(numpy.random.rand, numpy.random.randn, lambda: torch.randn(1).item()),
    ]
    for draw in draws:
        for _ in range(3):  # Every second normal number comes from a spare one, and moves no generator.
            saved, expected = commit(part), draw()
            part.restore(saved)
            assert draw() == expected
    assert not any(b"reconvene" in value.treespec or value.tensors for value in saved.values())


def test_global_generators_load_nothing_and_start_nothing(monkeypatch):
    monkeypatch.delitem(sys.modules, "numpy.random")
    part = part_of(**random_states.values())
    part.restore(commit(part))
    assert "numpy.random" not in sys.modules and not torch.cuda.is_initialized()


def test_a_gpus_random_state_goes_to_this_ranks_own(monkeypatch):
    loaded = {}
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: torch.tensor([device.index]).byte())
    monkeypatch.setattr(
        torch.cuda, "set_rng_state", lambda state, to: loaded.update({to.index: state.item()})
    )

    def run_as(rank):
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        monkeypatch.setattr(gpus, "in_use", lambda: [torch.device("cuda", 0), torch.device("cuda", rank)])
        return part_of(**random_states.values())

    saved = commit(run_as(3))
    run_as(5).restore(saved)
    assert loaded == {5: 3, 0: 0}


@pytest.mark.parametrize("steps", [0, 2, 4])
def test_a_stateful_loader_draws_nothing_after_a_restore(steps):
    from torchdata.stateful_dataloader import StatefulDataLoader  # Not every release's environment has it.

    def start():
        loader = StatefulDataLoader(TensorDataset(torch.arange(4)), shuffle=True)
        return loader, part_of(**random_states.values(), loader=loader)

    def two_epochs(batches, loader):
        return [(x.item(), torch.rand(1).item()) for each in (batches, loader) for (x,) in each]

    loader, part = start()
    assert part.sharing("loader") is Sharing.PER_RANK
    batches = iter(loader) if steps else loader
    for _ in range(steps):
        next(batches)
    saved = pickle.dumps(commit(part))
    expected = two_epochs(batches, loader)
    loader, part = start()
    part.restore(pickle.loads(saved))
    assert two_epochs(loader, loader) == expected


@pytest.mark.parametrize("pack", [list, tuple, lambda each: dict(enumerate(each)), next])
def test_frozen_parameters_are_restored_in_their_module(pack):
    teacher = nn.Linear(2, 2).requires_grad_(False)
    part, before = part_of(teacher=pack(teacher.parameters())), teacher.weight.tolist()
    saved = commit(part)
    teacher.weight.add_(1)
    part.restore(saved)
    assert teacher.weight.tolist() == before
    assert next(flat_values.leaves(part.values["teacher"], torch.Tensor))[1] is teacher.weight


def test_kept_values_stay_whether_they_were_saved_or_not():
    saved = commit(part_of(a=1, b=1))
    part = part_of(a=2, b=2, c=2, counter=Counter())
    part.restore(saved, keep=["b", "counter"])
    assert (part.values["a"], part.values["b"], list(part.values)) == (1, 2, ["a", "b", "counter"])
