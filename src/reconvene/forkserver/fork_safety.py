"""Notices when an import has done something that forked workers must not share."""

import contextlib
import ctypes
import gc
import inspect
import os
import pkgutil
import stat
import sys
import tempfile
import threading
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from reconvene import log
from reconvene._compat import lightning, linux
from reconvene.forkserver import modules
from reconvene.forkserver.patches import observe

HARMLESS_THREADS = frozenset({"jemalloc_bg_thd"})
CUDA_ERROR_NOT_INITIALIZED = 3


class UnsafeImport(BaseException):
    """What an import does that forks must not share. It is no Exception, since libraries catch those."""


class ImportWatcher:
    """Sees what imports do while `watching`, and what they have left behind at each `check`."""

    def __init__(self, per_worker_variables: Collection[str]) -> None:
        self.variables_read: set[str] = set()
        """The variables that were asked for by name, and not in a scan of all."""
        self.modules_with_rank: set[str] = set()
        """The modules that have read a per-worker variable, and that a fork can put right."""
        self.allows_users_modules = False
        self._per_worker = per_worker_variables
        self._rest_of_scan: list[str] = []
        self._iterate = type(os.environ).__iter__  # Before it is watched.
        self._problems: list[str] = []
        self._temporary_folders: list[str] = []
        self._first_on_path = sys.path[0]
        self._descriptors = _open_files()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watches variables, temporary folders and the search for modules, until the block ends."""
        # Per-worker variables are absent here, so a scan of the whole environment never asks for one.
        with (
            observe(type(os.environ), "__getitem__", before=self._on_read),
            observe(type(os.environ), "__iter__", before=self._on_scan),
            observe(type(os.environ), "__setitem__", before=self._on_write),
            observe(tempfile, "mkdtemp", after=self._temporary_folders.append),
        ):
            sys.meta_path.insert(0, self)
            try:
                yield
            finally:
                sys.meta_path.remove(self)

    def check(self) -> None:
        """Raises UnsafeImport for the first problem so far."""
        if problems := [*self._problems, *self._leftovers()]:
            raise UnsafeImport(problems[0])

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """Stops a library before it runs one of the user's modules. Python calls this import hook."""
        if path is None and not self.allows_users_modules and (file := modules.beside_script(name)):
            self._problems.append(f"imports {file}, which is part of the script")
            raise UnsafeImport(self._problems[-1])

    def _on_scan(self, environ: Any) -> None:
        self._rest_of_scan = list(self._iterate(environ))[::-1]

    def _on_read(self, _environ: object, name: str) -> None:
        if self._rest_of_scan[-1:] == [name]:
            self._rest_of_scan.pop()
        elif isinstance(name, str):
            self.variables_read.add(name)
        if name in self._per_worker:
            reader = _calling_module()
            if reader in lightning.MODULES_WITH_RANK:
                self.modules_with_rank.add(reader)
            else:
                self._problems.append(f"reads {name} (in {reader})")

    def _on_write(self, _environ: object, name: str, _value: str) -> None:
        if name in self._per_worker:
            self._problems.append(f"sets {name} (in {_calling_module()})")

    def _leftovers(self) -> Iterator[str]:
        if _cuda_is_initialised():
            yield "initialises CUDA"
        for name in _threads_that_outlast_a_fork():
            yield f"starts a thread ({name})"
        if _has_children():
            yield "starts a process"
        if _open_files().keys() - self._descriptors.keys():
            gc.collect()
            for descriptor, file in _open_files().items():
                if descriptor not in self._descriptors:
                    yield f"keeps {file} open"
        if self._first_on_path in sys.path:
            for folder in sys.path[: sys.path.index(self._first_on_path)]:
                # Python will put the script's folder before it again.
                if both := _module_names(folder) & _module_names(self._first_on_path):
                    yield f"puts {folder} first on sys.path, to hide the script's {min(both)}"
        if _shares_memory():
            yield "makes a lock or memory that processes share"
        for folder in filter(os.path.exists, self._temporary_folders):
            yield f"makes the temporary folder {folder}"


def _calling_module() -> str:
    """Returns the name of the module that is using `os.environ`."""
    frame = inspect.currentframe()
    while frame:
        name = str(frame.f_globals.get("__name__"))
        if name not in ("os", Mapping.get.__module__) and not name.startswith(str(__package__)):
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
    for thread in linux.threads():
        if thread.id != os.getpid() and thread.name not in HARMLESS_THREADS and not thread.is_exiting:
            yield python_names.get(thread.id, "a native one, such as OpenMP's")


def _threads_that_outlast_a_fork() -> list[str]:
    """Names the threads that are left after a trial fork. OpenBLAS ends its own before any fork."""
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
    """Returns the descriptors whose position or connection forks would share. Devices have neither."""
    found = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with log.suppress(OSError):
            if not stat.S_ISCHR(os.fstat(descriptor).st_mode):
                found[descriptor] = os.readlink(f"/proc/self/fd/{descriptor}")
    return found
