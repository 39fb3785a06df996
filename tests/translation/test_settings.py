"""What the launchers' flags and files come to, and which are refused."""

import re

import pytest

from reconvene.errors import UsageError

pytestmark = pytest.mark.slow

A, D = "accelerate launch", "deepspeed"
MACHINES = "--num_machines 2 --main_process_ip head --main_process_port 29500"
TWO = f"{A} --multi_gpu --num_processes 8 {MACHINES}"
NO_GPU = "import torch; torch.accelerator.is_available = bool"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (f"{A} --max_restarts 3 --hang-timeout=9 -t 3 --no-warm", {"max_restarts": 3, "hang_timeout": 9}),
        (f"{A} --max-r 3 --multi-gpu --num-processes=2", {"max_restarts": 3, "nproc_per_node": "2"}),
        (f"{A} --multi_gpu --num_processes 2 -m", {"module": True, "no_python": None}),
        (f"{A} --no-python", {"no_python": True, "nproc_per_node": "1", "nnodes": (1, 1)}),
        (f"{TWO} --machine_rank 0", {"nnodes": (2, 2), "node_rank": 0, "rdzv_backend": "static"}),
        (f"{TWO} --machine_rank 1", {"nproc_per_node": "4", "node_rank": 1, "master_addr": "head"}),
        (
            f"{TWO} --machine_rank 1 --nnodes=2:4",
            {"nnodes": (2, 4), "rdzv_backend": "c10d", "rdzv_endpoint": "head:29500", "node_rank": None},
        ),
        (f"{TWO} --machine_rank 0 --rdzv_backend c10d --rdzv-endpoint=x", {"rdzv_endpoint": "x"}),
        (f"{A} --config_file two_machines.yaml", {"nnodes": (2, 2), "node_rank": None}),  # For srun to fill.
        (f"{A} --config_file two_machines.yaml -H a,b", {"hosts": "a,b", "rdzv_endpoint": None}),
        (f"{A} --config_file cpus.yaml", {"nproc_per_node": "2"}),
        (f"{A} --cpu --num_processes 6 {MACHINES}", {"nproc_per_node": "3", "nnodes": (2, 2)}),
        (f"{A} --config_file pdsh.yaml", {"hosts": "a slots=2,b slots=2", "rdzv_endpoint": None}),
        (
            f"{A} --config_file pdsh.yaml --deepspeed_multinode_launcher nossh --machine_rank 1",
            {"hosts": None, "nnodes": (2, 2), "node_rank": 1, "master_addr": "a", "nproc_per_node": "2"},
        ),
        (f"{D} --num_g 3 --master-port 1234 --max-restarts 2", {"nproc_per_node": "3", "master_port": 1234}),
        (f"{D} --host hostfile --num_nodes 1 --hang 5", {"hosts": None, "nproc_per_node": "2"}),
        (f"{D} -Hhostfile --num_gpus 1 --ssh_port 2222", {"hosts": "a slots=1,b slots=1", "ssh_port": 2222}),
        (f"{D} -H hostfile -i b --force_multi", {"hosts": "b slots=2"}),
        (f"{D} -H hostfile --master_addr a --nnodes 1:2", {"rdzv_endpoint": "a:29500", "nnodes": (1, 2)}),
        (f"{D} --num_gpus 8 --nnodes 2:4 --master_addr head", {"rdzv_endpoint": "head:29500"}),
        (f"{D} -m --enable_each_rank_log logs", {"module": True, "log_dir": "logs"}),
    ],
)
def test_their_flags_and_ours_come_to_these_options(translate, line, expected):
    options = vars(translate(f"{line} s.py").options)
    assert {name: options[name] for name in expected} == expected


def test_pet_variables_fill_in_what_the_launcher_leaves_open(translate):
    env = {"PET_MAX_RESTARTS": "4", "PET_NNODES": "3", "PET_NPROC_PER_NODE": "7"}
    options = translate(f"{A} --config_file ddp.yaml s.py", env).options
    assert (options.max_restarts, options.nnodes, options.nproc_per_node) == (4, (3, 3), "2")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (f"{A} --cpu s.py --cpu --nnodes 2 -h", "s.py --cpu --nnodes 2 -h"),
        (f"{D} s.py --nnodes 2 -q", "s.py --local_rank=${local_rank} --nnodes 2 -q"),
        (f"{D} --no_local_rank s.py --local_rank=7", "s.py --local_rank=7"),
        (f"{D} -H hostfile hostfile a", "hostfile --local_rank=${local_rank} a"),
        (f"{D} --no_python a b", "a --local_rank=${local_rank} b"),
    ],
)
def test_all_after_the_script_is_the_scripts(translate, line, words):
    assert translate(line).words == words.split()


