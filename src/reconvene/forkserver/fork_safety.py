"""Notices when an import has done something that forked workers must not share."""

import contextlib
import ctypes
import gc
import os
import pkgutil
import stat
import sys
import tempfile
import threading
from collections.abc import Collection, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import FrameType
from typing import Any

from reconvene import log
from reconvene.forkserver import after_fork, modules
from reconvene.forkserver.patches import observe

HARMLESS_THREADS = frozenset({"jemalloc_bg_thd"})
CUDA_ERROR_NOT_INITIALIZED = 3
_PF_EXITING = 0x4


class Hazard(BaseException):
    """The text completes a sentence about the import. Not an Exception, which libraries catch."""


class Watch:
    """While entered, it sees what imports do. `check` raises for the first hazard."""

    def __init__(self, per_worker: Collection[str]) -> None:
        self.variables_read: set[str] = set()
        """By name, and not in a scan of all."""
        self._scan: list[str] = []
        self.cached_rank: list[str] = []
        """Modules that read a per-worker variable, and that we can repair."""
        self.allowed_users_module = ""
        self._per_worker = per_worker
        self._found: list[str] = []
        self._temporary_folders: list[str] = []
        self._first_on_path = sys.path[0]
        self._descriptors = _open_files()
        self._patches = contextlib.ExitStack()

    def __enter__(self) -> "Watch":
        # Per-worker variables are absent here, so a scan of the whole environment never asks for one.
        self._patches.enter_context(observe(type(os.environ), "__getitem__", before=self._read))
        self._patches.enter_context(observe(type(os.environ), "__iter__", before=self._begin_scan))
        self._patches.enter_context(observe(type(os.environ), "__setitem__", before=self._write))
        self._patches.enter_context(observe(tempfile, "mkdtemp", after=self._temporary_folders.append))
        sys.meta_path.insert(0, self)
        self._patches.callback(sys.meta_path.remove, self)
        return self

    def __exit__(self, *_: object) -> None:
        self._patches.close()

    def check(self) -> None:
        for hazard in (*self._found, *self._leftovers()):
            raise Hazard(hazard)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: Any = None
    ) -> ModuleSpec | None:
        """As an import hook: stops a library before it runs one of the user's modules."""
        if path is None and name not in sys.builtin_module_names and not self.allowed_users_module:
            spec = PathFinder.find_spec(name, sys.path[:1])
            if spec and spec.has_location and not modules.is_library(spec):
                self._found.append(f"imports {spec.origin}, which is part of the script")
                raise Hazard(self._found[-1])
        return None

    def _begin_scan(self, environ: Any) -> None:
        self._scan = [environ.decodekey(key) for key in reversed(environ._data)]

    def _read(self, _environ: object, name: str) -> None:
        if self._scan[-1:] == [name]:
            self._scan.pop()
        elif isinstance(name, str):
            self.variables_read.add(name)
        if name in self._per_worker:
            reader = _caller()
            if reader in after_fork.REPAIRS:
                self.cached_rank.append(reader)
            else:
                self._found.append(f"reads {name} (in {reader})")

    def _write(self, _environ: object, name: str, _value: str) -> None:
        if name in self._per_worker:
            self._found.append(f"sets {name} (in {_caller()})")

    def _leftovers(self) -> Iterator[str]:
        if _cuda_is_initialised():
            yield "initialises CUDA"
        for name in _threads_that_outlast_a_fork():
            yield f"starts a thread ({name})"
        if _has_children():
            yield "starts a process"
        if _open_files().keys() - self._descriptors.keys():
            gc.collect()
            yield from (f"keeps {f} open" for fd, f in _open_files().items() if fd not in self._descriptors)
        if self._first_on_path in sys.path:
            for folder in sys.path[: sys.path.index(self._first_on_path)]:
                # Python will put the script's folder before it again.
                if both := _module_names(folder) & _module_names(self._first_on_path):
                    yield f"puts {folder} first on sys.path, to hide the script's {min(both)}"
        if _shares_memory():
            yield "makes a lock or memory that processes share"
        for folder in filter(os.path.exists, self._temporary_folders):
            yield f"makes the temporary folder {folder}"


def _caller() -> str:
    frame: FrameType | None = sys._getframe()
    while frame:
        name = str(frame.f_globals.get("__name__"))
        if name not in ("os", "collections.abc", "_collections_abc") and not name.startswith(
            str(__package__)
        ):
            return name
        frame = frame.f_back
    return "compiled code"


def _cuda_is_initialised() -> bool:
    if (cuda := sys.modules.get("torch.cuda")) and cuda.is_initialized():
        return True
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD | os.RTLD_LAZY)
    except OSError as error:
        log.swallowed(error)
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != CUDA_ERROR_NOT_INITIALIZED)


def _other_threads() -> Iterator[str]:
    python_names = {thread.native_id: thread.name for thread in threading.enumerate()}
    for task in map(int, os.listdir("/proc/self/task")):
        with log.suppress(OSError), open(f"/proc/self/task/{task}/stat") as file:
            name, _, fields = file.read().partition("(")[2].rpartition(")")
            exiting = int(fields.split()[6]) & _PF_EXITING
            if task != os.getpid() and name not in HARMLESS_THREADS and not exiting:
                yield python_names.get(task, "a native one, such as OpenMP's")


def _threads_that_outlast_a_fork() -> list[str]:
    """OpenBLAS's threads have no name to know them by, but they stand down for a fork."""
    if threading.active_count() == 1 and any(_other_threads()):
        if (probe := os.fork()) == 0:
            os._exit(0)
        os.waitpid(probe, 0)
    return list(_other_threads())


def _has_children() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError as error:
        log.swallowed(error)
        return False
    return True


def _module_names(folder: str) -> set[str]:
    return {module.name for module in pkgutil.iter_modules([folder])}


def _shares_memory() -> bool:
    with open("/proc/self/maps", "rb") as maps:
        return any(b" rw-s " in line and (b"/dev/shm/sem." in line or b"/dev/zero" in line) for line in maps)


def _open_files() -> dict[int, str]:
    """Forks would share each one's position, or its connection. Devices have neither."""
    found = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with log.suppress(OSError):
            if not stat.S_ISCHR(os.fstat(descriptor).st_mode):
                found[descriptor] = os.readlink(f"/proc/self/fd/{descriptor}")
    return found
