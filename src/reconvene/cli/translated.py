"""What `reconvene accelerate` and `reconvene deepspeed` share: from a launcher's settings to a job."""

import argparse
import dataclasses
import os
from collections.abc import Mapping, Sequence

from reconvene.cli import run
from reconvene.cli.flags import FLAGS, worker_command
from reconvene.cli.grammar import Flag, FlagParser
from reconvene.config import etcd
from reconvene.config.rendezvous import C10D_PORT
from reconvene.console import say
from reconvene.errors import UsageError
from reconvene.net.addresses import Endpoint, is_loopback
from reconvene.spec import RankVariables
from reconvene.translation.client import translate
from reconvene.translation.protocol import Translate, Translation


def main(command: str, argv: Sequence[str]) -> int:
    """Runs the job of `accelerate launch` or `deepspeed`, and returns its exit status."""
    if set(argv[:1]) & {"-h", "--help"}:
        _parser(command).parse_args(argv[:1])
    translation = translate(request(command, argv))
    if translation is None:
        return 0
    for warning in translation.warnings:
        say(warning)
    os.environ.update(translation.variables)
    return _start(options_of(command, translation, os.environ), translation)


def request(command: str, argv: Sequence[str]) -> Translate:
    """Returns the request for a command line, with what the child must know to find our flags in it."""
    names = {f"--{flag.name}": f"--{flag.name}" for flag in FLAGS}
    names |= {f"-{flag.short}": f"--{flag.name}" for flag in FLAGS if flag.short}
    switches = [f"--{flag.name}" for flag in FLAGS if not flag.metavar]
    return Translate(command.split()[0], list(argv), names, switches)


def options_of(command: str, translation: Translation, env: Mapping[str, str]) -> argparse.Namespace:
    """Returns the options of `run`: from our flags, or else the launcher's settings, or else PET_*."""
    options, _ = _parser(command).read(translation.our_words)
    if unknown := translation.flags.keys() - vars(options).keys():
        raise UsageError(f"cannot honour --{min(unknown)}: it is newer than this release of reconvene")
    for flag in FLAGS:
        typed = getattr(options, flag.key)
        setattr(
            options, flag.key, flag.value(translation.flags.get(flag.key) if typed is None else typed, env)
        )
    _choose_rendezvous(options)
    return options


def _parser(command: str) -> FlagParser:
    # It is parsed, but refused, as the other launcher's settings give that number.
    hidden = Flag("nproc-per-node", argparse.SUPPRESS, "N")
    return FlagParser(
        command,
        [hidden if flag.name == hidden.name else flag for flag in FLAGS],
        "SCRIPT [arguments]",
        f"Start a job as `{command}` does. It takes the flags that `{command} --help` lists, and these.",
        "A flag that both have means what it does there.",
    )


def _choose_rendezvous(options: argparse.Namespace) -> None:
    """Makes node 0's address the endpoint of a job whose ranks are not fixed."""
    is_listed, address = run.lists_hosts(options), options.master_addr
    if not is_listed:
        # What these launchers leave open is not for a scheduler to fill: they mean one node, or fixed ranks.
        low, high = options.nnodes = options.nnodes or (1, 1)
        options.rdzv_backend = options.rdzv_backend or ("c10d" if low < high else "static")
        if options.rdzv_backend == "static":
            return
    options.node_rank = None
    is_usable = address and not (is_listed and is_loopback(address))
    if is_usable and not options.rdzv_endpoint and options.rdzv_backend not in etcd.BACKENDS:
        options.rdzv_endpoint = str(Endpoint(address, options.master_port or C10D_PORT))


def _start(options: argparse.Namespace, translation: Translation) -> int:
    command = worker_command(options, translation.words)
    if translation.by_deepspeed:
        options.rank_variables, options.limits_threads = RankVariables.DEEPSPEED, False
    if not run.lists_hosts(options):
        if not translation.is_distributed and options.nnodes == (1, 1):
            options.rank_variables = RankVariables.NONE
        return run.on_this_node(options, command)
    from reconvene.ssh import driver, hosts  # Most jobs start without them, and so sooner.

    by_host = {next(iter(hosts.of_flag(name))): own for name, own in translation.host_variables.items()}
    plan = run.driver_plan(options, command)
    return driver.drive(dataclasses.replace(plan, variables=translation.variables, host_variables=by_host))
