"""torchrun's command-line grammar: both spellings, abbreviations, and defaults from PET_* variables."""

import argparse
import difflib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from reconvene.config import values
from reconvene.config.values import checked
from reconvene.errors import UsageError


@dataclass(frozen=True)
class Flag:
    name: str
    help: str
    metavar: str | None = None
    """None for a switch."""
    parse: Callable[[str], Any] = values.boolean
    default: str | None = None
    short: str | None = None
    from_variable: bool = True
    empty_means: str | None = None
    may_be_empty: bool = False
    """On the command line too, as in `--master-addr=$UNSET`."""
    ours: bool = False
    many: bool = False

    @property
    def key(self) -> str:
        return self.name.replace("-", "_")


@dataclass(frozen=True)
class CommandHelp:
    """What --help says besides the flags."""

    command: str
    description: str
    epilog: str
    operands: str = "SCRIPT [arguments]"


RUN = CommandHelp(
    "run",
    "Start a training job, as torchrun does.",
    "Underscores can stand for dashes, and PET_<FLAG_NAME> variables give defaults.",
)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def parse(
    flags: Sequence[Flag],
    argv: Sequence[str],
    variables: Mapping[str, str],
    *,
    defaults: bool = True,
    blurb: CommandHelp = RUN,
) -> tuple[argparse.Namespace, list[str]]:
    """Each flag's value, and the script with its arguments. Without `defaults`, an open flag is None."""
    typed, command = read(flags, argv, blurb)
    options = argparse.Namespace()
    for flag in flags:
        source, text = f"--{flag.name}", getattr(typed, flag.key)
        variable = f"PET_{flag.key.upper()}"
        if text is None and flag.from_variable and variable in variables:
            source, text = variable, variables[variable].strip() and variables[variable]
            text = text or flag.empty_means
        elif text is not None and flag.many:
            text = ",".join(text)
        if text is None or (flag.may_be_empty and not text):
            text = flag.default if defaults else None
        setattr(options, flag.key, None if text is None else checked(flag.parse, source, text))
    return options, command


def read(
    flags: Sequence[Flag], argv: Sequence[str], blurb: CommandHelp
) -> tuple[argparse.Namespace, list[str]]:
    """Each flag's text as typed, and the script with its arguments, which argparse never sees."""
    ours, command = _split(flags, list(argv))
    return _parser(flags, blurb).parse_args(ours), command


def words_for(flag: Flag, typed: str | list[str] | None) -> list[str]:
    """Back from what `read` gives."""
    texts = [] if typed is None else [typed] if isinstance(typed, str) else typed
    return [f"--{flag.name}={text}" if flag.metavar else f"--{flag.name}" for text in texts]


def _parser(flags: Sequence[Flag], blurb: CommandHelp) -> argparse.ArgumentParser:
    usage = f"%(prog)s [flags] {blurb.operands}"
    parser = Parser(f"reconvene {blurb.command}", usage, blurb.description, blurb.epilog)
    for flag in flags:
        names = [f"-{flag.short}"] * bool(flag.short) + [f"--{flag.name}"]
        text = f"{flag.help} (default: {flag.default})" if flag.default else flag.help
        if flag.metavar:
            parser.add_argument(
                *names, metavar=flag.metavar, help=text, action="append" if flag.many else "store"
            )
        else:
            parser.add_argument(*names, action="store_const", const="true", help=text)
    return parser


def _split(flags: Sequence[Flag], argv: list[str]) -> tuple[list[str], list[str]]:
    """Our words, with long flags spelled in full, and the command."""
    ours = []
    while argv and argv[0].startswith("-") and argv[0] not in ("-", "--"):
        word = argv.pop(0)
        if word in ("-h", "--help"):
            return [word], []
        if word.startswith("--"):
            typed, equals, value = word.partition("=")
            flag = _expand(flags, typed)
            word, wants_value = f"--{flag.name}{equals}{value}", bool(flag.metavar) and not equals
        else:
            wants_value = any(flag.metavar and word.replace("m", "", 1) == f"-{flag.short}" for flag in flags)
        ours.append(word)
        if wants_value and argv:
            ours.append(argv.pop(0))
    if argv[:1] == ["--"]:
        del argv[0]
    elif argv[1:2] == ["--"]:
        del argv[1]
    return ours, argv


def _expand(flags: Sequence[Flag], typed: str) -> Flag:
    name = typed.removeprefix("--").replace("_", "-")
    matches = [flag for flag in flags if flag.name.startswith(name)]
    # An abbreviation that torchrun accepts keeps its meaning beside our own flags.
    matches = [f for f in matches if f.name == name] or [f for f in matches if not f.ours] or matches
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise UsageError(f"{typed} could be {' or '.join(f'--{flag.name}' for flag in matches)}")
    close = difflib.get_close_matches(name, [flag.name for flag in flags], n=1)
    hint = f"did you mean --{close[0]}?" if close else "the script's own flags go after its name"
    raise UsageError(f"unknown flag {typed}; {hint}")
