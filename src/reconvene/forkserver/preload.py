"""Runs the script's leading imports in the fork server, which meanwhile looks to them like a worker."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator

from reconvene import log
from reconvene._compat import cpython
from reconvene._compat.linux import PR_SET_CHILD_SUBREAPER, prctl
from reconvene._compat.torch import releases, warm_start
from reconvene.forkserver import heap, hooks, modules
from reconvene.forkserver.fork_safety import ImportWatcher, UnsafeImport
from reconvene.forkserver.import_plan import ImportPlan
from reconvene.forkserver.parent import BLOCKED_SIGNALS
from reconvene.forkserver.patches import Patches
from reconvene.forkserver.randomness import RandomGenerators
from reconvene.forkserver.script_analysis import ScriptAnalysis
from reconvene.ipc.spawn_protocol import Preload, Preloaded

logger = log.get_logger(__name__)

RECOVERY = "reconvene.recovery.api"
# Makes torch.cuda.is_available() leave the driver alone, which could not be forked afterwards.
FORK_SAFE_CUDA_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
# The file and line of an import that is not the script's.
_NOWHERE = ("<preload>", 1)


class PreloadError(Exception):
    """This process must not be forked. Another can run the first `safe_imports` imports."""

    def __init__(self, reason: str, safe_imports: int = 0) -> None:
        super().__init__(reason)
        self.safe_imports = safe_imports


class Preloader:
    """Carries out a `Preload` request, and keeps what each fork must then put right."""

    def __init__(self, request: Preload) -> None:
        self._request = request
        self.generators = RandomGenerators()
        self.modules_with_rank: set[str] = set()
        self.prefork_size = request.processes_per_restart

    def run(self, our_modules: set[str]) -> Preloaded:
        """Imports what it can. Raises PreloadError or UnsupportedRelease if forking is then not safe."""
        request = self._request
        cpython.probe_for_warm_start()
        sys.path[:] = request.import_path or sys.path
        hooks.before_imports()
        with heap.frozen_afterwards(), _like_a_worker(), _script_folder_first(request.script):
            _refuse_shadowing(our_modules)
            plan = ImportPlan(script=request.script, module=request.module)
            analysis = ScriptAnalysis(plan)
            watcher = ImportWatcher(request.per_worker_variables, self.generators)
            with _main_named(plan, request), Patches() as patches:
                _keep_torch_from_cuda(patches)
                watcher.watch(patches)
                self._import_all(plan, analysis, watcher)
        self.modules_with_rank = watcher.sources.modules_with_rank
        # A recovery needs one worker. So may the function that `rc.launch` runs, which we cannot analyse.
        if RECOVERY in request.extra_modules:
            self.prefork_size = 1
        elif analysis.recovers:
            self.prefork_size = min(self.prefork_size, 1)
        warning = ""
        is_torch_left_out = "torch" in analysis.libraries and "torch" not in sys.modules
        if is_torch_left_out and plan.stopped_at and request.max_imports is None:
            warning = (
                f"warm start stops before `import torch`: the leading imports end at {plan.stopped_at}; "
                "import it before that, or pass --preload torch if the order does not matter"
            )
        may_use_torch = bool(analysis.libraries or request.extra_modules or not plan.main)
        has_torch, read = "torch.distributed" in sys.modules, frozenset(watcher.sources.variables_read)
        return Preloaded(has_torch, may_use_torch, read, warning, modules.loaded_packages())

    def _import_all(self, plan: ImportPlan, analysis: ScriptAnalysis, watcher: ImportWatcher) -> None:
        extra = [f"import {name}" for name in self._request.extra_modules]
        statements = [*plan.statements, *extra]
        asked_for = range(len(plan.statements), len(statements))
        imports_torch = any(each.split()[1].partition(".")[0] == "torch" for each in statements)
        if imports_torch and "reconvene" in analysis.libraries:
            # `import reconvene` loads these only when they are used, which a replacement has no time for.
            statements.append(f"import {RECOVERY}")
            if analysis.checkpoints:
                statements.append("import reconvene.recovery.checkpoint.last_save")
        for index, statement in enumerate(statements[: self._request.max_imports]):
            watcher.allows_users_modules = index in asked_for
            _import(index, statement, watcher, *plan.statements.get(statement, _NOWHERE))
        watcher.allows_users_modules = False
        if self._request.max_imports is None:
            _import_compiler(len(statements), analysis, watcher)


def _import_compiler(index: int, analysis: ScriptAnalysis, watcher: ImportWatcher) -> None:
    """Imports torch's compiler, as every optimizer does, since that takes as long as torch itself.

    The script would get there only later, perhaps after setting variables that the compiler reads.
    """
    is_missing = "torch" in sys.modules and warm_start.COMPILER not in sys.modules
    if not is_missing or not analysis.trains or analysis.sets_unknown_variables:
        return
    statement = f"import {warm_start.COMPILER}"
    sources = watcher.sources
    read_before, sources.variables_read = sources.variables_read, set()
    _import(index, statement, watcher, *_NOWHERE)
    if clash := sources.variables_read & analysis.variables_set:
        raise PreloadError(f"`{statement}`: it reads {min(clash)}, which the script sets", index)
    sources.variables_read |= read_before
    for name in warm_start.modules_of_first_step():
        _import(index, f"import {name}", watcher, *_NOWHERE)


def _import(index: int, statement: str, watcher: ImportWatcher, path: str, line: int) -> None:
    """Runs one import statement as if it stood at this line, so that a warning names the script."""
    logger.debug("preloading `%s`", statement)
    try:
        try:
            exec(compile("\n" * (line - 1) + statement, path, "exec"), {"__name__": "__main__"})
            releases.put_off_template_folder()
        finally:
            watcher.check()  # What it finds, such as a read of RANK, may be why the import has raised.
    except UnsafeImport as problem:
        raise PreloadError(f"`{statement}`: it {problem}", index) from None
    except BaseException as error:
        summary = f"{type(error).__name__}: {error}".splitlines()[0]
        raise PreloadError(f"`{statement}`: it raises {summary}", index) from None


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
    """Sets the variable for that while the patches last. It stays if a library sets it, as Lightning does."""
    written = {name for name in [FORK_SAFE_CUDA_CHECK] if name in os.environ}
    os.environ.setdefault(FORK_SAFE_CUDA_CHECK, "1")
    patches.callback(lambda: FORK_SAFE_CUDA_CHECK in written or os.environ.pop(FORK_SAFE_CUDA_CHECK, ""))
    patches.observe(type(os.environ), "__setitem__", before=lambda _, name, __: written.add(name))
