"""Every private name of another library that reconvene relies on, and what the platform can do.

No other package touches such a name. Each module here probes its names once, before the first use, so a new
release that lacks one fails at the start and by name, and not in the middle of a recovery.
"""

import functools

from reconvene.console import say


class UnsupportedRelease(RuntimeError):
    """The installed release of a library lacks something that a feature cannot do without."""


def require(owner: object, *names: str, feature: str) -> None:
    """Raises UnsupportedRelease unless the module, class or object has each of these dotted names."""
    if problem := _first_missing(owner, names):
        raise UnsupportedRelease(
            f"{feature} cannot work, as {problem}; upgrade reconvene, or downgrade that library"
        )


def available(owner: object, *names: str, otherwise: str) -> bool:
    """Tells whether the owner has each of these dotted names. If not, it says what follows `otherwise`."""
    if problem := _first_missing(owner, names):
        _say_once(f"{problem}, so {otherwise}")
    return not problem


_say_once = functools.cache(say)


def _first_missing(owner: object, names: tuple[str, ...]) -> str:
    for name in names:
        found = owner
        for part in name.split("."):
            if not hasattr(found, part):
                return f"{getattr(owner, '__name__', type(owner).__name__)} has no {name}"
            found = getattr(found, part)
    return ""
