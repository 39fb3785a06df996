import textwrap

import pytest

PREAMBLE = """\
import reconvene.horovod.torch as hvd
from reconvene.recovery import runtime
kit.record(event="start")
hvd.init(process_sets="dynamic")
"""
# The data depends on the step and the rank, so a lost, repeated or partial reduction changes the weights.
TRAINING = """
def build(device):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(600, 600), torch.nn.Tanh(), torch.nn.Linear(600, 600)]
    model = torch.nn.Sequential(*layers).double().to(device)
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

def loss(model, step, rank):
    data = torch.randn(8, 600, dtype=torch.float64, generator=torch.Generator().manual_seed(9 * step + rank))
    return model(data.to(model[0].weight.device)).square().mean()

def difference(model, steps, ranks_at):
    expected, optimizer = build(model[0].weight.device)
    for step in range(steps):
        optimizer.zero_grad()
        (sum(loss(expected, step, rank) for rank in ranks_at(step)) / hvd.size()).backward()
        optimizer.step()
    return max((a - b).abs().max().item() for a, b in zip(model.parameters(), expected.parameters()))

model, optimizer = build(device)
optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
"""
OWN_GPU = "import gpu; device = gpu.DEVICE\n"


@pytest.mark.parametrize("uses_nccl", [True, False], ids=["NCCL", "Gloo on a shared GPU"])
def test_operations_the_optimizer_and_join(run, uses_nccl):
    choice = OWN_GPU if uses_nccl else "device = torch.device('cuda', 0)\n"
    job = run(2, text=PREAMBLE + choice + TRAINING + textwrap.dedent("""
        rank = hvd.rank()
        ours = torch.tensor([rank + 1.0, 10.0], device=device)
        for dtype in (torch.float32, torch.bfloat16, torch.int64):
            assert hvd.allreduce(ours.to(dtype), op=hvd.Sum).tolist() == [3, 20]
        mixed = hvd.grouped_allreduce([ours, ours.cpu()])
        assert [each.tolist() for each in mixed] == [[1.5, 10]] * 2
        assert mixed[0].device == device and not mixed[1].is_cuda
        assert hvd.allgather(ours[: rank + 1]).tolist() == [1, 2, 10]
        assert hvd.broadcast(ours, 1).tolist() == [2, 10]
        assert hvd.alltoall(ours).tolist() == [[1, 2], [10, 10]][rank]
        assert hvd.reducescatter(ours, op=hvd.Sum).tolist() == [[3], [20]][rank]
        assert hvd.allreduce(torch.eye(2, device=device)[rank], op=hvd.Adasum).tolist() == [1, 1]
        handles = {name: hvd.allreduce_async(ours * name, name=str(name)) for name in [1, 2][:: 1 - 2 * rank]}
        assert [hvd.synchronize(handles[name]).tolist() for name in (1, 2)] == [[1.5, 10], [3, 20]]
        with torch.cuda.stream(torch.cuda.Stream(device)):
            with torch.cuda.device(device):
                torch.cuda._sleep(10**8)
            assert hvd.allreduce_(torch.ones(2, device=device) * 3, op=hvd.Sum).tolist() == [6, 6]
        alone = hvd.add_process_set([1])
        if alone.included():
            assert hvd.allreduce(ours, process_set=alone).tolist() == [2, 10]

        hvd.broadcast_parameters(model.state_dict(), 0)
        for step in range(6 - 2 * rank):
            optimizer.zero_grad()
            loss(model, step, rank).backward()
            assert hvd.allreduce(ours, name="in mid-step", op=hvd.Max).tolist()[1] == 10
            optimizer.step()
        hvd.join(device.index)
        kit.record(
            event="end",
            difference=difference(model, 6 - 2 * rank, lambda step: range(2 if step < 4 else 1)),
            uses_nccl=runtime.current().communicators.are_in_use,
        )
        """)).ends_with(0)  # fmt: skip
    assert [(each["difference"] < 1e-12, each["uses_nccl"]) for each in job.events("end")] == [
        (True, uses_nccl)
    ] * 2, job
    assert "destroy_process_group() was not called" not in job.err


def test_elastic_training_ends_with_the_undisturbed_weights_after_kills(run):
    job = run(3, "--max-restarts=4", text=PREAMBLE + OWN_GPU + TRAINING + textwrap.dedent("""
        import random, threading

        @hvd.elastic.run
        def train(state):
            last = state.step + 3
            while rc.generation() <= 4 or state.step < last:
                optimizer.zero_grad()
                loss(model, state.step, hvd.rank()).backward()
                state.sum += hvd.allreduce(torch.ones_like(state.sum), op=hvd.Sum)
                optimizer.step()
                state.step += 1
                state.commit()
                if state.step == last and rc.generation() <= 4 and hvd.rank() == rc.generation() % 3:
                    threading.Timer(random.Random(rc.generation()).random() / 10, die).start()

        train(state := hvd.elastic.TorchState(model, optimizer, step=0, sum=torch.zeros(9, device=device)))
        assert state.sum.device == device and state.sum.eq(3 * state.step).all()
        kit.record(event="end", difference=difference(model, state.step, lambda _: range(3)))
        """)).ends_with(0)  # fmt: skip
    assert [each["difference"] < 1e-9 for each in job.events("end")] == [True] * 3, job
    assert len(job.events("start")) == 3 + 4, job


def test_an_operation_that_is_aborted_raises_and_returns_nothing(run):
    job = run(2, "--max-restarts=1", text=PREAMBLE + OWN_GPU + textwrap.dedent("""
        from reconvene.horovod.core import collectives

        def start_or_die(*arguments, real=collectives.start_allreduce):
            if hvd.rank() == 0 and once("died"):
                kit.wait_for("queued")
                die()
            work = real(*arguments)
            kit.touch("queued")
            return work

        @hvd.elastic.run
        def train(state):
            hvd.allreduce(ones := torch.ones(1000, device=device))
            collectives.start_allreduce = start_or_die
            kit.record(event="sum", values=list(set(hvd.allreduce(ones, op=hvd.Sum).tolist())))

        train(hvd.elastic.TorchState())
        """)).ends_with(0)  # fmt: skip
    assert [each["values"] for each in job.events("sum")] == [[2]] * 2
    assert len(job.events("start")) == 3, job
