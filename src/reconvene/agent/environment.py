"""The variables that workers get."""

import os
import re
from collections.abc import Mapping, Sequence

from reconvene import log
from reconvene.agent import devices
from reconvene.config.node import NodeConfig
from reconvene.errors import UsageError
from reconvene.ipc.status_file import STATUS_FILE_VARIABLE
from reconvene.ipc.worker_protocol import LINK_VARIABLE
from reconvene.membership.model import Assignment
from reconvene.membership.state import JobState
from reconvene.spec import ETCD_PASSWORD_VARIABLE, TOKEN_VARIABLE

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
    LINK_VARIABLE,
    STATUS_FILE_VARIABLE,
)
_HOROVODS = tuple(
    f"HOROVOD_{name}"
    for name in (
        *("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE"),
        *("GLOO_RENDEZVOUS_ADDR", "GLOO_RENDEZVOUS_PORT"),
    )
)
NCCL_INTERFACE = "NCCL_SOCKET_IFNAME"


class Environment:
    def __init__(self, config: NodeConfig, inherited: Mapping[str, str]) -> None:
        self.job_state: JobState | None = None
        self._virtual = config.spec.virtual_local_rank
        self._first_local_rank = config.spec.first_local_rank
        self._shares_host = config.spec.workers_on_host is not None
        on_host = config.spec.workers_on_host or config.spec.first_local_rank + config.workers
        self._is_horovod = config.spec.horovod_host is not None
        self._devices = _one_device_each(inherited, on_host) if self._virtual else {}
        self._interfaces = _interface_formats(config, inherited)
        self.per_worker = [
            *_PER_WORKER,
            *self._interfaces,
            *(_HOROVODS if self._is_horovod else ()),
            *self._devices,
        ]
        """The names whose values depend on the worker or the generation."""
        self.own = {
            name: value
            for name, value in inherited.items()
            if name not in (TOKEN_VARIABLE, ETCD_PASSWORD_VARIABLE)
        }
        """The agent's variables without its secrets."""
        limits_threads = config.spec.limits_threads and (config.spec.workers_on_host or config.workers) > 1
        self.job_wide = {
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
            **({"OMP_NUM_THREADS": "1"} if limits_threads else {}),
            **{name: value for name, value in self.own.items() if name not in self.per_worker},
            "LOCAL_WORLD_SIZE": str(on_host),
            "ROLE_NAME": config.spec.role,
            "TORCHELASTIC_RUN_ID": config.rendezvous.policy.job_id,
            "TORCHELASTIC_SIGNALS_TO_HANDLE": ",".join(each.name for each in config.signals),
        }

    def of_worker(self, assignment: Assignment, local_rank: int, interface: str | None) -> dict[str, str]:
        position, on_host = assignment.local_ranks.index(local_rank), self._first_local_rank + local_rank
        values: dict[str, object] = {
            "RANK": assignment.rank_of(local_rank),
            "LOCAL_RANK": 0 if self._virtual else on_host,
            "GROUP_RANK": assignment.host_rank if self._shares_host else assignment.node_rank,
            "ROLE_RANK": assignment.first_role_rank + position,
            "WORLD_SIZE": assignment.world_size,
            "GROUP_WORLD_SIZE": assignment.host_count if self._shares_host else assignment.node_count,
            "ROLE_WORLD_SIZE": assignment.role_size,
            "MASTER_ADDR": assignment.store_address,
            "MASTER_PORT": assignment.store.port,
            "TORCHELASTIC_RESTART_COUNT": assignment.restarts,
            "TORCHELASTIC_MAX_RESTARTS": assignment.max_restarts,
            "TORCHELASTIC_USE_AGENT_STORE": assignment.store.served,
        }
        if interface:
            values |= {name: form.format(interface) for name, form in self._interfaces.items()}
        values |= {name: entries[on_host] for name, entries in self._devices.items()}
        if self._is_horovod:
            local = (on_host, self._first_local_rank + len(assignment.local_ranks))
            store = (assignment.store_address, assignment.store.port)
            place = (
                values["RANK"],
                assignment.world_size,
                *local,
                *self._cross_rank_and_size(assignment.node_rank, local_rank),
                *store,
            )
            values |= zip(_HOROVODS, place, strict=True)
        return {name: str(value) for name, value in values.items()}

    def _cross_rank_and_size(self, node_rank: int, local_rank: int) -> tuple[int, int]:
        assert self.job_state
        has_it = [local_rank in each for each in self.job_state.local_ranks_by_node()]
        return sum(has_it[:node_rank]), sum(has_it)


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
    is_wanted = config.rendezvous.local_address or config.rendezvous.confined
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
