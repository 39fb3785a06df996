"""Turns a folder, as people type it, into an absolute path or a URL."""

import os
import re

import fsspec

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)(::|://?)(.*)", re.DOTALL)
_VARIABLE = re.compile(r"\$(\w+|\{\w+\})")
_PASSWORD = re.compile(r"(?<=://)([^/:@]*):[^/@]*@")


def expand(folder: str | os.PathLike[str]) -> str:
    """Strips a folder and expands its variables, as a shell would. Raises ValueError for an unset one."""
    text = os.path.expandvars(os.fspath(folder).strip())
    if unset := _VARIABLE.search(_PASSWORD.sub("", text)):
        raise ValueError(f"the environment variable {unset[0]} is not set")
    return text


def resolve(folder: str | os.PathLike[str]) -> str:
    """Returns the absolute path of a local folder, or the URL of any other."""
    text = os.fspath(folder)
    if match := _SCHEME.fullmatch(text):
        scheme, separator, rest = match[1].lower(), match[2], match[3]
        is_known = scheme in fsspec.available_protocols()
        if scheme in ("file", "local"):
            text = re.sub(r"^localhost(?=/)", "", rest) if separator == "://" else f"/{rest}"
        elif separator == "::" and is_known:
            return text.rstrip("/")
        elif separator == "://" or is_known:  # pathlib makes one slash of a URL's two.
            return f"{scheme}://{rest.rstrip('/')}"
    return os.path.abspath(os.path.expanduser(text))


def without_password(location: str) -> str:
    """Returns the location as it may be shown in messages and logs."""
    return _PASSWORD.sub(r"\1@", location)
