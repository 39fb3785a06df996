"""Runs import statements in the fork server, and pauses one that is unsafe just before that.

The fork server goes back to a snapshot, and runs on to the end of the last module that was safe. There it
serves, from inside that import, and each worker finishes it. So nothing is out of order, and little is
imported twice. If a trial shows that the rest of that import changes nothing that others see, the later
statements are preloaded first.
"""

import collections
import dataclasses
import enum
import inspect
import json
import math
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NoReturn

from reconvene import log
from reconvene._compat import UnsupportedRelease, cpython
from reconvene.forkserver import shared_state
from reconvene.forkserver.fork_safety import ImportWatcher, UnsafeImport
from reconvene.forkserver.patches import Patches
from reconvene.forkserver.shared_state import SharedState, namespace_of
from reconvene.forkserver.snapshots import ImportPosition, Snapshots, die_in, now
from reconvene.forkserver.statements import Statement

logger = log.get_logger(__name__)

# A snapshot costs some 50 ms, and going back to one costs the time since it was taken.
BETWEEN_SNAPSHOTS = 2.0
# Once a library's own module has loaded another library, it is likely to set that one up.
BETWEEN_SNAPSHOTS_AFTER_LIBRARY = 0.2
# An import that holds something unsafe for longer than this counts as keeping it.
HOLD_PATIENCE = 1.0
# A longer trial would cost the launch more than torchrun's own import of torch does.
TRIAL_DEADLINE = 1.5
# For one module of a statement that has overtaken a paused one, which may hold a lock that it needs.
OVERTAKING_DEADLINE = 10.0
_IN_A_TRIAL = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
_ENDED = "or a later one has ended the process, or stood still"
_ADVICE = "move it below the other imports"


class Next(enum.StrEnum):
    """What the fork server does once it has paused a statement."""

    TRY = "try the rest of it"
    GO_ON = "go on with the later ones"
    STOP = "stop"


@dataclass(frozen=True)
class ImportPause:
    """Where an unsafe statement is paused and why, with what a trial of its rest has shown."""

    modules: int
    reason: str
    next: str
    variables_read: list[str] = field(default_factory=list)
    modules_seen: list[str] = field(default_factory=list)
    covers: list[int] = field(default_factory=list)
    """The later statements that have nothing left to load once this one is done."""


@dataclass
class _Running:
    """A statement that is under way."""

    index: int
    statement: Statement
    modules: int = 0
    last_safe: int = 0
    before_clock: int = 0
    held_since: float = math.inf
    """Since when it has had something that forks must not share, which it may yet let go of."""
    variables: dict[bytes, bytes] = field(default_factory=dict)
    """The environment as it was paused."""
    before_rest: SharedState | None = None


