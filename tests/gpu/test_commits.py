"""Commits of tensors on a GPU."""

import pytest


@pytest.mark.parametrize(
    "clips", [False, True], ids=["only the optimizer writes", "the script clips weights"]
)
def test_a_commit_goes_to_pinned_host_memory_and_is_never_torn(run, clips):
    job = run(1, text=f"""
        import gpu
        gpu.init()
        model = torch.nn.Linear(8192, 8192, device=gpu.DEVICE)
        optimizer = torch.optim.AdamW(model.parameters())

        def step():
            model(torch.ones(8192, device=gpu.DEVICE)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        @rc.elastic
        def train(state):
            held, expected = torch.cuda.memory_allocated(gpu.DEVICE), {{}}
            for _ in range(4):
                state.steps += 1
                expected[state.steps] = model.weight.detach().cpu()
                state.commit()
                if {clips}:
                    model.weight.data.mul_(0.5)
                step()
            taken = torch.cuda.memory_allocated(gpu.DEVICE) - held
            commits = state._state_store.memory
            commits.flush()
            for record in commits.node.records():
                weight = record.tensors(("", "model"))[0]
                assert torch.equal(weight, expected[record.header.version.commit])
            is_pinned = commits.record(commits.latest.serial).tensors(("", "model"))[0].is_pinned()
            state.rollback()
            is_back = torch.equal(model.weight.cpu(), expected[4])
            kit.record(event="end", taken=taken, is_pinned=is_pinned, is_back=is_back, steps=state.steps)

        step()
        train(rc.State(model=model, optimizer=optimizer, steps=0))
        """).ends_with(0)  # fmt: skip
    (end,) = job.events("end")
    assert end["taken"] < 10**6 and end["is_pinned"] and end["is_back"] and end["steps"] == 4


def test_a_sharded_model_with_dropout_comes_back_from_memory(run):
    job = run(2, "--max-restarts=2", text="""
        import gpu
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        torch.cuda.set_device(gpu.DEVICE)
        gpu.init()

        def make():
            torch.manual_seed(0)
            layers = torch.nn.Linear(8, 512), torch.nn.Dropout(), torch.nn.Linear(512, 8)
            model = torch.nn.Sequential(*layers).to(gpu.DEVICE, torch.float64)
            fully_shard(model, mesh=init_device_mesh("cuda", (2,)))
            torch.manual_seed(100 + kit.rank())
            return model, torch.optim.AdamW(model.parameters())

        def step(model, optimizer):
            model(torch.randn(4, 8, dtype=torch.float64, device=gpu.DEVICE)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        @rc.elastic
        def train(state):
            kit.record(event="enter", commits=state.commits)
            while state.commits < 12:
                step(state.model, state.optimizer)
                if state.commits == 8 and kit.rank() == 1 and once("died"):
                    die()
                state.commit()

        model, optimizer = make()
        train(rc.State(model=model, optimizer=optimizer))
        other, optimizer = make()
        for _ in range(12):
            step(other, optimizer)
        pairs = zip(model.parameters(), other.parameters())
        kit.record(event="end", distance=max((a - b).full_tensor().abs().max().item() for a, b in pairs))
        """).ends_with(0)  # fmt: skip
    assert sorted(each["commits"] for each in job.events("enter")) == [0, 0, 8, 8]
    assert [each["distance"] < 1e-9 for each in job.events("end")] == [True, True]
