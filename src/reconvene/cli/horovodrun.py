"""`reconvene horovodrun`: a driver and its agents, with Horovod's prefixes and variables."""

import argparse
import base64
import importlib.util
import itertools
import os
import re
import shutil
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from reconvene import __version__, horovod
from reconvene._compat.linux import PR_SET_PDEATHSIG, prctl
from reconvene.cli import horovod_flags, over_ssh
from reconvene.constants import MAX_NODES, UNLIMITED_RESTARTS
from reconvene.errors import UsageError
from reconvene.ipc.commands import MAILBOX_VARIABLE
from reconvene.spec import DEFAULT_SIGNALS
from reconvene.ssh import hosts
from reconvene.ssh.driver import DriverPlan, drive
from reconvene.ssh.merged_output import MergedOutput
from reconvene.ssh.placement import Limits

GRACE = 5.0
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=", re.ASCII)
# For a host that is no longer listed, or for libraries to load.
PATIENCE = 600.0


def horovodrun(argv: Sequence[str]) -> int:
    options = horovod_flags.parse(list(argv))
    if options.version or options.check_build:
        print(horovod.__version__ if options.version else _build())
        return 0
    plan = _plan(options)
    digits = len(str((options.max_np or options.num_proc) - 1))
    console = MergedOutput(timestamps=options.timestamps, folder=options.output_filename, digits=digits)
    ending = drive(plan, console)
    return 1 if ending.status and ending.is_the_jobs else ending.status


def for_a_caller() -> None:
    """For `horovod.run`, with whose process it ends."""
    from reconvene.cli.main import main

    prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    sys.exit(main(["horovodrun", *sys.argv[1:]]))


def _plan(options: argparse.Namespace) -> DriverPlan:
    assigned = list(itertools.takewhile(_ASSIGNMENT.match, options.command))
    command = options.command[len(assigned) :]
    if options.num_proc is None or not command:
        raise UsageError("usage: reconvene horovodrun -np N [flags] COMMAND")
    discovery = options.host_discovery_script
    listed = over_ssh.listed_hosts(options) or ({} if discovery else {"localhost": options.num_proc})
    is_elastic = bool(discovery or options.min_np)
    limits = _limits(options, listed, is_elastic)
    count = MAX_NODES if discovery else len(listed)
    flags = [f"--shutdown-timeout={GRACE}", f"--rdzv-conf=join_timeout={options.elastic_timeout}"]
    flags += ["--tee=3", f"--log-dir={os.devnull}"]
    policy: dict[str, object] = {}
    if is_elastic:
        flags += [f"--max-restarts={UNLIMITED_RESTARTS}", f"--min-workers={limits.least_slots}"]
        policy = {"min_slots": limits.least_slots, "start_slots": limits.first_slots}
        policy |= {"max_reconfigurations": options.reset_limit, "fails_without_survivor": True}
    mailbox = os.environ.get(MAILBOX_VARIABLE) if horovod.CALL_RUNNER in options.command else None
    return DriverPlan(
        mission=over_ssh.mission(
            [*flags, *_as_a_script(command)],
            _variables(options, is_elastic, dict(word.split("=", 1) for word in assigned)),
            (1 if is_elastic else count, count),
            policy=policy,
            # --elastic-timeout is for slots that are missing, and not for hosts that are slow to start.
            timeouts={"arrival": options.start_timeout, "loading": PATIENCE, "parting": PATIENCE},
            horovod=True,
            interfaces=[
                name for text in options.network_interfaces or () for name in text.split(",") if name
            ],
            mailbox=mailbox and {path.name: _encoded(path) for path in Path(mailbox).iterdir()},
        ),
        listed=listed,
        discovery=discovery,
        default_slots=options.slots_per_host,
        limits=limits,
        is_elastic=is_elastic,
        needs_directory=count > 1,
        ssh=over_ssh.ssh_command(options),
        start_timeout=options.start_timeout,
        join_timeout=options.elastic_timeout,
        grace=GRACE,
        signals=DEFAULT_SIGNALS,
        cool_down=_cool_down(options.blacklist_cooldown_range),
        mailbox=mailbox,
    )


