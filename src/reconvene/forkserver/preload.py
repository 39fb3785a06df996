"""Runs the planned imports, watching each."""

import importlib.util
import sys
from importlib.machinery import PathFinder
from typing import NamedTuple

from reconvene._compat.torch import releases
from reconvene.forkserver import modules
from reconvene.forkserver.fork_safety import Hazard, Watch
from reconvene.forkserver.import_plan import ImportPlan
from reconvene.forkserver.script_analysis import ScriptAnalysis

RECOVERY = "reconvene.recovery.api"
COMPILER = "import torch._dynamo"
# What an optimizer's first step imports, in the releases that have it.
FIRST_STEP = "torch.profiler._cupti_monitor"


class Step(NamedTuple):
    statement: str
    path: str = "<preload>"
    line: int = 1
    asked_for: str = ""
    """The module, if it comes from --preload."""


class Tainted(Exception):
    """This process must not be forked. Another can run the first `safe_steps` steps."""

    def __init__(self, safe_steps: int | None, reason: str) -> None:
        super().__init__(reason)
        self.safe_steps = safe_steps


def preload(
    plan: ImportPlan, survey: ScriptAnalysis, asked_for: list[str], limit: int | None, watch: Watch
) -> str:
    """Returns a remark for the user, if the script's own statements kept a library out."""
    steps = [
        *(Step(statement, *place) for statement, place in plan.statements.items()),
        *(Step(f"import {name}", asked_for=name) for name in asked_for),
    ]
    imports_torch = any(step.statement.split()[1].partition(".")[0] == "torch" for step in steps)
    if imports_torch and "reconvene" in survey.libraries:
        # `import reconvene` loads these only when they are used, which a replacement has no time for.
        steps.append(Step(f"import {RECOVERY}"))
        steps += [Step("import reconvene.recovery.checkpoint.last_save")] * survey.checkpoints
    for index, step in enumerate(steps[:limit]):
        _run(index, step, watch)
    # Every optimizer imports torch._dynamo, which takes as long as torch. But the script would get
    # there only later, perhaps after setting variables that it reads.
    compiler_is_next = limit is None and survey.trains and not survey.sets_unknown_variables
    if compiler_is_next and "torch" in sys.modules and "torch._dynamo" not in sys.modules:
        read_before, watch.variables_read = watch.variables_read, set()
        _run(len(steps), Step(COMPILER), watch)
        if clash := watch.variables_read & survey.variables_set:
            raise Tainted(len(steps), f"`{COMPILER}`: it reads {min(clash)}, which the script sets")
        watch.variables_read |= read_before
        if importlib.util.find_spec(FIRST_STEP):
            _run(len(steps), Step(f"import {FIRST_STEP}"), watch)
    late = [name for name in survey.libraries if name not in sys.modules]
    if limit is None and plan.stopped_at and "torch" in late:
        return (
            f"`import torch`: the leading imports end at {plan.stopped_at}; "
            "import it before that, or pass --preload torch if the order does not matter"
        )
    return ""


def refuse_shadowing(ours: set[str]) -> None:
    """A worker would get the module that we imported, where a cold one gets the user's."""
    for name in sorted({name.partition(".")[0] for name in ours} - {"reconvene", *sys.builtin_module_names}):
        spec = PathFinder.find_spec(name, sys.path[:1])
        if spec and spec.has_location and not modules.is_library(spec):
            raise Tainted(None, f"`import {name}`: {spec.origin} hides the standard library's")


def _run(index: int, step: Step, watch: Watch) -> None:
    watch.allowed_users_module = step.asked_for
    try:
        try:
            # Placed, so that a warning names the script's line.
            exec(
                compile("\n" * (step.line - 1) + step.statement, step.path, "exec"), {"__name__": "__main__"}
            )
            releases.put_off_template_folder()
        finally:
            watch.check()  # A hazard, such as reading RANK, may be why it raised.
    except Hazard as hazard:
        raise Tainted(index, f"`{step.statement}`: it {hazard}") from None
    except BaseException as error:
        summary = f"{type(error).__name__}: {error}".splitlines()[0]
        raise Tainted(index, f"`{step.statement}`: it raises {summary}") from None
