"""What `accelerate launch` would start."""

import argparse
import contextlib
import copy
import dataclasses
import importlib
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, NoReturn
from unittest import mock

import accelerate.utils.launch as preparation
import torch
from accelerate.commands import launch
from accelerate.commands.config import config_args

from reconvene import log
from reconvene._compat import require
from reconvene.errors import UsageError
from reconvene.translation import accelerate_file, settings
from reconvene.translation.interception import Intercepted, changes, intercepted, refusing
from reconvene.translation.protocol import Translate, Translation
from reconvene.translation.words import CommandLine

# The functions between which `launch_command` chooses. Any other of theirs starts the job somewhere else.
_FOLLOWED = ("simple_launcher", "multi_gpu_launcher", "deepspeed_launcher")
USE_CPU = "ACCELERATE_USE_CPU"


class _Setting(NamedTuple):
    """A setting that the user has changed: where it stands, and what it would be without that."""

    source: str
    default: object


def translate(request: Translate, inherited: Mapping[str, str]) -> Translation:
    """Returns what accelerate would start. Raises UsageError for a setting that we cannot honour."""
    require(launch, *_FOLLOWED, "load_config_from_file", feature="`reconvene accelerate`")
    sys.argv = ["accelerate", "launch"]  # Its help goes by this.
    line = CommandLine(request, launch.launch_command_parser(), ours_first=settings.TORCHRUNS)
    if "--nproc-per-node" in line.our_names:
        raise UsageError("--nproc-per-node follows from accelerate's settings; give --num_processes instead")
    for name in ("num_processes", "num_machines"):
        if name in line.typed and getattr(line.options, name) < 1:
            raise UsageError(f"{line.typed[name]} must be at least 1")
    launcher = _Launcher(line)
    start, options = launcher.run()
    words = [options.training_script, *options.training_script_args]
    if start.torchrun_flags is not None:
        flags = _placed(dict(start.torchrun_flags), options, line)
        result = Translation(words, flags, changes(inherited, start.variables))
    elif options.use_deepspeed and not options.cpu:
        result = _through_deepspeed(start, options, line, inherited)
    else:
        result = _without_torchrun(Translation(words, {}, changes(inherited, start.variables)), launcher)
    result.warnings += [*launcher.check_unknown_settings(start), *launcher.keys_passed_over()]
    if result.is_distributed and options.num_processes % options.num_machines:
        result.warnings.append(
            f"num_processes={options.num_processes} is no multiple of num_machines={options.num_machines}, "
            "so accelerate rounds it down"
        )
    if options.multi_gpu and not (settings.OUR_LISTS & line.our_names or torch.accelerator.is_available()):
        result.warnings.append(
            "this machine has no GPU, so under --multi_gpu each worker trains alone unless the script says "
            "cpu=True; pass --cpu instead"
        )
    result.our_words = line.our_words
    return result


