"""The environment variables that workers get."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from reconvene import log
from reconvene.agent import devices
from reconvene.config.node import NodeConfig
from reconvene.errors import UsageError
from reconvene.ipc.status_file import STATUS_FILE_VARIABLE
from reconvene.ipc.worker_protocol import LINK_VARIABLE
from reconvene.membership.model import Assignment, JobPolicy
from reconvene.membership.state import JobState
from reconvene.spec import ETCD_PASSWORD_VARIABLE, TOKEN_VARIABLE, RankVariables

NCCL_INTERFACE = "NCCL_SOCKET_IFNAME"
JOB_ID = "RECONVENE_JOB_ID"

_PER_WORKER = (
    "RANK",
    "LOCAL_RANK",
    "GROUP_RANK",
    "ROLE_RANK",
    "WORLD_SIZE",
    "GROUP_WORLD_SIZE",
    "ROLE_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_RESTART_COUNT",
    "TORCHELASTIC_MAX_RESTARTS",
    "TORCHELASTIC_USE_AGENT_STORE",
    "TORCHELASTIC_ERROR_FILE",
    JOB_ID,
    LINK_VARIABLE,
    STATUS_FILE_VARIABLE,
)
# Libraries take any of these as the sign of a distributed job.
_OF_A_GROUP = (
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "ROLE_NAME", "MASTER_ADDR", "MASTER_PORT"),
    *("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE"),
    *("TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE"),
)
# DeepSpeed's names for torchrun's variables.
_DEEPSPEED_PER_WORKER = {"CROSS_RANK": "GROUP_RANK", "CROSS_SIZE": "GROUP_WORLD_SIZE"}
_HOROVOD_PER_WORKER = (
    *("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE"),
    *("HOROVOD_CROSS_RANK", "HOROVOD_CROSS_SIZE"),
    *("HOROVOD_GLOO_RENDEZVOUS_ADDR", "HOROVOD_GLOO_RENDEZVOUS_PORT"),
)


@dataclass(frozen=True)
class NodePlacement:
    """This node's part in one generation: its ranks, the job around them, and the network to use."""

    assignment: Assignment
    job_state: JobState
    interface: str | None

    def cross_rank_and_size(self, local_rank: int) -> tuple[int, int]:
        """Returns how many earlier nodes have a worker of this local rank, and how many nodes in all."""
        has_one = [local_rank in each for each in self._local_ranks_by_node]
        return sum(has_one[: self.assignment.node_rank]), sum(has_one)

    @cached_property
    def _local_ranks_by_node(self) -> list[Sequence[int]]:
        return self.job_state.local_ranks_by_node()


