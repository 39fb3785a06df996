"""The flags of `reconvene run`, torchrun's and our own, in the groups that --help shows.

To add one, put it in a group and in docs/reference/cli.md, and give `JobSpec` or `JobPolicy` a field of
its name.
"""

import argparse
import functools
import os
import re
from collections.abc import Sequence
from dataclasses import replace

from reconvene.cli.grammar import Flag, from_options
from reconvene.config import values
from reconvene.constants import LOOPBACK
from reconvene.errors import UsageError
from reconvene.membership.model import JobPolicy
from reconvene.net.addresses import Endpoint, parse_host, parse_port
from reconvene.spec import Command, CommandKind, JobSpec, NumaMode

NO_EFFECT = "accepted, but has no effect"

_switch = functools.partial(Flag, parse=values.boolean)
# A flag that torchrun lacks. It gives way where an abbreviation also fits one of torchrun's.
_ours = functools.partial(Flag, ours=True)
_our_switch = functools.partial(_switch, ours=True)

_COMMON = (
    Flag("nproc-per-node", "workers on this node: a number, gpu, cpu, xpu or auto", "N", str, "1"),
    Flag("nnodes", "number of nodes; a range makes the job elastic", "N|MIN:MAX", values.node_range, "1"),
    Flag("rdzv-backend", "how nodes find each other: c10d, etcd or static", "NAME", str, "static"),
    Flag("rdzv-endpoint", "the host where the nodes meet, or etcd's members", "HOST[:PORT]"),
    Flag("max-restarts", "how many worker failures the job survives", "N", values.whole_number, "0"),
    _ours("hang-timeout", "treat this long without progress as a failure", "SECONDS", values.seconds),
)
_WORKERS = (
    _switch("module", "run SCRIPT as a module, like python -m", short="m"),
    _switch("no-python", "run SCRIPT as a program"),
    _switch("run-path", "run SCRIPT with runpy, and record its exception"),
    Flag("role", "the name of these workers' role", "NAME", values.name, "default"),
    _switch("virtual-local-rank", "give every worker LOCAL_RANK=0 and one visible GPU"),
    Flag(
        "numa-binding",
        f"bind each worker to CPUs near its GPU: {', '.join(NumaMode)}",
        "MODE",
        values.numa_mode,
        from_variable=False,
    ),
    _our_switch("no-warm", "start each worker as a new interpreter, without forking"),
    _ours("keep-warm", "keep the libraries loaded this long after the job", "SECONDS", values.keep_warm),
    _ours(
        "preload", "also import this before forking; repeatable", "MODULE", values.modules, repeatable=True
    ),
)
_NODES = (
    Flag("rdzv-id", "the job's id; jobs that share an endpoint need their own", "ID", values.name, "none"),
    Flag("rdzv-conf", "timeouts and other rendezvous settings", "KEY=VALUE,...", values.pairs),
    # Kubeflow says "true" by setting this variable to nothing.
    _switch("standalone", "run on one node, whatever the rendezvous flags say", empty_means="true"),
    Flag("node-rank", "this node's rank, with the static backend", "N", values.whole_number, "0"),
    Flag("master-addr", "node 0's address, for static", "HOST", parse_host, "127.0.0.1", may_be_empty=True),
    Flag("master-port", "node 0's port, for static (default: 29500)", "PORT", parse_port),
    Flag("local-addr", "the address at which others reach this node", "HOST", parse_host, may_be_empty=True),
    _ours("world-sizes", "the only numbers of workers that the job may have", "N,N,...", values.sizes),
)
_SSH = (
    _ours("hosts", "start the job on these hosts", "HOST[:SLOTS],...", short="H"),
    _ours("hostfile", "read the hosts from this file", "FILE"),
    _ours("host-discovery-script", "run this command every second to list the hosts", "COMMAND"),
    _ours("ssh-port", "the port to pass to ssh", "PORT", parse_port),
    _ours("ssh-identity-file", "the private key to pass to ssh", "FILE"),
    _ours("start-timeout", "how long a host may take to start", "SECONDS", values.positive_number, "30"),
)
_STOPPING = (
    _ours("min-workers", "continue with this many while others are replaced", "N", values.whole_number),
    _ours("fatal-exit-codes", "exit codes that end the job without a restart", "N,N-M", values.exit_codes),
    _ours("max-backoff", "the longest pause in a crash loop", "SECONDS", values.seconds, "30"),
    _ours("checkpoint-signal", "save a checkpoint and stop on this signal", "NAME", values.one_signal),
    _our_switch("requeue", "under Slurm, requeue the job after that checkpoint"),
    Flag("signals-to-handle", "signals that stop this node", "NAMES", str, "SIGTERM,SIGINT,SIGHUP,SIGQUIT"),
    Flag("shutdown-timeout", "how long workers get to stop (default: 30)", "SECONDS", values.seconds),
    Flag("exit-barrier-timeout", "how long a finished node waits for others", "SECONDS", values.seconds),
)
_OUTPUT = (
    Flag("log-dir", "where logs and error files go; /dev/null for none", "DIRECTORY"),
    Flag("redirects", "write to files only: 1 stdout, 2 stderr, 3 both", "N", values.streams, "0", "r"),
    Flag("tee", "write to files and the console; values as for -r", "N", values.streams, "0", "t"),
    Flag("log-line-prefix-template", "the prefix of teed lines, as in '${hostname}:${rank}: '", "TEXT"),
    Flag("local-ranks-filter", "the local ranks that the console shows", "RANKS", values.local_ranks),
    Flag("duplicate-stdout-filters", "copy teed stdout lines that contain these", "TEXTS", values.substrings),
    Flag("duplicate-stderr-filters", "copy teed stderr lines that contain these", "TEXTS", values.substrings),
    _our_switch("dashboard", "serve the job's timeline and Prometheus metrics on loopback"),
    _ours("dashboard-address", "serve them at this address", "[HOST:]PORT", values.listen_address),
    _ours("health-port", "answer HTTP liveness probes on this port", "PORT", values.fixed_port),
)
_SECURITY = (
    _ours("token-file", "a file with the job's secret (or set RECONVENE_TOKEN)", "FILE"),
    _ours("tls-cert", "this node's certificate, in PEM", "FILE"),
    _ours("tls-key", "its key, unless the certificate's file holds it", "FILE"),
    _ours("tls-ca", "the authority that signed every node's certificate", "FILE"),
)
_IGNORED = (
    Flag("monitor-interval", NO_EFFECT, "SECONDS", values.positive_number),
    Flag("start-method", NO_EFFECT, "METHOD", values.one_of("spawn", "fork", "forkserver")),
    Flag("event-log-handler", NO_EFFECT, "NAME", str, "null"),
    Flag("logs-specs", NO_EFFECT, "NAME", from_variable=False),
)
_GROUPS = {
    "the flags that most jobs need": _COMMON,
    "starting the workers": _WORKERS,
    "several nodes": _NODES,
    "starting every node over ssh": _SSH,
    "failures and stopping": _STOPPING,
    "output and monitoring": _OUTPUT,
    "security": _SECURITY,
    "for compatibility with torchrun": _IGNORED,
}
FLAGS = tuple(replace(flag, group=title) for title, flags in _GROUPS.items() for flag in flags)


