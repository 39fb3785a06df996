"""`horovod.run`, which runs a function as a Horovod job."""

import dataclasses
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from reconvene import log
from reconvene._compat.linux import PR_SET_PDEATHSIG, prctl
from reconvene.config.values import positive_count, positive_number, whole_number
from reconvene.errors import USAGE, UsageError, checked
from reconvene.horovod import CALL_RUNNER, call
from reconvene.horovod.plan import HorovodOptions, horovod_plan
from reconvene.ipc import framing
from reconvene.ipc.commands import python_command
from reconvene.launching.payload import Work
from reconvene.net.addresses import parse_port
from reconvene.schedulers.process import run_command
from reconvene.ssh.driver import drive
from reconvene.ssh.plan import DriverPlan, SshOptions

T = TypeVar("T")


def run(
    func: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    slots: int | None = None,
    reset_limit: int | None = None,
    cooldown_range: Sequence[float] | None = None,
    hosts: str | None = None,
    hostfile: str | None = None,
    host_discovery_script: str | None = None,
    start_timeout: float | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: str | None = None,
    disable_cache: bool | None = None,
    output_filename: str | None = None,
    verbose: object = None,
    use_gloo: bool | None = None,
    use_mpi: bool | None = None,
    mpi_args: str | None = None,
    network_interface: str | None = None,
    network_interfaces: str | Sequence[str] | None = None,
    executable: str | None = None,
    np: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[Any]:
    """Runs a function, which calls `hvd.init()` itself, on every slot.

    Args:
        func: The function, which each worker calls with `args` and `kwargs`.
        num_proc: The slots that the job needs. It and the rest mean what `horovodrun`'s flags do, with
            `slots` for --slots-per-host and `cooldown_range` for --blacklist-cooldown-range.
            `disable_cache`, `verbose`, `use_gloo`, `use_mpi` and `mpi_args` have no effect.
        executable: The command of the workers' Python, if it is not this one.

    Returns:
        The results by rank. An elastic job gives those of its first `min_num_proc` ranks.

    Raises:
        TypeError: The function or one of its arguments cannot be pickled.
        ValueError: The job cannot run with these options.
        RuntimeError: The job has failed, and its standard error says why.
    """
    if hosts is not None and hostfile is not None:
        raise ValueError("Argument hosts and hostfile only allow one provided.")
    if use_gloo and use_mpi:
        raise ValueError("Argument use_gloo and use_mpi only allow one set True.")
    if cooldown_range and len(cooldown_range) != 2:
        raise ValueError(f"cooldown_range: expected two numbers, LOW and HIGH, not {cooldown_range!r}")
    for old, value, new in [
        ("network_interface", network_interface, "network_interfaces"),
        ("np", np, "num_proc"),
        ("min_np", min_np, "min_num_proc"),
        ("max_np", max_np, "max_num_proc"),
    ]:
        if value is not None:
            warnings.warn(f"{old} is deprecated, use {new} instead", DeprecationWarning, stacklevel=2)
    interfaces = network_interfaces or network_interface or ()
    try:
        ssh = SshOptions(
            _option(str, "hosts", hosts),
            _option(str, "hostfile", hostfile),
            _option(str, "host_discovery_script", host_discovery_script),
            _option(parse_port, "ssh_port", ssh_port),
            _option(str, "ssh_identity_file", ssh_identity_file),
        )
        cool_down = [checked(positive_number, "cooldown_range", str(each)) for each in cooldown_range or ()]
        options = HorovodOptions(
            [*shlex.split(executable or shlex.quote(sys.executable)), CALL_RUNNER],
            ssh,
            num_proc=_option(positive_count, "num_proc", np or num_proc),
            min_np=_option(positive_count, "min_num_proc", min_np or min_num_proc),
            max_np=_option(positive_count, "max_num_proc", max_np or max_num_proc),
            slots_per_host=_option(positive_count, "slots", slots),
            reset_limit=_option(whole_number, "reset_limit", reset_limit),
            blacklist_cooldown_range=cool_down or DriverPlan.cool_down,
            network_interfaces=[interfaces] if isinstance(interfaces, str) else interfaces,
            start_timeout=_option(positive_number, "start_timeout", start_timeout),
            output_filename=_option(str, "output_filename", output_filename),
        )
        plan = horovod_plan(options)
    except UsageError as error:
        raise ValueError(str(error)) from None
    with tempfile.TemporaryDirectory(prefix="reconvene_") as folder:
        call.write_call(Work(func, args, kwargs or {}), Path(folder))
        if status := _drive_in_child(dataclasses.replace(plan, transfer_folder=folder)):
            kind = ValueError if status == USAGE else RuntimeError
            raise kind(f"the Horovod job ended with status {status}; its standard error says why")
        return call.read_results(Path(folder), plan.limits.min_slots if plan.is_elastic else None)


def _option(parse: Callable[[str], T], name: str, value: object) -> T | None:
    """Checks an argument as its flag would be checked, so that a path or a number's text will do too."""
    return None if value is None else checked(parse, name, str(value))


def _drive_in_child(plan: DriverPlan) -> int:
    """Runs the driver in a process of its own, since it takes over its signals, and returns the status."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        command = python_command(_child_main, theirs.fileno())
        with subprocess.Popen(command, pass_fds=[theirs.fileno()], process_group=0) as child:
            try:
                theirs.close()
                with log.suppress(ConnectionError):  # The child has ended, and its status tells how.
                    framing.send(ours, plan)
                return child.wait()
            except BaseException:
                child.send_signal(signal.SIGTERM)
                child.wait()
                raise


def _child_main(descriptor: int) -> None:
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    with socket.socket(fileno=descriptor) as caller:
        plan, _ = framing.receive(caller, DriverPlan)
    sys.exit(run_command(lambda: drive(plan)))