def test_a_file_for_one_gpu_means_one_process_whatever_number_it_holds(translate, write):
    write("c.yaml", "distributed_type: 'NO'\nnum_processes: 8")
    result = translate(f"{A} --config_file c.yaml s.py")
    assert (result.options.nproc_per_node, result.is_distributed, result.warnings) == ("1", False, [])


def test_several_processes_without_a_gpu_form_a_group_on_the_cpus(translate):
    result = translate(f"{A} --num_processes 3 s.py", change=NO_GPU)
    assert (result.options.nproc_per_node, result.variables["ACCELERATE_USE_CPU"]) == ("3", "True")


def test_multi_gpu_without_a_gpu_gets_a_warning(translate):
    (warning,) = translate(f"{A} --multi_gpu --num_processes 2 s.py", change=NO_GPU).warnings
    assert "each worker trains alone" in warning


def test_a_launching_machine_without_a_gpu_does_not_put_the_hosts_on_their_cpus(translate):
    with pytest.raises(UsageError, match="pass --multi_gpu or --cpu"):
        translate(f"{A} --num_processes 8 -H a,b s.py", change=NO_GPU)


def test_a_list_of_ours_gives_the_slots_and_so_the_devices(translate):
    assert "CUDA_VISIBLE_DEVICES" not in translate(f"{D} --hosts a:8,b:8 s.py").variables


