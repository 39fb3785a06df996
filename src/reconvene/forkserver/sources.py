"""Notices when an import takes what differs between cold workers: entropy, a pid, the clock or the rank."""

import datetime
import dis
import functools
import inspect
import itertools
import os
import posix
import random
import re
import socket
import sys
import threading
import time
from collections.abc import Callable, Collection, Set
from typing import Any

from reconvene import log
from reconvene._compat import cpython, import_values, lightning
from reconvene.forkserver import harmless
from reconvene.forkserver.after_import import after_import
from reconvene.forkserver.getenv import GetenvWatcher
from reconvene.forkserver.harmless import Varying
from reconvene.forkserver.patches import Patches
from reconvene.forkserver.randomness import RandomGenerators
from reconvene.ipc.commands import LOCAL_RANK_MACRO

_FUNCTIONS = (
    (Varying.ENTROPY, os, ("urandom", "getrandom")),
    (Varying.PID, os, ("getpid", "getppid", "getpgid", "getpgrp", "getsid")),
    (Varying.ENTROPY, posix, ("urandom", "getrandom")),
    (Varying.PID, posix, ("getpid", "getppid")),
    (Varying.PID, threading, ("get_native_id",)),
    (Varying.CLOCK, time, ("time", "monotonic", "perf_counter", "process_time", "clock_gettime")),
    (Varying.CLOCK, time, ("thread_time", "thread_time_ns")),
    (Varying.CLOCK, os, ("times",)),
    (
        Varying.CLOCK,
        time,
        ("time_ns", "monotonic_ns", "perf_counter_ns", "process_time_ns", "clock_gettime_ns"),
    ),
)
_ARGUMENTS = ("argv", "orig_argv")
_OWN_FILE = re.compile(r"/proc/(?:self|thread-self)/(environ|cmdline)")
_FILES = (
    (Varying.ENTROPY, re.compile(r"/dev/u?random|/proc/sys/kernel/random/uuid")),
    (Varying.PID, re.compile(r"/proc/(self|thread-self)(/stat|/status)?")),
)
_NUMPYS_ENTROPY = 16  # In bytes.


