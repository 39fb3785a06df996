"""Reads `.deepspeed_env`. DeepSpeed has each host's shell do that, but our variables never meet a shell."""

import os
import re
from collections.abc import Iterable, Mapping

from reconvene.errors import UsageError
from reconvene.translation.interception import open_text

_LINE = re.compile(r"(?:export\s+)?([A-Za-z_]\w*)\s*=\s*(.*)", re.ASCII)
_QUOTED = re.compile(r"""(["'])(.*?)\1(?:\s+#.*)?""")
_VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\})", re.ASCII)
_FOR_A_SHELL = re.compile(r"`|\$[({]")


def read(paths: Iterable[str], variables: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables in those of the files that exist. `$NAME` is filled in from `variables`."""
    found: dict[str, str] = {}
    for path in filter(os.path.isfile, paths):
        for number, line in enumerate(map(str.strip, open_text(path)), 1):
            if not line or line.startswith("#"):
                continue
            # The messages quote nothing, as these files hold tokens.
            if "\0" in line or not (match := _LINE.fullmatch(line)):
                raise UsageError(f"{path} line {number}: expected NAME=VALUE")
            name, text = match.groups()
            quoted = _QUOTED.fullmatch(text)
            value = quoted[2] if quoted else re.sub(r"\s+#.*", "", text)
            if not (quoted and quoted[1] == "'"):
                if _FOR_A_SHELL.search(_VARIABLE.sub("", value)):
                    raise UsageError(f"{path} line {number}: {name} needs a shell; only $NAME is filled in")
                value = _expanded(value, {**variables, **found})
            found[name] = value
    return found


def _expanded(text: str, variables: Mapping[str, str]) -> str:
    return _VARIABLE.sub(lambda match: variables.get(match[1] or match[2], ""), text)
