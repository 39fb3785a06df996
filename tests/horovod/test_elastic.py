import random

import pytest
import torch

import reconvene as rc
import reconvene.horovod.torch as hvd
from reconvene.horovod.common.elastic import ObjectState, State
from reconvene.horovod.common.exceptions import HostsUpdatedInterrupt
from reconvene.horovod.torch.elastic import state as states
from reconvene.testing import freeze, kill


def here():
    """Marks the point at which a fault is injected."""


def train():
    hvd.init()
    torch.manual_seed(hvd.rank())
    model = torch.nn.Linear(2, 1).double()
    optimizer = hvd.DistributedOptimizer(
        torch.optim.Adam(model.parameters(), lr=0.1), model.named_parameters()
    )
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    hvd.broadcast_parameters(model.state_dict(), 0)
    state, resets = hvd.elastic.TorchState(model, optimizer, schedule=schedule, losses=[]), []
    state.register_reset_callbacks([lambda: resets.append(hvd.size())])

    @hvd.elastic.run
    def loop(state, steps):
        while len(state.losses) < steps:
            optimizer.zero_grad()
            loss = (model(torch.tensor([len(state.losses), hvd.rank()]).double()) - 1).square().sum()
            loss.backward()
            state.losses.append(hvd.allreduce(loss.detach(), name="loss").item())
            here()
            optimizer.step(), schedule.step()
            state.commit()
        return state.losses

    return loop(state, 8), resets


@pytest.fixture(scope="module")
def undisturbed():
    """The losses of a run without a fault, which the first test that needs them fills in."""
    return []


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(kill(0, before=here, call=4), marks=pytest.mark.releases),
        kill(2, before=State.commit, call=3),
        freeze(1, after=torch.Tensor.backward, call=2),
    ],
    ids=str,
)
def test_training_ends_as_without_the_fault(distributed, undisturbed, fault):
    if not undisturbed:
        undisturbed += distributed(3).run(train)[0][0]
    results = distributed(3, max_restarts=1, faults=[fault]).run(train)
    assert [losses for losses, _ in results] == [pytest.approx(undisturbed, rel=1e-12)] * 3
    assert [resets for _, resets in results] == [[3] * (rank != fault.rank) for rank in range(3)]


class Counter(State):
    def __init__(self):
        super().__init__()
        self.value = self.saved = 100 * hvd.rank()

    def save(self):
        self.saved = self.value

    def restore(self):
        self.value = self.saved

    def sync(self):
        self.value = hvd.broadcast_object(self.value, root_rank=0)


def test_a_state_of_the_users_own_is_not_overwritten_by_a_new_rank_0(distributed):
    @hvd.elastic.run
    def count(state):
        entered_at = state.value
        while state.value < 5:
            state.value += int(hvd.allreduce(torch.tensor(1)))
            here()
            hvd.barrier()
            state.commit()
        return entered_at

    group = distributed(2, max_restarts=1, faults=[kill(0, before=here, call=3)])
    assert set(group.run(lambda: hvd.init() or count(Counter()))) in ({1}, {2})


def test_sets_survive_and_may_be_added_again(distributed):
    def function():
        static = hvd.ProcessSet([0, 2])
        hvd.init(process_sets="dynamic")
        hvd.add_process_set(static)

        @hvd.elastic.run
        def loop(state):
            state.kept = state.kept or hvd.add_process_set([0, 1])
            again = hvd.add_process_set([1, 2])
            state.commit()
            hvd.barrier()
            here()
            hvd.barrier()
            sets = (static, state.kept, again)
            sums = [
                int(hvd.allreduce(torch.tensor(1), op=hvd.Sum, process_set=s)) for s in sets if s.included()
            ]
            return rc.generation(), [each.process_set_id for each in sets], sums

        return loop(hvd.elastic.TorchState(kept=None))

    assert (
        distributed(3, max_restarts=1, faults=[kill(2, before=here)]).run(function)
        == [(2, [1, 2, 3], [2, 2])] * 3
    )


@pytest.mark.distributed(2)
def test_what_a_torch_state_saves_restores_and_synchronises(rank, started):
    model = torch.nn.Linear(1, 1, bias=False)
    state = hvd.elastic.TorchState(model, seen=[rank], holder={"model": model})
    state.seen.append("unsaved"), torch.nn.init.constant_(model.weight, rank + 5)
    state.late = rank
    state.sync()
    assert (model.weight, state.seen, state.late, state.optimizer) == (5, [0], rank, None)
    state.seen.append(1), state.commit()
    state.seen.append(2), torch.nn.init.zeros_(model.weight)
    state.restore()
    assert (model.weight, state.seen) == (5, [0, 1])
    state.model = other = torch.nn.Linear(1, 1, bias=False)
    saved = other.weight.item()
    torch.nn.init.zeros_(other.weight), state.restore()
    assert state.model is other and other.weight == saved
    state.seen = loss = other(torch.ones(1))
    state.commit(), state.restore()
    assert state.seen is loss
    plain = ObjectState(hvd.broadcast_object, hvd.rank, value=rank)
    plain.sync()
    assert plain.value == 0


@pytest.mark.distributed(1)
def test_the_first_handler_that_fits_wins_and_other_errors_pass(started):
    calls = []

    class Noting(states.StateHandler):
        save, restore, sync = (
            lambda _, name=name: calls.append(name) for name in ("save", "restore", "sync")
        )

    states.set_handler_registry([(torch.nn.Linear, Noting), *states.get_handler_registry()])
    state = hvd.elastic.TorchState(torch.nn.Linear(1, 1))
    state.register_reset_callbacks([lambda: calls.append("callback")])

    @hvd.elastic.run
    def function(state):
        calls.append("function")
        raise KeyError if "callback" in calls else HostsUpdatedInterrupt(skip_sync=True)

    with pytest.raises(KeyError):
        function(state)
    assert calls == ["sync", "save", "function", "save", "restore", "callback", "sync", "save", "function"]


@pytest.mark.distributed(3)
def test_the_sampler_shares_out_what_is_left(rank, started):
    sampler, order = hvd.elastic.ElasticSampler(range(10), seed=4), list(range(10))
    sampler.set_epoch(1)
    random.Random(5).shuffle(order)
    assert (list(sampler), len(sampler)) == ((order + order[:2])[rank::3], 4)
    sampler.record_batch(0, 3)
    assert sampler.state_dict() == {"epoch": 1, "processed_num": 9}
    sampler.reset()
    assert list(sampler) == order[9:]
    sampler.load_state_dict({"epoch": 0, "processed_num": 12})
    assert list(sampler) == []
    assert list(hvd.elastic.ElasticSampler(range(6), shuffle=False)) == [rank, rank + 3]
