"""The parsers of flags' values. Each raises ValueError with what it expected."""

import math
import re
import signal
from collections.abc import Callable

from reconvene import log
from reconvene.constants import LOOPBACK, MAX_NODES
from reconvene.net.addresses import Endpoint, parse_endpoint, parse_port
from reconvene.spec import NumaMode, Streams

MAX_NAME = 512
LONGEST_KEEP_WARM = 30 * 24 * 3600


def boolean(text: str) -> bool:
    """Reads a word such as `true` or `no`, or a number."""
    word = text.strip().lower()
    if re.fullmatch(r"-?[0-9]{1,9}", word):
        return int(word) != 0
    if word not in ("true", "t", "yes", "y", "on", "false", "f", "no", "n", "off"):
        raise ValueError("expected true or false")
    return word in ("true", "t", "yes", "y", "on")


def whole_number(text: str) -> int:
    """Reads a whole number, 0 or more."""
    return int(matching(r"\+?[0-9]{1,18}", "a whole number, 0 or more")(text.strip()))


def positive_count(text: str) -> int:
    """Reads a whole number, 1 or more."""
    if not (count := whole_number(text)):
        raise ValueError("expected 1 or more")
    return count


def non_negative(text: str, expected: str = "a number, 0 or more") -> float:
    """Reads a finite number, 0 or more."""
    with log.suppress(ValueError):
        if 0 <= (value := float(text)) < math.inf:
            return value
    raise ValueError(f"expected {expected}")


def seconds(text: str) -> float:
    """Reads a duration, which may be 0."""
    return non_negative(text, "a number of seconds, 0 or more")


def positive_number(text: str) -> float:
    """Reads a finite number above 0."""
    if not (value := non_negative(text, "a number above 0")):
        raise ValueError("expected a number above 0")
    return value


def name(text: str) -> str:
    """Reads a job's id or a role's name."""
    if len(text) > MAX_NAME or not text.isprintable():
        raise ValueError(f"expected at most {MAX_NAME} printable characters")
    return text


def fixed_port(text: str) -> int:
    """Reads a port other than 0."""
    if not (port := parse_port(text)):
        raise ValueError("expected a port from 1 to 65535")
    return port


def listen_address(text: str) -> Endpoint:
    """Reads `[HOST:]PORT`. A port alone means loopback, and a host alone any port."""
    return Endpoint(LOOPBACK, parse_port(text)) if text.strip().isdigit() else parse_endpoint(text, 0)


def modules(text: str) -> tuple[str, ...]:
    """Reads modules' names with commas between them."""
    names = tuple(part.strip() for part in text.split(","))
    if not all(part.isidentifier() for module in names for part in module.split(".")):
        raise ValueError("expected a module's name, such as torch.nn")
    return names


def matching(pattern: str, expected: str) -> Callable[[str], str]:
    """Returns a parser that accepts only texts which match the whole pattern."""

    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"expected {expected}")
        return text

    return parse


def one_of(*choices: str) -> Callable[[str], str]:
    """Returns a parser that accepts only these texts."""
    return matching("|".join(map(re.escape, choices)), f"one of {', '.join(choices)}")


def numa_mode(text: str) -> NumaMode:
    """Reads a value of --numa-binding."""
    return NumaMode(one_of(*NumaMode)(text))


def node_range(text: str) -> tuple[int, int]:
    """Reads `N` or `MIN:MAX` as a minimum and a maximum."""
    if match := re.fullmatch(r"\s*([0-9]{1,9})\s*(?::\s*([0-9]{1,9})\s*)?", text):
        low, high = int(match[1]), int(match[2] or match[1])
        if 0 < low <= high <= MAX_NODES:
            return low, high
    raise ValueError(f"expected N or MIN:MAX, with 0 < MIN <= MAX <= {MAX_NODES}")


def streams(text: str) -> Streams:
    """Reads a value of --redirects or --tee."""
    compact = "".join(text.split())
    if re.fullmatch(r"[0-3]", compact):
        return Streams(int(compact))
    if re.fullmatch(r"[0-9]{1,9}:[0-3](,[0-9]{1,9}:[0-3])*", compact):
        pairs = (pair.split(":") for pair in compact.split(","))
        return Streams(by_local_rank={int(rank): int(mask) for rank, mask in pairs})
    raise ValueError(
        "expected 0 (none), 1 (stdout), 2 (stderr), 3 (both), or LOCAL_RANK:N pairs like 0:1,1:3"
    )


def local_ranks(text: str) -> frozenset[int] | None:
    """Reads local ranks with commas between them. An empty text gives None, which means all."""
    try:
        return frozenset(map(whole_number, text.split(","))) if text.strip() else None
    except ValueError:
        raise ValueError("expected local ranks with commas between them, like 0,2") from None


def exit_codes(text: str) -> frozenset[int]:
    """Reads exit statuses and ranges of them."""
    codes: set[int] = set()
    for item in filter(None, map(str.strip, text.split(","))):
        match = re.fullmatch(r"([0-9]{1,3})(?:\s*-\s*([0-9]{1,3}))?", item)
        if not match or not 0 < int(match[1]) <= int(match[2] or match[1]) < 256:
            raise ValueError("expected statuses from 1 to 255, like 2,64-78; signal N is 128+N")
        codes.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return frozenset(codes)


def sizes(text: str) -> frozenset[int]:
    """Reads a value of --world-sizes."""
    size = matching(r"[1-9][0-9]{0,7}", "numbers of workers, like 8,16,32")
    return frozenset(int(size(item.strip())) for item in text.split(","))


def substrings(text: str) -> tuple[str, ...]:
    """Reads texts with commas between them, in which a doubled comma is a comma."""
    return tuple(item.replace(",,", ",") for item in re.findall(r"(?:[^,]|,,)+", text))


def pairs(text: str) -> dict[str, str]:
    """Reads `KEY=VALUE,...`. Its errors quote nothing, as any part may belong to a password."""
    text = text.strip()
    # A command that a script keeps in a variable comes to us with its quotes.
    if quoted := re.fullmatch(r"""(["'])(.*)\1""", text, re.DOTALL):
        text = quoted[2]
    found = {}
    for number, item in enumerate(filter(str.strip, text.split(",")), 1):
        key, _, value = map(str.strip, item.partition("="))
        if not key or not value:
            raise ValueError(f"expected KEY=VALUE with commas between, which item {number} is not")
        found[key] = value
    return found


def signal_named(text: str) -> signal.Signals | None:
    """Returns the signal of this name, or None if there is none that can be handled."""
    found = signal.Signals.__members__.get("SIG" + text.strip().upper().removeprefix("SIG"))
    return None if found in (signal.SIGKILL, signal.SIGSTOP) else found


def one_signal(text: str) -> signal.Signals:
    """Reads the name of a signal, with or without `SIG`."""
    found = signal_named(text)
    if found is None or found is signal.SIGCHLD:
        raise ValueError("expected the name of a signal that can be handled, such as USR1")
    return found


def keep_warm(text: str) -> float:
    """Reads for how many seconds a fork server is kept."""
    if (value := seconds(text)) > LONGEST_KEEP_WARM:
        raise ValueError(f"expected at most {LONGEST_KEEP_WARM} seconds, which is 30 days")
    return value