@pytest.mark.parametrize(
    ("line", "text", "named"),
    [
        (f"{A} --tpu", "", "cannot honour --tpu: reconvene does not start jobs on TPUs"),
        (f"{A} --env A=1", "", "cannot honour --env"),
        (f"{A} --aws_access_key_id x", "", "cannot honour --aws_access_key_id"),
        (f"{A} --cpu --mpirun_hostfile hostfile", "", "cannot honour --mpirun_hostfile"),
        (f"{A} --megatron_lm_tp_degree 2", "", "cannot honour --megatron_lm_tp_degree"),
        (f"{A} --nproc-per-node 2", "", "give --num_processes instead"),
        (f"{A} --num_proceses 2", "", "unknown flag --num_proceses; did you mean --num_processes?"),
        (f"{A} --num_processes two", "", "invalid int value: 'two'"),
        (f"{A} --cpu --multi_gpu", "", "You can only use one of"),
        (
            f"{A} --config_file two_machines.yaml --num_processes 1",
            "",
            "at least num_machines=2",
        ),
        (f"{A} --max-restarts x", "", "--max-restarts='x'"),
        (f"{A} --config_file none.yaml", "", "none.yaml"),
        (A, "distributed_type: XLA\nnum_processes: 8", "cannot honour `distributed_type: XLA` in c.yaml"),
        (
            A,
            "compute_environment: AMAZON_SAGEMAKER\ndistributed_type: DATA_PARALLEL\nec2_instance_type: x\n"
            "iam_role_name: x",
            "cannot honour `compute_environment: AMAZON_SAGEMAKER` in c.yaml",
        ),
        (A, "distributed_type: MULTI_CPU\nmpirun_config: {mpirun_hostfile: h}", "mpirun_hostfile in c.yaml"),
        (A, "distributed_type: 'NO'\nmegatron_lm_config: {megatron_lm_tp_degree: 2}", "tp_degree in c.yaml"),
        (A, "distributed_type: 'NO'\ncommands: [ls]", "cannot honour commands in c.yaml"),
        (f"{A} --num_processes 0", "", "--num_processes must be at least 1"),
        (f"{A} --multi_gpu --num_machines 0", "", "--num_machines must be at least 1"),
        (A, "distributed_type: 'NO'\nnew: 1", "unknown keys (['new'])"),
        (A, "distributed_type: FSDP\nfsdp_config:\n\tfsdp_version: 2", "line 3"),
        (A, "distributed_type:\nnum_processes: 2", "distributed_type in c.yaml has no value"),
        (A, "distributed_type: FSDP\nnum_processes: 2.5", "num_processes in c.yaml must be a whole number"),
        (A, "# Nothing.", "cannot read c.yaml: expected lines of `key: value`"),
        (f"{A} --config_file pdsh.yaml --deepspeed_multinode_launcher slurm", "", "launcher=slurm"),
        (f"{A} --config_file pdsh.yaml --deepspeed_hostfile none", "", "none is no file"),
        (f"{A} --config_file zero3.yaml --num_machines 2", "", "needs a deepspeed_hostfile"),
        (f"{D} --autotuning run", "", "cannot honour --autotuning"),
        (f"{D} --launcher OpenMPI", "", "cannot honour --launcher=OpenMPI"),
        (f"{D} --launcher_args=-v", "", "cannot honour --launcher_args"),
        (f"{D} --bind_cores_to_rank", "", "cannot honour --bind_cores_to_rank: see --numa-binding"),
        (f"{D} --venv_script x", "", "cannot honour --venv_script"),
        (f"{D} --save_pid", "", "cannot honour --save_pid"),
        (f"{D} --master 1", "", "--master could be --master_port or --master_addr"),
        (f"{D} -H hostfile --hosts a", "", "--hosts cannot go with DeepSpeed's hostfile"),
        (f"{D} -H hostfile -i c", "", "Hostname 'c' not found in hostfile"),
        (f"{D} -H hostfile -e a@b", "", "leaves no device"),
        (f"{D} -H none", "", "there is no hostfile none"),
        (f"{D} -H .", "", "the hostfile . is no regular file"),
        (f"{D} -H ddp.yaml", "", "Hostfile contains a bad entry"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(translate, write, line, text, named):
    with pytest.raises(UsageError, match=re.escape(named)):
        translate(f"{line} --config_file {write('c.yaml', text)} s.py" if text else f"{line} s.py")


@pytest.mark.parametrize(
    ("kind", "section", "key"),
    [
        ("FSDP", "fsdp_config", "fsdp_backward_prefetch_policy"),
        ("DEEPSPEED", "deepspeed_config", "offload_param_nvme_path"),
        ("DEEPSPEED", "deepspeed_config", "seq_parallel_communication_data_type"),  # In TRL's examples.
        ("MULTI_CPU", "mpirun_config", "mpirun_ccl"),
    ],
)
def test_a_key_that_accelerate_never_reads_is_named(translate, write, kind, section, key):
    write("c.yaml", f"distributed_type: {kind}\nnum_processes: 2\n{section}: {{{key}: x}}")
    (warning,) = translate(f"{A} --config_file c.yaml s.py").warnings
    assert warning.startswith(f"{key} in c.yaml has no effect")


def test_keys_that_accelerate_takes_only_from_flags_are_named(translate, write):
    write("c.yaml", "distributed_type: FSDP\nnum_processes: 2\nrdzv_backend: c10d\nenable_cpu_affinity: true")
    result = translate(f"{A} --config_file c.yaml s.py")
    assert [line.split()[-1] for line in result.warnings] == ["--rdzv_backend", "--enable_cpu_affinity"]
    assert result.options.rdzv_backend == "static" and "ACCELERATE_CPU_AFFINITY" not in result.variables
    assert not translate(f"{A} --config_file c.yaml --rdzv_backend c10d --enable_cpu_affinity s.py").warnings


def test_a_file_may_hold_placeholders_for_what_flags_give(translate, write):
    write("c.yaml", "distributed_type: MULTI_GPU\nnum_processes: $GPUS\nnum_machines: $NODES\nmachine_rank:")
    options = translate(f"{A} --config_file c.yaml --num_processes 8 {MACHINES} s.py").options
    assert (options.nproc_per_node, options.nnodes, options.node_rank) == ("4", (2, 2), None)


@pytest.mark.parametrize("ids", ["2,3", "[2, 3]"])
def test_gpu_ids_choose_the_devices(translate, write, ids):
    write("c.yaml", f"distributed_type: MULTI_GPU\nnum_processes: 2\ngpu_ids: {ids}")
    cuda = "import accelerate.utils.launch as m; m.get_torch_accelerator_backend = lambda **_: ('cuda', None)"
    assert translate(f"{A} --config_file c.yaml s.py", change=cuda).variables["CUDA_VISIBLE_DEVICES"] == "2,3"


def test_a_host_without_slots_is_named(translate, write):
    write("hostfile", "a slots=0\nb slots=2\n")
    with pytest.raises(UsageError, match="a has slots=0 in hostfile"):
        translate(f"{D} -H hostfile s.py")
    assert translate(f"{D} -H hostfile -e a s.py").options.nproc_per_node == "2"


LATER_ACCELERATE = """
from accelerate.commands import launch
make, prepare = launch.launch_command_parser, launch.prepare_multi_gpu_env
def parser():
    made = make()
    for flag in ("--carried", "--acted_on", "--local_addr"):
        made.add_argument(flag)
    return made
launch.launch_command_parser = parser
launch.prepare_multi_gpu_env = lambda args: {**prepare(args), "CARRIED": str(args.carried)}
"""
LATER_DEEPSPEED = """
import argparse, os
from deepspeed.launcher import launch, runner
make, main = runner.parse_args, launch.main
def parse_args(args):
    parser = make(args)
    parser.add_argument("--acted_on")
    return parser
def launch_main():
    os.environ["NODE_NUMBER"] = str(launch.parse_args().node_rank)
    main()
runner.parse_args, launch.main = parse_args, launch_main
"""


def test_a_later_accelerates_flag_is_followed_if_it_reaches_the_workers(translate):
    line = f"{A} --config_file ddp.yaml --main_process_port 0 --carried 5 --local_addr here"
    result = translate(f"{line} s.py", change=LATER_ACCELERATE)
    assert (result.variables["CARRIED"], result.options.local_addr) == ("5", "here")
    with pytest.raises(UsageError, match="cannot honour --acted_on"):
        translate(f"{line} --acted_on 1 s.py", change=LATER_ACCELERATE)


@pytest.mark.parametrize(("flags", "named"), [("--acted_on 1", "--acted_on"), ("", "NODE_NUMBER")])
def test_a_later_deepspeeds_flag_or_variable_of_the_size_is_refused(translate, flags, named):
    with pytest.raises(UsageError, match=named):
        translate(f"{D} {flags} s.py", change=LATER_DEEPSPEED)


SAVED = {
    "byte order mark": lambda text: "\ufeff" + text,
    "Windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "blanks": lambda text: "\n" + text.replace("\n", "  \n\n"),
    "no last line end": str.rstrip,
}


@pytest.mark.parametrize("save", SAVED)
@pytest.mark.parametrize(
    ("file", "line"),
    [
        ("fsdp1.yaml", f"{A} --config_file fsdp1.yaml"),
        ("fsdp2.json", f"{A} --config_file fsdp2.json"),
        ("hostfile", f"{D} -H hostfile"),
        (".deepspeed_env", f"{D} -H hostfile"),
    ],
)
def test_files_read_the_same_as_people_save_them(translate, write, tmp_path, file, line, save):
    write(".deepspeed_env", "A=1\nB=2\n")
    clean = translate(f"{line} s.py")
    (tmp_path / file).write_bytes(SAVED[save]((tmp_path / file).read_text()).encode())
    assert translate(f"{line} s.py") == clean


def test_another_encoding_is_named(translate, tmp_path):
    (tmp_path / "hostfile").write_text("a slots=1", encoding="utf-16")
    with pytest.raises(UsageError, match="hostfile is not UTF-8"):
        translate(f"{D} -H hostfile s.py")


def test_yaml_without_quotes_means_the_same(translate, write):
    text = (
        "distributed_type: 'NO'\nmixed_precision: 'no'\ngpu_ids: '0'\ndynamo_config: {dynamo_backend: 'NO'}"
    )
    quoted = translate(f"{A} --config_file {write('c.yaml', text)} s.py")
    write("c.yaml", text.replace("'", "") + "\nnum_machines: '1'")
    assert translate(f"{A} --config_file c.yaml s.py") == quoted


def test_deepspeed_env_counts_only_over_ssh_and_yields_to_accelerate(translate, write, tmp_path):
    text = "ACCELERATE_MIXED_PRECISION=fp16\nA=1\n"
    write(".deepspeed_env", text)
    assert "A" not in translate(f"{D} s.py").variables
    assert translate(f"{D} -H hostfile s.py", {"A": "0"}).variables["A"] == "1"
    variables = translate(f"{A} --config_file pdsh.yaml s.py").variables
    assert (variables["A"], variables["ACCELERATE_MIXED_PRECISION"]) == ("1", "bf16")
    assert (tmp_path / ".deepspeed_env").read_text() == text
