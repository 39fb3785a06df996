"""What schedulers' variables come to, for the cases that the real ones here cannot show."""

import pytest

from reconvene.cli import run
from reconvene.cli.flags import worker_command
from reconvene.errors import UsageError
from reconvene.schedulers.node_list import expand_counts, expand_nodes

STEP = {
    "SLURM_JOB_ID": "77",
    "SLURM_STEP_ID": "2",
    "SLURM_STEP_NODELIST": "gpu[07-08]",
    "SLURM_STEP_TASKS_PER_NODE": "1(x2)",
    "SLURM_NODEID": "1",
    "SLURM_PROCID": "1",
    "SLURM_LOCALID": "0",
}
FOUR_TASKS = {"SLURM_STEP_TASKS_PER_NODE": "4(x2)", "SLURM_PROCID": "6", "SLURM_LOCALID": "2"}


def config(flags="", **variables):
    options, words = run.parser().parse([*flags.split(), "--no-python", "true"], STEP | variables)
    return run.node_config(options, worker_command(options, words), STEP | variables)[1]


@pytest.mark.parametrize(
    ("variables", "workers", "first_local_rank"),
    [
        ({}, 1, 0),
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, 1, 0),
        ({"SLURM_GPUS_ON_NODE": "8"}, 8, 0),
        ({"SLURM_GPUS_ON_NODE": "8", "CUDA_VISIBLE_DEVICES": "4,5"}, 2, 0),
        ({"SLURM_GPUS_ON_NODE": "4", "CUDA_VISIBLE_DEVICES": "0,1,2,3", **FOUR_TASKS}, 1, 2),
        (
            {
                "SLURM_GPUS_ON_NODE": "8",
                "SLURM_GPUS_PER_TASK": "2",
                "CUDA_VISIBLE_DEVICES": "0,1",
                **FOUR_TASKS,
            },
            2,
            0,
        ),
        (
            {
                "SLURM_GPUS_ON_NODE": "4",
                "SLURM_GPU_BIND": "single:1",
                "CUDA_VISIBLE_DEVICES": "2",
                **FOUR_TASKS,
            },
            1,
            0,
        ),
        (
            {"SLURM_GPUS_ON_NODE": "4", "SLURM_GPUS_PER_TASK": "1", "SLURM_GPU_BIND": "none", **FOUR_TASKS},
            1,
            2,
        ),
        ({"SLURM_GPUS_ON_NODE": "8", "PET_NPROC_PER_NODE": "3"}, 3, 0),
    ],
)
def test_each_gpu_gets_one_worker_whose_local_rank_finds_it(variables, workers, first_local_rank):
    made = config(**variables)
    assert (made.workers, made.spec.first_local_rank) == (workers, first_local_rank)


@pytest.mark.parametrize(
    ("asked", "visible", "workers", "first_local_rank"),
    [
        ("SLURM_TRES_PER_TASK=gres/gpu=1", "0", 1, 0),
        ("SLURM_TRES_PER_TASK=cpu=8,gres/gpu:h100=2", "0,1", 2, 0),
        ("SLURM_TRES_PER_TASK=gres/gpu:2,cpu:8", "0,1", 2, 0),
        ("SLURM_TRES_PER_TASK=gres/gpu:1g.10gb:1", "0", 1, 0),
        ("SLURM_TRES_PER_TASK=cpu=8", "0,1,2,3", 1, 2),
        ("SLURM_TRES_PER_TASK=gres/gpumem=8,gres/gpu:h100=0", "0,1,2,3", 1, 2),
        ("SLURM_TRES_BIND=gres/gpu:per_task:2", "4,5", 2, 0),
        ("SLURM_TRES_BIND=gres/nic:none+gres/gpu:verbose,map:0,1,2,3", "2", 1, 0),
        ("SLURMD_TRES_BIND=gpu:per_task:2 SLURM_TRES_BIND=gres/gpu:none", "4,5", 2, 0),
        ("SLURM_TRES_BIND=gres/nic:closest", "0,1,2,3", 1, 2),
        ("SLURM_TRES_BIND=gres/gpu:verbose,none+gres/nic:closest SLURM_GPUS_PER_TASK=1", "0,1,2,3", 1, 2),
        ("SLURM_TRES_BIND=gres/gpu:closest", "2", 1, 0),
        ("SLURM_TRES_BIND=gres/gpu:closest", "4,5", 2, 0),
        ("SLURM_TRES_BIND=gres/gpu:closest", "4,5,6,7", 1, 2),
        ("SLURM_GPU_BIND=verbose,closest", "0,1,2,3,4,5,6,7", 1, 2),
    ],
)
@pytest.mark.parametrize("name", ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"])
def test_slurms_bindings_of_four_tasks_to_eight_gpus(name, asked, visible, workers, first_local_rank):
    variables = dict(word.split("=", 1) for word in asked.split())
    made = config(**FOUR_TASKS, **variables, **{name: visible}, SLURM_GPUS_ON_NODE="8")
    assert (made.workers, made.spec.first_local_rank) == (workers, first_local_rank)


def test_tasks_that_cannot_tell_their_gpu_from_a_neighbours_are_refused_unless_the_user_counts():
    shared = {"SLURM_GPUS_ON_NODE": "4", "SLURM_GPU_BIND": "closest", "CUDA_VISIBLE_DEVICES": "2,3"}
    with pytest.raises(UsageError, match="4 tasks the same 2 GPUs; give srun --gpu-bind=single:1"):
        config(**FOUR_TASKS, **shared)
    assert config("--nproc-per-node=1", **FOUR_TASKS, **shared).workers == 1


@pytest.mark.slow
def test_virtual_local_ranks_need_a_gpu_for_each_task_of_the_host(launch, port):
    def start(devices):
        flags = ("--virtual-local-rank", f"--master-port={port}", "--no-python", "sh", "-c")
        tasks = {"PMI_SIZE": "2", "MPI_LOCALNRANKS": "2", "CUDA_VISIBLE_DEVICES": devices}
        places = [{"PMI_RANK": rank, "MPI_LOCALRANKID": rank} for rank in "01"]
        return [launch(*flags, "echo $LOCAL_RANK $CUDA_VISIBLE_DEVICES", env=tasks | each) for each in places]

    for job in start("5"):
        assert "needs 2 entries in CUDA_VISIBLE_DEVICES" in job.ends_with(2).err
    assert [job.ends_with(0).out for job in start("5,3")] == ["0 5\n", "0 3\n"]


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_STEP_NODELIST": ""},
        {"SLURM_STEP_ID": "4294967290"},
    ],
    ids=["batch script", "salloc's shell"],
)
def test_a_command_that_srun_did_not_start_is_a_job_of_its_own(variables):
    assert config(**variables).rendezvous.policy.max_nodes == 1


