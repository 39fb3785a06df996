"""Reads lists of hosts as people write them: in a flag, in a file, or printed by a script."""

import codecs
import re
from collections.abc import Iterable

from reconvene.constants import MAX_WORKERS
from reconvene.errors import UsageError
from reconvene.net import addresses

MAX_TEXT = 1024 * 1024

Hosts = dict[str, int | None]
"""Each host's slots by its name, in the order given. They are None where the list does not say."""

_ENTRY = re.compile(
    r"(?P<user>[\w.$][\w.$-]*@)?(?P<host>\[[^\]\s]+\]|[^\s\[\]]+?)(?:\s*:\s*(?P<count>[0-9]+))?"
    r"(?:\s+slots\s*=\s*(?P<slots>[0-9]+))?(?:\s+max[-_]slots\s*=\s*[0-9]+)?",
    re.ASCII | re.IGNORECASE,
)
_EXPECTED = "expected HOST, HOST:SLOTS, HOST slots=SLOTS or [IPV6]:SLOTS"


def of_flag(text: str) -> Hosts:
    """Reads the value of -H."""
    items = [item.strip() for item in text.split(",") if item.strip()]
    return _not_empty(_gather((("-H", item) for item in items), add_up=True), "-H")


def of_file(path: str) -> Hosts:
    """Reads a hostfile."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_TEXT + 1)
    except OSError as error:
        raise UsageError(f"cannot read the hostfile {path}: {error.strerror}") from None
    return _not_empty(of_lines(data, path, add_up=True), path)


def of_lines(data: bytes, source: str, *, add_up: bool) -> Hosts:
    """Reads a host from each line. With `add_up`, a repeated one gets more slots, as in a node file."""
    if len(data) > MAX_TEXT:
        raise UsageError(f"{source} is longer than {MAX_TEXT} bytes")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise UsageError(f"{source} is UTF-16; save it as UTF-8")
    text = data.decode("utf-8-sig", errors="replace")
    lines = (line.partition("#")[0].strip() for line in re.split(r"\r\n|\r|\n", text))
    numbered = ((f"{source} line {number}", line) for number, line in enumerate(lines, 1) if line)
    return _gather(numbered, add_up=add_up)


def is_this_machine(name: str) -> bool:
    """Tells by the name alone whether a host is this one. What others mean is left to ssh's settings."""
    return addresses.is_loopback(name) or addresses.is_own_name(name) or addresses.is_local(name)


def _gather(entries: Iterable[tuple[str, str]], *, add_up: bool) -> Hosts:
    found: Hosts = {}
    for where, text in entries:
        try:
            if "\N{REPLACEMENT CHARACTER}" in text:
                raise ValueError("it is not UTF-8")
            name, slots = _parse(text)
            if add_up and name in found:
                earlier = found[name]
                slots = (1 if earlier is None else earlier) + (1 if slots is None else slots)
            if (slots or 0) > MAX_WORKERS:
                raise ValueError(f"a host has at most {MAX_WORKERS} slots")
        except ValueError as error:
            raise UsageError(f"{where}: cannot read {text[:200]!r}; {error}") from None
        found[name] = slots
    return {name: slots for name, slots in found.items() if slots != 0}


def _parse(text: str) -> tuple[str, int | None]:
    first = text.split()[0].rpartition("@")[2]
    if first.count(":") > 1 and addresses.parse_ip(first):
        text = text.replace(first, f"[{first}]", 1)
    match = _ENTRY.fullmatch(text)
    if not match or (match["count"] and match["slots"]) or match["host"].startswith("-"):
        raise ValueError(_EXPECTED)
    try:
        host = addresses.parse_host(match["host"])
    except ValueError:
        raise ValueError(_EXPECTED) from None
    slots = match["count"] or match["slots"]
    return (match["user"] or "") + host, int(slots[:20]) if slots else None


def _not_empty(hosts: Hosts, source: str) -> Hosts:
    if not hosts:
        raise UsageError(f"{source} lists no host with a slot")
    return hosts
