"""Runs the script's leading imports in the fork server, which meanwhile looks to them like a worker."""

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple, NoReturn

from reconvene._compat import cpython
from reconvene._compat.linux import PR_SET_CHILD_SUBREAPER, prctl
from reconvene.forkserver import heap, hooks, modules, shortcuts
from reconvene.forkserver.fork_safety import ImportWatcher
from reconvene.forkserver.import_plan import ImportPlan
from reconvene.forkserver.importer import Importer
from reconvene.forkserver.inputs import ImportInputs
from reconvene.forkserver.parent import BLOCKED_SIGNALS
from reconvene.forkserver.patches import Patches
from reconvene.forkserver.randomness import RandomGenerators
from reconvene.forkserver.script_analysis import ScriptAnalysis
from reconvene.forkserver.snapshots import Snapshots
from reconvene.forkserver.statements import RECOVERY, Statement, to_preload
from reconvene.ipc.spawn_protocol import Preload, Preloaded

# Makes torch.cuda.is_available() leave the driver alone, which could not be forked afterwards.
FORK_SAFE_CUDA_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"


class PreloadError(Exception):
    """Says why no fork of this process would be like a cold worker, even before any import."""


class ScriptImports(NamedTuple):
    """What reading the user's code has found, and the statements to preload for it."""

    plan: ImportPlan
    analysis: ScriptAnalysis
    statements: list[Statement]


def read_script(request: Preload) -> ScriptImports:
    """Reads the script and the user's modules as they are now."""
    with _script_folder_first(request.script):
        plan = ImportPlan(script=request.script, module=request.module)
        analysis = ScriptAnalysis(plan)
        return ScriptImports(plan, analysis, to_preload(plan, analysis, request))


class Preloader:
    """Carries out a `Preload` request, and keeps what each fork must then put right."""

    imports: ScriptImports

    def __init__(self, request: Preload, snapshots: Snapshots) -> None:
        self.request = request
        self._snapshots = snapshots
        self.generators = RandomGenerators()
        self.modules_with_rank: set[str] = set()
        self.prefork_size = 0
        self.inputs = ImportInputs() if request.is_kept else None
        self.variables_used: set[str] = set()
        """Those that the imports were seen to read or to set."""
        self.has_read_arguments = True
        self._warnings: list[str] = []

    def run(
        self, our_modules: set[str], serve: Callable[[Preloaded], None], start_cold: Callable[[str], NoReturn]
    ) -> None:
        """Imports what it can and calls `serve`, perhaps inside an import, which the worker then finishes.

        Raises PreloadError or UnsupportedRelease if nothing can be preloaded.
        """
        request = self.request
        cpython.probe_for_warm_start()
        sys.path[:] = request.import_path or sys.path
        hooks.before_imports()

        def stop_and_serve() -> None:
            watching.close()
            self._snapshots.discard()
            serve(self._result(watcher, importer))

        with _script_folder_first(request.script), contextlib.ExitStack() as watching:
            watching.enter_context(heap.frozen_afterwards())
            watching.enter_context(_like_a_worker())
            _refuse_shadowing(our_modules)
            plan, _, statements = self.imports = read_script(request)
            watcher = ImportWatcher(request.per_worker_variables, self.generators, self.inputs)
            importer = Importer(statements, watcher, self._snapshots, stop_and_serve, start_cold)
            with _main_named(plan, request), watching.enter_context(Patches()) as patches:
                _keep_torch_from_cuda(patches)
                shortcuts.take(patches)
                watcher.watch(patches)
                importer.watch(patches)
                self._snapshots.watch(patches)
                importer.import_rest()
        if not importer.is_worker:
            stop_and_serve()

    def plan_for(self, request: Preload, imports: ScriptImports) -> tuple[tuple[str, ...], bool]:
        """Sets `prefork_size` for a job, and returns its warnings and whether its script may use torch."""
        (plan, analysis, _), warnings = imports, list(self._warnings)
        self.prefork_size = request.processes_per_restart
        # A recovery needs one worker. So may the function that `rc.launch` runs, which we cannot analyse.
        if RECOVERY in request.extra_modules:
            self.prefork_size = 1
        elif analysis.recovers:
            self.prefork_size = min(self.prefork_size, 1)
        if "torch" in analysis.libraries and "torch" not in sys.modules and plan.stopped_at and not warnings:
            warnings.append(
                f"warm start stops before `import torch`: the leading imports end at {plan.stopped_at}; "
                "import it before that, or pass --preload torch if the order does not matter"
            )
        return tuple(warnings), bool(analysis.libraries or request.extra_modules or not plan.main)

    def _result(self, watcher: ImportWatcher, importer: Importer) -> Preloaded:
        self._warnings, sources = importer.warnings, watcher.sources
        self.modules_with_rank = sources.modules_with_rank
        self.variables_used = importer.variables_read | sources.variables_set
        if self.inputs:
            self.has_read_arguments = sources.has_read_arguments
            self.inputs.seal(modules.first_on_path(self.request.script))
        warnings, may_use_torch = self.plan_for(self.request, self.imports)
        return Preloaded(
            pid=os.getpid(),
            has_torch="torch.distributed" in sys.modules.keys() - importer.unfinished,
            may_use_torch=may_use_torch,
            is_inside_import=bool(importer.unfinished),
            warnings=warnings,
            files=modules.loaded_packages(),
        )


