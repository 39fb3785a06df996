"""Workers see what they see under accelerate's, DeepSpeed's and torch's own launchers.

Those launchers start workers for GPUs on a machine without any, as long as the script asks for none.
The tests without `preloaded` also compare what importing each launcher does to the variables.
"""

import json
import os
import sys

import pytest

from tests.support import SCRIPTS, need
from tests.support.jobs import COMMAND, MARK

pytestmark = pytest.mark.slow

BIN = os.path.dirname(sys.executable)
ARGUMENTS = ["--lr", "1e-3", "two words", "--max-restarts=9"]

# The variables that may differ, each with the reason.
ALWAYS = {
    MARK: "the tests' own",
    **dict.fromkeys(["RECONVENE_LINK", "RECONVENE_SLATE"], "how a worker reaches its agent"),
    "TORCHELASTIC_ERROR_FILE": "each job has its own folder",
    "RECONVENE_JOB_ID": "ours, for trackers",
}
IN_A_GROUP = ALWAYS | dict.fromkeys(
    ["GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "we name the interface that has worked"
)
SEVERAL_NODES = {"MASTER_PORT": "the given port is where agents meet, and each store has a free one"}
WITHOUT_TORCHRUN = dict.fromkeys(
    [
        *("TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS", "TORCHELASTIC_SIGNALS_TO_HANDLE"),
        "TORCH_NCCL_ASYNC_ERROR_HANDLING",
    ],
    "torchrun's, which we always set",
)
UNDER_DEEPSPEED = {
    **IN_A_GROUP,
    **WITHOUT_TORCHRUN,
    **dict.fromkeys(
        [
            *("GROUP_RANK", "GROUP_WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_NAME", "ROLE_RANK"),
            *("ROLE_WORLD_SIZE", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE"),
        ],
        "torchrun's, which we set for any group",
    ),
}
OVER_SSH = dict.fromkeys(
    ["SSH_CLIENT", "SSH_CONNECTION", "_", "SHLVL", "PWD", "OLDPWD", "PATH", "SHELL"],
    "the login's: DeepSpeed passes on few of the user's variables, and we nearly all",
) | {"LC_CTYPE": "Python sets it in an agent that starts without a locale"}


@pytest.fixture
def compare(launch, tmp_path):
    """Runs a command on each node under the peer and under us, and returns what our workers saw."""

    def seen(name, launcher, nodes, **options):
        (folder := tmp_path / name).mkdir()
        words = [SCRIPTS / "write_down.py", *ARGUMENTS, name]
        for job in [launch(*flags, *words, launcher=launcher, **options) for flags in nodes]:
            job.ends_with(0)
        return {path.name: json.loads(path.read_text()) for path in folder.iterdir()}

    def run_both(command, *nodes, may_differ, theirs=None, **options):
        program, *words = command.split()
        ours = seen("ours", [*COMMAND, program, *words], nodes, **options)
        theirs = seen("theirs", theirs or [f"{BIN}/{program}", *words], nodes, **options)
        assert ours.keys() == theirs.keys()
        for rank, worker in ours.items():
            names = (worker.keys() | theirs[rank].keys()) - may_differ.keys()
            if "on" in options:  # The user's variables that DeepSpeed leaves behind.
                names -= {
                    name for name in names - theirs[rank].keys() if worker[name] == launch.env.get(name)
                }
            assert {name: worker.get(name) for name in names} == {
                name: theirs[rank].get(name) for name in names
            }
        return [ours[rank] for rank in sorted(ours)]

    return run_both


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("ddp.yaml", {"ACCELERATE_MIXED_PRECISION": "fp16", "ACCELERATE_DYNAMO_MODE": "max-autotune"}),
        ("fsdp1.yaml", {"FSDP_VERSION": "1", "FSDP_TRANSFORMER_CLS_TO_WRAP": "GPT2Block"}),
        ("fsdp2.json", {"FSDP_VERSION": "2", "PARALLELISM_CONFIG_DP_SHARD_SIZE": "2"}),
        ("zero3.yaml", {"ACCELERATE_DEEPSPEED_ZERO_STAGE": "3", "ACCELERATE_GRADIENT_CLIPPING": "0.5"}),
    ],
)
def test_accelerate_on_one_machine(compare, request, port, file, expected):
    if file != "zero3.yaml":
        request.getfixturevalue("preloaded")
    flags = ["--config_file", file, "--main_process_port", port]
    workers = compare("accelerate launch", flags, may_differ=IN_A_GROUP)
    assert len(workers) == 2 and all(expected.items() <= worker.items() for worker in workers)


