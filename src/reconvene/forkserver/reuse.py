"""Decides whether a fork server can serve another job, and makes it what a new one for that job would be.

A daemon's next job and the next launch with `--keep-warm` both come here. Days may lie between two launches,
and edits and installations, so a kept fork server has watched more, and compares more.
"""

import dataclasses
import linecache
import os
import sys
from collections.abc import Iterator, Sequence

from reconvene.console import STDERR, STDIN, STDOUT
from reconvene.forkserver import modules
from reconvene.forkserver.preload import Preloader, ScriptImports, read_script
from reconvene.forkserver.statements import Statement
from reconvene.forkserver.variables import JobVariables
from reconvene.ipc.spawn_protocol import Outdated, Preload, Preloaded


class Reuse:
    """What the fork server remembers of its last job, in order to compare the next with it."""

    def __init__(self, preloader: Preloader, preloaded: Preloaded, output: bytes) -> None:
        self._preloader = preloader
        self._preloaded = preloaded
        self._output = output
        self._request = preloader.request
        self._variables = JobVariables(self._request.variables)
        self._folder = os.getcwd()
        self._first_on_path = modules.first_on_path(self._request.script)
        self._is_resting = False

    def reason_not_to_rest(self) -> str:
        """Returns what this process holds that must not outlast the job, or ""."""
        if (inputs := self._preloader.inputs) and inputs.users_module:
            return f"it has loaded {inputs.users_module}, which is your own"
        # The watcher lets an import keep a device open, as forks can share that.
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            if descriptor > STDERR and os.isatty(descriptor):
                return "an import keeps the terminal open"
        return ""

    def rest(self) -> None:
        """Lets go of the job's variables, its folder and its streams."""
        self._variables.drop()
        self._request.variables.clear()
        os.chdir("/")
        nowhere = os.open(os.devnull, os.O_RDWR)
        for stream in (STDIN, STDOUT, STDERR):
            os.dup2(nowhere, stream)
        os.close(nowhere)
        self._is_resting = True

    def turn_to(self, request: Preload) -> Preloaded | Outdated:
        """Takes on another job. After `Outdated`, this process is fit for none."""
        try:
            if self._is_resting:
                os.chdir(self._folder)
        except OSError as error:
            return Outdated(f"{self._folder} cannot be entered ({error.strerror})")
        self._is_resting = False
        if reason := next(self._differences(request), ""):
            return Outdated(reason)
        imports = self._preloader.imports
        if request.is_kept:
            _replace_arguments(self._request.arguments, request.arguments)
            _forget_users_files()
            edited = read_script(request)
            # A script with a syntax error runs no line, and will soon be back.
            imports = imports if imports.plan.main and not edited.plan.main else edited
            if reason := next(self._differences_in_script(imports), ""):
                return Outdated(reason)
        read, scripts_own = (
            self._preloader.variables_used,
            imports.analysis.texts if request.is_kept else None,
        )
        if reason := self._variables.first_change(request.variables, read, scripts_own):
            return Outdated(reason)
        self._variables.turn_to(request.variables)
        self._request.variables.clear()
        self._request = request
        warnings, may_use_torch = self._preloader.plan_for(request, imports)
        return dataclasses.replace(self._preloaded, warnings=warnings, may_use_torch=may_use_torch)

    def _differences(self, request: Preload) -> Iterator[str]:
        former = self._request
        if request.extra_modules != former.extra_modules:
            yield "--preload has changed"
        for name, value in request.circumstances.items():
            if former.circumstances.get(name) != value:
                yield f"{name} has changed"
        for name in sorted({*request.per_worker_variables} - {*self._preloader.request.per_worker_variables}):
            yield f"{name} now differs between workers"
        if request.arguments != former.arguments and self._preloader.has_read_arguments:
            yield "the arguments have changed, which are read at import"
        if (inputs := self._preloader.inputs) and (change := inputs.first_change()):
            yield change

    def _differences_in_script(self, imports: ScriptImports) -> Iterator[str]:
        if modules.first_on_path(self._request.script) != self._first_on_path:
            yield "the script is now a link into another directory"
        then, now = self._preloader.imports.statements, imports.statements
        # A worker can import one more module of Python's at any time, with the same result.
        known = {each.text for each in then}
        now = [each for each in now if each.text in known or not each.is_pythons]
        if [each.text for each in now] != [each.text for each in then]:
            yield _describe(then, now)
        for old, new in zip(then, now, strict=True):
            for name in sorted((new.must_not_read - old.must_not_read) & self._preloader.variables_used):
                yield f"the script now sets {name}, which is read at import"
            # A warning, or the traceback of an import that a worker finishes, names the script's line.
            is_named = self._preloaded.is_inside_import or os.fsencode(old.path) in self._output
            if is_named and (old.path, old.line) != (new.path, new.line):
                yield f"`{new.text}` has moved to another line"


def _describe(then: Sequence[Statement], now: Sequence[Statement]) -> str:
    """Returns the first difference between two lists of statements."""
    old, new = ([each.text for each in statements] for statements in (then, now))
    if added := [text for text in new if text not in old]:
        return f"`{added[0]}` is now among the imports to preload"
    if removed := [text for text in old if text not in new]:
        return f"`{removed[0]}` is no longer among the imports to preload"
    return "the script's imports have changed places"


def _replace_arguments(old: Sequence[str], new: Sequence[str]) -> None:
    if old != new:  # Else an import may have edited them.
        for words in (sys.argv, sys.orig_argv):
            words[len(words) - len(old) :] = new


def _forget_users_files() -> None:
    """Drops what Python has cached of the user's folders, which may not have existed, and of source lines."""
    for folder in [each for each in sys.path_importer_cache if not modules.is_installed(str(each))]:
        del sys.path_importer_cache[folder]
    for path in [each for each in linecache.cache if not modules.is_installed(str(each))]:
        linecache.checkcache(path)
