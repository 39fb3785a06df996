"""The private names of `unittest.mock`, and of `unittest` itself, with which a test is carried to ranks."""

import contextlib
import copy
import pkgutil
import unittest
from collections.abc import Callable
from typing import Any
from unittest import mock

from reconvene._compat import require

# The owner and the name of a function, and what to call with its arguments before it runs.
Observer = tuple[object, str, Callable[..., object]]

# unittest keeps its own records under these names, on a test's class.
CLASS_RECORDS = ("_class_cleanups", "_classSetupFailed", "tearDown_exceptions")

_FEATURE = "a distributed test"
require(mock, "_patch.__enter__", "_patch_dict._patch_dict", feature=_FEATURE)
require(mock.patch.object(mock, "ANY"), "getter", "attribute", feature=_FEATURE)
require(mock.patch.dict({}), "in_dict", "values", "clear", feature=_FEATURE)


def patch_observers(
    on_attribute: Callable[[Any, str], None], on_item: Callable[[Any, Any], None]
) -> list[Observer]:
    """Returns the observers that tell the callbacks the target and name of all that `mock.patch` changes."""

    def before_patch_dict(patcher: Any) -> None:
        target = patcher.in_dict
        if isinstance(target, str):
            target = pkgutil.resolve_name(target)
        for key in {*patcher.values, *target} if patcher.clear else patcher.values:
            on_item(target, key)

    return [
        (mock._patch, "__enter__", lambda patcher: on_attribute(patcher.getter(), patcher.attribute)),
        (mock._patch_dict, "_patch_dict", before_patch_dict),
    ]


def copy_without_runner(case: unittest.TestCase) -> unittest.TestCase:
    """Returns a copy of a running test, without its result and without the clean-ups that it has so far."""
    require(case, "_outcome", "_cleanups", feature=_FEATURE)
    case = copy.copy(case)
    vars(case).update(_outcome=None, _cleanups=[])
    return case


def run_cleanups(case: unittest.TestCase) -> None:
    """Runs what the test has given to `addCleanup`, and raises the errors that `doCleanups` would swallow."""
    with contextlib.ExitStack() as cleanup:
        for function, arguments, keywords in vars(case)["_cleanups"]:
            cleanup.callback(function, *arguments, **keywords)
