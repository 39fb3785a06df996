"""The flags of `reconvene run`: torchrun's, then our own."""

import argparse
import dataclasses
import os
import re
from collections.abc import Mapping, Sequence

from reconvene.cli.grammar import Flag
from reconvene.config import values
from reconvene.constants import DEFAULT_JOB_ID, LOOPBACK
from reconvene.errors import UsageError
from reconvene.membership.model import JobPolicy
from reconvene.net.addresses import Endpoint, parse_host, parse_port
from reconvene.spec import Command, CommandKind, JobSpec, NumaMode

NO_EFFECT = "accepted, but has no effect"

FLAGS = (
    Flag("nnodes", "number of nodes, or a range", "N|MIN:MAX", values.node_range, "1"),
    Flag("nproc-per-node", "workers here: a number, cpu, gpu, xpu, auto or a backend's name", "N", str, "1"),
    Flag("rdzv-backend", "static (ranks by --node-rank), c10d or etcd", "NAME", str, "static"),
    Flag("rdzv-endpoint", "where the nodes meet, or etcd's members", "HOST[:PORT]", str, ""),
    Flag("rdzv-id", "the job's id", "ID", values.name, "none"),
    Flag("rdzv-conf", "timeouts and other rendezvous settings", "KEY=VALUE,...", values.pairs, ""),
    # Kubeflow says "true" by setting this variable to nothing.
    Flag("standalone", "one node, whatever the rendezvous flags say", empty_means="true"),
    Flag("max-restarts", "restarts of all workers before the job fails", "N", values.whole_number, "0"),
    Flag("monitor-interval", NO_EFFECT, "SECONDS", values.positive_number),
    Flag("start-method", NO_EFFECT, "METHOD", values.one_of("spawn", "fork", "forkserver")),
    Flag("event-log-handler", NO_EFFECT, "NAME", str, "null"),
    Flag("role", "the name of these workers' role", "NAME", values.name, "default"),
    Flag("module", "SCRIPT is a module, as with python -m", short="m"),
    Flag("no-python", "SCRIPT is a program to execute"),
    Flag("run-path", "run SCRIPT with runpy, and record its exception"),
    Flag("log-dir", "where logs and error files go; /dev/null for none", "FOLDER", str),
    Flag("redirects", "streams to files only: 1 stdout, 2 stderr, 3 both", "N", values.streams, "0", "r"),
    Flag("tee", "streams to files and, with a prefix, the console", "N", values.streams, "0", "t"),
    Flag("log-line-prefix-template", "the prefix of teed lines, as in '${hostname}:${rank}: '", "TEXT", str),
    Flag("local-ranks-filter", "the local ranks that the console shows", "RANKS", values.local_ranks),
    Flag(
        "duplicate-stdout-filters", "copy teed stdout lines that hold these", "TEXTS", values.substrings, ""
    ),
    Flag(
        "duplicate-stderr-filters", "copy teed stderr lines that hold these", "TEXTS", values.substrings, ""
    ),
    Flag("node-rank", "this node's rank (static)", "N", values.whole_number, "0"),
    Flag("master-addr", "node 0's address (static)", "HOST", parse_host, "127.0.0.1", may_be_empty=True),
    Flag("master-port", "node 0's port (static; default: 29500)", "PORT", parse_port),
    Flag("local-addr", "the address that this node advertises", "HOST", parse_host, may_be_empty=True),
    Flag("logs-specs", NO_EFFECT, "NAME", str, from_variable=False),
    Flag(
        "numa-binding",
        f"bind each worker to CPUs near its GPU: {', '.join(NumaMode)}",
        "MODE",
        values.one_of(*NumaMode),
        from_variable=False,
    ),
    Flag("signals-to-handle", "signals that stop the job", "NAMES", str, "SIGTERM,SIGINT,SIGHUP,SIGQUIT"),
    Flag("shutdown-timeout", "grace before SIGKILL (default: 30)", "SECONDS", values.seconds),
    Flag("exit-barrier-timeout", "how long a finished node waits for others", "SECONDS", values.seconds),
    Flag("virtual-local-rank", "LOCAL_RANK=0 for all, each with one visible GPU"),
    Flag("fatal-exit-codes", "statuses that end the job at once", "N,N-M", values.exit_codes, "", ours=True),
    Flag(
        "world-sizes", "the only numbers of workers that the job may have", "N,N,...", values.sizes, ours=True
    ),
    Flag("max-backoff", "the longest pause in a crash loop", "SECONDS", values.seconds, "30", ours=True),
    Flag(
        "min-workers",
        "go on with this many while others are replaced",
        "N",
        values.whole_number,
        "0",
        ours=True,
    ),
    Flag(
        "checkpoint-signal",
        "on it, all ranks stop at one commit and save",
        "NAME",
        values.one_signal,
        ours=True,
    ),
    Flag("hang-timeout", "so long without progress is a failure", "SECONDS", values.seconds, ours=True),
    Flag("dashboard", "serve the job's timeline and Prometheus metrics, on loopback", ours=True),
    Flag("dashboard-address", "the same, at this address", "[HOST:]PORT", values.place_to_listen, ours=True),
    Flag("requeue", "under Slurm, requeue the job after that save", ours=True),
    Flag("health-port", "answer liveness probes over HTTP", "PORT", values.fixed_port, ours=True),
    Flag("hosts", "start an agent on each, over ssh", "HOST[:SLOTS],...", str, short="H", ours=True),
    Flag("hostfile", "the same, from a file", "FILE", str, ours=True),
    Flag(
        "host-discovery-script",
        "the same, from a command that is run every second",
        "COMMAND",
        str,
        ours=True,
    ),
    Flag("ssh-port", "ssh's -p", "PORT", parse_port, ours=True),
    Flag("ssh-identity-file", "ssh's -i", "FILE", str, ours=True),
    Flag("start-timeout", "for ssh to start an agent", "SECONDS", values.positive_number, "30", ours=True),
    Flag("no-warm", "start each worker as a new interpreter", ours=True),
    Flag(
        "preload",
        "also import this before forking; repeatable",
        "MODULE",
        values.module_names,
        ours=True,
        many=True,
    ),
    Flag("token-file", "a file with the job's secret (or set RECONVENE_TOKEN)", "FILE", str, ours=True),
    Flag("tls-cert", "this node's certificate, in PEM", "FILE", str, ours=True),
    Flag("tls-key", "its key, unless the certificate's file holds it", "FILE", str, ours=True),
    Flag("tls-ca", "the authority that signed every node's certificate", "FILE", str, ours=True),
)


