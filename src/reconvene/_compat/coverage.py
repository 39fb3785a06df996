"""The private names of coverage.py with which the lines that ranks have run are added to their caller's."""

from typing import Any

from reconvene._compat import available


def can_merge(running: Any) -> bool:
    """Tells whether the functions below work for this `Coverage`. If not, it says so."""
    import coverage.files

    loss = "the lines that only ranks run are not counted"
    has_folder = available(coverage, "files.relative_directory", otherwise=loss)
    return has_folder and available(running, "_data", otherwise=loss)


def relative_folder() -> str:
    """Returns the folder that the paths in coverage.py's settings are relative to."""
    from coverage import files

    return files.relative_directory()


def data_so_far(running: Any) -> Any:
    """Returns the data of a running `Coverage`. `get_data` would warn of all that is not measured yet."""
    return running._data