def job_spec(options: argparse.Namespace, command: Command) -> JobSpec:
    """Returns the specification for parsed flags, of which `options` may have only some."""
    given = vars(options)
    low, high = given.get("nnodes") or (None, None)
    policy = from_options(JobPolicy, options, job_id=given.get("rdzv_id"), min_nodes=low, max_nodes=high)
    dashboard = given.get("dashboard_address")
    if given.get("dashboard") and not dashboard:
        dashboard = Endpoint(LOOPBACK, 0)
    return from_options(JobSpec, options, command=command, policy=policy, dashboard_address=dashboard)


def worker_command(options: argparse.Namespace, words: Sequence[str]) -> Command:
    """Returns what the workers run, given the words after the flags."""
    if not words:
        raise UsageError("no script given; usage: reconvene run [flags] SCRIPT [arguments]")
    target, arguments = words[0], tuple(words[1:])
    if re.search(r"(?:^|,)password=", target) and not os.path.exists(target):
        raise UsageError("a setting stands in the script's place; --rdzv-conf takes commas, and no spaces")
    if options.run_path:
        return Command(target, arguments, CommandKind.RUN_PATH)
    if options.no_python and options.module:
        raise UsageError("--module runs Python, so it cannot go with --no-python")
    if options.no_python:
        return Command(target, arguments, CommandKind.PROGRAM)
    return Command(target, arguments, CommandKind.MODULE if options.module else CommandKind.SCRIPT)
