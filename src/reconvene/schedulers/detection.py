"""Finds out whether srun, mpirun or Kubernetes has started this agent, and which defaults follow."""

import dataclasses
import hashlib
import signal
import socket
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from reconvene import log
from reconvene.config import values
from reconvene.config.node import NodeConfig
from reconvene.constants import MAX_NODES
from reconvene.errors import UsageError, checked
from reconvene.net.addresses import Endpoint
from reconvene.schedulers import kubernetes, mpi, slurm
from reconvene.schedulers.task import RUN_ID, Task, belongs_to_another_launcher

logger = log.get_logger(__name__)

# A job's id picks its endpoint's port among these, which are below torchrun's and the system's own.
# Jobs that pick the same one share the directory there.
PORTS = range(20000, 29000)


@dataclass
class SchedulerFlags:
    """The flags that a scheduler's defaults fill in or depend on. One that is left open is None."""

    nnodes: tuple[int, int] | None = None
    nproc_per_node: str | None = None
    rdzv_backend: str | None = None
    rdzv_endpoint: str | None = None
    rdzv_id: str | None = None
    standalone: bool | None = None
    node_rank: int | None = None
    master_addr: str | None = None
    master_port: int | None = None
    checkpoint_signal: signal.Signals | None = None


@dataclass(frozen=True)
class SchedulerEnv:
    """What the scheduler that has started this agent says about it. Without a scheduler it is empty."""

    defaults: SchedulerFlags = field(default_factory=SchedulerFlags)
    """They apply only to flags that the user has left open."""
    step: slurm.SlurmStep | None = None
    task: Task | None = None
    """It is set only if the job's nodes are this task and those started with it."""
    others_may_join: bool = False
    """The user has given the job's id and endpoint, so nodes may come that are not among the tasks."""
    pod: kubernetes.Pod | None = None

    def adapt(self, config: NodeConfig) -> NodeConfig:
        """Returns the configuration with those of the scheduler's facts that no flag stands for."""
        rendezvous, task = config.rendezvous, self.task
        if self.pod and rendezvous.endpoint and rendezvous.hosts_endpoint is None:
            is_host = self.pod.is_named(rendezvous.endpoint.host) or None
            rendezvous = dataclasses.replace(rendezvous, hosts_endpoint=is_host)
        if self.step:
            # A requeued job counts its steps from 0 again. One step may run several jobs.
            own, command = self.step.task, config.command
            name = (
                self.step.cluster,
                own.job_id,
                0 if task else own.number,
                command.target,
                command.arguments,
            )
            digest = hashlib.sha256(ascii(name).encode()).hexdigest()
            rendezvous = dataclasses.replace(
                rendezvous, policy=replace(rendezvous.policy, lasting_name=digest)
            )
        if task is None:
            return dataclasses.replace(config, rendezvous=rendezvous)
        spec = dataclasses.replace(config.spec, host_order=task.number)
        if not task.has_own_devices:
            first, in_all = task.local_number * config.workers, task.local_count * config.workers
            spec = dataclasses.replace(spec, first_local_rank=first, workers_on_host=in_all)
        policy, warnings = rendezvous.policy, config.warnings
        is_fixed = policy.min_nodes == policy.max_nodes == task.count and not self.others_may_join
        rendezvous = dataclasses.replace(rendezvous, policy=replace(policy, has_fixed_nodes=is_fixed))
        if task.number:  # The output of all tasks goes to one place.
            warnings = ()
        elif task.count > policy.max_nodes:
            warnings += (f"--nnodes counts tasks, so {task.count - policy.max_nodes} of them are spares",)
        return dataclasses.replace(config, spec=spec, rendezvous=rendezvous, warnings=warnings)


