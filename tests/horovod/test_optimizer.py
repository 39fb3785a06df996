import copy
import functools

import pytest
import torch
from torch import nn

import reconvene.horovod.torch as hvd
from reconvene.horovod.torch import buckets
from reconvene.recovery import exchange
from tests.support import until

pytestmark = [pytest.mark.distributed(2), pytest.mark.usefixtures("started")]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double()


def batch(step):
    return torch.randn(8, 3, generator=torch.Generator().manual_seed(step), dtype=torch.float64)


def distribute(model, kind=torch.optim.SGD, **options):
    return hvd.DistributedOptimizer(kind(model.parameters(), lr=0.1), model.named_parameters(), **options)


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).tolist()


class Doubling(hvd.Compression.none):
    compress = staticmethod(lambda tensor: (2 * tensor.flatten(), tensor.shape))
    decompress = staticmethod(lambda tensor, shape: tensor.view(shape) / 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options", "error"),
    [
        (torch.optim.SGD, {}, 1e-12),
        (torch.optim.AdamW, {"groups": 3}, 1e-12),
        (torch.optim.Adagrad, {"gradient_predivide_factor": 4.0}, 1e-12),
        (torch.optim.SGD, {"backward_passes_per_step": 2}, 1e-12),
        (torch.optim.SGD, {"compression": Doubling}, 1e-12),
        (torch.optim.SGD, {"compression": hvd.Compression.fp16}, 1e-3),
    ],
)
def test_training_matches_one_process(rank, kind, options, error):
    model, alone = network(), network()
    optimizer, plain = distribute(model, kind, **options), kind(alone.parameters(), lr=0.1)
    schedules = [torch.optim.lr_scheduler.StepLR(each, 1, 0.9) for each in (optimizer, plain)]
    assert isinstance(optimizer, kind) and type(optimizer).__name__ == kind.__name__
    passes = options.get("backward_passes_per_step", 1)
    for step in range(4):
        optimizer.zero_grad(), plain.zero_grad()
        for share in batch(step)[rank::2].chunk(passes):
            (model(share).square().mean() / passes).backward()
        alone(batch(step)).square().mean().backward()
        optimizer.step(), plain.step()
        [schedule.step() for schedule in schedules]
    assert flat(model) == pytest.approx(flat(alone), abs=error)


def test_a_steady_step_costs_one_small_exchange_and_overlaps_with_backward(monkeypatch):
    monkeypatch.setattr(buckets, "FIRST_BUCKET", 1)
    model, sent = network(), []
    optimizer, gather = distribute(model), exchange.gather
    monkeypatch.setattr(exchange, "gather", lambda items, group: sent.append(items) or gather(items, group))

    def await_the_first_bucket(_):
        until(
            lambda: any(work.is_completed() for work in optimizer._reducer._step._works), "the first bucket"
        )

    for step in range(5):
        hidden = model[:2](batch(step))
        if step:
            hidden.register_hook(await_the_first_bucket)
        model[2](hidden).sum().backward()
        optimizer.step(), optimizer.zero_grad()
    assert sent[-4:] == [[(sent[-1][0][0], step)] for step in range(1, 5)] and len(sent) <= 5
    assert isinstance(sent[-1][0][0], int)
    assert [len(bucket.parameters) for bucket in optimizer._reducer._layout.buckets] == [1, 3]


def test_missing_gradients_are_zeros_and_sparse_ones_stay_sparse(rank):
    for as_dense in (False, True):
        model = nn.ModuleDict(
            {"table": nn.Embedding(2, 1, sparse=True), "extra": nn.Linear(1, 1, bias=False)}
        )
        optimizer = distribute(model, sparse_as_dense=as_dense, op=hvd.Sum, groups=[[model.extra.weight]])
        for step in range(3):
            optimizer.zero_grad()
            if step < 2 or rank:
                (
                    model.table(torch.tensor([rank])).mul(1).sum() + (model.extra.weight.sum() if rank else 0)
                ).backward()
            optimizer.step()
            assert model.table.weight.grad.is_sparse and model.extra.weight.grad == 1
            assert model.table.weight.grad.to_dense().tolist() == [[step < 2], [1]]
    decaying = functools.partial(torch.optim.Adagrad, weight_decay=0.1)
    for kind in (torch.optim.SparseAdam, torch.optim.Adam, decaying):  # The last two refuse sparse gradients.
        model = nn.Embedding.from_pretrained(torch.zeros(3, 2), freeze=False, sparse=True)
        optimizer = distribute(model, kind, sparse_as_dense=True)
        model(torch.tensor([rank])).sum().backward()
        optimizer.step()
        assert model.weight.grad.is_sparse == (kind is torch.optim.SparseAdam)
        assert flat(model) == pytest.approx([-0.1] * 4 + [0] * 2, abs=1e-6)


