"""The import statements that the fork server runs: the script's, and its libraries' later ones."""

import ast
import builtins
import itertools
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from reconvene._compat.torch import warm_start
from reconvene.forkserver import modules
from reconvene.forkserver.import_plan import ImportPlan
from reconvene.forkserver.script_analysis import ScriptAnalysis
from reconvene.forkserver.shared_state import namespace_of
from reconvene.ipc.spawn_protocol import Preload

RECOVERY = "reconvene.recovery.api"


@dataclass(frozen=True)
class Statement:
    """One import statement, with its place in the user's code if it has one."""

    text: str
    path: str = "<preload>"
    line: int = 1
    is_asked_for: bool = False
    """It is from --preload, and so may be one of the user's own modules."""
    follows: str = ""
    """If the script would only get to it later: the module that would import it."""
    must_not_read: frozenset[str] = frozenset()

    @property
    def module(self) -> str:
        """The module that it names."""
        return self.text.split()[1]

    @property
    def is_optional(self) -> bool:
        """Whether it is preloaded in full or not at all, since a worker may never need it."""
        return bool(self.follows)

    @property
    def is_pythons(self) -> bool:
        """Whether it names a module of the standard library."""
        return self.module.partition(".")[0] in sys.stdlib_module_names

    def is_wanted(self) -> bool:
        """Tells whether to run it now. An optional one must be installed, and what it follows loaded."""
        if not self.is_optional:
            return True
        if self.follows not in sys.modules or self.module in sys.modules:
            return False
        spec = None if modules.beside_script(self.module.partition(".")[0]) else modules.locate(self.module)
        return spec is not None and modules.is_library(spec)

    def is_worth_it(self) -> bool:
        """Tells whether it has enough to load to pay for a trial of an unsafe one before it."""
        is_small = self.is_pythons or self.module in warm_start.MODULES_OF_FIRST_STEP
        return not is_small and not self.is_loaded() and self.is_wanted()

    def is_loaded(self) -> bool:
        """Tells whether running it would do no more than bind names."""
        (tree,) = ast.parse(self.text).body
        names = {alias.name for alias in tree.names} - {"*"} if isinstance(tree, ast.ImportFrom) else set()
        return self.module in sys.modules and names <= namespace_of(sys.modules[self.module]).keys()

    def run(self) -> BaseException | None:
        """Runs it as if at its line, so that a warning names the script. Returns what it has raised."""
        try:
            exec(compile("\n" * (self.line - 1) + self.text, self.path, "exec"), {"__name__": "__main__"})
        except BaseException as error:
            return error
        return None

    def raise_in_script(self, error: BaseException) -> None:
        """Has the script get this error of `run` at the statement, as a second try could end another way."""
        original, is_raised = builtins.__import__, False
        frames = error.__traceback__
        for _ in ("run", "the statement"):
            frames = frames and frames.tb_next

        def import_or_raise(name: str, *arguments: Any, **keywords: Any) -> Any:
            nonlocal is_raised
            importer = arguments[0].get("__file__") if arguments and arguments[0] else None
            if is_raised or name != self.module or os.path.abspath(importer or "") != self.path:
                return original(name, *arguments, **keywords)
            is_raised = True
            if builtins.__import__ is import_or_raise:
                builtins.__import__ = original
            raise error.with_traceback(frames)

        builtins.__import__ = import_or_raise


def to_preload(plan: ImportPlan, analysis: ScriptAnalysis, request: Preload) -> list[Statement]:
    """Returns all statements, in the order in which to run them."""
    statements = [Statement(text, *place) for text, place in plan.statements.items()]
    statements += [Statement(f"import {name}", is_asked_for=True) for name in request.extra_modules]
    # The script would get to these only later, perhaps after setting variables that they read.
    variables = frozenset(analysis.variables_set)
    for name, follows in _late_imports(analysis, request.variables):
        statements.append(Statement(f"import {name}", follows=follows, must_not_read=variables))
    return statements


def _late_imports(analysis: ScriptAnalysis, variables: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yields what libraries import once they are used, each with a module that shows that they are there."""
    if "reconvene" in analysis.libraries:
        yield RECOVERY, "torch"
        if analysis.checkpoints:
            yield "reconvene.recovery.checkpoint.last_save", "torch"
    if not analysis.trains or analysis.sets_unknown_variables:
        return
    yield warm_start.COMPILER, "torch"
    for name in warm_start.MODULES_OF_FIRST_STEP:
        yield name, warm_start.COMPILER
    # accelerate imports these to prepare a model and a loader.
    for name in ("torch.distributed.algorithms.ddp_comm_hooks", "torchdata.stateful_dataloader"):
        yield name, "accelerate.accelerator"
    # accelerate imports it to unwrap a model, which Trainer always does.
    yield "deepspeed", "transformers.trainer"
    if analysis.mentions("deepspeed") or variables.get("ACCELERATE_USE_DEEPSPEED") == "true":
        # Its engine imports these, and the second imports torch's inductor.
        for name in ("module_inject.auto_ep_layer", "runtime.zero.muon.muon_optimizer"):
            yield f"deepspeed.{name}", "deepspeed"
    # Lightning imports each that is installed, to ask whether a folder is in it.
    for package, name in itertools.product(
        ("lightning.fabric", "lightning_fabric"), ("adlfs", "gcsfs", "s3fs")
    ):
        yield name, f"{package}.utilities.cloud_io"
    for tracker, name in (("wandb", "wandb"), ("tensorboard", "torch.utils.tensorboard")):
        if analysis.mentions(tracker):
            yield name, "torch"
    yield "wandb.apis.public", "wandb"  # For `wandb.init`, unless it is offline.
