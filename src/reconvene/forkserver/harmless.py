"""The short list of modules that may take a per-process value as they are imported, each with the reason.

An import that takes one, and is neither listed here nor put right in each fork, stops the preloading.
"""

import enum
import inspect
import sys
from collections.abc import Iterator

from reconvene._compat import import_values


class Varying(enum.Enum):
    """Something that differs between cold workers. The value says what an import does with it."""

    ENTROPY = "takes entropy"
    PID = "asks for a process id"
    VARIABLES = "reads all environment variables, which include the rank"
    CLOCK = "reads the clock"


_KEYS = "the value only keeps a key apart from others in the same process"
_NOTICES_FORKS = "it keeps the pid in order to notice a fork"
_PROBE = "it only tries out what the system can do"
HARMLESS: dict[Varying, dict[str, str]] = {
    Varying.ENTROPY: {
        "opentelemetry.context": _KEYS,
        "rich.style": _KEYS,
        "torch.distributed._composable.contract": _KEYS,
        "scipy.stats._new_distributions": "the samples only go into docstrings",
        "torch._dynamo.trace_rules": "it lists the methods of torch's generator, and calls none",
        "reconvene._compat.torch.checkpoint": _PROBE,
        "tempfile": "a temporary file or folder that stays is seen by itself",
        "joblib._multiprocessing_helpers": _PROBE,
    },
    Varying.PID: {
        "filelock": _NOTICES_FORKS,
        "fsspec.spec": _NOTICES_FORKS,
        "tempfile": _NOTICES_FORKS,
        "logging": "it only goes into a line of the log",
        "threading": "each thread notes its own id, and a fork corrects the main one's",
        "dask.system": _PROBE,
        "wandb.sdk.wandb_settings": "wandb replaces that default with the pid of whoever starts a run",
        "deepspeed.accelerator.cpu_accelerator": "it only notes how much memory the process has",
        "psutil._pslinux": _PROBE,
        "joblib._multiprocessing_helpers": _PROBE,
    },
    Varying.VARIABLES: {
        "dask.config": "it keeps only those that start with DASK_",
        "fsspec.config": "it keeps only those that start with FSSPEC_",
        "networkx.utils.backends": "it keeps only those that start with NETWORKX_",
        "platform": "it only passes them on to the program `file`",
        "tqdm.utils": "it keeps only those that start with TQDM_",
        "urllib.request": "it keeps only those that end in _proxy",
    },
    Varying.CLOCK: {
        "logging": "it is only for the times in the log",
        "wandb.sdk.lib.retry": "it only spaces out the messages about retries",
        "numpy.f2py.rules": "it only dates the code that f2py generates",
    },
}
_REPAIRED = {Varying.ENTROPY: import_values.WITH_ENTROPY, Varying.VARIABLES: import_values.WITH_VARIABLES}


def callers() -> list[str]:
    """Returns the modules of the calls under way, from the innermost to the one that is being imported."""
    return list(_callers())


def is_harmless(source: Varying, modules: list[str]) -> bool:
    """Tells whether these `callers` may take from a source, as one is listed or the last is put right."""
    packages = (name.partition(".")[0] for name in modules)
    is_listed = not HARMLESS[source].keys().isdisjoint([*modules, *packages])
    return is_listed or any(name in _REPAIRED.get(source, ()) for name in modules[-1:])


def culprit(modules: list[str]) -> str:
    """Returns the one of these `callers` to name: the innermost that is not Python's own."""
    foreign = (name for name in modules if name.partition(".")[0] not in sys.stdlib_module_names)
    return next(foreign, modules[-1] if modules else "compiled code")


def _callers() -> Iterator[str]:
    frame = inspect.currentframe()
    while frame:
        name = str(frame.f_globals.get("__name__"))
        if not name.startswith(f"{__package__}."):
            yield name
            if frame.f_code.co_name == "<module>" and "__file__" in frame.f_globals:
                return
        frame = frame.f_back
