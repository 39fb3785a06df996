"""`horovod.run`: a function as the command of `reconvene horovodrun`."""

import os
import pickle
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from reconvene.errors import USAGE
from reconvene.horovod import CALL_RUNNER
from reconvene.ipc.commands import MAILBOX_VARIABLE, python_calling
from reconvene.launching import serialization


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
    """Runs the function, which calls `hvd.init()` itself, on every slot. Returns results by rank."""
    if hosts is not None and hostfile is not None:
        raise ValueError("Argument hosts and hostfile only allow one provided.")
    if use_gloo and use_mpi:
        raise ValueError("Argument use_gloo and use_mpi only allow one set True.")
    for old, value, new in [
        ("network_interface", network_interface, "network_interfaces"),
        ("np", np, "num_proc"),
        ("min_np", min_np, "min_num_proc"),
        ("max_np", max_np, "max_num_proc"),
    ]:
        if value is not None:
            warnings.warn(f"{old} is deprecated, use {new} instead", DeprecationWarning, stacklevel=2)
    num_proc, least = np or num_proc, min_np or min_num_proc
    interfaces = network_interfaces or network_interface
    values = {
        "num-proc": num_proc,
        "min-np": least,
        "max-np": max_np or max_num_proc,
        "slots-per-host": slots,
        "reset-limit": reset_limit,
        "hosts": hosts,
        "hostfile": hostfile,
        "host-discovery-script": host_discovery_script,
        "start-timeout": start_timeout,
        "ssh-port": ssh_port,
        "ssh-identity-file": ssh_identity_file,
        "output-filename": output_filename,
        "network-interfaces": interfaces if isinstance(interfaces, str | None) else ",".join(interfaces),
    }
    flags = [f"--{name}={value}" for name, value in values.items() if value is not None]
    flags += ["--blacklist-cooldown-range", *map(str, cooldown_range)] if cooldown_range else []
    with tempfile.TemporaryDirectory(prefix="reconvene_") as mailbox:
        Path(mailbox, "path").write_bytes(pickle.dumps(sys.path))
        _put((func, args, kwargs or {}), Path(mailbox, "call"), serialization.Contents())
        _launch([*flags, *shlex.split(executable or shlex.quote(sys.executable)), CALL_RUNNER], mailbox)
        results = sorted(Path(mailbox).glob("result.*"), key=lambda path: int(path.suffix[1:]))
        is_elastic = least or host_discovery_script
        return [_get(path) for path in results[: (least or num_proc) if is_elastic else None]]


def answer_call() -> None:
    mailbox = Path(os.environ[MAILBOX_VARIABLE])
    sys.path[:0] = pickle.loads((mailbox / "path").read_bytes())
    function, arguments, keywords = _get(mailbox / "call", in_rank=True)
    result = function(*arguments, **keywords)
    _put(result, mailbox / f"result.{os.environ['HOROVOD_RANK']}", None)


def _launch(words: list[str], mailbox: str) -> None:
    """In a process of its own, since a launcher takes over its signals."""
    command = [*python_calling("reconvene.cli.horovodrun", "for_a_caller()"), *words]
    with subprocess.Popen(
        command, env={**os.environ, MAILBOX_VARIABLE: mailbox}, process_group=0
    ) as launcher:
        try:
            status = launcher.wait()
        except BaseException:
            launcher.send_signal(signal.SIGTERM)
            launcher.wait()
            raise
    if status:
        kind = ValueError if status == USAGE else RuntimeError
        raise kind(f"the Horovod job ended with status {status}; its standard error says why")


def _put(value: object, path: Path, contents: serialization.Contents | None) -> None:
    with serialization.pack(value, contents=contents) as parcel, path.open("wb") as file:
        parcel.seek(0)
        shutil.copyfileobj(parcel, file)


def _get(path: Path, *, in_rank: bool = False) -> Any:
    with path.open("rb") as file:
        return serialization.unpack(file, in_rank=in_rank)
