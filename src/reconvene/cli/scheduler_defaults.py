"""Defaults for the flags from whatever started this agent: srun, mpirun or Kubernetes.

They take the form of PET_* variables, and only for flags that the user has left open.
"""

import argparse
import dataclasses
import socket
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from reconvene.config.node import NodeConfig
from reconvene.errors import UsageError
from reconvene.net.addresses import Endpoint
from reconvene.schedulers import kubernetes, mpi, slurm
from reconvene.schedulers.task import RUN_ID, Task, is_taken

# Below the system's own ports, and torchrun's. Jobs that get the same one share its directory.
PORTS = range(20000, 29000)

Defaults = dict[str, object]


@dataclass(frozen=True)
class SchedulerEnv:
    defaults: Defaults = field(default_factory=dict)
    step: slurm.SlurmStep | None = None
    task: Task | None = None
    """Only if the job's nodes are this task and its fellows."""
    is_findable: bool = False
    """The user has named the job and its place, so nodes may come that are no tasks of ours."""
    pod: kubernetes.Pod | None = None

    def adapt(self, config: NodeConfig) -> NodeConfig:
        """What no flag can say."""
        meeting, task = config.rendezvous, self.task
        if self.pod and meeting.endpoint and meeting.hosts_endpoint is None:
            is_host = self.pod.is_named(meeting.endpoint.host) or None
            return dataclasses.replace(
                config, rendezvous=dataclasses.replace(meeting, hosts_endpoint=is_host)
            )
        if task is None:
            return config
        if not task.has_own_devices:
            first, in_all = task.local_number * config.workers, task.local_count * config.workers
            config = dataclasses.replace(
                config, spec=dataclasses.replace(config.spec, first_local_rank=first, workers_on_host=in_all)
            )
        is_whole = meeting.policy.min_nodes == meeting.policy.max_nodes == task.count
        is_closed = is_whole and not self.is_findable
        return dataclasses.replace(
            config,
            rendezvous=dataclasses.replace(
                meeting, policy=replace(meeting.policy, has_fixed_nodes=is_closed)
            ),
            spec=dataclasses.replace(config.spec, host_order=task.number),
            # The output of all tasks goes to one place.
            warnings=() if task.number else config.warnings + _about_spares(task, meeting.policy.max_nodes),
        )

    def variables(self, given: argparse.Namespace) -> dict[str, str]:
        open_ones = {key: value for key, value in self.defaults.items() if getattr(given, key) is None}
        return {f"PET_{key.upper()}": str(value) for key, value in open_ones.items() if value is not None}


def scheduler_env(given: argparse.Namespace, variables: Mapping[str, str]) -> SchedulerEnv:
    """`given` has None for each flag that neither the command line nor a variable sets."""
    if is_taken(variables):
        return SchedulerEnv()
    task = mpi.task(variables)
    step = None if task else slurm.step(variables)
    if task := (step.task if step else task):
        if task.is_gpu_unknown and given.nproc_per_node is None:
            raise UsageError(
                f"--gpu-bind=closest gives several of this node's {task.local_count} tasks the same "
                f"{task.workers} GPUs; give srun --gpu-bind=single:1 or --gpu-bind=none instead"
            )
        defaults: Defaults = {"nproc_per_node": task.workers, "checkpoint_signal": step and "USR1"}
        if not _is_job_of(task, given):
            return SchedulerEnv(defaults, step)
        _check_size(task, given)
        defaults |= _among_tasks(task, given, may_shrink=step is not None)
        is_findable = bool(given.rdzv_id and (given.rdzv_endpoint or given.master_addr))
        return SchedulerEnv(defaults, step, task, is_findable)
    if RUN_ID not in variables and (pod := kubernetes.pod(variables, socket.gethostname())):
        return SchedulerEnv(_among_pods(pod, given), pod=pod)
    return SchedulerEnv()


def _is_job_of(task: Task, given: argparse.Namespace) -> bool:
    """Not if each task is a job, or if the user puts one together from several steps."""
    most = given.nnodes[1] if given.nnodes else task.count
    is_placed = given.rdzv_endpoint or given.master_addr
    return task.count > 1 and most > 1 and not given.standalone and (most == task.count or not is_placed)


def _check_size(task: Task, given: argparse.Namespace) -> None:
    least, most = given.nnodes or (task.count, task.count)
    if least > task.count:
        raise UsageError(
            f"--nnodes asks for {least}, but only {task.count} tasks were started; "
            "for others to join them, give --rdzv-endpoint and --rdzv-id"
        )
    if most < task.count and task.shares_hosts:
        raise UsageError(
            f"--nnodes counts tasks, of which there are {task.count}, several on one host; "
            "leave it out, or start one task per node"
        )


def _among_tasks(task: Task, given: argparse.Namespace, *, may_shrink: bool) -> Defaults:
    is_range = given.nnodes and given.nnodes[0] < given.nnodes[1]
    is_dynamic = given.node_rank is None and (may_shrink or is_range or given.rdzv_endpoint)
    backend = given.rdzv_backend or ("c10d" if is_dynamic else "static")
    defaults: Defaults = {"nnodes": task.count, "rdzv_id": task.job_id, "rdzv_backend": backend}
    if backend == "static":
        defaults["node_rank"] = task.number
    if backend in ("static", "c10d") and not given.rdzv_endpoint:
        if not (host := given.master_addr or task.first_host):
            raise UsageError(
                "mpirun does not say where the ranks can meet; give --master-addr=ONE_OF_THE_HOSTS"
            )
        port = given.master_port or PORTS[zlib.crc32((task.job_id or "").encode()) % len(PORTS)]
        defaults["rdzv_endpoint"] = Endpoint(host, port)
    return defaults


def _about_spares(task: Task, places: int) -> tuple[str, ...]:
    return (f"--nnodes counts tasks, so {task.count - places} of them are spares",) * (task.count > places)


def _among_pods(pod: kubernetes.Pod, given: argparse.Namespace) -> Defaults:
    if not given.nnodes or given.nnodes[1] == 1 or given.standalone:
        return {}
    defaults: Defaults = {"rdzv_id": pod.job}
    if given.rdzv_backend in (None, "static"):
        defaults["node_rank"] = pod.index
        # Without a Master, the operator says nothing but how many pods there are.
        if pod.first_pod and not (given.master_addr or given.rdzv_endpoint):
            defaults |= {"master_addr": pod.first_pod, "master_port": kubernetes.PYTORCHJOB_PORT}
    return defaults
