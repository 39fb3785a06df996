"""The files and folders that the preloaded imports depended on, and whether one has changed since."""

import os
import re
import stat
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
        self._opened: dict[str, tuple[int, ...]] = {}
        self._looked_for: dict[str, object] = {}
        self._written: set[str] = set()
        self._top_level_names: set[str] = set()
        self._versions: dict[str, tuple[int, ...]] = {}
        self._listings: dict[str, set[str]] = {}
        self._written_meanwhile = ""
        self.users_module = ""
        """The file of one of the user's own modules that the imports have loaded, if any."""

    def watch(self, patches: Patches) -> None:
        """Notes the paths that imports ask about or make, as a library does with its settings and caches."""
        for name in ("stat", "lstat", "access", "readlink"):
            patches.observe(os, name, before=self._on_lookup)
        patches.observe(os, "mkdir", before=self._on_mkdir)

    def on_read(self, path: str) -> None:
        """Notes a file that an import opens to read, as it is now, whether or not it exists."""
        if (path := os.path.abspath(path)) not in self._opened and not path.startswith(_NOT_FILES):
            self._opened[path] = modules.version_of(path)

    def on_write(self, path: str) -> None:
        """Notes a file that an import writes. A new fork server would write it again."""
        if not (path := os.path.abspath(path)).startswith(_NOT_FILES):
            self._written.add(path)

    def on_search(self, name: str) -> None:
        """Notes a top-level module that an import looks for, whether or not it is found."""
        self._top_level_names.add(name)

    def seal(self, first_on_path: str) -> None:
        """Notes the state of all inputs, once the imports are over."""
        files = dict(_module_files())
        code = {*files.values(), *_mapped_libraries(), *_start_up_files()}
        read = {path: version for path, version in self._opened.items() if not os.path.isdir(path)}
        self._versions = {path: modules.version_of(path) for path in sorted(code)} | read
        self._looked_for |= {path: _state_of(path) for path in sorted(self._written)}
        for path in self._written:
            self._versions.pop(path, None)
        self._top_level_names |= {name.partition(".")[0] for name in sys.modules}
        folders = {os.path.abspath(each) for each in (first_on_path, *sys.path) if isinstance(each, str)}
        self._listings = {folder: self._listing(folder) for folder in sorted(folders)}
        meanwhile = range(self._began, time.time_ns())
        late = (path for path in code if self._versions.get(path) and self._versions[path][0] in meanwhile)
        self._written_meanwhile = next(late, "")
        own = (file for name, file in files.items() if name not in self._loaded_before and _is_users(file))
        self.users_module = next(own, "") or _customization()  # That has run before anything was watched.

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
        for path, before in self._looked_for.items():
            if (after := _state_of(path)) != before:
                how = "is new" if before is None else "is gone" if after is None else "has changed"
                yield f"{path} {how}"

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
            name = os.path.abspath(os.fsdecode(path))
            if name not in self._looked_for and not name.startswith(_NOT_FILES):
                self._looked_for[name] = None  # Looking at it comes back here.
                self._looked_for[name] = _state_of(name)

    def _on_mkdir(self, path: object = None, *_: object, dir_fd: int | None = None, **__: object) -> None:
        if isinstance(path, str | bytes | os.PathLike) and dir_fd is None:
            self.on_write(os.fsdecode(path))


def _state_of(path: str) -> object:
    """Returns what a question about a path could show, or None if nothing is there.

    Only the existence of folders and of source files counts. Scripts write to the former all the time, and a
    warning looks the latter up.
    """
    with log.suppress(OSError, ValueError):
        mode = os.lstat(path).st_mode
        target = os.readlink(path) if stat.S_ISLNK(mode) else ""
        is_data = os.path.isfile(path) and not path.endswith(".py")
        return target, modules.version_of(path) if is_data else os.path.exists(path)
    return None


def _customization() -> str:
    """Returns the file of a `sitecustomize` or `usercustomize` that is not Python's own, or ""."""
    loaded = (sys.modules.get(name) for name in ("sitecustomize", "usercustomize"))
    files = (getattr(module, "__file__", None) or "" for module in loaded)
    return next(
        (file for file in files if file and os.path.dirname(file) != os.path.dirname(os.__file__)), ""
    )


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
