"""Notices when an import has done something that forked workers must not share."""

import builtins
import ctypes
import gc
import io
import os
import pkgutil
import stat
import sys
import tempfile
import threading
import types
from collections.abc import Collection, Iterator, Set
from typing import NoReturn

from reconvene import log
from reconvene._compat import UnsupportedRelease, cpython, import_values, lightning, linux, numpy
from reconvene._compat.torch import releases
from reconvene.forkserver import modules, store
from reconvene.forkserver.after_import import after_import
from reconvene.forkserver.inputs import ImportInputs
from reconvene.forkserver.patches import Patches
from reconvene.forkserver.randomness import RandomGenerators
from reconvene.forkserver.sources import SourceWatcher

HARMLESS_THREADS = frozenset({"jemalloc_bg_thd", store.LOOKUP_THREAD})
CUDA_ERROR_NOT_INITIALIZED = 3
# A fork puts right what these have taken, which it cannot do to half a module.
_REPAIRED_WHEN_WHOLE = frozenset(
    {"torch", "numpy.random", numpy.SEEDING_MODULE, *lightning.MODULES_WITH_RANK, *import_values.REPAIRED}
)
_own_pid = os.getpid  # Before it is watched.


class UnsafeImport(BaseException):
    """What an import does that forks must not share. It is no Exception, since libraries catch those."""


