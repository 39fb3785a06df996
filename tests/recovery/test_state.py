"""State in a world of one."""

import collections
import copy
import random

import numpy
import pytest
import torch
import torch.distributed as dist

import reconvene as rc

pytestmark = pytest.mark.distributed(world_size=1)


def inside(state):
    """Runs the decorated function at once, as an elastic one."""
    return lambda function: rc.elastic(lambda _: function())(state)


def test_training_goes_on_from_a_rollback_as_if_the_lost_steps_never_were():
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4))
    extra = [torch.ones(4, requires_grad=True)]
    optimizer = torch.optim.AdamW([*model.parameters(), *extra])
    schedulers = {"main": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)}
    scaler, generator = torch.amp.GradScaler("cpu", growth_interval=2), torch.Generator().manual_seed(1)
    state = rc.State(
        model=model, extra=extra, optimizer=optimizer, schedulers=schedulers, scaler=scaler, dice=generator
    )

    def step(*, cut_short=False):
        scaler.scale((model(torch.randn(5, 3, generator=generator)) * extra[0]).square().sum()).backward()
        scaler.unscale_(optimizer)
        if not cut_short:
            scaler.step(optimizer)
            scaler.update()
            schedulers["main"].step()
            optimizer.zero_grad()

    def everything():
        return copy.deepcopy(
            [
                model.state_dict(),
                extra,
                optimizer.state_dict()["state"],
                schedulers["main"].get_last_lr(),
                scaler.get_scale(),
            ]
        )

    @inside(state)
    def _():
        step()
        state.commit()
        for _ in range(3):
            step()
        expected = everything()
        for _ in range(2):
            step(cut_short=True)
            state.rollback()
            for _ in range(3):
                step()
            torch.testing.assert_close(everything(), expected, rtol=0, atol=0)


def test_values_that_are_changed_in_place_are_rolled_back_under_every_name():
    history, counts, array, tensor = [[1]], collections.Counter(a=2), numpy.zeros(2), torch.zeros(2)
    state = rc.State(
        history=history, counts=counts, array=array, tensor=tensor, dice=random.Random(0), gone=1
    )

    @inside(state)
    def _():
        state.nested = {"loss": (torch.ones(1, requires_grad=True) * 2), "sparse": torch.eye(2).to_sparse()}
        state.commit()
        first_throw = state.dice.random()
        for _ in range(2):
            history[0].append(2)
            history.append(3)
            counts.update("ab")
            array[0] = tensor[0] = 5
            state.nested["loss"].detach().add_(1)
            state.later = 1
            del state.gone
            state.rollback()
            assert (history, counts, array[0], tensor[0], state.gone) == ([[1]], {"a": 2}, 0, 0, 1)
            assert state.history is history and state.tensor is tensor and not hasattr(state, "later")
            assert state.nested["loss"] == 2 and state.nested["sparse"].is_sparse
            assert state.dice.random() == first_throw


def test_a_rollback_never_writes_into_what_a_value_was_borrowed_from():
    data = torch.arange(3.0)
    state = rc.State(last=data[0])

    @inside(state)
    def _():
        state.last = data[1]
        state.commit()
        state.last = data[2]
        state.rollback()

    assert state.last == 1 and data.tolist() == [0, 1, 2]


def test_a_module_that_changes_its_structure_is_committed_as_it_is_now():
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(1))
    state = rc.State(model=model)

    @inside(state)
    def _():
        for change in (
            lambda: setattr(model[0], "running_mean", torch.ones(1)),
            lambda: model.append(torch.nn.Linear(1, 1)),
            lambda: setattr(model[1].weight, "data", torch.ones(2, 2)),
            model.double,
        ):
            change()
            expected = copy.deepcopy(model.state_dict())
            state.commit()
            for tensor in model.state_dict().values():
                tensor.fill_(7)
            state.rollback()
            torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


def test_a_commit_calls_a_hooked_state_dict_each_time():
    model = torch.nn.Linear(1, 1)
    state, called = rc.State(model=model), []

    @inside(state)
    def _():
        model.register_state_dict_pre_hook(lambda module, *_: called.append(module))
        state.commit()
        state.commit()

    assert called == [model, model]


def test_tied_weights_are_committed_once():
    model = torch.nn.Sequential(torch.nn.Embedding(3, 2), torch.nn.Linear(2, 3, bias=False))
    model[1].weight = model[0].weight
    inside(state := rc.State(model=model))(state.commit)
    assert [len(record.tensors(("", "model"))) for record in state._state_store.memory.node.records()] == [
        1,
        1,
    ]


def test_a_commit_reuses_its_buffers_and_needs_no_collective():
    state = rc.State(model=torch.nn.Linear(9, 9), grows=torch.zeros(1))

    def buffers():
        return [file.data(0).data_ptr() for file in state._state_store.memory.node.own if file.size]

    @inside(state)
    def _():
        state.commit()
        before, collectives = buffers(), dist.group.WORLD._get_sequence_number_for_group()
        for size in (2, 3):
            state.grows = torch.ones(size)
            state.commit()
        assert buffers() == before and len(before) == 2
        assert dist.group.WORLD._get_sequence_number_for_group() == collectives
        state.rollback()
        assert state.grows.tolist() == [1, 1, 1] and state.commits == 3


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda: rc.State(commit=1), AttributeError, "'commit' cannot name a value"),
        (lambda: rc.State(both=[torch.nn.ReLU(), 1]), TypeError, "state.both mixes"),
        (lambda: rc.State().missing, AttributeError, "no 'missing'"),
        (lambda: rc.elastic(print)(rc.State(f=lambda: 0)), rc.RecoveryError, "state.f cannot be committed"),
        (lambda: rc.elastic(print)({}), TypeError, "must be an rc.State"),
        (lambda: rc.elastic(lambda state: (yield)), TypeError, "not a generator"),
        (lambda: rc.elastic(rc.elastic(print))(rc.State()), rc.RecoveryError, "cannot call another"),
        (
            lambda: rc.elastic(setattr)(rc.State(), "net", torch.nn.ReLU()),
            rc.RecoveryError,
            "state.net cannot be set",
        ),
        (lambda: rc.State().rollback(), rc.RecoveryError, "no commit"),
        (lambda: rc.State().checkpoint_to("/dev/null"), rc.RecoveryError, "it is not a directory"),
        (lambda: rc.State().checkpoint_to("x", keep=0), ValueError, "keep must be"),
        (lambda: rc.State().checkpoint_to("x", every_seconds=0), ValueError, "every_seconds must be"),
        (lambda: rc.ProcessSet([0, 0]), ValueError, "different slots"),
        (lambda: rc.ProcessSet.by(lambda member: 1), TypeError, "top level of a module"),
        (lambda: rc.ProcessSet([5]).group, rc.RecoveryError, r"ProcessSet\(\[5\]\) is inactive"),
        (lambda: rc.ProcessSet([5]).rank(), ValueError, "check .included"),
    ],
)
def test_mistakes_are_named(mistake, error, words):
    with pytest.raises(error, match=words):
        mistake()
