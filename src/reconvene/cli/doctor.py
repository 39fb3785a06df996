"""`reconvene doctor`: the flags of `run`, with our own script in the user's place."""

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
from reconvene.cli import grammar, over_ssh
from reconvene.cli.flags import FLAGS
from reconvene.cli.run import configure_here, lists_hosts
from reconvene.config.node import NodeConfig
from reconvene.diagnosis.terminal import show, text
from reconvene.doctor import endpoint, findings
from reconvene.doctor.findings import Finding, Grade
from reconvene.errors import NEVER_FORMED, UsageError
from reconvene.ipc.commands import MAILBOX_VARIABLE
from reconvene.ssh import driver
from reconvene.ssh.merged_output import MergedOutput
from reconvene.text import count

UNWELL = 1
JOIN_TIMEOUT = 120
SUBJECTS = ("names", "ports", "job", "interfaces", "limits", "versions", "devices", "links", "all-reduce")
BLURB = grammar.CommandHelp(
    "doctor",
    "Check that a job with these flags could run. Start it on every node, as you would the job.",
    "SCRIPT is not run, only compared between the nodes.",
    "[SCRIPT [arguments]]",
)
# Of the user's flags, those that say where workers run.
_KEPT = (
    *("nnodes", "nproc-per-node", "node-rank", "standalone", "local-addr", "virtual-local-rank"),
    *("rdzv-", "master-", "token-", "tls-", "host", "ssh-", "start-timeout"),
)
_STYLES = {Grade.OK: "green", Grade.WARNING: "yellow", Grade.ERROR: "bold red"}


def doctor(argv: Sequence[str]) -> int:
    options, command = grammar.parse(FLAGS, argv, os.environ, defaults=False, blurb=BLURB)
    typed, _ = grammar.read(FLAGS, argv, BLURB)
    kept = [flag for flag in FLAGS if flag.name.startswith(_KEPT)]
    for flag in set(FLAGS) - set(kept):
        os.environ.pop(f"PET_{flag.key.upper()}", None)
    script = command[0] if command and not (options.module or options.no_python) else ""
    words = [word for flag in kept for word in grammar.words_for(flag, getattr(typed, flag.key))]
    conf = {"join_timeout": str(JOIN_TIMEOUT)} if "timeout" not in (options.rdzv_conf or {}) else {}
    words.append("--rdzv-conf=" + ",".join(map("=".join, (conf | (options.rdzv_conf or {})).items())))
    words += [f"--log-dir={os.devnull}", "--preload=torch.distributed"]
    command = ["--module", "reconvene.doctor.worker", script, "own-gpu" * bool(options.virtual_local_rank)]
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    with tempfile.TemporaryDirectory(prefix="reconvene_") as mailbox:
        if lists_hosts(options):
            found, status, speaks = list[Finding](), _over_ssh([*words, *command], mailbox), True
        else:
            found, status, speaks = _on_this_node([*words, *command], mailbox)
        if (handed_in := Path(mailbox, findings.FILE)).exists():
            found += msgspec.json.decode(handed_in.read_bytes(), type=list[Finding])
    if status:
        what = "did not form" if status == NEVER_FORMED else f"ended with status {status}"
        found.append(Finding("job", Grade.ERROR, f"the checks' own job {what}, for the reason above"))
    is_unwell = any(each.grade is Grade.ERROR for each in found)
    if speaks:
        _show(found)
    return status if 128 < status < NEVER_FORMED else UNWELL * is_unwell


def _over_ssh(argv: list[str], mailbox: str) -> int:
    plan = over_ssh.plan(argv)
    mission = dataclasses.replace(plan.mission, mailbox={}, job_id=_apart(plan.mission.job_id))
    return driver.drive(dataclasses.replace(plan, mission=mission, mailbox=mailbox), MergedOutput()).status


def _on_this_node(argv: list[str], mailbox: str) -> tuple[list[Finding], int, bool]:
    """What was found before the job, its status, and whether this node is to show the findings."""
    if not find_spec("torch"):
        raise UsageError(
            f"{sys.executable} on {socket.gethostname()} has no torch; install reconvene beside yours"
        )
    given, _ = grammar.parse(FLAGS, argv, os.environ, defaults=False)
    around, config = configure_here(argv, given)
    config = _kept_apart(config)
    found = asyncio.run(endpoint.check(config.rendezvous))
    # In a pod, names and hosts come up in any order.
    if around.pod:
        found = [each for each in found if each.grade is not Grade.ERROR]
    elif any(each.grade is Grade.ERROR for each in found):
        return found, 0, True
    os.environ[MAILBOX_VARIABLE] = mailbox
    return found, foreground.run(config, foreground.Hooks()), not config.spec.host_order


def _kept_apart(config: NodeConfig) -> NodeConfig:
    meeting = config.rendezvous
    policy = replace(meeting.policy, job_id=_apart(meeting.policy.job_id))
    return dataclasses.replace(config, rendezvous=dataclasses.replace(meeting, policy=policy))


def _apart(job_id: str) -> str:
    """Or it would join the real job, if that runs."""
    return f"doctor of {job_id}"


def _show(found: Sequence[Finding]) -> None:
    troubled = {each.subject for each in found if each.grade is not Grade.OK}
    shown = [
        each for each in dict.fromkeys(found) if each.grade is not Grade.OK or each.subject not in troubled
    ]
    table = Table.grid(padding=(0, 2))
    for is_short in (True, True, False):
        table.add_column(no_wrap=is_short)
    for each in sorted(shown, key=lambda each: SUBJECTS.index(each.subject)):
        table.add_row(text(each.grade, _STYLES[each.grade]), each.subject, text(each.text))
        if each.mend:
            table.add_row("", "", text(f"mend: {each.mend}", "cyan"))
    errors, warnings = (sum(each.grade is grade for each in shown) for grade in (Grade.ERROR, Grade.WARNING))
    show(table)
    print(f"\n{count(errors, 'error')}, {count(warnings, 'warning')}")