class Importer:
    """Imports what is safe. `serve` and `start_cold` are the fork server's, and only workers return."""

    def __init__(
        self,
        statements: Iterable[Statement],
        watcher: ImportWatcher,
        snapshots: Snapshots,
        serve: Callable[[], None],
        start_cold: Callable[[str], NoReturn],
    ) -> None:
        self.is_worker = False
        self.warnings: list[str] = []
        self.variables_read: set[str] = set()
        self.unfinished: set[str] = set()
        """The modules of paused statements that are not complete yet."""
        self._queue = collections.deque(enumerate(statements))
        self._watcher = watcher
        self._snapshots = snapshots
        self._serve = serve
        self._start_cold = start_cold
        self._pauses: dict[int, ImportPause] = {}  # By the statement's index. Going back keeps nothing else.
        self._running: list[_Running] = []  # All but the last are paused.
        self._just_loaded: set[str] = set()
        self._is_importing = False

    def watch(self, patches: Patches) -> None:
        """Follows the loading of modules while the patches last."""
        patches.observe(*cpython.import_reporter(), before=self._on_report)
        # A process that an import forks is no copy of the fork server, and must neither go back nor pause.
        os.register_at_fork(after_in_child=lambda: setattr(self, "_is_importing", False))

    def import_rest(self) -> None:
        """Runs the statements that are left. If one is paused, this returns only in a worker."""
        while self._queue:
            index, statement = self._queue.popleft()
            is_covered = any(index in self._pauses[each.index].covers for each in self._running)
            if not is_covered and statement.is_wanted():
                self._running.append(running := _Running(index, statement))
                if self._begin(running):
                    self._run(running)
                self._running.pop()

    def _begin(self, running: _Running) -> bool:
        """Tells whether the statement is to be run, here or in a worker."""
        if now() > self._snapshots.taken_at + BETWEEN_SNAPSHOTS:
            self._take_snapshot(running)
        self._is_importing = True
        return self._pause_if_due(running)

    def _run(self, running: _Running) -> None:
        statement, sources = running.statement, self._watcher.sources
        if not self.is_worker:
            logger.debug("preloading `%s`", statement.text)
        self._watcher.allows_users_modules = statement.is_asked_for
        sources.variables_read, sources.modules_with_time = set(), {}
        self._limit_overtaking(OVERTAKING_DEADLINE)
        error = statement.run()
        self._limit_overtaking(0)
        self._is_importing = False
        if self.is_worker:
            self._finish_in_worker(running, error)
        elif running.before_rest:
            self._finish_trial(running, running.before_rest, error)
        else:
            self._check(running, error)
            self.variables_read |= sources.variables_read

    def _limit_overtaking(self, seconds: float) -> None:
        """Has this process end after so long, so that a snapshot takes over. Zero calls that off."""
        *paused, running = self._running
        if any(each.modules for each in paused) and not (self.is_worker or running.before_rest):
            is_ours = signal.getsignal(signal.SIGALRM) is signal.SIG_DFL
            signal.setitimer(signal.ITIMER_REAL, seconds if is_ours else 0)

    def _check(self, running: _Running, error: BaseException | None) -> None:
        """Goes back unless the statement, which has just ended, was safe."""
        try:
            self._watcher.check()  # What it finds, such as a read of RANK, may be why the import has raised.
        except (UnsafeImport, UnsupportedRelease) as problem:
            error = problem
        if error:
            self._go_back(running, _in_words(error), Next.TRY)
        if clash := self._watcher.sources.variables_read & running.statement.must_not_read:
            self._go_back(running, f"reads {min(clash)}, which the script sets", Next.STOP)
        for paused in self._running[:-1]:
            read = self._pauses[paused.index].variables_read
            if clash := shared_state.changed_variables(paused.variables).intersection(read):
                self._go_back(running, f"sets {min(clash)}, which `{paused.statement.text}` reads", Next.STOP)

    def _on_report(self, message: str, name: object = None, *_: object, **__: object) -> None:
        is_news = message == cpython.HAS_LOADED and self._is_importing
        if is_news and threading.current_thread() is threading.main_thread():
            try:
                self._limit_overtaking(0)
                self._on_loaded(self._running[-1], str(name))
                self._limit_overtaking(OVERTAKING_DEADLINE)
            except Exception as error:  # It is ours, and the library that is being imported may swallow it.
                sys.excepthook(type(error), error, error.__traceback__)
                os._exit(1)

    def _on_loaded(self, running: _Running, name: str) -> None:
        """Runs at the end of each module, which is where a statement can be paused."""
        running.modules += 1
        self._note_safety(running, name)
        pause = self._pauses.get(running.index)
        is_due = bool(pause and pause.modules == running.modules)
        is_safe = running.last_safe == running.modules
        if is_due or (is_safe and self._is_time_for_snapshot(running, name)):
            self._just_loaded.add(name)
            if is_safe and self._watcher.is_safe_midway(self._just_loaded):
                if not is_due:
                    self._take_snapshot(running)
                self._pause_if_due(running, name)
            elif pause and is_due:
                self._go_back(running, pause.reason, Next.TRY)
            self._just_loaded.discard(name)

    def _is_time_for_snapshot(self, running: _Running, loaded: str) -> bool:
        age = now() - self._snapshots.taken_at
        if not BETWEEN_SNAPSHOTS_AFTER_LIBRARY < age < BETWEEN_SNAPSHOTS:
            return age >= BETWEEN_SNAPSHOTS
        own = running.statement.module
        return loaded.partition(".")[0] != own.partition(".")[0] and _importing_module() == own

    def _note_safety(self, running: _Running, name: str) -> None:
        """Notes whether this point looks safe, and goes back as soon as the statement cannot be."""
        if problem := self._watcher.problem:
            self._go_back(running, problem, Next.TRY)
        if not (leftover := self._watcher.leftover()):
            running.held_since = math.inf
        elif now() > running.held_since + HOLD_PATIENCE:
            self._go_back(running, leftover, Next.TRY)
        else:
            running.held_since = min(running.held_since, now())
        # A module that has read the clock may yet make a seed of it, which the workers would share.
        clock = self._watcher.sources.modules_with_time
        if name in clock:
            clock[name] = False
        if not leftover and not any(clock.values()) and not cpython.holds_global_lock():
            running.last_safe = running.modules
            if not clock:
                running.before_clock = running.modules

    def _take_snapshot(self, running: _Running) -> None:
        note, has_died = self._snapshots.take(ImportPosition(running.index, running.modules))
        if note:
            self._pauses = {int(index): ImportPause(**fields) for index, fields in json.loads(note).items()}
        if has_died:
            pause = self._pauses.get(running.index)
            if pause and pause.next == Next.TRY and pause.modules == running.modules:
                self._go_back(running, f"{pause.reason}, and does not finish a short trial", Next.STOP)
            if pause and pause.reason == _ENDED:
                os._exit(1)  # So an earlier snapshot takes over.
            self._go_back(running, _ENDED, Next.STOP)

    def _go_back(self, running: _Running, reason: str, next_step: Next) -> NoReturn:
        """Pauses the statement at its last safe point, or at an earlier one if that has been tried."""
        modules = running.before_clock if "the clock" in reason else running.last_safe
        earlier = self._pauses.get(running.index)
        if running.statement.is_optional or (next_step is Next.STOP and len(self._running) > 1):
            modules, next_step = 0, Next.STOP  # Else its rest would come before that of an earlier one.
        elif self._watcher.hiding():
            modules, next_step = 0, Next.STOP  # That lasts only if the script itself runs the import.
        elif earlier and next_step is Next.TRY:
            latest = self._snapshots.latest
            modules = min(modules, latest.modules) if latest.statement == running.index else 0
        self._go_back_to(running, ImportPause(modules, reason, next_step))

    def _go_back_to(self, running: _Running, pause: ImportPause) -> NoReturn:
        self._is_importing, running.before_rest = False, None  # Exit handlers are about to run.
        logger.debug("`%s` %s: %s", running.statement.text, pause.reason, pause.next)
        pauses = {index: each for index, each in self._pauses.items() if index < running.index}
        note = {index: dataclasses.asdict(each) for index, each in {**pauses, running.index: pause}.items()}
        self._snapshots.go_back(ImportPosition(running.index, pause.modules), json.dumps(note))

    def _pause_if_due(self, running: _Running, just_loaded: str = "") -> bool:
        """Pauses the statement if this is its place. Tells whether to go on, in a trial or a worker."""
        pause = self._pauses.get(running.index)
        if pause is None or pause.modules != running.modules:
            return True
        self._is_importing = False
        _bind_to_package(just_loaded)
        unfinished = _with_submodules(cpython.modules_under_way() - self._just_loaded) - self.unfinished
        is_nested = len(self._running) > 1 and running.modules > 0
        if pause.next == Next.TRY and (is_nested or any(each.is_worth_it() for _, each in self._queue)):
            self._take_snapshot(running)
            if (pause := self._pauses[running.index]).next == Next.TRY:
                self._begin_trial(running, unfinished)
                return True
        if running.statement.is_optional and pause.reason != _ENDED:
            return False
        self.warnings.append(_warning(running, pause))
        if pause.next != Next.GO_ON:
            self._queue.clear()
            if not running.modules:
                return False  # The script gets there by itself.
        running.variables = cpython.raw_variables()
        self.variables_read |= self._watcher.sources.variables_read
        self.unfinished |= unfinished
        with shared_state.watched_for_use(unfinished, self._on_early_use):
            self.import_rest()
            if not self.is_worker:
                self._serve()
                self.is_worker = True
        if pause.next == Next.GO_ON:
            running.before_rest = SharedState(pause.modules_seen, unfinished)
        return True

    def _on_early_use(self, name: str) -> None:
        """Deals with a later statement's use of a module that a paused one has yet to finish."""
        running, reason = self._running[-1], f"needs {name}"
        if self.is_worker:
            self._start_cold(f"`{running.statement.text}` {reason}; {_ADVICE}")
        if self._is_importing or running.before_rest:
            self._go_back(running, reason, Next.STOP)

    def _begin_trial(self, running: _Running, unfinished: set[str]) -> None:
        os.environ.update(_IN_A_TRIAL)
        self._watcher.sources.variables_read = set()
        running.before_rest = SharedState(list(sys.modules), unfinished)
        die_in(TRIAL_DEADLINE)

    def _finish_trial(self, running: _Running, before: SharedState, error: BaseException | None) -> NoReturn:
        die_in(0)
        pause = self._pauses[running.index]
        if change := _in_words(error) if error else before.first_change():
            is_news = not error and change != pause.reason.partition(" (")[0]
            self._go_back(running, f"{pause.reason}, and {change}" if is_news else pause.reason, Next.STOP)
        covers = [index for index, each in self._queue if each.is_loaded()]
        read, seen = list(self._watcher.sources.variables_read), list(sys.modules)
        self._go_back_to(running, ImportPause(pause.modules, pause.reason, Next.GO_ON, read, seen, covers))

    def _finish_in_worker(self, running: _Running, error: BaseException | None) -> None:
        # With a real rank it may do what it did not in the trial.
        before, text = running.before_rest, running.statement.text
        if not isinstance(error, KeyboardInterrupt):  # A new start would not know that it was to stop.
            if before and (change := _in_words(error) if error else before.first_change()):
                self._start_cold(f"`{text}` {change}; {_ADVICE}")
            if hiding := self._watcher.hiding():
                self._start_cold(f"`{text}` {hiding}")
        if error and not running.statement.is_asked_for:  # --preload has no line in the script.
            running.statement.raise_in_script(error)


def _importing_module() -> str:
    """Returns the name of the innermost module whose own code is running."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")) if frame else ""


def _in_words(error: BaseException) -> str:
    if isinstance(error, UnsafeImport):
        return str(error)
    return f"raises {type(error).__name__}: {error}".splitlines()[0]


def _warning(running: _Running, pause: ImportPause) -> str:
    if pause.next == Next.GO_ON:
        does = "skips the rest of" if running.modules else "skips"
    else:
        does = "stops in" if running.modules else "stops before"
    return f"warm start {does} `{running.statement.text}`: it {pause.reason}"


def _bind_to_package(name: str) -> None:
    """Makes a module that has just been loaded an attribute of its package, as Python is about to."""
    package, _, last = name.rpartition(".")
    if package in sys.modules and name in sys.modules:
        namespace_of(sys.modules[package]).setdefault(last, sys.modules[name])


def _with_submodules(names: set[str]) -> set[str]:
    prefixes = tuple(f"{name}." for name in names)
    # Some packages list another's module under a name of their own, as `requests.packages` does.
    inside = (name for name in list(sys.modules) if name.startswith(prefixes))
    return names | {name for name in inside if namespace_of(sys.modules[name]).get("__name__") == name}
