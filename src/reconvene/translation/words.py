"""Separates our flags from a launcher's on one command line."""

import argparse
import difflib
from collections.abc import Collection
from typing import NoReturn
from unittest import mock

from reconvene._compat import argparse as argparse_names
from reconvene.errors import UsageError
from reconvene.translation.protocol import Translate


class CommandLine:
    """A command line that a launcher's parser has read, after our flags were taken out of it.

    A flag that both have is the launcher's, unless it is among `ours_first`. Its abbreviations stay too.
    """

    def __init__(
        self, request: Translate, parser: argparse.ArgumentParser, ours_first: Collection[str] = ()
    ) -> None:
        self._request, self._parser, self._ours_first = request, parser, ours_first
        self._actions = argparse_names.actions_by_flag(parser)
        self.our_words: list[str] = []
        self.our_names: set[str] = set()
        """The long names of our flags that were typed."""
        self.typed: dict[str, str] = {}
        """The launcher's flags that were typed, by the name of their option."""
        their_words = self._without_ours(list(request.words))
        with mock.patch.object(parser, "error", self._refuse):
            self.options = parser.parse_args(their_words)

    def _without_ours(self, rest: list[str]) -> list[str]:
        theirs: list[str] = []
        while rest and rest[0].startswith("-") and rest[0] not in ("-", "--"):
            word = rest.pop(0)
            typed = word.partition("=")[0] if word.startswith("--") else word[:2]
            attached = word.removeprefix(typed)
            flag, is_ours = self._owner(typed)
            if is_ours:
                self.our_names.add(flag)
                words, word = self.our_words, word if typed in self._request.our_flags else flag + attached
                has_value = flag not in self._request.our_switches
            else:
                self.typed[self._actions[flag].dest] = flag
                words, word, has_value = theirs, flag + attached, self._actions[flag].nargs != 0
            count = 1 if has_value and not attached else 0
            words += [word, *rest[:count]]
            del rest[:count]
        if not rest and "help" not in self.typed:
            raise UsageError(f"no script given; see `reconvene {self._request.launcher} --help`")
        return theirs + rest

    def _owner(self, typed: str) -> tuple[str, bool]:
        """Returns the flag that was meant, and whether it is ours."""
        ours, dashed = self._request.our_flags, typed.replace("_", "-")
        theirs: dict[str, str] = {}
        for flag in self._actions:  # Messages use the first of a flag's spellings.
            theirs.setdefault(flag.replace("_", "-"), flag)
        if dashed in theirs and ours.get(dashed) not in self._ours_first:
            return theirs[dashed], False
        matches = [ours[dashed]] if dashed in ours else []
        if not matches and self._parser.allow_abbrev:
            matches = [name for name in theirs if name.startswith(dashed)]
        matches = matches or [name for name in ours if name.startswith(dashed)]
        if len(matches) > 1:
            raise UsageError(f"{typed} could be {' or '.join(theirs.get(name, name) for name in matches)}")
        if not matches:
            close = difflib.get_close_matches(dashed, [*theirs, *ours], n=1)
            hint = "the script's own flags go after its name"
            if close:
                hint = f"did you mean {theirs.get(close[0], close[0])}?"
            raise UsageError(f"unknown flag {typed}; {hint}")
        is_ours = matches[0] not in theirs or matches[0] in self._ours_first
        return matches[0] if is_ours else theirs[matches[0]], is_ours

    def _refuse(self, message: str) -> NoReturn:
        raise UsageError(message)
