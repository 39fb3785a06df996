"""Reads a Slurm step's variables, and asks Slurm for a job's nodes or to requeue it."""

import asyncio
import os
import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass

from reconvene import log
from reconvene.agent import devices, subprocesses
from reconvene.agent.agent import Agent
from reconvene.constants import HEARTBEAT
from reconvene.errors import UsageError, checked, checked_variable
from reconvene.membership import events as e
from reconvene.schedulers.node_list import expand_counts, expand_nodes
from reconvene.schedulers.task import Task, number_in

# From here up, a step is the batch script's or an interactive shell's.
SPECIAL_STEPS = 0xFFFFFFF0
COMMAND_DEADLINE = 20.0
LONGEST_PAUSE = 10.0
_TASKS_PER_NODE = "SLURM_STEP_TASKS_PER_NODE"
# As in `gres/gpu:verbose,map:0,1+gres/nic:closest`. Before Slurm 23.11 there is no `gres/`.
_GPU_BINDING = re.compile(r"(?:^|\+)(?:gres[/:])?gpu:([^+]+)")
# As in `cpu=8,gres/gpu:h100=1`. Some releases have a colon in place of the `=`.
_GPUS_PER_TASK = re.compile(r"(?:^|,)(?:gres[/:])?gpu(?::[^,=]+)?[:=]0*[1-9][0-9]*(?:,|$)")


@dataclass(frozen=True)
class SlurmStep:
    """The step that srun has started, with this process's task in it."""

    job: str
    tasks_by_node: Mapping[str, int]
    task: Task
    cluster: str = ""


def step(variables: Mapping[str, str]) -> SlurmStep | None:
    """Returns the step, or None unless srun started this very command and not a shell around it."""
    if not variables.get("SLURM_STEP_NODELIST") or _is_in_interactive_shell(variables):
        return None
    number = number_in(variables, "SLURM_STEP_ID" if "SLURM_STEP_ID" in variables else "SLURM_STEPID")
    if number >= SPECIAL_STEPS:
        return None
    job = str(number_in(variables, "SLURM_JOB_ID"))
    nodes = checked(expand_nodes, "SLURM_STEP_NODELIST", variables["SLURM_STEP_NODELIST"])
    counts = checked(expand_counts, _TASKS_PER_NODE, variables.get(_TASKS_PER_NODE, ""))
    if len(counts) != len(nodes):
        raise UsageError(f"{_TASKS_PER_NODE} is for {len(counts)} nodes, but the step has {len(nodes)}")
    here = counts[number_in(variables, "SLURM_NODEID", len(nodes))]
    gpus, binding = _gpus(variables), _binding(variables)
    # Tasks on one socket all get that socket's GPUs.
    shares = binding == "closest" and gpus > 1 and gpus * here > number_in(variables, "SLURM_GPUS_ON_NODE")
    # With a GPU in sight for every task of the node, local ranks keep the tasks apart as without binding.
    is_bound = binding != "none" and not (shares and gpus >= here)
    task = Task(
        number=number_in(variables, "SLURM_PROCID", sum(counts)),
        count=sum(counts),
        local_number=number_in(variables, "SLURM_LOCALID", here),
        local_count=here,
        shares_hosts=max(counts) > 1,
        first_host=nodes[0],
        job_id=f"slurm-{job}.{number}",
        workers=max(gpus, 1) if is_bound or here == 1 else 1,
        has_own_devices=is_bound,
        is_gpu_unknown=is_bound and shares,
    )
    return SlurmStep(
        job, dict(zip(nodes, counts, strict=True)), task, variables.get("SLURM_CLUSTER_NAME", "")
    )


def first_node(variables: Mapping[str, str]) -> str | None:
    """Returns the first node of the allocation, if we are in one."""
    nodes = checked_variable(expand_nodes, "SLURM_JOB_NODELIST", variables)
    return nodes[0] if nodes else None


async def report_lost_nodes(step: SlurmStep, agent: Agent) -> None:
    """Tells the job's membership how many of its nodes Slurm has taken away, whenever it lacks some.

    No variable shows srun's --no-kill, but only with that flag does a job outlive the loss of a node.
    """
    pause = HEARTBEAT
    while True:
        await asyncio.sleep(pause)
        if not agent.session.lacks_nodes:
            pause = HEARTBEAT
            continue
        pause = min(2 * pause, LONGEST_PAUSE)
        if (left := await _nodes_left(step.job)) is not None:
            lost = sum(count for node, count in step.tasks_by_node.items() if node not in left)
            agent.session.report(e.NodesWithdrawn(lost))


def requeue(job: str) -> str:
    """Has Slurm requeue the job, and returns what to tell the user."""
    command = ["scontrol", "requeue", job]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=COMMAND_DEADLINE
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"cannot requeue job {job}: {error}"
    return f"cannot requeue job {job}: {done.stderr.strip()}" if done.returncode else f"requeued job {job}"


def _is_in_interactive_shell(variables: Mapping[str, str]) -> bool:
    """Tells whether the command was typed in a shell from `srun --pty`.

    Later steps inherit that shell's variable, but not its terminal.
    """
    if "SLURM_PTY_PORT" not in variables or variables.get("SLURM_TASK_PID") == str(os.getpid()):
        return False
    with log.suppress(OSError):
        os.close(os.open(os.ctermid(), os.O_RDONLY | os.O_NONBLOCK))
        return True
    return False


async def _nodes_left(job: str) -> set[str] | None:
    """Returns the job's nodes, or None if Slurm does not say or the job is being ended."""
    with log.suppress(OSError, ValueError):
        squeue = await asyncio.create_subprocess_exec(
            *("squeue", "--noheader", f"--jobs={job}", "--format=%A %T %N"),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        async with subprocesses.deadline(squeue, COMMAND_DEADLINE):
            output, _ = await squeue.communicate()
        # An array's id also lists its other elements.
        for words in map(str.split, output.decode().splitlines()):
            if words[:2] == [job, "RUNNING"] and len(words) == 3:
                return set(expand_nodes(words[2]))
    return None


def _gpus(variables: Mapping[str, str]) -> int:
    """Returns how many of the GPUs that Slurm has allocated this task can see."""
    if not variables.get("SLURM_GPUS_ON_NODE"):
        return 0
    visible = devices.visible(variables)
    return len(visible.devices) if visible else number_in(variables, "SLURM_GPUS_ON_NODE")


def _binding(variables: Mapping[str, str]) -> str:
    """Returns how Slurm binds tasks to GPUs, in the words of --gpu-bind, such as `none` or `closest`."""
    if devices.visible(variables) is None:  # Slurm 22.05 records a binding with a GPU's type, but makes none.
        return "none"
    # The first is the node's own record of this step. Older releases set no other for srun's flags.
    found = _GPU_BINDING.search(variables.get("SLURMD_TRES_BIND") or variables.get("SLURM_TRES_BIND", ""))
    if binding := (found[1] if found else variables.get("SLURM_GPU_BIND", "")).removeprefix("verbose,"):
        return binding
    per_task = _GPUS_PER_TASK.search(variables.get("SLURM_TRES_PER_TASK", ""))
    return "per_task" if per_task or variables.get("SLURM_GPUS_PER_TASK") else "none"
