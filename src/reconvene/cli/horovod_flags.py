"""horovodrun's command line."""

import argparse
import os
from collections.abc import Callable
from typing import TypeVar

from reconvene.cli import values
from reconvene.cli.grammar import Parser, checked
from reconvene.wire.addresses import parse_port

T = TypeVar("T")

# They tune machinery that we do not have.
IDLE_WITH_A_VALUE = """
    fusion-threshold-mb cycle-time-ms cache-capacity autotune-log-file autotune-warmup-samples
    autotune-steps-per-sample autotune-bayes-opt-max-samples autotune-gaussian-process-noise
    stall-check-warning-time-seconds stall-check-shutdown-time-seconds mpi-args binding-args num-nccl-streams
    thread-affinity
""".split()  # noqa: SIM905
IDLE_WITH_A_TWIN = """
    hierarchical-allreduce hierarchical-allgather torus-allreduce autotune timeline-mark-cycles stall-check
    mpi-threads-disable log-hide-timestamp
""".split()  # noqa: SIM905
IDLE_SWITCHES = "disable-cache tcp gloo mpi jsrun log-with-timestamp log-without-timestamp".split()  # noqa: SIM905
LOG_LEVELS = ("TRACE", "DEBUG", "INFO", "WARNING", "ERROR", "FATAL")


def parser() -> argparse.ArgumentParser:
    made = Parser(prog="reconvene horovodrun", description="Start a Horovod job, as horovodrun does.")
    add, count, seconds = made.add_argument, _typed(_count), _typed(values.positive_number)
    add("-v", "--version", action="store_true", help="print the version")
    add("-cb", "--check-build", action="store_true", help="print what is available")
    add("-np", "--num-proc", type=count, metavar="N", help="the slots that the job needs to start")
    add("-H", "--hosts", metavar="HOST:SLOTS,...", help="default: localhost, with -np slots")
    add("-hostfile", "--hostfile", metavar="FILE", help="lines of `HOST slots=N`")
    add("--host-discovery-script", metavar="COMMAND", help="prints the hosts; it is run every second")
    add("--slots-per-host", type=count, metavar="N", help="for hosts that are listed without")
    add(
        "--min-np", "--min-num-proc", type=count, metavar="N", help="with fewer, the job waits (default: -np)"
    )
    add("--max-np", "--max-num-proc", type=count, metavar="N", help="use no more slots than this")
    add("--elastic-timeout", type=seconds, metavar="SECONDS", help="the wait for enough slots (default: 600)")
    add(
        "--reset-limit",
        type=_typed(values.whole_number),
        metavar="N",
        help="fail at one more reset than this",
    )
    add(
        "--blacklist-cooldown-range",
        type=seconds,
        nargs=2,
        metavar=("LOW", "HIGH"),
        help="a lost host's rest",
    )
    add("--network-interfaces", action="append", metavar="NAME,...", help="the first that a host has is used")
    add("--network-interface", action="append", dest="network_interfaces", metavar="NAME", help="repeatable")
    add("--start-timeout", type=seconds, metavar="SECONDS", help="for ssh to start an agent (default: 30)")
    add(
        "--gloo-timeout-seconds",
        type=seconds,
        metavar="SECONDS",
        help="for an operation that all have joined",
    )
    add("-p", "--ssh-port", type=_typed(parse_port), metavar="PORT")
    add("-i", "--ssh-identity-file", metavar="FILE")
    add("--output-filename", metavar="FOLDER", help="also write each rank's output there")
    add("-prefix-timestamp", "--prefix-output-with-timestamp", action="store_true", dest="timestamps")
    add("--timeline-filename", metavar="FILE", help="write a trace of the operations")
    add("--config-file", metavar="FILE", help="accepted, but has no effect")
    add("--verbose", action="store_true", help="accepted, but has no effect")
    add("--log-level", type=str.upper, choices=LOG_LEVELS, help="sets HOROVOD_LOG_LEVEL, and no more")
    for name in IDLE_WITH_A_VALUE:
        add(f"--{name}", help=argparse.SUPPRESS)
    for name in (*IDLE_SWITCHES, *IDLE_WITH_A_TWIN, *(f"no-{name}" for name in IDLE_WITH_A_TWIN)):
        add(f"--{name}", action="store_true", help=argparse.SUPPRESS)
    add("command", nargs=argparse.REMAINDER, help="run as given")
    return made


def parse(argv: list[str]) -> argparse.Namespace:
    """argparse would refuse a flag of the command's own that is short for two of ours."""
    made, length = parser(), 0
    arity = {name: action.nargs for name, action in made._option_string_actions.items()}
    while length < len(argv) and argv[length].startswith("-") and argv[length] != "--":
        word = argv[length]
        names = [word] if word in arity else [name for name in arity if name.startswith(word)]
        taken = arity[names[0]] if names else 0
        length += 1 + (1 if taken is None else int(taken))
    options = made.parse_args(argv[:length])
    options.command = argv[length + (argv[length : length + 1] == ["--"]) :]
    for name, default in (("elastic_timeout", "600"), ("start_timeout", "30")):
        variable = f"HOROVOD_{name.upper()}"
        given = getattr(options, name)
        text = os.environ.get(variable) or default
        setattr(options, name, given or checked(values.positive_number, variable, text))
    return options


def _count(text: str) -> int:
    if not (count := values.whole_number(text)):
        raise ValueError("expected 1 or more")
    return count


def _typed(parse: Callable[[str], T]) -> Callable[[str], T]:
    def convert(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{text[:200]!r}: {error}") from None

    return convert
