"""Whole jobs under `reconvene accelerate launch`, `reconvene deepspeed` and `reconvene launch`."""

import pytest

from reconvene.cli.main import main
from tests.support import SCRIPTS
from tests.support.jobs import COMMAND

DIES_ONCE = """
    import os, signal, sys
    import torch, torch.distributed as dist
    import {library}
    import kit

    {start}
    if kit.restarts() == 0:
        kit.meet("started")
        if kit.rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        kit.wait_for("never")
    dist.all_reduce(total := torch.ones(1))
    is_warm = "fork-server" in open(f"/proc/{{os.getppid()}}/cmdline").read()
    kit.record(total=total.item(), argv=sys.argv[1:], is_warm=is_warm, {more})
    dist.destroy_process_group()
    """


@pytest.mark.slow
def test_accelerate_trains_on_several_cpus_and_restarts_warm(preloaded, launch, write, port):
    start = "accelerator = accelerate.Accelerator()"
    more = "kind=accelerator.distributed_type"
    write("s.py", DIES_ONCE.format(library="accelerate", start=start, more=more))
    flags = ["--config_file=cpus.yaml", f"--main_process_port={port}", "--max_restarts=1"]
    job = launch("accelerate", "launch", *flags, "s.py", launcher=COMMAND).ends_with(0)
    assert [(r["total"], r["kind"], r["is_warm"]) for r in job.by_rank()] == [(2, "MULTI_CPU", True)] * 2
    assert "warm start" not in job.err


@pytest.mark.slow
def test_deepspeed_restarts_warm_with_its_variables_and_arguments(preloaded, launch, write, port):
    # Otherwise it compiles C++ for minutes.
    start = "sys.modules['deepspeed.comm.torch'].build_shm_op = lambda: None; deepspeed.init_distributed()"
    more = "place=[os.environ[name] for name in ('LOCAL_SIZE', 'CROSS_RANK', 'CROSS_SIZE')]"
    write("s.py", DIES_ONCE.format(library="deepspeed", start=start, more=more))
    flags = ["--num_gpus=2", f"--master_port={port}", "--max-restarts=1"]
    job = launch("deepspeed", *flags, "s.py", "x", launcher=COMMAND).ends_with(0)
    assert [(r["total"], r["argv"], r["place"], r["is_warm"]) for r in job.by_rank()] == [
        (2, [f"--local_rank={rank}", "x"], ["2", "0", "1"], True) for rank in (0, 1)
    ]
    assert "warm start" not in job.err


@pytest.mark.slow
def test_deepspeeds_variables_follow_a_resize(preloaded, launch, write, port):
    flags = ["--num_gpus=2", "--nnodes=1:2", "--master_addr=127.0.0.1", f"--master_port={port}"]
    words = ["deepspeed", *flags, "--rdzv-conf=last_call_timeout=0", SCRIPTS / "show.py"]
    first = launch(*words, launcher=COMMAND, env={"HOLD": "done"})
    first.wait_for('"CROSS_SIZE": "1"', 2)
    second = launch(*words, launcher=COMMAND, env={"HOLD": "done"})
    for job in (first, second):
        job.wait_for('"CROSS_SIZE": "2"', 2)
    first.process.kill()
    second.wait_for('"CROSS_SIZE": "1"', 2)
    write("done", "")
    names = ("WORLD_SIZE", "CROSS_RANK", "CROSS_SIZE", "LOCAL_SIZE")
    places = [tuple(int(record[name]) for name in names) for record in second.ends_with(0).records()]
    assert places == [(4, 1, 2, 2)] * 2 + [(2, 0, 1, 2)] * 2


@pytest.mark.slow
def test_one_process_is_not_distributed_until_it_calls_init(preloaded, launch, write):
    write("s.py", """
        import os, accelerate, reconvene as rc, kit
        kind = accelerate.PartialState(cpu=True).distributed_type
        if kit.restarts() == 0:
            os._exit(3)
        rc.init()
        kit.record(kind=kind, size=os.environ["WORLD_SIZE"])
        """)  # fmt: skip
    job = launch("accelerate", "launch", "--max-restarts=1", "s.py", launcher=COMMAND).ends_with(0)
    assert [(record["kind"], record["size"]) for record in job.records()] == [("NO", "1")]


@pytest.mark.slow
def test_a_scheduler_gives_the_machines_ranks_and_the_address(preloaded, launch, port):
    task = {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_SIZE": "1", "OMPI_COMM_WORLD_LOCAL_RANK": "0"}
    task["MASTER_ADDR"] = "127.0.0.1"
    flags = ["--multi_gpu", "--num_machines=2", "--num_processes=4", f"--main_process_port={port}"]
    words = ["accelerate", "launch", *flags, SCRIPTS / "show.py"]
    jobs = [launch(*words, launcher=COMMAND, env=task | {"OMPI_COMM_WORLD_RANK": n}) for n in "01"]
    assert [[each["RANK"] for each in job.ends_with(0).by_rank()] for job in jobs] == [["0", "1"], ["2", "3"]]


@pytest.mark.slow
def test_a_refusal_is_one_line(preloaded, launch):
    job = launch("accelerate", "launch", "--tpu", "s.py", launcher=COMMAND).ends_with(2)
    assert job.err == "reconvene: cannot honour --tpu: reconvene does not start jobs on TPUs\n"


@pytest.mark.parametrize(("flags", "argv"), [([], ["--local-rank=1", "x"]), (["--use_env"], ["x"])])
def test_launch_passes_the_local_rank_again_after_a_restart(launch, write, flags, argv):
    write("s.py", """
        import os, sys, kit
        if kit.rank() == 1:
            kit.record(argv=sys.argv[1:])
            if kit.restarts() == 0:
                os.kill(os.getpid(), 9)
        """)  # fmt: skip
    job = launch("launch", "--nproc_per_node=2", "--max_restarts=1", *flags, "s.py", "x", launcher=COMMAND)
    assert [record["argv"] for record in job.ends_with(0).records()] == [argv, argv]


def test_the_argument_is_local_rank_where_agents_share_a_host(launch, port):
    task = {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}
    words = ["launch", "--master-addr=127.0.0.1", f"--master-port={port}", SCRIPTS / "show.py"]
    jobs = [
        launch(
            *words, launcher=COMMAND, env=task | {"OMPI_COMM_WORLD_RANK": n, "OMPI_COMM_WORLD_LOCAL_RANK": n}
        )
        for n in "01"
    ]
    seen = [(record["LOCAL_RANK"], record["argv"]) for job in jobs for record in job.ends_with(0).records()]
    assert seen == [(n, [f"--local-rank={n}"]) for n in "01"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("run --num_processes 2 s.py", "--num_processes is a flag of `reconvene accelerate launch`"),
        ("run --config-file=c.yaml s.py", "--config-file is a flag of `reconvene accelerate launch`"),
        ("run --num_gpus 2 s.py", "--num_gpus is a flag of `reconvene deepspeed`"),
        ("run --use_env s.py", "--use_env is a flag of `reconvene launch`"),
        ("accelerate config", "expected `reconvene accelerate launch`"),
        ("launch --use-env", "no script given; see `reconvene launch --help`"),
        ("launch --no-python true", "--no-python needs --use-env"),
    ],
)
def test_a_mistake_points_to_the_right_command(capsys, line, expected):
    assert main(line.split()) == 2
    assert expected in capsys.readouterr().err