class Environment:
    """The variables of one job's workers: those that all share, and those that depend on the worker."""

    def __init__(self, config: NodeConfig, inherited: Mapping[str, str]) -> None:
        self._spec = spec = config.spec
        on_host = spec.workers_on_host or spec.first_local_rank + config.workers
        self._devices = _one_device_each(inherited, on_host) if spec.virtual_local_rank else {}
        self._interfaces = _interface_formats(config, inherited)
        # A job that another job's worker starts inherits that one's id, and is not that job.
        self._given_id = "" if STATUS_FILE_VARIABLE in inherited else inherited.get(JOB_ID, "").strip()
        self.per_worker = [*_PER_WORKER, *self._interfaces, *self._devices]
        """The names whose values depend on the worker or the generation."""
        if spec.horovod_host is not None:
            self.per_worker += _HOROVOD_PER_WORKER
        if spec.rank_variables is RankVariables.DEEPSPEED:
            self.per_worker += _DEEPSPEED_PER_WORKER
        self._withheld = (
            {*_OF_A_GROUP, *self._interfaces} if spec.rank_variables is RankVariables.NONE else set()
        )
        self.per_worker = [name for name in self.per_worker if name not in self._withheld]
        secrets = (TOKEN_VARIABLE, ETCD_PASSWORD_VARIABLE)
        self.own = {name: value for name, value in inherited.items() if name not in secrets}
        """The agent's variables without its secrets."""
        defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
        if spec.limits_threads and (spec.workers_on_host or config.workers) > 1:
            defaults["OMP_NUM_THREADS"] = "1"
        self.job_wide = {
            **defaults,
            **{name: value for name, value in self.own.items() if name not in self.per_worker},
            "LOCAL_WORLD_SIZE": str(on_host),
            "ROLE_NAME": spec.role,
            "TORCHELASTIC_RUN_ID": config.rendezvous.policy.job_id,
            "TORCHELASTIC_SIGNALS_TO_HANDLE": ",".join(each.name for each in config.signals),
        }
        if spec.rank_variables is RankVariables.DEEPSPEED:
            self.job_wide["LOCAL_SIZE"] = str(on_host)
        for name in self._withheld & self.job_wide.keys():
            del self.job_wide[name]
        self.job_wide |= {name: self.own[name] for name in self._withheld & self.own.keys()}

    def at_start(self, placement: NodePlacement, local_rank: int) -> dict[str, str]:
        """Returns those of a worker's own variables that it is started with."""
        own = self.of_worker(placement, local_rank)
        return {name: value for name, value in own.items() if name not in self._withheld}

    def of_worker(self, placement: NodePlacement, local_rank: int) -> dict[str, str]:
        """Returns the variables that give one worker its place in a generation."""
        spec, assignment = self._spec, placement.assignment
        rank, on_host = assignment.rank_of(local_rank), spec.first_local_rank + local_rank
        shares_host = spec.workers_on_host is not None
        values: dict[str, object] = {
            "RANK": rank,
            "LOCAL_RANK": 0 if spec.virtual_local_rank else on_host,
            "GROUP_RANK": assignment.host_rank if shares_host else assignment.node_rank,
            "ROLE_RANK": assignment.first_role_rank + assignment.local_ranks.index(local_rank),
            "WORLD_SIZE": assignment.world_size,
            "GROUP_WORLD_SIZE": assignment.host_count if shares_host else assignment.node_count,
            "ROLE_WORLD_SIZE": assignment.role_size,
            "MASTER_ADDR": assignment.store_address,
            "MASTER_PORT": assignment.store.port,
            "TORCHELASTIC_RESTART_COUNT": assignment.restarts,
            "TORCHELASTIC_MAX_RESTARTS": assignment.max_restarts,
            "TORCHELASTIC_USE_AGENT_STORE": assignment.store.served,
            JOB_ID: self._given_id or job_id(placement.job_state.policy, placement.job_state.run),
        }
        if placement.interface:
            values |= {name: form.format(placement.interface) for name, form in self._interfaces.items()}
        values |= {name: entries[on_host] for name, entries in self._devices.items()}
        if spec.rank_variables is RankVariables.DEEPSPEED:
            values |= {name: values[torchruns] for name, torchruns in _DEEPSPEED_PER_WORKER.items()}
        if spec.horovod_host is not None:
            local = (on_host, spec.first_local_rank + len(assignment.local_ranks))
            store = (assignment.store_address, assignment.store.port)
            cross = placement.cross_rank_and_size(local_rank)
            numbers = (rank, assignment.world_size, *local, *cross, *store)
            values |= zip(_HOROVOD_PER_WORKER, numbers, strict=True)
        return {name: str(value) for name, value in values.items()}


def job_id(policy: JobPolicy, run: str) -> str:
    """Returns an id that all nodes agree on, and that fits in a path, a URL and any tracker's run id."""
    return hashlib.sha256((policy.lasting_name or run).encode()).hexdigest()[:16]


def names_nccl_interface(variables: Mapping[str, str]) -> bool:
    """Tells whether the user has chosen one, in the variable or in a file that ours would override."""
    for path in (variables.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), "/etc/nccl.conf"):
        with log.suppress(OSError), open(path, "rb") as file:
            if re.search(rb"^NCCL_SOCKET_IFNAME=", file.read(), re.MULTILINE):
                return True
    return bool(variables.get(NCCL_INTERFACE))


def _interface_formats(config: NodeConfig, inherited: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that are to name the job's interface, each with the format of its value."""
    formats = {name: "{}" for name in ("GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME") if not inherited.get(name)}
    # Unlike Gloo, NCCL finds a network without the host's name, and often a faster one than the agents'.
    is_wanted = config.rendezvous.local_address or config.rendezvous.loopback_only
    if is_wanted and not names_nccl_interface(inherited):
        formats[NCCL_INTERFACE] = "={}"  # Without the `=`, NCCL takes the name as a prefix.
    return formats


def _one_device_each(inherited: Mapping[str, str], on_host: int) -> dict[str, Sequence[str]]:
    """Returns the variables that leave each of this host's workers one GPU, with each worker's value."""
    visible = devices.visible(inherited)
    if visible is None:
        return {devices.CUDA: [str(index) for index in range(on_host)]}
    if len(visible.devices) < on_host:
        raise UsageError(
            f"--virtual-local-rank needs {on_host} entries in {visible.source}, one for each worker on this "
            f"host, but it has {len(visible.devices)}"
        )
    names = [devices.CUDA] if visible.source == devices.CUDA else [devices.CUDA, devices.HIP]
    return dict.fromkeys(names, visible.devices)
