"""Lowers limits in some seeds, so that their few nodes take the paths of a large job."""

import contextlib
import functools
from unittest import mock

from reconvene.membership import followers, members, packing

LOWERED = [
    (members, "LARGEST_SMALL_JOB", 2),
    (members, "STANDBYS", 2),
    (followers, "MAX_GREETING_BYTES", 1),
    (packing, "MAX_TABLES", 2),
]


def lowered_in_some_seeds(play):
    @functools.wraps(play)
    def playing(seed, *arguments, **options):
        with contextlib.ExitStack() as patches:
            for module, name, value in LOWERED if seed % 11 < 4 else ():
                patches.enter_context(mock.patch.object(module, name, value))
            return play(seed, *arguments, **options)

    return playing
