"""What `deepspeed` would start. Its runner chooses the hosts, and its launcher on each one the workers."""

import argparse
import base64
import json
import logging
import os
import sys
from collections.abc import Collection, Mapping, Sequence
from unittest import mock

from deepspeed.accelerator import get_accelerator
from deepspeed.launcher import launch, runner

from reconvene._compat import require
from reconvene.errors import UsageError
from reconvene.ipc.commands import LOCAL_RANK_MACRO
from reconvene.translation import deepspeed_env, settings
from reconvene.translation.interception import Intercepted, changes, intercepted, reading_as_saved
from reconvene.translation.protocol import Translate, Translation
from reconvene.translation.words import CommandLine

# The agent sets these anew in each generation.
_BY_AGENT = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
    *("LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE"),
)
# Each host's device numbers, by its name.
_World = dict[str, list[int]]


def translate(request: Translate, inherited: Mapping[str, str]) -> Translation:
    """Returns what DeepSpeed would start. Raises UsageError for a setting that we cannot honour."""
    parser = _parser()
    line = CommandLine(request, parser)
    if "--nproc-per-node" in line.our_names:
        raise UsageError("--nproc-per-node follows from DeepSpeed's --num_gpus, --include or hostfile")
    for name, flag in line.typed.items():
        if name not in settings.DEEPSPEED and getattr(line.options, name) != parser.get_default(name):
            why = settings.DEEPSPEED_REFUSED.get(name, "it is newer than this release of reconvene")
            raise UsageError(f"cannot honour {flag}: {why}")
    if line.options.launcher.lower() != "pdsh":
        raise UsageError(
            f"cannot honour --launcher={line.options.launcher}: {settings.INSTEAD_OF_A_LAUNCHER}"
        )
    path = line.options.hostfile
    # DeepSpeed also passes over a folder and a pipe, such as that of `-H <(command)`.
    if "hostfile" in line.typed and path not in ("", os.devnull) and not os.path.isfile(path):
        if os.path.exists(path):
            raise UsageError(f"the hostfile {path} is no regular file, and DeepSpeed reads no other")
        raise UsageError(f"there is no hostfile {path}; to train on this machine alone, leave the flag out")
    result = follow(line.options, line.our_names, inherited)
    result.our_words = line.our_words
    return result


def parse(words: Sequence[str]) -> argparse.Namespace:
    """Returns the options of a command line that has only DeepSpeed's flags."""
    return _parser().parse_args(words)


def follow(
    options: argparse.Namespace,
    our_names: Collection[str],
    inherited: Mapping[str, str],
    overriding: Mapping[str, str] | None = None,
) -> Translation:
    """Returns what DeepSpeed would start. The variables in `overriding` win over `.deepspeed_env`."""
    require(
        runner, "PDSHRunner.backend_exists", "DEEPSPEED_ENVIRONMENT_PATHS", feature="`reconvene deepspeed`"
    )
    logging.disable(logging.INFO)  # It would tell of commands that are never run.
    first = _run_runner(options)
    is_over_ssh = first.argv[0] == "pdsh"
    words = first.argv[first.argv.index(launch.__name__) + 1 :]
    encoded = next(word for word in words if word.startswith("--world_info="))
    world: _World = json.loads(base64.urlsafe_b64decode(encoded.partition("=")[2]))
    if not world:
        raise UsageError("--include or --exclude leaves no device")
    if empty := [host for host, devices in world.items() if not devices]:
        raise UsageError(f"{empty[0]} has slots=0 in {options.hostfile}; comment it out, or --exclude it")
    common = {name: value for name, value in first.variables.items() if not name.startswith("PDSH_")}
    if is_over_ssh:
        folders, name = runner.DEEPSPEED_ENVIRONMENT_PATHS, runner.DEEPSPEED_ENVIRONMENT_NAME
        from_files = deepspeed_env.read([os.path.join(folder, name) for folder in folders], common)
        from_files = {name: value for name, value in from_files.items() if name not in (overriding or {})}
        common |= {**from_files, **(overriding or {})}
    node_rank = options.node_rank if options.no_ssh else 0
    here = _run_launcher(words, world, node_rank, common, options.user_script)
    # Whatever changes with the job's size would be stale after a resize.
    larger = _run_launcher(words, {"": [0], **world}, node_rank + 1, common, options.user_script)
    if stale := changes(here.variables, larger.variables):
        raise UsageError(f"this DeepSpeed sets {min(stale)} by the job's size; upgrade reconvene")

    result = Translation(
        _with_macro(here, options), _flags(options), changes(inherited, common), by_deepspeed=True
    )
    if our_lists := settings.OUR_LISTS.intersection(our_names):
        if is_over_ssh or options.no_ssh or options.include or options.exclude:
            raise UsageError(f"{min(our_lists)} cannot go with DeepSpeed's hostfile, --include or --exclude")
        # The list gives each host its slots, which this machine's devices say nothing about.
        for name in get_accelerator().visible_devices_envs():
            here.variables.pop(name, None)
    if is_over_ssh:
        result.variables |= from_files
        for rank, host in enumerate(world):
            there = _run_launcher(words, world, rank, common, options.user_script)
            devices = {name: there.variables[name] for name in get_accelerator().visible_devices_envs()}
            result.host_variables[host] = changes(common, there.variables) | devices
        result.flags["hosts"] = ",".join(f"{host} slots={len(devices)}" for host, devices in world.items())
        return result
    result.variables |= changes(common, here.variables)
    result.flags["nproc_per_node"] = str(len(list(world.values())[node_rank]))
    if options.no_ssh:
        result.flags["nnodes"] = str(len(world))
        if len(world) > 1:
            result.flags.setdefault("master_addr", next(iter(world)).rpartition("@")[2])
    return result


