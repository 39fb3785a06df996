"""The flags of `reconvene run`: torchrun's, then our own.

To add one, put it in FLAGS and in docs/reference.md, and give `JobSpec` or `JobPolicy` a field of its name.
"""

import argparse
import functools
import os
import re
from collections.abc import Sequence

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

FLAGS = (
    Flag("nnodes", "number of nodes, or a range", "N|MIN:MAX", values.node_range, "1"),
    Flag("nproc-per-node", "workers here: a number, cpu, gpu, xpu, auto or a backend's name", "N", str, "1"),
    Flag("rdzv-backend", "static (ranks by --node-rank), c10d or etcd", "NAME", str, "static"),
    Flag("rdzv-endpoint", "where the nodes meet, or etcd's members", "HOST[:PORT]"),
    Flag("rdzv-id", "the job's id", "ID", values.name, "none"),
    Flag("rdzv-conf", "timeouts and other rendezvous settings", "KEY=VALUE,...", values.pairs),
    # Kubeflow says "true" by setting this variable to nothing.
    _switch("standalone", "one node, whatever the rendezvous flags say", empty_means="true"),
    Flag("max-restarts", "restarts of all workers before the job fails", "N", values.whole_number, "0"),
    Flag("monitor-interval", NO_EFFECT, "SECONDS", values.positive_number),
    Flag("start-method", NO_EFFECT, "METHOD", values.one_of("spawn", "fork", "forkserver")),
    Flag("event-log-handler", NO_EFFECT, "NAME", str, "null"),
    Flag("role", "the name of these workers' role", "NAME", values.name, "default"),
    _switch("module", "SCRIPT is a module, as with python -m", short="m"),
    _switch("no-python", "SCRIPT is a program to execute"),
    _switch("run-path", "run SCRIPT with runpy, and record its exception"),
    Flag("log-dir", "where logs and error files go; /dev/null for none", "FOLDER"),
    Flag("redirects", "streams to files only: 1 stdout, 2 stderr, 3 both", "N", values.streams, "0", "r"),
    Flag("tee", "streams to files and, with a prefix, the console", "N", values.streams, "0", "t"),
    Flag("log-line-prefix-template", "the prefix of teed lines, as in '${hostname}:${rank}: '", "TEXT"),
    Flag("local-ranks-filter", "the local ranks that the console shows", "RANKS", values.local_ranks),
    Flag("duplicate-stdout-filters", "copy teed stdout lines that hold these", "TEXTS", values.substrings),
    Flag("duplicate-stderr-filters", "copy teed stderr lines that hold these", "TEXTS", values.substrings),
    Flag("node-rank", "this node's rank (static)", "N", values.whole_number, "0"),
    Flag("master-addr", "node 0's address (static)", "HOST", parse_host, "127.0.0.1", may_be_empty=True),
    Flag("master-port", "node 0's port (static; default: 29500)", "PORT", parse_port),
    Flag("local-addr", "the address that this node advertises", "HOST", parse_host, may_be_empty=True),
    Flag("logs-specs", NO_EFFECT, "NAME", from_variable=False),
    Flag(
        "numa-binding",
        f"bind each worker to CPUs near its GPU: {', '.join(NumaMode)}",
        "MODE",
        values.numa_mode,
        from_variable=False,
    ),
    Flag("signals-to-handle", "signals that stop the job", "NAMES", str, "SIGTERM,SIGINT,SIGHUP,SIGQUIT"),
    Flag("shutdown-timeout", "grace before SIGKILL (default: 30)", "SECONDS", values.seconds),
    Flag("exit-barrier-timeout", "how long a finished node waits for others", "SECONDS", values.seconds),
    _switch("virtual-local-rank", "LOCAL_RANK=0 for all, each with one visible GPU"),
    _ours("fatal-exit-codes", "statuses that end the job at once", "N,N-M", values.exit_codes),
    _ours("world-sizes", "the only numbers of workers that the job may have", "N,N,...", values.sizes),
    _ours("max-backoff", "the longest pause in a crash loop", "SECONDS", values.seconds, "30"),
    _ours("min-workers", "go on with this many while others are replaced", "N", values.whole_number, "0"),
    _ours("checkpoint-signal", "on it, all ranks stop at one commit and save", "NAME", values.one_signal),
    _ours("hang-timeout", "so long without progress is a failure", "SECONDS", values.seconds),
    _our_switch("dashboard", "serve the job's timeline and Prometheus metrics, on loopback"),
    _ours("dashboard-address", "the same, at this address", "[HOST:]PORT", values.listen_address),
    _our_switch("requeue", "under Slurm, requeue the job after that save"),
    _ours("health-port", "answer liveness probes over HTTP", "PORT", values.fixed_port),
    _ours("hosts", "start an agent on each, over ssh", "HOST[:SLOTS],...", short="H"),
    _ours("hostfile", "the same, from a file", "FILE"),
    _ours("host-discovery-script", "the same, from a command that is run every second", "COMMAND"),
    _ours("ssh-port", "ssh's -p", "PORT", parse_port),
    _ours("ssh-identity-file", "ssh's -i", "FILE"),
    _ours("start-timeout", "for ssh to start an agent", "SECONDS", values.positive_number, "30"),
    _our_switch("no-warm", "start each worker as a new interpreter"),
    _ours("keep-warm", "keep the fork server so long, for the next launch", "SECONDS", values.keep_warm),
    _ours(
        "preload", "also import this before forking; repeatable", "MODULE", values.modules, repeatable=True
    ),
    _ours("token-file", "a file with the job's secret (or set RECONVENE_TOKEN)", "FILE"),
    _ours("tls-cert", "this node's certificate, in PEM", "FILE"),
    _ours("tls-key", "its key, unless the certificate's file holds it", "FILE"),
    _ours("tls-ca", "the authority that signed every node's certificate", "FILE"),
)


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