class SourceWatcher:
    """Reports each such taking that is not harmless, and that no fork can put right."""

    def __init__(
        self, per_worker: Collection[str], generators: RandomGenerators, report: Callable[[str], None]
    ) -> None:
        self.variables_read: set[str] = set()
        """The variables that were asked for by name, and not in a scan of all."""
        self.variables_set: set[str] = set()
        self.has_read_arguments = False
        self.modules_with_rank: set[str] = set()
        """The modules that have read a per-worker variable, and that a fork can put right."""
        self.modules_with_time: dict[str, bool] = {}
        """The modules during whose import the clock was read, each with whether it is still under way."""
        self._per_worker = per_worker
        self._generators = generators
        self._report = report
        self._excused: set[str] = set()
        self._clock_readers: set[str] = set()
        self._rest_of_scan: list[str] = []
        self._iterate = type(os.environ).__iter__  # Before it is watched.
        self._has_rank_in_arguments = any(LOCAL_RANK_MACRO in each for each in sys.argv)
        self._getenv = GetenvWatcher(per_worker)

    def watch(self, patches: Patches, *, arguments_too: bool) -> None:
        """Observes the functions that give such values, for as long as the patches last."""
        patches.callback(self._getenv.close)
        for source, module, names in _FUNCTIONS:
            for name in filter(functools.partial(hasattr, module), names):
                patches.observe(module, name, before=functools.partial(self._on_taking, source))
        patches.observe(random, cpython.URANDOM_IN_RANDOM, before=self._on_system_random)
        for name in vars(datetime.datetime).keys() & {"now", "utcnow"}:
            patches.observe_lookups(datetime.datetime, name, lambda _: self._on_taking(Varying.CLOCK))
        patches.callback(after_import("uuid", functools.partial(self._watch_uuid, patches)))
        patches.callback(after_import("ssl", functools.partial(self._watch_ssl, patches)))
        patches.callback(after_import("subprocess", functools.partial(self._watch_subprocess, patches)))
        patches.observe(os, "system", before=self._on_command)
        patches.observe(os, "readlink", before=lambda path="", **_: self.on_open(os.fsdecode(path)))
        patches.observe_lookups(socket.SocketType, "getsockname", self._on_own_address)
        patches.observe(type(os.environ), "__getitem__", before=self._on_read)
        patches.observe(type(os.environ), "__iter__", before=self._on_scan)
        patches.observe(type(os.environ), "__setitem__", before=self._on_write)
        if arguments_too or self._has_rank_in_arguments:
            self._watch_arguments(patches)
        self._generators.watch(patches, self._report)

    def on_open(self, path: str) -> None:
        """Reports a file in which this process reads entropy, or its own id, variables or arguments."""
        for source, pattern in _FILES:
            if pattern.fullmatch(path):
                self._on_taking(source)
        if found := _OWN_FILE.fullmatch(path):
            self.has_read_arguments = True
            if found[1] == "environ" or self._has_rank_in_arguments:
                self._blame(f"reads {path}")

    def check_compiled_code(self) -> None:
        """Reports the per-worker variables that compiled code has read since the last call."""
        for name in self._getenv.take():
            self._report(f"reads {name} (in compiled code)")

    def check(self, under_way: Set[str] = frozenset()) -> None:
        """Reports what shows only afterwards. Raises UnsupportedRelease if a repair would not work."""
        self.check_compiled_code()
        self._generators.check()
        self._check_kept_seeds()
        self._clock_readers &= under_way
        lightning.probe(self.modules_with_rank)
        import_values.probe(self._excused)

    def _check_kept_seeds(self) -> None:
        """Reports a module that has read the clock and holds a seed, which it may use after its import."""
        for module in list(self._clock_readers):
            for name, value in _named_values(module):
                if "seed" in name.lower() and type(value) in (int, float):
                    self._report(f"keeps {name} after reading the clock (in {module})")

    def _blame(self, problem: str) -> None:
        self._report(f"{problem} (in {harmless.culprit(harmless.callers())})")

    def _on_taking(self, source: Varying, *_: object, **__: object) -> None:
        callers = harmless.callers()
        if harmless.is_harmless(source, callers):
            self._excused.update(callers[-1:])
        elif source is Varying.CLOCK:
            self._generators.clock_reader = harmless.culprit(callers)
            self._clock_readers.update(callers)
            self.modules_with_time |= dict.fromkeys(callers[-1:], True)
        else:
            self._blame(source.value)

    def _on_system_random(self, size: int) -> None:
        if size != _NUMPYS_ENTROPY or not self._generators.takes_for_numpy():
            self._on_taking(Varying.ENTROPY)

    def _watch_uuid(self, patches: Patches, uuid: Any) -> None:
        patches.observe(uuid, "uuid1", before=functools.partial(self._on_taking, Varying.ENTROPY))

    def _on_own_address(self, asking_socket: object) -> None:
        # The only other thread that a fork server may have is ours, which looks up the store's address.
        if asking_socket is not None and threading.current_thread() is threading.main_thread():
            self._blame("chooses a free port")

    def _watch_ssl(self, patches: Patches, ssl: Any) -> None:
        patches.observe(ssl, "RAND_bytes", before=functools.partial(self._on_taking, Varying.ENTROPY))

    def _watch_subprocess(self, patches: Patches, subprocess: Any) -> None:
        patches.observe(subprocess.Popen, "__init__", before=self._on_command)

    def _on_command(self, *arguments: object, args: object = "", **_: object) -> None:
        command = [each for each in (*arguments, args) if isinstance(each, str | bytes | list | tuple)]
        for name in set(re.findall(r"\w+", str(command))).intersection(self._per_worker):
            self._blame(f"runs a program that reads {name}")

    def _on_scan(self, environ: Any) -> None:
        self._rest_of_scan = [os.fsdecode(each) for each in self._iterate(environ)][::-1]
        self._on_taking(Varying.VARIABLES)

    def _on_read(self, _environ: object, key: object) -> None:
        if not isinstance(key, str | bytes):
            return
        name = os.fsdecode(key)
        if self._rest_of_scan[-1:] == [name]:
            self._rest_of_scan.pop()
        else:
            self.variables_read.add(name)
        if name in self._per_worker:
            if (reader := harmless.culprit(harmless.callers())) in lightning.MODULES_WITH_RANK:
                self.modules_with_rank.add(reader)
            else:
                self._blame(f"reads {name}")

    def _on_write(self, _environ: object, key: object, _value: object) -> None:
        if isinstance(key, str | bytes):
            self.variables_set.add(name := os.fsdecode(key))
            if name in self._per_worker:
                self._blame(f"sets {name}")

    def _watch_arguments(self, patches: Patches) -> None:
        """Takes the arguments out of `sys`, so that each lookup comes to its `__getattr__`."""
        namespace = vars(sys)
        hidden = {name: namespace.pop(name) for name in _ARGUMENTS}

        def look_up(name: str) -> list[str]:
            if name not in hidden:
                raise AttributeError(f"module 'sys' has no attribute {name!r}")
            if not _asks_for_first_item():
                self.has_read_arguments = True
                if self._has_rank_in_arguments:
                    self._blame(f"reads {LOCAL_RANK_MACRO} in sys.{name}")
            found: list[str] = hidden[name]
            return found

        namespace["__getattr__"] = look_up
        patches.callback(namespace.pop, "__getattr__")
        for name, value in hidden.items():
            patches.callback(namespace.setdefault, name, value)


def _named_values(module: str) -> list[tuple[str, object]]:
    """Returns a module's variables, and those in its dicts, its own classes and their objects."""
    found: list[tuple[object, object]] = list(getattr(sys.modules.get(module), "__dict__", {}).items())
    for _, value in found[:]:
        kind = value if issubclass(type(value), type) else type(value)
        if type(value) is dict:
            found += value.items()
        elif vars(kind).get("__module__") == module:
            with log.suppress(TypeError):  # It may have only slots.
                found += vars(value).items()
    return [(name, value) for name, value in found if type(name) is str]


def _asks_for_first_item() -> bool:
    """Tells whether our caller's caller goes on with `[0]`, which is only the script's name."""
    frame = inspect.currentframe()
    if not (frame and frame.f_back and (asker := frame.f_back.f_back)):
        return False
    rest = (each for each in dis.get_instructions(asker.f_code) if each.offset > asker.f_lasti)
    index, *operation = itertools.islice((each for each in rest if each.opname != "EXTENDED_ARG"), 2)
    is_item = any(each.opname == "BINARY_SUBSCR" or each.argrepr == "[]" for each in operation)
    return is_item and index.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and index.argval == 0