def _parser() -> argparse.ArgumentParser:
    """Returns the runner's parser, which it builds and uses in one function."""
    with mock.patch.object(argparse.ArgumentParser, "parse_args", lambda parser, **_: parser):
        parser: argparse.ArgumentParser = runner.parse_args([])
    return parser


def _run_runner(options: argparse.Namespace) -> Intercepted:
    """Returns the command that starts DeepSpeed's launcher, here or through pdsh."""
    # The runner would call the first host, to try it and for its address, and then make the log folder.
    quiet = {"no_ssh_check": True, "master_addr": "unknown", "enable_each_rank_log": "None"}
    changed = argparse.Namespace(**(vars(options) | quiet))
    with (
        reading_as_saved(runner),
        mock.patch.dict(os.environ),
        mock.patch.multiple(runner, parse_args=lambda _: changed, DEEPSPEED_ENVIRONMENT_PATHS=[]),
        # Its quotes around arguments are for a shell, which ours never meet.
        mock.patch.multiple(
            runner.PDSHRunner, backend_exists=lambda _: True, parse_user_args=lambda _: options.user_args
        ),
    ):
        return intercepted(runner.main, options.user_script)


def _run_launcher(
    words: Sequence[str], world: _World, node_rank: int, variables: Mapping[str, str], script: str
) -> Intercepted:
    """Returns the first worker that DeepSpeed's launcher would start on a node, without its place."""
    place = [f"--world_info={runner.encode_world_info(world)}", f"--node_rank={node_rank}"]
    end = words.index(script)
    flags = [word for word in words[:end] if not word.startswith(("--world_info=", "--node_rank="))]
    with (
        mock.patch.object(sys, "argv", ["deepspeed", *place, *flags, *words[end:]]),
        mock.patch.dict(os.environ, variables, clear=True),
    ):
        start = intercepted(launch.main, script)
    start.variables = {name: value for name, value in start.variables.items() if name not in _BY_AGENT}
    return start


def _with_macro(first_worker: Intercepted, options: argparse.Namespace) -> list[str]:
    """Returns the script and the arguments of any worker."""
    words = first_worker.words_from(options.user_script)
    if not options.no_local_rank:
        words[1] = f"{words[1].partition('=')[0]}={LOCAL_RANK_MACRO}"
    return words


def _flags(options: argparse.Namespace) -> dict[str, str]:
    """Returns the flags of `run` that DeepSpeed's stand for one to one."""
    names = ("module", "no_python", "master_addr", "master_port", "ssh_port")
    flags = {name: str(value) for name in names if (value := getattr(options, name))}
    if options.node_rank >= 0:
        flags["node_rank"] = str(options.node_rank)
    if options.enable_each_rank_log != "None":
        flags |= {"log_dir": options.enable_each_rank_log, "redirects": "3"}
    return flags
