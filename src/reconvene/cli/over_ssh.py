"""`reconvene run` with a list of hosts, and what it shares with `horovodrun`."""

import argparse
import dataclasses
import os
import secrets
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from reconvene.cli import grammar
from reconvene.cli.flags import FLAGS, job_spec
from reconvene.config import etcd
from reconvene.config.command import working_folder
from reconvene.config.credentials import credentials
from reconvene.config.node import shutdown_timeout, signals_to_handle
from reconvene.config.rendezvous import timeouts
from reconvene.constants import DEFAULT_JOB_ID, MAX_NODES
from reconvene.errors import UsageError
from reconvene.spec import TOKEN_VARIABLE
from reconvene.ssh import hosts
from reconvene.ssh.driver import DriverPlan, drive
from reconvene.ssh.merged_output import MergedOutput
from reconvene.ssh.placement import Limits
from reconvene.ssh.protocol import RemoteSpec


def run_on_hosts(argv: Sequence[str]) -> int:
    return drive(plan(argv), MergedOutput()).status


def plan(argv: Sequence[str]) -> DriverPlan:
    flags = [dataclasses.replace(flag, default=None) if flag.name == "nnodes" else flag for flag in FLAGS]
    options, words = grammar.parse(flags, argv, os.environ)
    if not words:
        raise UsageError("no script given; usage: reconvene run [flags] SCRIPT [arguments]")
    if options.standalone or options.node_rank:
        raise UsageError("a list of hosts cannot go with --standalone or --node-rank")
    if options.requeue or options.health_port:
        raise UsageError("a list of hosts cannot go with --requeue or --health-port")
    if options.rdzv_backend in etcd.BACKENDS and not options.rdzv_endpoint:
        raise UsageError(f"--rdzv-backend={options.rdzv_backend} needs --rdzv-endpoint")
    listed = listed_hosts(options)
    everyone = (1, MAX_NODES) if options.host_discovery_script else (len(listed), len(listed))
    low, high = options.nnodes or everyone
    if listed and len(listed) < low:
        raise UsageError(f"--nnodes asks for at least {low} hosts, but {len(listed)} are listed")
    token = credentials(job_spec(options, words), os.environ).token
    if options.host_discovery_script and high == 1:
        raise UsageError("--host-discovery-script needs room for more than one host in --nnodes")
    return DriverPlan(
        mission=mission(
            argv,
            os.environ,
            (low, high),
            job_id="" if options.rdzv_id == DEFAULT_JOB_ID else options.rdzv_id,
            token=os.fsdecode(token),
            driver=options.local_addr or "",
        ),
        listed=dict(list(listed.items())[:1]) if high == 1 else listed,
        discovery=options.host_discovery_script,
        default_slots=None,
        limits=Limits(least_nodes=low),
        is_elastic=bool(options.host_discovery_script) or low < len(listed),
        needs_directory=high > 1 and not options.rdzv_endpoint,
        ssh=ssh_command(options),
        start_timeout=options.start_timeout,
        join_timeout=timeouts(options.rdzv_conf, static=False).join,
        grace=shutdown_timeout(options.shutdown_timeout, os.environ),
        signals=signals_to_handle(options.signals_to_handle, []),
        checkpoint_signal=options.checkpoint_signal,
    )


def listed_hosts(options: argparse.Namespace) -> hosts.Hosts:
    given = [
        each for each in (options.hosts, options.hostfile, options.host_discovery_script) if each is not None
    ]
    if len(given) > 1:
        raise UsageError("give only one of -H, --hostfile and --host-discovery-script")
    if options.host_discovery_script is not None and not options.host_discovery_script.strip():
        raise UsageError("--host-discovery-script is empty")
    if options.hosts is not None:
        return hosts.of_flag(options.hosts)
    return {} if options.hostfile is None else hosts.of_file(options.hostfile)


def ssh_command(options: argparse.Namespace) -> list[str]:
    """No prompt could be answered for many hosts at once. The rest is left to the user's configuration."""
    command = ["ssh", "-T", "-o", "BatchMode=yes"]
    if options.ssh_port:
        command += ["-p", str(options.ssh_port)]
    if identity := options.ssh_identity_file:
        if not os.access(os.path.expanduser(identity), os.R_OK):
            raise UsageError(f"cannot read --ssh-identity-file {identity}")
        command += ["-i", identity]
    return command


def mission(
    argv: Sequence[str],
    variables: Mapping[str, str],
    nnodes: tuple[int, int],
    *,
    job_id: str = "",
    token: str = "",
    **rest: Any,
) -> RemoteSpec:
    variables = {name: value for name, value in variables.items() if name != TOKEN_VARIABLE}
    token, job_id = token or secrets.token_hex(32), job_id or str(uuid.uuid4())
    return RemoteSpec(list(argv), variables, working_folder(), token, job_id, nnodes, **rest)