def test_a_job_that_spans_steps_keeps_the_id_and_the_ranks_that_it_would_have_anywhere():
    rendezvous = config("--nnodes=6 --master-addr=head").rendezvous
    assert (rendezvous.policy.job_id, rendezvous.node_rank, str(rendezvous.endpoint)) == (
        "none",
        0,
        "head:29500",
    )


@pytest.mark.parametrize(
    ("flags", "variables", "expected"),
    [
        ("--nnodes=2", FOUR_TASKS, "counts tasks, of which there are 8"),
        ("--nnodes=4", {}, "only 2 tasks"),
        ("", {"SLURM_STEP_TASKS_PER_NODE": "3000(x2)"}, "at most 4096 nodes"),
    ],
)
def test_a_size_that_the_step_cannot_have_is_refused(flags, variables, expected):
    with pytest.raises(UsageError, match=expected):
        config(flags, **variables)


def test_under_mpirun_an_endpoint_needs_no_port():
    ranks = {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "0", "MPI_LOCALNRANKS": "1"}
    made = config("--rdzv-endpoint=a", **ranks)
    assert (str(made.rendezvous.endpoint), made.spec.host_order) == ("a:29400", 1)


def test_etcd_takes_the_steps_size_and_id():
    rendezvous = config("--rdzv-backend=etcd --rdzv-endpoint=a,b:1").rendezvous
    assert (rendezvous.policy.job_id, rendezvous.policy.nnodes, str(rendezvous.etcd)) == (
        "slurm-77.2",
        "2",
        "a:2379,b:1",
    )


def test_mpirun_inside_an_allocation_meets_on_its_first_node_and_ignores_its_daemons_step():
    ranks = {
        f"MV2_COMM_WORLD_{name}": text
        for name, text in zip(("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"), "5814", strict=True)
    }
    made = config(SLURM_JOB_NODELIST="gpu[06-07]", **ranks)
    rendezvous = made.rendezvous
    assert (rendezvous.endpoint.host, rendezvous.node_rank, rendezvous.policy.nnodes) == ("gpu06", 5, "8")
    assert (made.spec.first_local_rank, made.spec.workers_on_host) == (1, 4)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("SLURM_STEP_NODELIST", "gpu[7-"),
        ("SLURM_STEP_TASKS_PER_NODE", "1(x3)"),
        ("SLURM_PROCID", "2"),
        ("SLURM_JOB_ID", "--all"),
    ],
)
def test_a_variable_that_makes_no_sense_is_named(name, text):
    with pytest.raises(UsageError, match=name):
        config(**{name: text})


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("n[08-10,15],gpu3", "n08 n09 n10 n15 gpu3"),
        ("r[0-1]b[1-2]", "r0b1 r0b2 r1b1 r1b2"),
        ("n[9-11].ib,a-[001]", "n9.ib n10.ib n11.ib a-001"),
    ],
)
def test_node_lists(text, names):
    assert expand_nodes(text) == names.split()


@pytest.mark.parametrize(
    "text",
    [
        "",
        "a,",
        "a b",
        "n[]",
        "n[2-1]",
        "n[a]",
        "n[[1]]",
        "n]",
        "n[0-99999999999]",
        "[0-9]" * 40,
        "n[1]" * 500,
    ],
)
def test_bad_node_lists(text):
    with pytest.raises(ValueError, match="expected"):
        expand_nodes(text)


def test_task_counts():
    assert expand_counts("2(x3),1") == [2, 2, 2, 1]