class ImportWatcher:
    """Sees what imports do while it watches, and what they have left behind at each `check`."""

    def __init__(
        self,
        per_worker_variables: Collection[str],
        generators: RandomGenerators,
        inputs: ImportInputs | None = None,
    ) -> None:
        self.allows_users_modules = False
        self._inputs = inputs
        self._problems: list[str] = []
        self.sources = SourceWatcher(per_worker_variables, generators, self._problems.append)
        self._temporary_folders: list[str] = []
        self._temporary_names: list[str] = []
        self._exclusive_files: list[str] = []
        self._first_on_path = sys.path[0]
        self._descriptors = _open_files()
        self._signs: object = None
        self._leftover = ""

    @property
    def problem(self) -> str:
        """The first unsafe thing that an import was seen to do, if any."""
        return self._problems[0] if self._problems else ""

    def watch(self, patches: Patches) -> None:
        """Watches files, the search for modules and what differs between workers, while the patches last."""
        self.sources.watch(patches, arguments_too=self._inputs is not None)
        if self._inputs:
            self._inputs.watch(patches)
        patches.observe(tempfile, "mkdtemp", after=self._on_temporary_folder)
        patches.observe(
            tempfile, "mkstemp", after=lambda made, *_, **__: self._temporary_names.append(made[1])
        )
        patches.observe(
            tempfile,
            "NamedTemporaryFile",
            after=lambda file, *_, **__: self._temporary_names.append(file.name),
        )
        patches.observe(tempfile, "mktemp", after=self._on_temporary_name)
        for module in (builtins, io):
            patches.observe(module, "open", before=self._on_open)
        patches.observe(os, "open", before=self._on_os_open)
        for name in import_values.WITH_FOLDERS:
            patches.callback(after_import(name, import_values.remove_folder))
        patches.callback(after_import(releases.REMOTE_MODULE, lambda _: releases.put_off_template_folder()))
        sys.meta_path.insert(0, self)
        patches.callback(sys.meta_path.remove, self)

    def check(self) -> None:
        """Raises UnsafeImport for the first problem so far, or UnsupportedRelease."""
        linux.reap_children()  # No import is waiting for one that has ended.
        if not self._problems:
            self.sources.check()
        if problem := self.problem or next(self._leftovers(), "") or next(self._kept_names(), ""):
            raise UnsafeImport(problem)
        self._temporary_names.clear()

    def leftover(self) -> str:
        """Returns what an import that is under way holds just now, of the kinds that are quick to notice."""
        folders = sum(map(os.path.exists, self._temporary_folders))
        # CUDA shows too, as it opens its devices.
        signs = (
            linux.thread_count(),
            threading.active_count(),
            os.listdir("/proc/self/fd"),
            linux.has_children(),
            folders,
        )
        if signs != self._signs:
            self._signs, self._leftover = signs, next(self._leftovers(), "")
        return self._leftover

    def hiding(self) -> str:
        """Returns how an import has hidden a module beside the script, which Python will put first again."""
        if self._first_on_path in sys.path:
            for folder in sys.path[: sys.path.index(self._first_on_path)]:
                if both := _module_names(folder) & _module_names(self._first_on_path):
                    return f"puts {folder} first on sys.path, to hide the script's {min(both)}"
        return ""

    def is_safe_midway(self, just_loaded: Set[str]) -> bool:
        """Tells whether to fork in the middle of an import, as these modules end."""
        # This is asked after each of torch's own modules, so it must not go through all that are loaded.
        if any(map(cpython.is_under_way, _REPAIRED_WHEN_WHOLE - just_loaded)):
            return False
        try:
            self.sources.check(cpython.modules_under_way() - just_loaded)
        except UnsupportedRelease as error:
            log.swallowed(error)  # The check at the statement's end finds it again.
            return False
        return not (self.problem or any(self._leftovers()) or any(self._kept_names()))

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """Stops a library before it runs one of the user's modules. Python calls this import hook."""
        self.sources.check_compiled_code()  # Often, since a copy of all variables hides a read of one.
        if path is None and self._inputs:
            self._inputs.on_search(name)
        if path is None and not self.allows_users_modules and (file := modules.beside_script(name)):
            self._refuse(f"imports {file}, which is part of the script")

    def _refuse(self, problem: str) -> NoReturn:
        self._problems.append(problem)
        raise UnsafeImport(problem)

    def _on_temporary_folder(self, path: str, *_: object, **__: object) -> None:
        self._temporary_folders.append(path)
        self._temporary_names.append(path)

    def _on_temporary_name(self, path: str, *_: object, **__: object) -> None:
        self._problems.append(f"chooses the temporary name {path}")

    def _on_open(self, file: object = None, mode: str = "r", *_: object, **__: object) -> None:
        flags = (os.O_APPEND if "a" in mode else 0) | (os.O_EXCL if "x" in mode else 0)
        self._on_os_open(file, flags | (os.O_WRONLY if {"w", "a", "x", "+"} & set(mode) else 0))

    def _on_os_open(self, path: object = None, flags: int = 0, *_: object, **__: object) -> None:
        if not isinstance(path, str | bytes | os.PathLike):
            return
        name = os.fsdecode(path)
        self.sources.on_open(name)
        if self._inputs and not flags & (os.O_WRONLY | os.O_CREAT):
            self._inputs.on_read(name)
        elif self._inputs:
            self._inputs.on_write(name)
        if flags & os.O_EXCL:
            self._exclusive_files.append(os.path.abspath(name))
        # Any other write has the same result once as in each worker. This one is refused before it happens.
        if flags & os.O_APPEND and not name.startswith("/dev/std") and name != os.devnull:
            self._refuse(f"appends to {name}")

    def _leftovers(self) -> Iterator[str]:
        if _has_cuda():
            yield "initialises CUDA"
        for name in _threads_that_outlast_a_fork():
            yield f"starts a thread ({name})"
        if linux.has_children():
            yield "starts a process"
        if _open_files().keys() - self._descriptors.keys():
            gc.unfreeze()
            gc.collect()
            for descriptor, file in _open_files().items():
                if descriptor not in self._descriptors:
                    yield f"keeps {file} open"
        if hiding := self.hiding():
            yield hiding
        if _shares_memory():
            yield "makes a lock or memory that processes share"
        for folder in filter(os.path.exists, self._temporary_folders):
            yield f"makes the temporary directory {folder}"
        for file in filter(os.path.isfile, self._exclusive_files):
            yield f"makes {file} for itself alone"

    def _kept_names(self) -> Iterator[str]:
        for name in filter(_is_in_a_module, self._temporary_names):
            yield f"chooses the temporary name {name}"


def _is_in_a_module(text: str) -> bool:
    """Tells whether a global variable of some module is this very string."""
    namespaces = (vars(each) for each in list(sys.modules.values()) if type(each) is types.ModuleType)
    return any(value is text for namespace in namespaces for value in namespace.values())


def _has_cuda() -> bool:
    if getattr(sys.modules.get("torch.cuda"), "is_initialized", bool)():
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
        if thread.id != _own_pid() and thread.name not in HARMLESS_THREADS and not thread.is_exiting:
            yield python_names.get(thread.id, "a native one, such as OpenMP's")


def _threads_that_outlast_a_fork() -> list[str]:
    """Names the threads that are left after a trial fork. OpenBLAS ends its own before any fork."""
    if threading.active_count() == 1 and any(_other_threads()):
        if (probe := os.fork()) == 0:
            os._exit(0)
        os.waitpid(probe, 0)
    return list(_other_threads())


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
