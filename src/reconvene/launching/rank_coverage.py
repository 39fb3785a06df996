"""If coverage.py measures the caller, it measures the ranks too, and their lines count as the caller's."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from reconvene import log
from reconvene._compat import coverage as internals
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


class CoverageSettings(NamedTuple):
    """What the caller's coverage.py measures."""

    options: dict[str, Any]
    folder: str
    """What the paths in them are relative to."""


def settings() -> CoverageSettings | None:
    """Returns the settings of the coverage.py that measures this process, if one does."""
    if not ((running := _running()) and internals.can_merge(running)):
        return None
    from coverage import CoverageException

    options = {}
    for name in _OPTIONS:
        with log.suppress(CoverageException):  # An older release.
            options[name] = running.get_option(f"run:{name}")
    options["concurrency"] = [each for each in options["concurrency"] if each != "multiprocessing"]
    return CoverageSettings(options, internals.relative_folder())


@contextlib.contextmanager
def measured(settings: CoverageSettings | None, caller: CallerConnection) -> Iterator[None]:
    """Measures the block in a rank, and adds what it ran to the caller's data."""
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
        caller.ask(_merge, {file: found for file in data.measured_files() if (found := read(file))})


def _merge(found: dict[str, list[Any]]) -> None:
    if running := _running():
        data = internals.data_so_far(running)
        if running.get_option("run:branch"):
            data.add_arcs(found)
        else:
            data.add_lines(found)


def _running() -> Any:
    kind = getattr(sys.modules.get("coverage"), "Coverage", None)
    return kind.current() if kind else None