def job_spec(options: argparse.Namespace, words: Sequence[str]) -> JobSpec:
    """Returns the specification for parsed flags, and for the script with its arguments.

    Each flag that was given sets the field of its name, in `JobSpec` or in `JobPolicy`.
    """
    given = {name: value for name, value in vars(options).items() if value is not None}
    given["min_nodes"], given["max_nodes"] = given.get("nnodes", (1, 1))
    given["job_id"] = given.get("rdzv_id", DEFAULT_JOB_ID)
    if given.get("dashboard"):
        given.setdefault("dashboard_address", Endpoint(LOOPBACK, 0))
    if mode := given.get("numa_binding"):
        given["numa_binding"] = NumaMode(mode)
    policy = JobPolicy(**{name: given[name] for name in JobPolicy.__struct_fields__ if name in given})
    fields = {each.name: given[each.name] for each in dataclasses.fields(JobSpec) if each.name in given}
    return JobSpec(_command(words, given), policy=policy, **fields)


def _command(words: Sequence[str], given: Mapping[str, object]) -> Command:
    if not words:
        raise UsageError("no script given; usage: reconvene run [flags] SCRIPT [arguments]")
    target, arguments = words[0], tuple(words[1:])
    if re.search(r"(?:^|,)password=", target) and not os.path.exists(target):
        raise UsageError("a setting stands in the script's place; --rdzv-conf takes commas, and no spaces")
    if given.get("run_path"):
        return Command(target, arguments, CommandKind.RUN_PATH)
    if given.get("no_python") and given.get("module"):
        raise UsageError("--module runs Python, so it cannot go with --no-python")
    if given.get("no_python"):
        return Command(target, arguments, CommandKind.PROGRAM)
    return Command(target, arguments, CommandKind.MODULE if given.get("module") else CommandKind.SCRIPT)