def test_clipping_between_synchronize_and_step(rank):
    model = nn.Linear(1, 1, bias=False)
    optimizer = distribute(model, op=hvd.Sum)
    model.weight.sum().backward()
    with pytest.raises(AssertionError, match=r"^optimizer.zero_grad\(\) was called after loss.backward"):
        optimizer.zero_grad()
    optimizer.synchronize()
    with optimizer.skip_synchronize():
        assert optimizer._synchronized and not optimizer._should_synchronize
        assert optimizer.step(lambda: 7) == 7
    assert model.weight.grad == 2
    optimizer.synchronize()
    with pytest.warns(UserWarning, match=r"^optimizer.step\(\) called without optimizer.skip_synchronize"):
        optimizer.step()
    model.weight.sum().backward()
    with pytest.raises(AssertionError, match=r"^Gradients were computed more than backward_passes_per_step"):
        model.weight.sum().backward()
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.zero_grad()
    optimizer.set_backward_passes_per_step(2)
    model.weight.sum().backward(), model.weight.sum().backward()
    optimizer.step()
    assert model.weight.grad == 4


def test_two_optimizers_whose_steps_interleave_and_a_group_that_is_added(rank):
    models, late = [nn.Linear(1, 1, bias=False) for _ in range(2)], nn.Parameter(torch.zeros(1))
    optimizers = [distribute(model) for model in models]
    for step in range(3):
        if step == 2:
            optimizers[0].add_param_group({"params": [late]})
        [optimizer.zero_grad() for optimizer in optimizers]
        ((models[0].weight + 3 * models[1].weight + late * (step == 2)).sum() * 2 * rank).backward()
        [optimizer.step() for optimizer in optimizers[::-1]]
        assert [model.weight.grad for model in models] == [1, 3]
    assert late.grad == 1
    assert optimizers[0]._parameter_names == {models[0].weight: "weight", late: "allreduce.noname.1.0"}


def test_optimizers_with_the_same_names_never_mix_their_gradients(rank):
    models = [nn.Linear(1, 1) for _ in range(2)]
    optimizers = [distribute(model) for model in models]
    [optimizer.step() for optimizer in optimizers]
    models[rank](torch.ones(1)).backward()
    with pytest.raises(hvd.HorovodInternalError, match="optimizers with the same parameter names"):
        optimizers[rank].step()


@pytest.mark.releases
@pytest.mark.distributed(1)
def test_a_steps_hooks_run_once():
    optimizer, calls = distribute(network()), []
    optimizer.register_step_post_hook(lambda *_: calls.append("hook"))
    optimizer.step()
    assert calls == ["hook"]


def test_a_scheduler_of_the_wrapped_optimizer_still_steers_every_rank():
    plain = torch.optim.SGD(network().parameters(), lr=1.0, momentum=0.9)
    schedule, optimizer = torch.optim.lr_scheduler.StepLR(plain, 1, 0.5), hvd.DistributedOptimizer(plain)
    hvd.broadcast_optimizer_state(optimizer, 0)
    with pytest.warns(UserWarning, match="before `optimizer.step"):
        schedule.step()
    assert optimizer.param_groups[0]["lr"] == 0.5


def test_uneven_data_with_join(rank):
    model = nn.Linear(1, 1, bias=False)
    optimizer, seen = distribute(model), []
    for _ in range(2 + 2 * rank):
        optimizer.zero_grad()
        model.weight.sum().backward()
        optimizer.step()
        seen.append(model.weight.grad.item())
    assert hvd.join() == 1 and seen == [1, 1, 0.5, 0.5][: 2 + 2 * rank]


@pytest.mark.distributed(3)
def test_only_the_members_of_its_set_reduce(rank):
    model = nn.Linear(1, 1, bias=False)
    optimizer = distribute(model, process_set=hvd.add_process_set([0, 2]))
    (model.weight.sum() * rank**2).backward()
    optimizer.step()
    assert model.weight.grad == [2, 1, 2][rank]


