"""The table of flags of an argument parser that another library has built."""

import argparse

from reconvene._compat import require


def actions_by_flag(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    """Returns the parser's actions, under each of their spellings."""
    require(parser, "_option_string_actions", feature="reading another launcher's flags")
    return dict(parser._option_string_actions)
