"""The parser of every command, and torchrun's grammar: both spellings, abbreviations and PET_* variables."""

import argparse
import difflib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from reconvene.errors import UsageError, checked
from reconvene.translation import settings

T = TypeVar("T")


class Parser(argparse.ArgumentParser):
    """An argument parser that raises UsageError, and that can leave a script's arguments alone."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self.flag_actions: dict[str, argparse.Action] = {}
        super().__init__(*arguments, **keywords)

    def add_argument(self, *names: str, **keywords: Any) -> argparse.Action:
        """Adds an argument, and notes it in `flag_actions` under each of its spellings."""
        action = super().add_argument(*names, **keywords)
        self.flag_actions |= dict.fromkeys(action.option_strings, action)
        return action

    def error(self, message: str) -> NoReturn:
        """Raises UsageError, where argparse would print its usage and exit."""
        raise UsageError(message)

    def parse_leading_flags(self, argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
        """Parses the flags before the script or `--`, and returns them with the words from there on.

        argparse never sees those words, as it would refuse one that is short for two of our flags.
        """
        ours: list[str] = []
        rest = list(argv)
        while rest and rest[0].startswith("-") and rest[0] not in ("-", "--"):
            word = rest.pop(0)
            if word in ("-h", "--help"):
                return self.parse_args([word]), []
            word = self._spell_out(word)
            count = self._values_after(word)
            ours, rest = [*ours, word, *rest[:count]], rest[count:]
        return self.parse_args(ours), rest

    def _spell_out(self, word: str) -> str:
        """Returns a flag as argparse is to see it."""
        return word

    def _values_after(self, word: str) -> int:
        """Returns how many of the following words belong to this flag."""
        actions = self.flag_actions
        if matches := [word] if word in actions else [name for name in actions if name.startswith(word)]:
            count = actions[matches[0]].nargs
            return 1 if count is None else int(count)
        if word[:2] in actions and actions[word[:2]].nargs == 0:  # Short flags can be joined, as in `-mt 3`.
            return self._values_after(f"-{word[2:]}")
        return 0


@dataclass(frozen=True)
class Flag:
    """One flag of a command that has torchrun's grammar. Without a `metavar` it is a switch."""

    name: str
    help: str
    metavar: str | None = None
    parse: Callable[[str], Any] = str
    default: str | None = None
    """What --help shows. A flag that is left open is None all the same, so that a scheduler can fill it."""
    short: str | None = None
    from_variable: bool = True
    empty_means: str | None = None
    """The text that an empty variable stands for, if that does not leave the flag open."""
    may_be_empty: bool = False
    """Whether an empty value on the command line leaves it open too, as in `--master-addr=$UNSET`."""
    ours: bool = False
    """Whether torchrun lacks it."""
    repeatable: bool = False
    group: str = "this command's own flags"
    """The heading under which --help lists it."""

    @property
    def key(self) -> str:
        """Returns the name of the flag's attribute among parsed options."""
        return self.name.replace("-", "_")

    def value(self, typed: str | list[str] | None, variables: Mapping[str, str]) -> Any:
        """Returns the value of what was typed, or else of the flag's variable, or else None."""
        source, text = f"--{self.name}", ",".join(typed) if isinstance(typed, list) else typed
        variable = f"PET_{self.key.upper()}"
        if text is None and self.from_variable and variable in variables:
            source, text = variable, variables[variable] if variables[variable].strip() else self.empty_means
        if text is None or (self.may_be_empty and not text):
            return None
        return checked(self.parse, source, text)


class FlagParser(Parser):
    """The parser of a command whose flags are a table of `Flag`."""

    def __init__(self, command: str, flags: Sequence[Flag], operands: str, description: str, epilog: str):
        super().__init__(f"reconvene {command}", f"%(prog)s [flags] {operands}", description, epilog)
        self._flags = flags
        groups = {title: self.add_argument_group(title) for title in dict.fromkeys(f.group for f in flags)}
        for flag in flags:
            names = [f"-{flag.short}", f"--{flag.name}"] if flag.short else [f"--{flag.name}"]
            text = f"{flag.help} (default: {flag.default})" if flag.default else flag.help
            add = groups[flag.group].add_argument
            if flag.metavar:
                kind = "append" if flag.repeatable else "store"
                action = add(*names, action=kind, metavar=flag.metavar, help=text)
            else:
                action = add(*names, action="store_const", const="true", help=text)
            self.flag_actions |= dict.fromkeys(names, action)

    def read(self, argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
        """Returns each flag's text as it was typed, and the script with its arguments."""
        typed, words = self.parse_leading_flags(argv)
        if "--" in words[:2]:
            words.remove("--")
        return typed, words

    def parse(self, argv: Sequence[str], env: Mapping[str, str]) -> tuple[argparse.Namespace, list[str]]:
        """Returns each flag's value, or None if it is left open, and the script with its arguments."""
        options, words = self.read(argv)
        for flag in self._flags:
            setattr(options, flag.key, flag.value(getattr(options, flag.key), env))
        return options, words

    def _spell_out(self, word: str) -> str:
        if not word.startswith("--"):
            return word
        typed, equals, value = word.partition("=")
        name, flags = typed.removeprefix("--").replace("_", "-"), self._flags
        matches = [flag for flag in flags if flag.name.startswith(name)]
        # An abbreviation that torchrun accepts keeps its meaning beside our own flags.
        matches = [f for f in matches if f.name == name] or [f for f in matches if not f.ours] or matches
        if len(matches) == 1:
            return f"--{matches[0].name}{equals}{value}"
        if matches:
            raise UsageError(f"{typed} could be {' or '.join(f'--{flag.name}' for flag in matches)}")
        if owners := ["launch"] if name == "use-env" else settings.commands_with(name.replace("-", "_")):
            commands = " or ".join(f"`reconvene {owner}`" for owner in owners)
            raise UsageError(f"{typed} is a flag of {commands}; the script's own flags go after its name")
        close = difflib.get_close_matches(name, [flag.name for flag in flags], n=1)
        hint = f"did you mean --{close[0]}?" if close else "the script's own flags go after its name"
        raise UsageError(f"unknown flag {typed}; {hint}")


def from_options(kind: Callable[..., T], options: argparse.Namespace, **more: object) -> T:
    """Builds a dataclass, in which each option that is not None sets the field of its name."""
    given, fields = vars(options) | more, inspect.signature(kind).parameters
    return kind(**{name: given[name] for name in fields if given.get(name) is not None})