def test_adasum_combines_the_steps(rank):
    model = nn.Linear(2, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = distribute(model, op=hvd.Adasum)
    model.weight[0, rank].backward()
    optimizer.step()
    assert model.weight.tolist() == [pytest.approx([-0.1, -0.1])]
    with pytest.raises(AssertionError, match=r"^Skipping synchronization is not supported"):
        optimizer.skip_synchronize()
    with pytest.raises(NotImplementedError, match="non-global process sets"):
        distribute(model, op=hvd.Adasum, process_set=hvd.ProcessSet([0]))


@pytest.mark.distributed(1)
def test_mistakes_are_named():
    model = network()
    plain, named = torch.optim.Adam(model.parameters()), list(model.named_parameters())
    for options, words in [
        ({"named_parameters": model.parameters()}, "sequence of tuples"),
        ({"named_parameters": named * 2}, "Found duplicates: 0.weight"),
        ({"named_parameters": named[1:]}, "were not named. It lacks 1"),
        ({"backward_passes_per_step": 0}, "must be > 0"),
        ({"gradient_predivide_factor": 2, "op": hvd.Sum}, "op != Average"),
        ({"groups": -1}, "groups should be"),
        ({"groups": [["0.weight"]]}, "must consist of torch.Tensor"),
        ({"groups": [[named[0][1]]] * 2}, "only appear once"),
    ]:
        with pytest.raises(ValueError, match=words):
            hvd.DistributedOptimizer(plain, **options)
    with pytest.raises(ValueError, match="LBFGS"):
        hvd.broadcast_optimizer_state(torch.optim.LBFGS(model.parameters()), 0)
    model(batch(0)).sum().backward(), plain.step()
    with pytest.warns(DeprecationWarning, match="^Parameter `num_groups` has been replaced by `groups`"):
        assert not hvd.DistributedOptimizer(plain, num_groups=2).state
    some = hvd.DistributedOptimizer(torch.optim.SGD(model[2].parameters()), named, sparse_as_dense=True)
    assert some._parameter_names == {parameter: name for name, parameter in named}
    assert (some.sparse_as_dense, some.gradient_predivide_factor) == (True, 1)
    with hvd.DistributedOptimizer(plain, op=hvd.Adasum).skip_synchronize():  # One rank combines nothing.
        pass


@pytest.mark.parametrize("resumed", [False, True])
def test_an_optimizers_state_and_hyperparameters_are_broadcast(rank, resumed):
    model = network()
    optimizer = hvd.DistributedOptimizer(torch.optim.AdamW(model.parameters(), lr=0.1 + rank))
    if resumed and rank == 0:
        plain = torch.optim.AdamW(copy.deepcopy(model).parameters(), lr=0.1)
        sum(each.sum() for each in plain.param_groups[0]["params"]).backward(), plain.step(), plain.step()
        optimizer.load_state_dict(plain.state_dict())
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    assert optimizer.param_groups[0]["lr"] == 0.1
    assert [state["step"] for state in optimizer.state.values()] == [1 + resumed] * 4
    assert not resumed or flat(model) == flat(network())
    had_state = resumed and rank == 0
    assert all(each.grad is None if had_state else not each.grad.any() for each in model.parameters())


def test_a_sparse_gradient_stays_sparse_on_all_ranks_though_only_the_root_had_state(rank):
    model = nn.Sequential(nn.Embedding(3, 2, sparse=True), nn.Linear(2, 1))
    optimizer = distribute(model)
    if rank == 0:
        optimizer.state[model[1].bias]["momentum_buffer"] = torch.zeros(1)
    hvd.broadcast_optimizer_state(optimizer, 0)
    model(torch.tensor([rank])).sum().backward()
    assert model[0].weight.grad.is_sparse
    optimizer.step()


def test_the_first_state_of_a_sparse_optimizer_is_broadcast_too(rank):
    model = nn.Embedding(3, 2, sparse=True)
    optimizer = hvd.DistributedOptimizer(torch.optim.SparseAdam(model.parameters(), lr=1.0 + rank))
    hvd.broadcast_optimizer_state(optimizer, 1, model=model)
    assert optimizer.param_groups[0]["lr"] == 2 and model.weight in optimizer.state
    assert model.weight.grad.is_sparse and not model.weight.grad.to_dense().any()


@pytest.mark.parametrize("shape", [(7, 3), (7, 3, 2, 2)])
def test_sync_batch_norm_matches_one_process_with_uneven_batches(rank, shape):
    torch.manual_seed(0)
    whole, weights = (torch.randn(shape) * 3 + 100).requires_grad_(), torch.randn(shape)
    ours = slice(0, 2) if rank else slice(2, None)
    share = whole[ours].detach().requires_grad_()
    synced, plain = hvd.SyncBatchNorm(3), (nn.BatchNorm1d if len(shape) == 2 else nn.BatchNorm2d)(3)
    output, expected = synced(share), plain(whole)
    (output * weights[ours]).sum().backward(), (expected * weights).sum().backward()
    for got, wanted in [
        (output, expected[ours]),
        (share.grad, whole.grad[ours]),
        (hvd.allreduce(synced.weight.grad, op=hvd.Sum), plain.weight.grad),
        (synced.running_mean, plain.running_mean),
        (synced.running_var, plain.running_var),
    ]:
        torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)
    if rank:
        torch.testing.assert_close(synced.eval()(share), plain.eval()(share), atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match="at least 2D input"):
        synced(torch.ones(3))
