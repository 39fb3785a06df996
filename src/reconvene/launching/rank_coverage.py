"""If coverage.py measures the caller, it measures the ranks too, and their lines count as the caller's."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from reconvene import log
from reconvene.launching.rank_protocol import CallerConnection

_OPTIONS = (
    "branch",
    "source",
    "source_pkgs",
    "source_dirs",
    "include",
    "omit",
    "relative_files",
    "concurrency",
)


class Settings(NamedTuple):
    options: dict[str, Any]
    folder: str
    """What the paths in them are relative to."""


def settings() -> Settings | None:
    if not (running := _running()):
        return None
    from coverage import CoverageException, files

    options = {}
    for name in _OPTIONS:
        with log.suppress(CoverageException):  # An older release.
            options[name] = running.get_option(f"run:{name}")
    options["concurrency"] = [each for each in options["concurrency"] if each != "multiprocessing"]
    return Settings(options, files.relative_directory())


@contextlib.contextmanager
def measured(settings: Settings | None, line: CallerConnection) -> Iterator[None]:
    if settings is None:
        yield
        return
    import coverage

    with contextlib.chdir(settings.folder):
        measurer = coverage.Coverage(data_file=None, config_file=False)
        for name, value in settings.options.items():
            measurer.set_option(f"run:{name}", value)
        silent = ["no-data-collected", "module-not-imported", "module-not-measured", "already-imported"]
        measurer.set_option("run:disable_warnings", silent)
        measurer.start()
    try:
        yield
    finally:
        measurer.stop()
        data = measurer.get_data()
        read = data.arcs if settings.options["branch"] else data.lines
        line.ask(_merge, {file: found for file in data.measured_files() if (found := read(file))})


def _merge(found: dict[str, list[Any]]) -> None:
    if running := _running():
        data = running._data  # `get_data` would warn of all that is not measured yet.
        (data.add_arcs if running.get_option("run:branch") else data.add_lines)(found)


def _running() -> Any:
    kind = getattr(sys.modules.get("coverage"), "Coverage", None)
    return kind.current() if kind else None