def _limits(options: argparse.Namespace, listed: hosts.Hosts, is_elastic: bool) -> Limits:
    first, least, most = options.num_proc, options.min_np or options.num_proc, options.max_np
    if not least <= first <= (most or first):
        raise UsageError(
            f"expected --min-np <= -np <= --max-np, not {least}, {first} and {most or 'no limit'}"
        )
    slots = [each or options.slots_per_host for each in listed.values()]
    if listed and all(slots) and sum(slots) < first:
        raise UsageError(f"-np asks for {first} slots, but the hosts have {sum(slots)}")
    return Limits(least_slots=least, first_slots=first, most_slots=most if is_elastic else None)


def _cool_down(given: Sequence[float] | None) -> tuple[float, float]:
    low, high = given or DriverPlan.cool_down
    if not 1 <= low <= high <= 3600:
        raise UsageError(f"--blacklist-cooldown-range {low:g} {high:g}: expected 1 <= LOW <= HIGH <= 3600")
    return low, high


def _variables(options: argparse.Namespace, is_elastic: bool, assigned: dict[str, str]) -> dict[str, str]:
    given = {**os.environ, **assigned}
    optional = {
        "HOROVOD_ELASTIC": is_elastic and 1,
        horovod.MOST_WORKERS_VARIABLE: options.max_np,
    }
    return {
        **given,
        **horovod_flags.variables(options),
        **{name: str(value) for name, value in optional.items() if value},
        "HOROVOD_CONTROLLER": "gloo",
        "HOROVOD_CPU_OPERATIONS": "gloo",
        "PYTHONUNBUFFERED": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [horovod.SHIM, given.get("PYTHONPATH")])),
    }


def _as_a_script(command: Sequence[str]) -> list[str]:
    """So that it starts warm, if it is our own Python with a script or a module."""
    found = shutil.which(command[0]) or ""
    is_our_python = os.path.dirname(os.path.abspath(found)) == os.path.dirname(sys.executable) and (
        os.path.realpath(found) == os.path.realpath(sys.executable)
    )
    match list(command[2:] if command[1:2] == ["-u"] else command[1:]):
        case _ if not is_our_python or "PYTHON_EXEC" in os.environ:
            pass
        case ["-m", module, *rest]:
            return ["--module", "--", module, *rest]
        case [script, *rest] if not script.startswith("-"):
            return ["--", script, *rest]
    return ["--no-python", "--", *command]


def _encoded(path: Path) -> str:
    return base64.b64encode(path.read_bytes()).decode()


def _build() -> str:
    """Describes the build in Horovod's layout, which install scripts search."""
    torch = importlib.util.find_spec("torch")
    # By its files, as the launcher must not import torch. Its builds for GPUs have NCCL or RCCL.
    libraries = Path(torch.origin).with_name("lib") if torch and torch.origin else None
    has_nccl = libraries and any((libraries / f"libtorch_{gpu}.so").exists() for gpu in ("cuda", "hip"))
    sections: dict[str, dict[str, object]] = {
        "Frameworks": {"TensorFlow": False, "PyTorch": torch, "MXNet": False},
        "Controllers": {"MPI": False, "Gloo": True},
        "Tensor Operations": {"NCCL": has_nccl, "DDL": False, "CCL": False, "MPI": False, "Gloo": True},
    }
    lines = [f"Horovod v{horovod.__version__}:"]
    for title, entries in sections.items():
        lines += ["", f"Available {title}:"]
        lines += [f"    [{'X' if is_there else ' '}] {name}" for name, is_there in entries.items()]
    return "\n".join([*lines, "", f"This is its interface, from reconvene {__version__}."])
