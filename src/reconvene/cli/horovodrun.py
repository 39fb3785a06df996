"""`reconvene horovodrun`, which takes Horovod's flags and its file of flags."""

import argparse
import importlib.util
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from reconvene import __version__, horovod
from reconvene.cli.grammar import Parser, from_options
from reconvene.config import values
from reconvene.errors import UsageError
from reconvene.horovod.plan import JOIN_TIMEOUT, HorovodOptions, horovod_plan
from reconvene.net.addresses import parse_port
from reconvene.ssh.driver import drive
from reconvene.ssh.plan import DriverPlan, SshOptions

T = TypeVar("T")

# Workers get these as Horovod's variables, but they tune machinery that we do not have.
IGNORED_NUMBERS = (
    *("fusion-threshold-mb", "cycle-time-ms", "cache-capacity", "num-nccl-streams", "thread-affinity"),
    *("autotune-warmup-samples", "autotune-steps-per-sample", "autotune-bayes-opt-max-samples"),
    "autotune-gaussian-process-noise",
)
IGNORED_ON_OR_OFF = (
    *("hierarchical-allreduce", "hierarchical-allgather", "torus-allreduce", "autotune"),
    *("timeline-mark-cycles", "mpi-threads-disable", "log-hide-timestamp"),
)
IGNORED_WITH_A_VALUE = (*IGNORED_NUMBERS, "autotune-log-file", "mpi-args", "binding-args")
IGNORED_SWITCHES = ("disable-cache", "gloo", "mpi", "jsrun")
# Each flag's variable, which is HOROVOD_ and the flag's name unless it is listed.
_VARIABLES = {
    name: "HOROVOD_" + name.upper().replace("-", "_")
    for name in (*IGNORED_NUMBERS, *IGNORED_ON_OR_OFF, "gloo-timeout-seconds", "log-level")
} | {
    "fusion-threshold-mb": "HOROVOD_FUSION_THRESHOLD",
    "cycle-time-ms": "HOROVOD_CYCLE_TIME",
    "log-hide-timestamp": "HOROVOD_LOG_HIDE_TIME",
    "autotune-log-file": "HOROVOD_AUTOTUNE_LOG",
    "timeline-filename": "HOROVOD_TIMELINE",
    "stall-check": "HOROVOD_STALL_CHECK_DISABLE",
    "stall-check-warning-time-seconds": "HOROVOD_STALL_CHECK_TIME_SECONDS",
    "stall-check-shutdown-time-seconds": "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS",
    "tcp": "NCCL_IB_DISABLE",
}
# The sections of --config-file, each with the prefix that makes a flag of its keys.
_SECTIONS = {
    "params": "",
    "autotune": "autotune-",
    "timeline": "timeline-",
    "stall_check": "stall-check-",
    "library_options": "",
    "logging": "log-",
}
MAX_CONFIG_FILE = 1024 * 1024
LOG_LEVELS = ("TRACE", "DEBUG", "INFO", "WARNING", "ERROR", "FATAL")


def main(argv: Sequence[str]) -> int:
    """Runs the job, and returns its exit status, which is 1 for any failure of the job itself."""
    options = parse(argv)
    if options.version or options.check_build:
        print(horovod.__version__ if options.version else _describe_build())
        return 0
    return drive(driver_plan(options))


def driver_plan(options: argparse.Namespace) -> DriverPlan:
    """Returns the plan for parsed flags."""
    ssh = from_options(SshOptions, options)
    return horovod_plan(from_options(HorovodOptions, options, ssh=ssh, variables=variables(options)))