class _Launcher:
    """accelerate's launcher with one command line, which can be run with and without a setting."""

    def __init__(self, line: CommandLine) -> None:
        self.line = line
        self.config: Any = None
        """The configuration file's contents, if one is used."""
        self.options = line.options
        """The options, which after `run` include the file's."""
        self._defaults = vars(launch.launch_command_parser().parse_args(["script"]))
        self._settings = {
            name: _Setting(flag, self._defaults.get(name))
            for name, flag in line.typed.items()
            if getattr(line.options, name) != self._defaults.get(name)
        }

    def run(self) -> tuple[Intercepted, argparse.Namespace]:
        """Returns what it would start, and the options that it has come to."""
        self._refuse_settings()
        self.options = copy.deepcopy(self.line.options)
        return self._start(self.options), self.options

    def check_unknown_settings(self, start: Intercepted) -> list[str]:
        """Refuses settings that we do not know and that change nothing for workers. Returns warnings."""
        warnings = []
        for name, setting in list(self._settings.items()):
            is_known = name in settings.ACCELERATE or name.startswith(settings.FP8)
            if is_known or self._has_effect(name, setting.default, start):
                continue
            # A section of the file takes any key, and well-known files have some that accelerate never had.
            is_an_option = name in self._defaults or hasattr(self.config, name)
            if is_an_option and name not in settings.ACCELERATE_IGNORES:
                raise UsageError(
                    f"cannot honour {setting.source}: accelerate passes nothing of it on to the workers; "
                    "leave it out, or upgrade reconvene"
                )
            warnings.append(f"{setting.source} has no effect, as under accelerate's own launcher")
        return warnings

    def keys_passed_over(self) -> Iterator[str]:
        """Yields a warning for each key of the file over which accelerate has taken its flag's default."""
        for name in settings.ACCELERATE_FLAGS_ONLY:
            setting, is_ours = self._settings.get(name), f"--{name.replace('_', '-')}" in self.line.our_names
            if setting and not is_ours and getattr(self.options, name) == setting.default:
                yield f"{setting.source} has no effect, as under accelerate's own launcher; pass --{name}"

    def _has_effect(self, name: str, default: object, start: Intercepted) -> bool:
        class Pinned(argparse.Namespace):
            """Options among which one keeps its default."""

            def __setattr__(self, key: str, value: object) -> None:
                super().__setattr__(key, default if key == name else value)

        options = Pinned(**{**copy.deepcopy(vars(self.line.options)), name: default})
        options.main_process_port = self.options.main_process_port  # It may have chosen a free one.
        with log.suppress(Exception), mock.patch.object(launch.logger, "disabled", True):
            other = self._start(options)
            return vars(other) != vars(start)
        return False

    def _start(self, options: argparse.Namespace) -> Intercepted:
        replacements: dict[str, Any] = {
            name: refusing(f"cannot honour these settings: accelerate starts the job with its {name}")
            for name in dir(launch)
            if name.endswith("_launcher") and name not in _FOLLOWED
        }
        replacements["multi_gpu_launcher"] = _up_to_torchrun(options)(launch.multi_gpu_launcher)
        replacements["deepspeed_launcher"] = _up_to_deepspeed(options)(launch.deepspeed_launcher)
        with (
            mock.patch.multiple(launch, load_config_from_file=self._load, **replacements),
            # The agent sees to ports, and in an elastic job another agent may rightly hold this one.
            mock.patch.object(preparation, "is_port_in_use", lambda _: False, create=True),
        ):
            return intercepted(lambda: launch.launch_command(options), options.training_script)

    def _load(self, given: str | None) -> Any:
        """Reads the configuration file with accelerate's code, and notes the settings in it."""
        path = given or config_args.default_config_file
        self.config = config = accelerate_file.load(given, path, self.line.typed)
        for name, key, value, default in self._entries(config):
            if value not in (default, None, []):
                self._settings.setdefault(name, _Setting(f"{key} in {path}", default))
        self._refuse_settings()
        return config

    def _entries(self, config: Any) -> Iterator[tuple[str, str, object, object]]:
        """Yields the option's name, the key, the value and the default of each entry of the file."""
        for field in dataclasses.fields(config):
            value = getattr(config, field.name)
            if not isinstance(value, dict):
                yield field.name, field.name, value, self._defaults.get(field.name, field.default)
                continue
            prefix = field.name.removesuffix("config")
            for key, item in value.items():
                # In these sections accelerate adds the prefix where it is left out.
                is_short = prefix in ("fsdp_", "fp8_", "dynamo_") and not key.startswith(prefix)
                name = prefix + key if is_short else key
                yield name, key, item, self._defaults.get(name)

    def _refuse_settings(self) -> None:
        for name, setting in self._settings.items():
            if why := settings.ACCELERATE_REFUSED.get(name):
                raise UsageError(f"cannot honour {setting.source}: {why}")


@contextlib.contextmanager
def _up_to_torchrun(options: argparse.Namespace) -> Iterator[None]:
    """Stops accelerate where it calls torchrun, with the options that are not at their defaults."""
    torchrun = importlib.import_module("torch.distributed.run")  # A job of one process does without.
    defaults = vars(torchrun.get_args_parser().parse_args(["script"]))

    def stop(for_torchrun: argparse.Namespace) -> NoReturn:
        flags = {
            name: str(value)
            for name, value in vars(for_torchrun).items()
            if value not in (None, defaults[name]) and not name.startswith("training_script")
        }
        raise Intercepted([], os.environ, flags)

    options.machine_rank = options.machine_rank or 0  # A scheduler or an elastic job needs none.
    with mock.patch.object(torchrun, "run", stop):
        yield