def _refuse_shadowing(our_modules: set[str]) -> None:
    """Raises if a worker would get a module that we have imported, where a cold one gets the user's."""
    packages = {name.partition(".")[0] for name in our_modules} - {"reconvene"}
    for name in sorted(packages):
        if file := modules.beside_script(name):
            raise PreloadError(f"`import {name}`: {file} hides the standard library's")


@contextlib.contextmanager
def _script_folder_first(script: str | None) -> Iterator[None]:
    """Puts the script's folder on `sys.path` for a while. Python does so itself before it runs the script."""
    if sys.flags.safe_path:
        yield
        return
    folder = modules.first_on_path(script)
    sys.path.insert(0, folder)
    yield
    if folder in sys.path:
        sys.path.remove(folder)


@contextlib.contextmanager
def _main_named(plan: ImportPlan, request: Preload) -> Iterator[None]:
    """Gives `__main__.__file__` and `sys.argv[0]` the values that they have while the script runs."""
    main, launcher = sys.modules["__main__"], sys.argv[0]
    if plan.main:
        main.__file__ = os.path.abspath(plan.main.path)
    if request.through_runpy:
        del sys.argv[0]
    elif request.module and plan.main:
        sys.argv[0] = plan.main.path
    yield
    vars(main).pop("__file__", None)
    if request.through_runpy:
        sys.argv.insert(0, launcher)
    elif request.module:
        sys.argv[:1] = [launcher]


@contextlib.contextmanager
def _like_a_worker() -> Iterator[None]:
    """Unblocks signals as in a worker, but adopts orphans."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, BLOCKED_SIGNALS)  # What an import starts inherits the mask.
    prctl(PR_SET_CHILD_SUBREAPER, 1)  # So that a daemon which it starts is seen as our child.
    yield
    prctl(PR_SET_CHILD_SUBREAPER, 0)
    signal.pthread_sigmask(signal.SIG_BLOCK, BLOCKED_SIGNALS)


def _keep_torch_from_cuda(patches: Patches) -> None:
    """Sets the variable for that while the patches last. It stays if a library sets it, as DeepSpeed does."""
    written = {name for name in [FORK_SAFE_CUDA_CHECK] if name in os.environ}
    os.environ.setdefault(FORK_SAFE_CUDA_CHECK, "1")
    patches.callback(lambda: FORK_SAFE_CUDA_CHECK in written or os.environ.pop(FORK_SAFE_CUDA_CHECK, ""))
    for method in ("__setitem__", "setdefault"):
        patches.observe(type(os.environ), method, before=lambda _, key, *__, **___: written.add(key))
