"""What the driver is to do, and how that follows from a job and a list of hosts."""

import dataclasses
import math
import os
import secrets
import uuid
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from reconvene.config import etcd
from reconvene.config.command import working_folder
from reconvene.config.credentials import credentials
from reconvene.constants import DEFAULT_JOB_ID, MAX_NODES
from reconvene.errors import UsageError
from reconvene.spec import TOKEN_VARIABLE, JobSpec
from reconvene.ssh.hosts import Hosts, of_file, of_flag
from reconvene.ssh.protocol import RemoteSpec


@dataclass(frozen=True)
class SshOptions:
    """The hosts and how to reach them. Each field means what the flag of its name does."""

    hosts: str | None = None
    hostfile: str | None = None
    host_discovery_script: str | None = None
    ssh_port: int | None = None
    ssh_identity_file: str | None = None
    start_timeout: float = 30.0

    def listed_hosts(self) -> Hosts:
        """Returns the hosts of -H or --hostfile, and none if a script is to list them."""
        script = self.host_discovery_script
        if sum(each is not None for each in (self.hosts, self.hostfile, script)) > 1:
            raise UsageError("give only one of -H, --hostfile and --host-discovery-script")
        if script is not None and not script.strip():
            raise UsageError("--host-discovery-script is empty")
        if self.hosts is not None:
            return of_flag(self.hosts)
        return {} if self.hostfile is None else of_file(self.hostfile)

    def command(self) -> list[str]:
        """Returns ssh's command line up to the host. All else is left to the user's configuration."""
        command = ["ssh", "-T", "-o", "BatchMode=yes"]  # No one could answer many hosts' prompts at once.
        if self.ssh_port:
            command += ["-p", str(self.ssh_port)]
        if identity := self.ssh_identity_file:
            if not os.access(os.path.expanduser(identity), os.R_OK):
                raise UsageError(f"cannot read --ssh-identity-file {identity}")
            command += ["-i", identity]
        return command


@dataclass(frozen=True)
class SizeLimits:
    """How many hosts and slots a job needs, and how many slots it may use."""

    min_nodes: int = 1
    min_slots: int = 0
    start_slots: int = 0
    max_slots: int | None = None

    def are_met_by(self, slots: Collection[int | None], *, to_start: bool = False) -> bool:
        """Tells whether nodes with these slots are enough for the job to go on, or to start."""
        needed = max(self.min_slots, self.start_slots) if to_start else self.min_slots
        return len(slots) >= self.min_nodes and sum(each or 0 for each in slots) >= needed


@dataclass(frozen=True)
class DriverPlan:
    """Everything that the driver is told. It can be sent in a message."""

    remote: RemoteSpec
    """What all agents have in common."""
    ssh: SshOptions
    listed: Hosts
    limits: SizeLimits
    is_elastic: bool
    """Whether the job goes on when an agent is lost."""
    default_slots: int | None = None
    cool_down: tuple[float, float] = (5.0, 600.0)
    """The first and the longest wait before a lost host is tried again."""
    timestamps: bool = False
    """Whether the time stands before each line that has Horovod's prefix."""
    output_folder: str | None = None
    """Where such lines are copied to, in a folder for each rank whose number has `rank_digits`."""
    rank_digits: int = 1
    failure_status: int | None = None
    """The exit status of any job that fails, if not the job's own."""
    transfer_folder: str | None = None
    """A folder whose files go to every host, and that gets the files which workers add there."""
    variables: dict[str, str] = field(default_factory=dict, repr=False)
    """The job's own, which reach every host even if this machine's of the same name would not."""
    host_variables: dict[str, dict[str, str]] = field(default_factory=dict, repr=False)
    """Further ones for each host."""


def plan_job(job: JobSpec, ssh: SshOptions, nnodes: tuple[int, int] | None) -> DriverPlan:
    """Returns the plan of `reconvene run`. Without --nnodes, the job takes all hosts that are listed."""
    if job.rdzv_backend in etcd.BACKENDS and not job.rdzv_endpoint:
        raise UsageError(f"--rdzv-backend={job.rdzv_backend} needs --rdzv-endpoint")
    listed, is_discovered = ssh.listed_hosts(), bool(ssh.host_discovery_script)
    low, high = nnodes or ((1, MAX_NODES) if is_discovered else (len(listed), len(listed)))
    if listed and len(listed) < low:
        raise UsageError(f"--nnodes asks for at least {low} hosts, but {len(listed)} are listed")
    token = os.fsdecode(credentials(job, os.environ).token)
    if is_discovered and high == 1:
        raise UsageError("--host-discovery-script needs room for more than one host in --nnodes")
    job = dataclasses.replace(job, policy=replace(job.policy, min_nodes=low, max_nodes=high))
    return DriverPlan(
        remote_spec(job, os.environ, token=token),
        ssh,
        listed=dict(list(listed.items())[:1]) if high == 1 else listed,
        limits=SizeLimits(min_nodes=low),
        is_elastic=is_discovered or low < len(listed),
    )


def remote_spec(
    job: JobSpec, variables: Mapping[str, str], *, token: str = "", interfaces: tuple[str, ...] = ()
) -> RemoteSpec:
    """Adapts a job to agents that a driver starts, and gives it a token and an id if it has none."""
    has_id = job.policy.job_id not in ("", DEFAULT_JOB_ID)
    adapted = dataclasses.replace(
        job,
        policy=job.policy if has_id else replace(job.policy, job_id=str(uuid.uuid4())),
        rdzv_backend=job.rdzv_backend if job.rdzv_backend in etcd.BACKENDS else "c10d",
        # All agents start at once, and one that is late joins all the same.
        rdzv_conf={"last_call_timeout": "0", **job.rdzv_conf},
        # One command waits for all hosts, and takes the first agent's success for the job's.
        exit_barrier_timeout=math.inf,
        token_file=None,
        local_addr=None,
    )
    variables = {name: value for name, value in variables.items() if name != TOKEN_VARIABLE}
    token = token or secrets.token_hex(32)
    return RemoteSpec(
        adapted, variables, working_folder(), token, interfaces, driver_address=job.local_addr or ""
    )