def detect(given: SchedulerFlags, variables: Mapping[str, str]) -> SchedulerEnv:
    """Asks each scheduler whether it has started this process. `given` has the user's flags."""
    if belongs_to_another_launcher(variables):
        return SchedulerEnv()
    if task := mpi.task(variables):
        return _for_task(task, given)
    if step := slurm.step(variables):
        return _for_task(step.task, given, step)
    if RUN_ID not in variables and (pod := kubernetes.pod(variables, socket.gethostname())):
        logger.info("running in %s", pod)
        return SchedulerEnv(_pod_defaults(pod, given), pod=pod)
    return SchedulerEnv()


def _for_task(task: Task, given: SchedulerFlags, step: slurm.SlurmStep | None = None) -> SchedulerEnv:
    logger.info("running as %s", task)
    if task.is_gpu_unknown and given.nproc_per_node is None:
        raise UsageError(
            f"--gpu-bind=closest gives several of this node's {task.local_count} tasks the same "
            f"{task.workers} GPUs; give srun --gpu-bind=single:1 or --gpu-bind=none instead"
        )
    forms_job = _tasks_form_the_job(task, given)
    defaults = _rendezvous_defaults(task, given, may_shrink=bool(step)) if forms_job else SchedulerFlags()
    defaults.nproc_per_node = str(task.workers)
    defaults.checkpoint_signal = signal.SIGUSR1 if step else None
    others_may_join = bool(given.rdzv_id and (given.rdzv_endpoint or given.master_addr))
    return SchedulerEnv(defaults, step, task if forms_job else None, others_may_join)


def _tasks_form_the_job(task: Task, given: SchedulerFlags) -> bool:
    """Tells whether the tasks are one whole job, and not a job each or one of a job's several steps."""
    most = given.nnodes[1] if given.nnodes else task.count
    has_endpoint = given.rdzv_endpoint or given.master_addr
    return task.count > 1 and most > 1 and not given.standalone and (most == task.count or not has_endpoint)


def _check_size(task: Task, given: SchedulerFlags) -> None:
    least, most = given.nnodes or (task.count, task.count)
    if most > MAX_NODES:
        raise UsageError(f"{task.count} tasks were started, but a job has at most {MAX_NODES} nodes")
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


def _rendezvous_defaults(task: Task, given: SchedulerFlags, *, may_shrink: bool) -> SchedulerFlags:
    _check_size(task, given)
    is_range = given.nnodes and given.nnodes[0] < given.nnodes[1]
    is_dynamic = given.node_rank is None and (may_shrink or is_range or given.rdzv_endpoint)
    backend = given.rdzv_backend or ("c10d" if is_dynamic else "static")
    defaults = SchedulerFlags(nnodes=(task.count, task.count), rdzv_backend=backend)
    if task.job_id and given.rdzv_id is None:
        defaults.rdzv_id = checked(values.name, "the scheduler's job id", task.job_id)
    if backend == "static":
        defaults.node_rank = task.number
    if backend in ("static", "c10d") and not given.rdzv_endpoint:
        if not (host := given.master_addr or task.first_host):
            raise UsageError(
                "the scheduler does not say where the ranks can meet; give --master-addr=ONE_OF_THE_HOSTS"
            )
        port = given.master_port or PORTS[zlib.crc32((task.job_id or "").encode()) % len(PORTS)]
        defaults.rdzv_endpoint = str(Endpoint(host, port))
    return defaults


def _pod_defaults(pod: kubernetes.Pod, given: SchedulerFlags) -> SchedulerFlags:
    if not given.nnodes or given.nnodes[1] == 1 or given.standalone:
        return SchedulerFlags()
    defaults = SchedulerFlags(rdzv_id=pod.job)
    if given.rdzv_backend in (None, "static"):
        if pod.index and given.node_rank is None:
            defaults.node_rank = checked(values.whole_number, kubernetes.INDEX_VARIABLE, pod.index)
        # Without a Master, the operator says nothing but how many pods there are.
        if pod.first_pod and not (given.master_addr or given.rdzv_endpoint):
            defaults.master_addr, defaults.master_port = pod.first_pod, kubernetes.PYTORCHJOB_PORT
    return defaults
