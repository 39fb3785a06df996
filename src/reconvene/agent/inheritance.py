"""What a launcher's descendants inherit from it, and a kept reaper cannot take on from a later launcher."""

import hashlib
import os
import re
import resource
import signal
import stat
import sys
from collections.abc import Iterator, Mapping

import psutil

import reconvene
from reconvene import log
from reconvene.forkserver.modules import version_of

# What each is called in a message, and its lines in /proc/self/status.
_STATUS = {
    "the umask": "Umask",
    "the user or the groups": "Uid|Gid|Groups",
    "the privileges": r"Cap\w+|NoNewPrivs|Seccomp\w*",
    "the CPU affinity": "Cpus_allowed_list",
    "the memory nodes": "Mems_allowed_list|THP_enabled",
    "the blocked signals": "SigBlk",
}
_FILES = {
    "the control group": "cgroup",
    "the security label": "attr/current",
    "the priority for memory": "oom_score_adj",
    "the personality": "personality",
}
# The reaper gives these their default action in any case.
_RESET = {signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGPIPE, signal.SIGXFSZ}
# The packages whose code a reaper runs. The fork server looks after its own.
_IN_REAPER = ("", "_compat", "forkserver", "ipc")
# All that Python needs in order to start, and to find reconvene's own dependencies.
_FOR_REAPER = re.compile(r"PYTHON|LD_|LC_|(LANG|HOME|PATH)$")


def of_this_process() -> dict[str, str]:
    """Returns each such setting by its name. It must be called before the agent changes its own."""
    status = _read("status")
    found = {
        name: str(re.findall(rf"^(?:{keys}):.*", status, re.MULTILINE)) for name, keys in _STATUS.items()
    }
    found |= {name: _read(file) for name, file in _FILES.items()}
    limits = sorted({value for name, value in vars(resource).items() if name.startswith("RLIMIT_")})
    ignored = [each for each in range(1, signal.NSIG) if signal.getsignal(each) is signal.SIG_IGN]
    root = os.stat("/")
    return {
        "the interpreter": f"{sys.executable} {sys.version} {version_of(sys.executable)}",
        "reconvene": hashlib.sha256(repr(list(_own_files())).encode()).hexdigest(),
        **found,
        "a resource limit": str([resource.getrlimit(each) for each in limits]),
        "the priority": f"{os.getpriority(os.PRIO_PROCESS, 0)} {os.sched_getscheduler(0)} {_io_priority()}",
        "the memory policy": " ".join(_read("numa_maps", 128).split()[1:2]),
        "the ignored signals": str(sorted(set(ignored) - _RESET)),
        "a namespace": str([*_namespaces(), root.st_dev, root.st_ino]),
    }


def reapers_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Returns the few variables of a reaper that may be kept, which has no working folder."""
    chosen = {name: value for name, value in variables.items() if _FOR_REAPER.match(name)}
    if paths := chosen.get("PYTHONPATH"):
        chosen["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
    return chosen


def kind_of_input() -> str:
    """Returns what Python notes of its standard input as it starts: a terminal, a file or a pipe."""
    mode = os.fstat(0).st_mode
    return "terminal" if os.isatty(0) else "pipe" if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) else "file"


def _read(name: str, size: int = 1 << 20) -> str:
    with log.suppress(OSError), open(f"/proc/self/{name}", "rb", buffering=0) as file:
        return os.fsdecode(file.read(size))
    return ""


def _io_priority() -> object:
    with log.suppress(OSError, psutil.Error):
        return tuple(psutil.Process().ionice())
    return None


def _namespaces() -> Iterator[str]:
    with log.suppress(OSError):
        for name in sorted(os.listdir("/proc/self/ns")):
            with log.suppress(OSError):
                yield os.readlink(f"/proc/self/ns/{name}")


def _own_files() -> Iterator[tuple[str, tuple[int, ...]]]:
    for package in _IN_REAPER:
        folder = os.path.join(reconvene.__path__[0], package)
        for name in sorted(os.listdir(folder)):
            if name.endswith(".py"):
                yield folder + name, version_of(os.path.join(folder, name))
