"""What only NCCL itself can show. tests/recovery/test_nccl.py has the rest."""

import pytest


def test_a_loss_while_the_communicator_forms_costs_no_survivor(run):
    job = run(3, "--max-restarts=2", text="""
        import gpu
        from reconvene.recovery import nccl

        def connect(*arguments, real=nccl.Communicators.connect):
            if rc.generation() == 2 and kit.rank() == 1:
                kit.wait_for("connecting.0", "connecting.2")
                die()
            if rc.generation() == 2:
                touch_once_blocked(f"connecting.{kit.rank()}", inside="recovery/nccl.py")
            real(*arguments)

        nccl.Communicators.connect = connect
        kit.record(event="start")
        gpu.init()

        @rc.elastic
        def train(state):
            while state.commits < 4:
                if state.commits == 2 and kit.rank() == 1 and once("died"):
                    die()
                dist.all_reduce(state.value)
                state.commit()
            torch.cuda.synchronize(gpu.DEVICE)  # No kernel of the abandoned communicator is left.
            kit.record(event="end", value=state.value.item())

        train(rc.State(value=torch.ones(1, device=gpu.DEVICE)))
        """).ends_with(0)  # fmt: skip
    assert [each["value"] for each in job.events("end")] == [81] * 3
    assert len(job.events("start")) == 5, job


def test_kills_in_the_middle_of_large_collectives_leave_exact_sums_and_no_memory_behind(run):
    job = run(3, "--max-restarts=5", text="""
        import random, threading, gpu
        kit.record(event="start")
        gpu.init()

        @rc.elastic
        def train(state):
            held = torch.cuda.memory_allocated(gpu.DEVICE)
            kit.record(event="enter", held=held, files=len(os.listdir("/proc/self/fd")), at=time.time())
            last = state.commits + 3
            while rc.generation() <= 5 or state.commits < last:
                dist.all_reduce(gradient := torch.full_like(state.weights, kit.rank() + state.commits % 7))
                state.weights += gradient
                state.commit()
                if state.commits == last and rc.generation() <= 5 and kit.rank() == 1 + rc.generation() % 2:
                    threading.Timer(random.Random(rc.generation()).random() / 10, die).start()
            expected = sum(3 + 3 * (step % 7) for step in range(state.commits))
            kit.record(event="end", errors=(state.weights != expected).sum().item())

        train(rc.State(weights=torch.zeros(4_000_000, device=gpu.DEVICE)))
        """).ends_with(0)  # fmt: skip
    assert [each["errors"] for each in job.events("end")] == [0] * 3
    assert len(job.events("start")) == 3 + 5, job
    seen = [each for each in job.events("enter") if each["RANK"] == "0"]
    assert seen[-1]["held"] <= seen[1]["held"] and seen[-1]["files"] <= seen[1]["files"] + 4, seen


@pytest.mark.parametrize(
    "blocked_in",
    [
        "torch.cuda.empty_cache()",
        "torch.special.bessel_j0(state.value); torch.sort(state.value)",
        "while True: state.value.add_(1)",
    ],
    ids=["freeing memory", "loading a kernel", "a full queue"],
)
def test_a_rank_that_is_blocked_inside_the_driver_is_freed(run, blocked_in):
    job = run(2, "--max-restarts=1", text=f"""
        import gpu
        kit.record(event="start")
        gpu.init()

        @rc.elastic
        def train(state):
            dist.all_reduce(state.value)
            state.commit()
            if rc.generation() == 1 and kit.rank() == 0:
                kit.wait_for("blocked")
                die()
            if rc.generation() == 1:
                torch.empty(10**8, device=gpu.DEVICE)
                dist.all_reduce(state.value)
                touch_once_blocked("blocked", inside="train.py")
                {blocked_in}
                state.commit()
            kit.record(event="end", values=list(set(state.value.tolist())))

        train(rc.State(value=torch.ones(1000, device=gpu.DEVICE)))
        """).ends_with(0)  # fmt: skip
    assert [each["values"] for each in job.events("end")] == [[4]] * 2
    assert len(job.events("start")) == 3, job


def test_a_receive_that_is_aborted_gives_the_script_nothing(run):
    job = run(2, "--max-restarts=1", text="""
        import gpu
        gpu.init()

        @rc.elastic
        def train(state):
            for number in (1, 2):
                value = torch.full((9,), number * (1 - kit.rank()), device=gpu.DEVICE)
                if number == 2 and kit.rank() == 0 and once("died"):
                    kit.wait_for("queued.2")
                    die()
                (dist.recv if kit.rank() else dist.send)(value, 1 - kit.rank())
                kit.touch(f"queued.{number}")
                kit.record(is_right=value.eq(number).all().item())
                state.commit()

        train(rc.State())
        """).ends_with(0)  # fmt: skip
    assert [each["is_right"] for each in job.records()] == [True] * 6


def test_a_worker_recovers_from_a_collective_in_a_cuda_graph(run):
    job = run(2, "--max-restarts=1", text="""
        import gpu
        kit.record(event="start")
        gpu.init()
        torch.cuda.set_device(gpu.DEVICE)

        @rc.elastic
        def train(state):
            dist.all_reduce(torch.ones_like(state.value))
            torch.cuda.synchronize()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
                dist.all_reduce(state.value)
            while state.commits < 4:
                if state.commits == 2 and kit.rank() == 1 and once("died"):
                    die()
                graph.replay()
                state.commit()
            kit.record(event="end", value=state.value.item())

        train(rc.State(value=torch.ones(1, device="cuda")))
        """).ends_with(0)  # fmt: skip
    assert [each["value"] for each in job.events("end")] == [16] * 2
    assert len(job.events("start")) == 3, job


def test_every_kind_of_value_returns_to_its_own_device_from_a_peer_and_from_a_checkpoint(run):
    text = """
        import gpu
        from reconvene.recovery import gpus
        gpu.init()
        model = torch.nn.Linear(4, 4).to(gpu.DEVICE)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        state = rc.State(model=model, optimizer=optimizer, on_cpu=torch.zeros(1), later=0)
        state.checkpoint_to("saved")

        @rc.elastic
        def train(state):
            while state.commits < 4:
                if state.commits == 2 and kit.rank() == 1 and once("died"):
                    die()
                model(torch.ones(4, device=gpu.DEVICE)).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                state.later = state.later + model.weight.detach()
                dist.all_reduce(torch.ones(1, device=gpu.DEVICE))
                state.commit()
            moment = optimizer.state[model.weight]["exp_avg"]
            assert {each.device for each in (model.weight, moment, state.later)} == {gpu.DEVICE}
            assert state.on_cpu.device.type == "cpu" and gpus.in_use() == [gpu.DEVICE]
            kit.record(later=state.later.tolist())

        train(state)
        """
    healed = run(2, "--max-restarts=1", text=text).ends_with(0)
    resumed = run(2, text=text).ends_with(0)
    assert "resuming from" in resumed.err
    first, *others = (each["later"] for each in healed.records() + resumed.records())
    assert others == [first] * 3
