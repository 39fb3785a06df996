"""Reads all of the user's code, and not only its first lines, for what it says about the job."""

import ast
import sys

from reconvene.forkserver import modules
from reconvene.forkserver.import_plan import ImportPlan, ParsedModule, imported_names, last_name, lineage

MAX_FILES = 300
# Using any of these imports torch's compiler.
TRAINING_NAMES = frozenset(
    {"optim", "DistributedDataParallel", "Trainer", "Accelerator", "fully_shard", "Fabric"}
)
_STATES = ("State", "TorchState", "ObjectState")
_READS_ALL = ("dict", "list", "print", "sorted", "str")
_SETS_ONE = ("setdefault", "pop", "putenv", "unsetenv")


class ScriptAnalysis:
    """The libraries, names and variables that the script and the user's modules behind it use."""

    def __init__(self, plan: ImportPlan) -> None:
        self._names: set[str] = set()
        self.texts: set[str] = set()
        """Its strings, and its calls' keywords."""
        self.variables_set: set[str] = set()
        self.sets_unknown_variables = False
        self.libraries: list[str] = []
        """Installed packages, outside the standard library, that are imported anywhere."""
        to_read = [plan.main] if plan.main else []
        seen: set[str] = set()
        for source in to_read:
            for name in self._read(source):
                unseen = [module for module in lineage(name) if module not in seen]
                seen.update(unseen)
                if unseen and plan.is_users(name):
                    to_read += filter(None, map(plan.source_of, unseen))
                elif unseen and "." not in unseen[0] and _is_third_party(unseen[0]):
                    self.libraries.append(unseen[0])
            if len(to_read) > MAX_FILES:
                self.sets_unknown_variables = True
                break

    @property
    def trains(self) -> bool:
        """Whether the script seems to make an optimizer."""
        return not self._names.isdisjoint(TRAINING_NAMES) or any(n.endswith("Trainer") for n in self._names)

    def mentions(self, library: str) -> bool:
        """Tells whether the script or its arguments name a library, as `WandbLogger` does."""
        words = (*self._names, *self.texts, *(each.rpartition("=")[2] for each in sys.argv[1:]))
        return any(word.lstrip("-").lower().startswith(library) for word in (*words, *sys.argv[1:]))

    @property
    def checkpoints(self) -> bool:
        """Whether the script seems to use our checkpoints."""
        return "checkpoint_to" in self._names

    @property
    def recovers(self) -> bool:
        """Whether the script seems to have an elastic function. A wrong guess costs only time or memory."""
        has_state = not self._names.isdisjoint(_STATES)
        return has_state and "elastic" in self._names and bool({"reconvene", "horovod"} & {*self.libraries})

    def _read(self, source: ParsedModule) -> list[str]:
        imported = []
        for node in ast.walk(source.tree):
            match node:
                case ast.Import() | ast.ImportFrom():
                    imported += imported_names(node, source)
                case ast.Subscript(value, key, ast.Store() | ast.Del()) if last_name(value) == "environ":
                    self._sets(key)
                case ast.AugAssign(target) if last_name(target) == "environ":
                    self._sets(node.value)
                case ast.Assign(value=value) | ast.Return(value) if value and last_name(value) == "environ":
                    self.sets_unknown_variables = True
                case ast.alias("environ", str()):
                    self.sets_unknown_variables = True
                case ast.Call():
                    self._read_call(node)
                case ast.Attribute(attr=name) | ast.Name(id=name):
                    self._names.add(name)
                case ast.Constant(str(text)) | ast.keyword(str(text)):
                    self.texts.add(text)
        self._names.update(part for name in imported for part in name.split("."))
        return imported

    def _read_call(self, call: ast.Call) -> None:
        method = last_name(call.func)
        on_environ = isinstance(call.func, ast.Attribute) and last_name(call.func.value) == "environ"
        handed_over = method not in _READS_ALL and any(last_name(each) == "environ" for each in call.args)
        if method == "load_dotenv" or handed_over:
            self.sets_unknown_variables = True
        elif on_environ and method == "update":
            for key in [*call.args, *(ast.Constant(keyword.arg) for keyword in call.keywords)]:
                self._sets(key)
        elif call.args and method in _SETS_ONE and (on_environ or method.endswith("env")):
            self._sets(call.args[0])

    def _sets(self, key: ast.expr | None) -> None:
        match key:
            case ast.Constant(str(name)):
                self.variables_set.add(name)
            case ast.Dict(keys):
                for each in keys:
                    self._sets(each)
            case _:
                self.sets_unknown_variables = True


def _is_third_party(name: str) -> bool:
    return name not in sys.stdlib_module_names and modules.locate(name) is not None
