"""`reconvene doctor`, which takes the flags of `run` and runs our checks in the script's place."""

import argparse
import asyncio
import dataclasses
import os
import socket
import sys
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import msgspec
from msgspec.structs import replace
from rich.table import Table

from reconvene.agent import foreground
from reconvene.cli import run
from reconvene.cli.flags import FLAGS, worker_command
from reconvene.cli.grammar import FlagParser
from reconvene.config import script_digest
from reconvene.diagnosis.terminal import show, text
from reconvene.doctor import endpoint, findings
from reconvene.doctor.findings import Finding, Grade
from reconvene.errors import NEVER_FORMED, UsageError
from reconvene.ipc.commands import TRANSFER_VARIABLE
from reconvene.membership.model import JobPolicy
from reconvene.spec import Command, CommandKind
from reconvene.ssh.driver import drive
from reconvene.text import count

FOUND_ERRORS = 1
JOIN_TIMEOUT = 120
SUBJECTS = ("names", "ports", "job", "interfaces", "limits", "versions", "devices", "links", "all-reduce")
# The checks' own job keeps the flags that start with these, which say where workers run.
_KEPT = (
    *("nnodes", "nproc-per-node", "node-rank", "standalone", "local-addr", "virtual-local-rank"),
    *("rdzv-", "master-", "token-", "tls-", "host", "ssh-", "start-timeout"),
)
_STYLES = {Grade.OK: "green", Grade.WARNING: "yellow", Grade.ERROR: "bold red"}

# The findings from before the checks' own job, that job's exit status, and whether this node shows findings.
_Result = tuple[list[Finding], int, bool]


def main(argv: Sequence[str]) -> int:
    """Runs the checks and shows their findings. Returns FOUND_ERRORS if any of those is an error."""
    options, words = FlagParser(
        "doctor",
        FLAGS,
        "[SCRIPT [arguments]]",
        "Check that a job with these flags could run. Start it on every node, as you would the job.",
        "SCRIPT is not run. It is compared between the nodes, and gives the key that it would give the job.",
    ).parse(argv, os.environ)
    script = words[0] if words and not (options.module or options.no_python) else ""
    arguments = (script, "own-gpu" if options.virtual_local_rank else "")
    digest = script_digest.of_command(worker_command(options, words)) if words else ""
    command = Command("reconvene.doctor.worker", arguments, CommandKind.MODULE, digest=digest)
    options = _for_the_checks(options)
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    with tempfile.TemporaryDirectory(prefix="reconvene_") as folder:
        check = _check_over_ssh if run.lists_hosts(options) else _check_on_this_node
        found, status, is_shown = check(options, command, folder)
        if (from_workers := Path(folder, findings.FILE)).exists():
            found += msgspec.json.decode(from_workers.read_bytes(), type=list[Finding])
    if status:
        what = "did not form" if status == NEVER_FORMED else f"ended with status {status}"
        found.append(Finding("job", Grade.ERROR, f"the checks' own job {what}, for the reason above"))
    if is_shown:
        _show(found)
    if 128 < status < NEVER_FORMED:  # A signal has stopped it.
        return status
    return FOUND_ERRORS if any(each.grade is Grade.ERROR for each in found) else 0


def _for_the_checks(options: argparse.Namespace) -> argparse.Namespace:
    """Returns the options of the checks' own job."""
    kept = {flag.key: getattr(options, flag.key) if flag.name.startswith(_KEPT) else None for flag in FLAGS}
    conf = options.rdzv_conf or {}
    if "timeout" not in conf:
        conf = {"join_timeout": str(JOIN_TIMEOUT), **conf}
    kept.update(rdzv_conf=conf, log_dir=os.devnull, preload=("torch.distributed",))
    return argparse.Namespace(**kept)


def _check_over_ssh(options: argparse.Namespace, command: Command, folder: str) -> _Result:
    plan = run.driver_plan(options, command)
    remote = plan.remote.with_job(policy=_with_own_id(plan.remote.job.policy))
    return [], drive(dataclasses.replace(plan, remote=remote, transfer_folder=folder)), True


def _check_on_this_node(options: argparse.Namespace, command: Command, folder: str) -> _Result:
    if not find_spec("torch"):
        host = socket.gethostname()
        raise UsageError(f"{sys.executable} on {host} has no torch; install reconvene beside yours")
    scheduler, config = run.node_config(options, command, os.environ)
    rendezvous = dataclasses.replace(config.rendezvous, policy=_with_own_id(config.rendezvous.policy))
    config = dataclasses.replace(config, rendezvous=rendezvous)
    found = asyncio.run(endpoint.check(rendezvous))
    if scheduler.pod:  # There, names and hosts come up in any order.
        found = [each for each in found if each.grade is not Grade.ERROR]
    elif any(each.grade is Grade.ERROR for each in found):
        return found, 0, True
    os.environ[TRANSFER_VARIABLE] = folder
    return found, foreground.run(config, foreground.Hooks()), not config.spec.host_order


def _with_own_id(policy: JobPolicy) -> JobPolicy:
    """Returns the policy with another job id, so that the checks do not join the real job."""
    return replace(policy, job_id=f"doctor of {policy.job_id}")


def _show(found: Sequence[Finding]) -> None:
    with_problems = {each.subject for each in found if each.grade is not Grade.OK}
    shown = [
        each
        for each in dict.fromkeys(found)
        if each.grade is not Grade.OK or each.subject not in with_problems
    ]
    table = Table.grid(padding=(0, 2))
    for is_short in (True, True, False):
        table.add_column(no_wrap=is_short)
    for each in sorted(shown, key=lambda each: SUBJECTS.index(each.subject)):
        table.add_row(text(each.grade, _STYLES[each.grade]), each.subject, text(each.text))
        if each.fix:
            table.add_row("", "", text(f"fix: {each.fix}", "cyan"))
    errors, warnings = (sum(each.grade is grade for each in shown) for grade in (Grade.ERROR, Grade.WARNING))
    show(table)
    print(f"\n{count(errors, 'error')}, {count(warnings, 'warning')}")
