"""The files and folders that the preloaded imports depended on, and whether one has changed since."""

import os
import re
import sys
import time
from collections.abc import Iterator

from reconvene import log
from reconvene.forkserver import modules
from reconvene.forkserver.patches import Patches
from reconvene.forkserver.shared_state import namespace_of

# What is read here is about the process or the machine, and its times say nothing.
_NOT_FILES = ("/proc/", "/sys/", "/dev/")
_METADATA = (".dist-info", ".egg-info", ".egg-link", ".egg", ".pth")
_MAPPED_LIBRARY = re.compile(rb" r-xp \S+ \S+ \d+ +(/.*?)(?: \(deleted\))?$", re.MULTILINE)


class ImportInputs:
    """Collects what imports look at while they run. `seal` then notes the state of each."""

    def __init__(self) -> None:
        self._began = time.time_ns()
        self._loaded_before = set(sys.modules)
        self._opened: set[str] = set()
        self._looked_for: set[str] = set()
        self._top_level_names: set[str] = set()
        self._versions: dict[str, tuple[int, ...]] = {}
        self._existed: dict[str, bool] = {}
        self._listings: dict[str, set[str]] = {}
        self._written_meanwhile = ""
        self.users_module = ""
        """The file of one of the user's own modules that the imports have loaded, if any."""

    def watch(self, patches: Patches) -> None:
        """Notes the paths that imports ask about or make, as a library does with its settings and caches."""
        for name in ("stat", "mkdir"):
            patches.observe(os, name, before=self._on_lookup)

    def on_read(self, path: str) -> None:
        """Notes a file that an import opens to read, whether or not it exists."""
        self._opened.add(os.path.abspath(path))

    def on_search(self, name: str) -> None:
        """Notes a top-level module that an import looks for, whether or not it is found."""
        self._top_level_names.add(name)

    def seal(self, first_on_path: str) -> None:
        """Notes the state of all inputs, once the imports are over."""
        files = dict(_module_files())
        code = {*files.values(), *_mapped_libraries(), *_start_up_files()}
        read = {path for path in self._opened if not path.startswith(_NOT_FILES) and not os.path.isdir(path)}
        self._versions = {path: modules.version_of(path) for path in (*sorted(code), *sorted(read))}
        others = self._looked_for - self._versions.keys()
        self._existed = {path: _exists(path) for path in others if not path.startswith(_NOT_FILES)}
        self._top_level_names |= {name.partition(".")[0] for name in sys.modules}
        folders = {os.path.abspath(each) for each in (first_on_path, *sys.path) if isinstance(each, str)}
        self._listings = {folder: self._listing(folder) for folder in sorted(folders)}
        meanwhile = range(self._began, time.time_ns())
        late = (path for path in code if self._versions[path] and self._versions[path][0] in meanwhile)
        self._written_meanwhile = next(late, "")
        own = (file for name, file in files.items() if name not in self._loaded_before and _is_users(file))
        self.users_module = next(own, "")

    def first_change(self) -> str:
        """Returns what is no longer as the imports found it, or "" if all is."""
        return next(self._changes(), "")

    def _changes(self) -> Iterator[str]:
        if self._written_meanwhile:
            yield f"{self._written_meanwhile} was written during the imports"
        for folder, then in self._listings.items():
            now = self._listing(folder)
            for name in sorted(now ^ then):
                yield f"{os.path.join(folder, name)} is {'new' if name in now else 'gone'}"
        for path, version in self._versions.items():
            if modules.version_of(path) != version:
                yield f"{path} has changed"
        for path, existed in self._existed.items():
            if _exists(path) != existed:
                yield f"{path} is {'gone' if existed else 'new'}"

    def _listing(self, folder: str) -> set[str]:
        """Returns the entries of a folder on `sys.path` that matter. Scripts write to theirs all the time."""
        with log.suppress(OSError):
            return {
                name
                for name in os.listdir(folder)
                if name.partition(".")[0] in self._top_level_names or name.endswith(_METADATA)
                if "." not in name or name.endswith((".py", ".pyc", ".so", *_METADATA))
            }
        return set()

    def _on_lookup(self, path: object = None, *_: object, dir_fd: int | None = None, **__: object) -> None:
        if isinstance(path, str | bytes | os.PathLike) and dir_fd is None:
            self._looked_for.add(os.path.abspath(os.fsdecode(path)))


def _exists(path: str) -> bool:
    return "\0" not in path and os.access(path, os.F_OK)


def _is_users(file: str) -> bool:
    return not modules.is_installed(file) and not modules.is_ours(file) and os.path.isfile(file)


def _module_files() -> Iterator[tuple[str, str]]:
    """Yields each loaded module's name and file, which for one in a zip file is that."""
    for name, module in list(sys.modules.items()):
        namespace = namespace_of(module)
        file = getattr(namespace.get("__loader__"), "archive", None) or namespace.get("__file__")
        if name != "__main__" and isinstance(file, str) and os.path.isabs(file):
            yield name, file


def _mapped_libraries() -> set[str]:
    """Returns the interpreter and the shared libraries that it has loaded."""
    with open("/proc/self/maps", "rb") as maps:
        found = set(map(os.fsdecode, _MAPPED_LIBRARY.findall(maps.read())))
    return {path for path in found if not path.startswith(_NOT_FILES)}


def _start_up_files() -> Iterator[str]:
    """Yields the files from which Python has made `sys.path`."""
    yield os.path.join(sys.prefix, "pyvenv.cfg")
    for folder in sys.path:
        if isinstance(folder, str) and modules.is_installed(folder) and os.path.isdir(folder):
            yield from (os.path.join(folder, name) for name in os.listdir(folder) if name.endswith(".pth"))