@contextlib.contextmanager
def _up_to_deepspeed(options: argparse.Namespace) -> Iterator[None]:
    """Also keeps accelerate from appending all of the user's variables to `.deepspeed_env`."""
    runner = importlib.import_module("deepspeed.launcher.runner")
    with (
        _up_to_torchrun(options),
        mock.patch.object(runner, "DEEPSPEED_ENVIRONMENT_NAME", os.devnull),
        mock.patch.object(launch, "convert_dict_to_env_variables", lambda _: [], create=True),
    ):
        yield


def _placed(flags: dict[str, str], options: argparse.Namespace, line: CommandLine) -> dict[str, str]:
    """Adds the size of this node, and leaves open what the user has not said about its place."""
    if not (workers := options.num_processes // options.num_machines) > 0:
        raise UsageError(
            f"num_processes={options.num_processes} counts all machines' processes, "
            f"so it must be at least num_machines={options.num_machines}"
        )
    flags["nproc_per_node"] = str(workers)
    if options.num_machines > 1 and "machine_rank" in line.typed:
        flags["node_rank"] = str(options.machine_rank)
    # accelerate gives its address in either of these, and as "None" if it has none.
    flags = {name: text for name, text in flags.items() if name not in ("master_addr", "rdzv_endpoint")}
    if options.main_process_ip:
        flags["master_addr"] = options.main_process_ip
    if options.main_process_port:
        flags["master_port"] = str(options.main_process_port)
    return flags


def _through_deepspeed(
    start: Intercepted, options: argparse.Namespace, line: CommandLine, inherited: Mapping[str, str]
) -> Translation:
    """Follows the `deepspeed` command that accelerate runs for several machines."""
    from reconvene.translation import deepspeed  # Only these jobs have that library.

    if (launcher := options.deepspeed_multinode_launcher) not in ("pdsh", "nossh"):
        why = settings.INSTEAD_OF_A_LAUNCHER
        raise UsageError(f"cannot honour deepspeed_multinode_launcher={launcher}: with `standard`, {why}")
    if not os.path.isfile(hostfile := options.deepspeed_hostfile or ""):
        raise UsageError(  # DeepSpeed would train on this machine alone.
            f"num_machines={options.num_machines} with DeepSpeed's launcher {launcher} needs a "
            f"deepspeed_hostfile{f', and {hostfile} is no file' if hostfile else ''}; to run this command on "
            "every machine instead, set deepspeed_multinode_launcher to `standard`"
        )
    with mock.patch.dict(os.environ, start.variables):
        words = start.argv[1:]
        return deepspeed.follow(deepspeed.parse(words), line.our_names, inherited, overriding=start.variables)


def _without_torchrun(result: Translation, launcher: _Launcher) -> Translation:
    """Completes a job for which accelerate starts a single process, and leaves any others to mpirun."""
    options, config, line = launcher.options, launcher.config, launcher.line
    result.flags = {name: "true" for name in ("module", "no_python") if getattr(options, name)}
    is_multi_cpu = config and config.distributed_type == "MULTI_CPU"
    # A file for one GPU may hold any number, which accelerate never looks at.
    is_several = is_multi_cpu or "num_processes" in line.typed
    is_several = is_several and max(options.num_processes, options.num_machines) > 1
    is_on_cpus = is_multi_cpu or options.cpu or options.use_cpu
    if is_several and (is_on_cpus or not torch.accelerator.is_available()):
        if not is_on_cpus and settings.OUR_LISTS & line.our_names:
            raise UsageError("this machine has no GPU, but the hosts may; pass --multi_gpu or --cpu")
        if options.num_machines > 1:
            result.flags["nnodes"] = str(options.num_machines)
            if options.machine_rank:
                result.flags["node_rank"] = str(options.machine_rank)
        result.flags = _placed(result.flags, options, line)
        result.variables[USE_CPU] = "True"  # Without it, each process would train by itself.
        result.variables.pop("KMP_AFFINITY", None)  # It would pin all of them to the same cores.
        return result
    if is_several:
        result.warnings.append(
            "accelerate starts one process with these settings; for more, pass --multi_gpu or --cpu"
        )
    result.flags["nproc_per_node"], result.is_distributed = "1", False
    return result