def test_accelerate_with_one_process_and_its_default_file(compare, write, tmp_path):
    write("hf/accelerate/default_config.yaml", (tmp_path / "one_gpu.yaml").read_text())
    (worker,) = compare("accelerate launch", ["--debug"], may_differ=ALWAYS | WITHOUT_TORCHRUN)
    assert "LOCAL_RANK" not in worker and worker["ACCELERATE_DEBUG_MODE"] == "true"


def test_accelerate_on_two_machines_with_deepspeeds_own_file(compare, preloaded, port):
    flags = ["--config_file=two_machines.yaml", f"--main_process_port={port}", "--machine_rank"]
    workers = compare("accelerate launch", [*flags, 0], [*flags, 1], may_differ=IN_A_GROUP | SEVERAL_NODES)
    assert [worker["GROUP_RANK"] for worker in workers] == ["0", "0", "1", "1"]
    assert workers[0]["ACCELERATE_DEEPSPEED_CONFIG_FILE"] == "ds.json"


def test_deepspeed_on_one_machine(compare, port):
    workers = compare("deepspeed", ["--num_gpus=2", "--master_port", port], may_differ=UNDER_DEEPSPEED)
    assert [worker["argv"][1:] for worker in workers] == [[f"--local_rank={n}", *ARGUMENTS] for n in (0, 1)]


def test_deepspeed_on_two_machines_without_ssh(compare, preloaded, port):
    flags = ["-H", "hostfile", "-i", "a@b:1", "--no_ssh", "--master_addr=127.0.0.1", f"--master_port={port}"]
    nodes = [[*flags, f"--node_rank={rank}"] for rank in (0, 1)]
    workers = compare("deepspeed", *nodes, may_differ=UNDER_DEEPSPEED | SEVERAL_NODES)
    places = [(each["CROSS_RANK"], each["LOCAL_SIZE"], each["CUDA_VISIBLE_DEVICES"]) for each in workers]
    assert places == [("0", "2", "0,1"), ("0", "2", "0,1"), ("1", "1", "1")]


def test_deepspeed_over_ssh(compare, preloaded, cluster, write):
    need("pdsh")
    cluster.add("ab")
    write(".deepspeed_env", "NCCL_DEBUG=WARN\nNOTE=two words\n")
    may_differ = UNDER_DEEPSPEED | SEVERAL_NODES | OVER_SSH
    workers = compare("deepspeed", ["-H", "hostfile", "-e", "b:0"], may_differ=may_differ, on=cluster.desk)
    assert [(each["CUDA_VISIBLE_DEVICES"], each["NOTE"]) for each in workers] == [
        *[("0,1", "two words")] * 2,
        ("1", "two words"),
    ]


def test_accelerate_over_ssh(compare, preloaded, cluster, launch):
    need("pdsh")
    cluster.add("ab")
    launch.env["PATH"] = f"{BIN}:{launch.env['PATH']}"  # accelerate runs `deepspeed`.
    # `make NAME=VALUE` sets this to a text that the real launcher passes to the hosts' shells unquoted.
    launch.env.pop("MAKEOVERRIDES", None)
    may_differ = UNDER_DEEPSPEED | SEVERAL_NODES | OVER_SSH
    may_differ |= dict.fromkeys(
        ["HOME", "USER", "LOGNAME", "HOSTNAME"], "accelerate gives hosts this machine's"
    )
    workers = compare(
        "accelerate launch", ["--config_file=pdsh.yaml"], may_differ=may_differ, on=cluster.desk
    )
    assert [(each["CROSS_RANK"], each["argv"][1:]) for each in workers] == [(n, ARGUMENTS) for n in "0011"]


def test_torch_distributed_launch(compare, preloaded, port):
    theirs = [sys.executable, "-m", "torch.distributed.launch"]
    flags = ["--nproc_per_node=2", f"--master_port={port}"]
    workers = compare("launch", flags, may_differ=IN_A_GROUP, theirs=theirs)
    assert [worker["argv"][1:] for worker in workers] == [[f"--local-rank={n}", *ARGUMENTS] for n in (0, 1)]
