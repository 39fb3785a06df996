"""Reads accelerate's configuration file with its own code, and mends what that would trip over later."""

import re
from collections.abc import Collection
from typing import Any

from accelerate.commands.config import config_args

from reconvene.errors import UsageError
from reconvene.translation import settings
from reconvene.translation.interception import reading_as_saved

_COUNTS = ("num_processes", "num_machines", "machine_rank")


def load(given: str | None, path: str, typed: Collection[str]) -> Any:
    """Returns the contents of the given file, or else of the default one. `path` says which that is.

    `typed` names the options that flags have set, for which the file may hold any placeholder.
    """
    try:
        with reading_as_saved(config_args):
            config = config_args.load_config_from_file(given)
    except UsageError:
        raise
    except AttributeError:
        raise UsageError(f"cannot read {path}: expected lines of `key: value`") from None
    except Exception as error:
        raise UsageError(f"cannot read {path}: {' '.join(str(error).split())}") from None
    for key in ("compute_environment", "distributed_type"):
        if getattr(config, key) is None:  # accelerate would pass over the file's other settings.
            raise UsageError(f"{key} in {path} has no value")
        value = getattr(getattr(config, key), "value", "")
        if why := settings.PLATFORMS_REFUSED.get(value):
            raise UsageError(f"cannot honour `{key}: {value}` in {path}: {why}")
    _unquote_numbers(vars(config))
    _unquote_numbers(config.parallelism_config)
    if config.machine_rank is None:
        config.machine_rank = 0
    for key in _COUNTS:
        if key not in typed and not isinstance(getattr(config, key), int):
            raise UsageError(f"{key} in {path} must be a whole number")
    _undo_yaml_types(config)
    return config


def _unquote_numbers(section: dict[str, object]) -> None:
    for key, value in section.items():
        if key.endswith((*_COUNTS, "_port", "_size")) and re.fullmatch(r"[0-9]{1,9}", str(value)):
            section[key] = int(str(value))


def _undo_yaml_types(config: Any) -> None:
    """Gives back the texts that YAML takes for other types without quotes, and that accelerate trips over."""
    if config.mixed_precision is False:
        config.mixed_precision = "no"
    if isinstance(config.gpu_ids, list):
        config.gpu_ids = ",".join(map(str, config.gpu_ids))
    if isinstance(config.gpu_ids, int):
        config.gpu_ids = str(config.gpu_ids)
    if config.dynamo_config.get("dynamo_backend") is False:
        config.dynamo_config["dynamo_backend"] = "no"
    if config.distributed_type is False and config.num_processes == -1:
        config.num_processes = 1
