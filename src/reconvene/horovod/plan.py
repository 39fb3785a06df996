"""Turns the options of `horovodrun` and `horovod.run` into a plan for the ssh driver."""

import dataclasses
import itertools
import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from reconvene.config import values
from reconvene.constants import MAX_NODES, UNLIMITED_RESTARTS
from reconvene.errors import UsageError, checked_variable
from reconvene.horovod import MOST_WORKERS_VARIABLE, SHIM
from reconvene.membership.model import JobPolicy, Timeouts
from reconvene.spec import Command, CommandKind, JobSpec, Streams
from reconvene.ssh.hosts import Hosts
from reconvene.ssh.merged_output import HOROVOD_PREFIX
from reconvene.ssh.plan import DriverPlan, SizeLimits, SshOptions, remote_spec

SHUTDOWN_TIMEOUT = 5.0
# The default of --elastic-timeout.
# It is also the time for libraries to load, and for a host that is no longer listed to reach a commit.
JOIN_TIMEOUT = Timeouts().join
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=", re.ASCII)


@dataclass(frozen=True)
class HorovodOptions:
    """A Horovod job. A field without a comment means what the flag of its name does."""

    command: Sequence[str]
    """Its first words may set variables, as in a shell."""
    ssh: SshOptions
    num_proc: int | None = None
    min_np: int | None = None
    max_np: int | None = None
    slots_per_host: int | None = None
    reset_limit: int | None = None
    blacklist_cooldown_range: Sequence[float] = DriverPlan.cool_down
    network_interfaces: Sequence[str] = ()
    start_timeout: float | None = None
    elastic_timeout: float | None = None
    output_filename: str | None = None
    timestamps: bool = False
    variables: Mapping[str, str] = field(default_factory=dict)
    """What the workers get for the remaining flags."""


def horovod_plan(options: HorovodOptions) -> DriverPlan:
    """Returns the driver's plan. Raises UsageError if the options do not go together."""
    elastic_timeout = options.elastic_timeout or _timeout("HOROVOD_ELASTIC_TIMEOUT", JOIN_TIMEOUT)
    start_timeout = options.start_timeout or _timeout("HOROVOD_START_TIMEOUT", SshOptions.start_timeout)
    assignments = list(itertools.takewhile(_ASSIGNMENT.match, options.command))
    words, num_proc = options.command[len(assignments) :], options.num_proc
    if num_proc is None or not words:
        raise UsageError("usage: reconvene horovodrun -np N [flags] COMMAND")
    is_discovered = bool(options.ssh.host_discovery_script)
    listed = options.ssh.listed_hosts() or ({} if is_discovered else {"localhost": num_proc})
    is_elastic = is_discovered or bool(options.min_np)
    limits = _limits(options, num_proc, listed, is_elastic)
    low, high = options.blacklist_cooldown_range
    if not 1 <= low <= high <= 3600:
        raise UsageError(f"--blacklist-cooldown-range {low:g} {high:g}: expected 1 <= LOW <= HIGH <= 3600")
    nodes = MAX_NODES if is_discovered else len(listed)
    policy = JobPolicy(min_nodes=nodes, max_nodes=nodes)
    if is_elastic:
        policy = JobPolicy(
            max_nodes=nodes,
            max_restarts=UNLIMITED_RESTARTS,
            min_workers=limits.min_slots,
            min_slots=limits.min_slots,
            start_slots=limits.start_slots,
            max_reconfigurations=options.reset_limit,
            fails_without_survivor=True,
        )
    job = JobSpec(
        dataclasses.replace(_command(words), is_literal=True),
        policy=policy,
        rdzv_conf={"join_timeout": str(elastic_timeout)},
        log_dir=os.devnull,
        tee=Streams(3),
        log_line_prefix_template=HOROVOD_PREFIX,
        shutdown_timeout=SHUTDOWN_TIMEOUT,
        # --elastic-timeout is for slots that are missing, and not for hosts that are slow to start.
        extra_start_time=start_timeout,
        extra_import_time=JOIN_TIMEOUT,
        extra_drain_time=JOIN_TIMEOUT,
        horovod_host="",  # The driver fills it in.
    )
    interfaces = tuple(name for text in options.network_interfaces for name in text.split(",") if name)
    return DriverPlan(
        remote_spec(job, _variables(options, assignments, is_elastic), interfaces=interfaces),
        dataclasses.replace(options.ssh, start_timeout=start_timeout),
        listed,
        limits,
        is_elastic,
        default_slots=options.slots_per_host,
        cool_down=(low, high),
        timestamps=options.timestamps,
        output_folder=options.output_filename,
        rank_digits=len(str((options.max_np or num_proc) - 1)),
        failure_status=1,
    )


def _timeout(variable: str, default: float) -> float:
    return checked_variable(values.positive_number, variable, os.environ) or default


def _limits(options: HorovodOptions, num_proc: int, listed: Hosts, is_elastic: bool) -> SizeLimits:
    least, most = options.min_np or num_proc, options.max_np
    if not least <= num_proc <= (most or num_proc):
        given = f"{least}, {num_proc} and {most or 'no limit'}"
        raise UsageError(f"expected --min-np <= -np <= --max-np, not {given}")
    slots = [each or options.slots_per_host or 0 for each in listed.values()]
    if listed and all(slots) and sum(slots) < num_proc:
        raise UsageError(f"-np asks for {num_proc} slots, but the hosts have {sum(slots)}")
    return SizeLimits(min_slots=least, start_slots=num_proc, max_slots=most if is_elastic else None)


def _variables(options: HorovodOptions, assignments: Sequence[str], is_elastic: bool) -> dict[str, str]:
    variables = {**os.environ, **dict(word.split("=", 1) for word in assignments), **options.variables}
    if is_elastic:
        variables["HOROVOD_ELASTIC"] = "1"
    if options.max_np:
        variables[MOST_WORKERS_VARIABLE] = str(options.max_np)
    return variables | {
        "HOROVOD_CONTROLLER": "gloo",
        "HOROVOD_CPU_OPERATIONS": "gloo",
        "PYTHONUNBUFFERED": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [SHIM, variables.get("PYTHONPATH")])),
    }


def _command(words: Sequence[str]) -> Command:
    """Returns the command as a script or a module, which starts warm, if it is one under our own Python."""
    program, *arguments = words
    found = shutil.which(program) or ""
    is_beside_ours = os.path.dirname(os.path.abspath(found)) == os.path.dirname(sys.executable)
    is_ours = is_beside_ours and os.path.realpath(found) == os.path.realpath(sys.executable)
    if is_ours and "PYTHON_EXEC" not in os.environ:
        match arguments[1:] if arguments[:1] == ["-u"] else arguments:
            case ["-m", module, *rest]:
                return Command(module, tuple(rest), CommandKind.MODULE)
            case [script, *rest] if not script.startswith("-"):
                return Command(script, tuple(rest))
    return Command(program, tuple(arguments), CommandKind.PROGRAM)
