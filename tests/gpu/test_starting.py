import sys

import pytest
import torch
import torch.distributed as dist

import reconvene as rc
from tests.support import SCRIPTS


def test_a_plain_nccl_script_starts_warm_and_is_restarted(run, write, tmp_path):
    write("site-packages/probing.py", """
        import torch
        with open("imports", "a") as file:
            file.write(f"{torch.cuda.is_available()} {torch.cuda.device_count() > 0}\\n")
        """)  # fmt: skip
    job = run(2, "--max-restarts=1", text="""
        import probing
        import gpu
        torch.cuda.set_device(gpu.DEVICE)
        dist.init_process_group("nccl")
        dist.all_reduce(value := torch.ones(1, device="cuda"))
        kit.record(event="sum", value=value.item(), restarts=kit.restarts())
        kit.meet(f"summed {kit.restarts()}")
        if kit.rank() == 1 and not kit.restarts():
            die()
        dist.all_reduce(value)
        assert value.item() == 4
        dist.destroy_process_group()
        """, env={"PYTHONPATH": f"{tmp_path}/site-packages:{SCRIPTS}"}).ends_with(0)  # fmt: skip
    assert [(each["restarts"], each["value"]) for each in job.events("sum")] == [(0, 2)] * 2 + [(1, 2)] * 2
    assert (tmp_path / "imports").read_text() == "True True\n"


def test_a_library_that_starts_cuda_as_it_is_imported_is_left_to_the_workers(run, write, tmp_path):
    write("site-packages/eager.py", "import torch; ONE = torch.ones(1, device='cuda')")
    job = run(2, text="""
        import eager
        kit.record(value=(eager.ONE + 1).item())
        """, env={"PYTHONPATH": f"{tmp_path}/site-packages:{SCRIPTS}"}).ends_with(0)  # fmt: skip
    assert [each["value"] for each in job.records()] == [2, 2]
    assert "initialises CUDA" in job.err


def test_ranks_that_share_a_gpu_get_gloo_and_recover_on_it(run):
    job = run(2, "--max-restarts=1", text="""
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        rc.init()

        @rc.elastic
        def train(state):
            while state.commits < 4:
                if state.commits == 2 and kit.rank() == 0 and once("died"):
                    die()
                dist.all_reduce(state.value)
                state.commit()
            kit.record(backend=dist.get_backend(), value=state.value.item(), device=str(state.value.device))

        train(rc.State(value=torch.ones(1, device="cuda")))
        """).ends_with(0)  # fmt: skip
    assert [(r["backend"], r["value"], r["device"]) for r in job.records()] == [("gloo", 16, "cuda:0")] * 2
    assert "collectives go through Gloo" in job.err


def test_a_script_can_choose_its_visible_devices_after_hvd_init(run):
    job = run(2, text="""
        import reconvene.horovod.torch as hvd
        hvd.init()
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        kit.record(available=torch.cuda.is_available(), sum=hvd.allreduce(torch.ones(1), op=hvd.Sum).item())
        """).ends_with(0)  # fmt: skip
    assert [(each["available"], each["sum"]) for each in job.records()] == [(False, 2)] * 2


@pytest.mark.parametrize(
    "launcher", [[], ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]]
)
def test_an_elastic_script_runs_on_nccl_without_our_launcher(launch, assert_undisturbed, launcher):
    env = {"NCCL": "real", "STEPS": "20"}
    job = launch(SCRIPTS / "regression.py", launcher=[sys.executable, *launcher], env=env).ends_with(0)
    assert_undisturbed(job)
    assert "destroy_process_group() was not called" not in job.err


@pytest.mark.distributed(1, backend="nccl")
def test_the_plugin_gives_a_rank_nccl_and_its_gpu(rank):
    dist.all_reduce(value := torch.ones(1, device="cuda"))
    assert (value.item(), value.device.index, dist.get_backend()) == (1, rank, "nccl")


@pytest.mark.parametrize("extra", [0, 1], ids=["a GPU each", "more ranks than GPUs"])
def test_the_plugins_default_backend_fits_the_number_of_gpus(distributed, extra):
    def add_up():
        dist.all_reduce(on_cpu := torch.ones(1))
        dist.all_reduce(on_gpu := torch.ones(1, device="cuda"))
        return on_cpu.item(), on_gpu.item(), "nccl" in dist.get_backend_config()

    size = torch.cuda.device_count() + extra
    assert distributed(size).run(add_up) == [(size, size, not extra)] * size


def test_launch_returns_results_from_the_gpu():
    (result,) = rc.launch(lambda: torch.arange(3, device="cuda").square().cpu(), nproc=1)
    assert result.tolist() == [0, 1, 4]