def make_parser() -> Parser:
    """Returns the command's parser."""
    parser = Parser(prog="reconvene horovodrun", description="Start a Horovod job, as horovodrun does.")
    add = parser.add_argument
    count, whole = _argument_type(values.positive_count), _argument_type(values.whole_number)
    seconds, amount = _argument_type(values.positive_number), _argument_type(values.non_negative)
    add("-v", "--version", action="store_true", help="print the version")
    add("-cb", "--check-build", action="store_true", help="print what is available")
    add("-np", "--num-proc", type=count, metavar="N", help="the slots that the job needs to start")
    add("-H", "--hosts", metavar="HOST:SLOTS,...", help="default: localhost, with -np slots")
    add("-hostfile", "--hostfile", metavar="FILE", help="lines of `HOST slots=N`")
    add("--host-discovery-script", metavar="COMMAND", help="prints the hosts; it is run every second")
    add("--slots-per-host", type=count, metavar="N", help="for hosts that are listed without slots")
    text = "with fewer, the job waits (default: -np)"
    add("--min-np", "--min-num-proc", type=count, metavar="N", help=text)
    add("--max-np", "--max-num-proc", type=count, metavar="N", help="use no more slots than this")
    text = f"the wait for enough slots (default: {JOIN_TIMEOUT:g})"
    add("--elastic-timeout", type=seconds, metavar="SECONDS", help=text)
    add("--reset-limit", type=whole, metavar="N", help="fail at one more reset than this")
    text = "a lost host's rest"
    add("--blacklist-cooldown-range", type=seconds, nargs=2, metavar=("LOW", "HIGH"), help=text)
    add("--network-interfaces", action="append", metavar="NAME,...", help="the first that a host has is used")
    add("--network-interface", action="append", dest="network_interfaces", metavar="NAME", help="repeatable")
    text = f"for ssh to start an agent (default: {SshOptions.start_timeout:g})"
    add("--start-timeout", type=seconds, metavar="SECONDS", help=text)
    text = "for an operation that all have joined"
    add("--gloo-timeout-seconds", type=seconds, metavar="SECONDS", help=text)
    add("-p", "--ssh-port", type=_argument_type(parse_port), metavar="PORT")
    add("-i", "--ssh-identity-file", metavar="FILE")
    add("--output-filename", metavar="DIRECTORY", help="also write each rank's output there")
    add("-prefix-timestamp", "--prefix-output-with-timestamp", action="store_true", dest="timestamps")
    add("--timeline-filename", metavar="FILE", help="write a trace of the operations")
    add("--config-file", metavar="FILE", help="Horovod's YAML file of flags; those given here win")
    add("--tcp", action="store_const", const=True, help="keep NCCL off InfiniBand")
    add("--stall-check", action=argparse.BooleanOptionalAction, help="report operations that wait for a rank")
    for name, text in (("warning", "how often to report one"), ("shutdown", "when to fail it")):
        add(f"--stall-check-{name}-time-seconds", type=amount, metavar="SECONDS", help=text)
    add("--verbose", action="store_true", help="accepted, but has no effect")
    add("--log-level", type=str.upper, choices=LOG_LEVELS, help="sets HOROVOD_LOG_LEVEL, and no more")
    for name in IGNORED_WITH_A_VALUE:
        add(f"--{name}", type=amount if name in IGNORED_NUMBERS else str, help=argparse.SUPPRESS)
    for name in IGNORED_SWITCHES:
        add(f"--{name}", action="store_true", help=argparse.SUPPRESS)
    for name in IGNORED_ON_OR_OFF:
        add(f"--{name}", action=argparse.BooleanOptionalAction, help=argparse.SUPPRESS)
    for name, hides in (("--log-without-timestamp", True), ("--log-with-timestamp", False)):
        add(name, action="store_const", const=hides, dest="log_hide_timestamp", help=argparse.SUPPRESS)
    add("command", nargs=argparse.REMAINDER, help="run as given")
    return parser


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Returns the flags, with the open ones filled from --config-file, and the workers' `command`."""
    parser = make_parser()
    options, words = parser.parse_leading_flags(argv)
    if options.config_file:
        for name, value in vars(_read_config_file(parser, options.config_file)).items():
            if getattr(options, name) is None:
                setattr(options, name, value)
    options.command = words[1:] if words[:1] == ["--"] else words
    return options


def variables(options: argparse.Namespace) -> dict[str, str]:
    """Returns the environment variables that Horovod makes of these flags."""
    found = {}
    for name, variable in _VARIABLES.items():
        value = getattr(options, name.replace("-", "_"))
        is_switched_off = (name.startswith("autotune") and not options.autotune) or (
            name.startswith("timeline") and not options.timeline_filename
        )
        if value is None or is_switched_off:
            continue
        if name == "stall-check":
            value = not value
        elif name == "fusion-threshold-mb":
            value = value * 1024 * 1024 // 1
        found[variable] = value if isinstance(value, str) else str(float(value)).removesuffix(".0")
    return found


def _read_config_file(parser: Parser, path: str) -> argparse.Namespace:
    """Parses the file's keys as the flags that they stand for."""
    import yaml  # Only here, as it is slow to load.

    try:
        with open(path, "rb") as file:
            if len(text := file.read(MAX_CONFIG_FILE + 1)) > MAX_CONFIG_FILE:
                raise UsageError(f"it is larger than {MAX_CONFIG_FILE} bytes")
        return parser.parse_args(list(_as_flags(yaml.safe_load(text), parser.flag_actions)))
    except OSError as error:
        raise UsageError(f"cannot read --config-file {path}: {error.strerror}") from None
    except (UsageError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise UsageError(f"--config-file {path}: {' '.join(str(error).split())[:400]}") from None


def _as_flags(config: object, actions: Mapping[str, argparse.Action]) -> Iterator[str]:
    """Yields a flag for each key that Horovod knows. As there, other keys are ignored."""
    sections = _mapping(config, "the file")
    controller = sections.get("controller") or "gloo"
    if not isinstance(controller, str) or controller.lower() not in ("gloo", "mpi"):
        raise UsageError("No such controller supported; expected gloo or mpi")
    for section, prefix in _SECTIONS.items():
        for key, value in _mapping(sections.get(section), section).items():
            name = prefix.rstrip("-") if key == "enabled" else prefix + str(key).replace("_", "-")
            if value is None or not (name in _VARIABLES or name == "log-with-timestamp"):
                continue
            if actions[f"--{name}"].nargs != 0:
                if not isinstance(value, str | int | float):
                    raise UsageError(f"{section}.{key}: expected a number or a text")
                yield f"--{name}={value}"
            elif value not in (True, False):
                raise UsageError(f"{section}.{key}: expected true or false")
            elif value:
                yield f"--{name}"
            elif name != "tcp":
                yield "--log-without-timestamp" if name == "log-with-timestamp" else f"--no-{name}"


def _mapping(value: object, what: str) -> Mapping[object, object]:
    if not isinstance(value, dict | None):
        raise UsageError(f"expected {what} to be a mapping of keys to values")
    return value or {}


def _argument_type(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Adapts one of our parsers to argparse's `type`."""

    def convert(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{text[:200]!r}: {error}") from None

    return convert


def _describe_build() -> str:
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
