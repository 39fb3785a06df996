"""The rules of CONTRIBUTING.md that ruff, mypy and import-linter cannot check."""

import ast
import collections
import graphlib
import re

import grimp
import pytest

from tests.support import ROOT

SOURCE = ROOT / "src" / "reconvene"
# These cannot import the log: two run before reconvene is on the path, and one is the log.
WITHOUT_LOG = {"run_path.py", "sitecustomize.py", "log.py"}
# Horovod and the two frameworks' users know these names, and Dask finds a Worker's settings by its name.
PUBLIC_TWINS = {"State", "ProcessSet", "ReconveneCallback", "Worker"}


@pytest.fixture(scope="module")
def nodes():
    trees = {path.relative_to(SOURCE): ast.parse(path.read_text()) for path in SOURCE.rglob("*.py")}
    return [(path, node) for path, tree in trees.items() for node in ast.walk(tree)]


def places(nodes, is_wrong):
    return [f"{path}:{node.lineno}" for path, node in nodes if is_wrong(path, node)]


def test_every_swallowed_exception_is_used_or_logged(nodes):
    def is_silent(path, node):
        if not isinstance(node, ast.ExceptHandler) or path.name in WITHOUT_LOG:
            return False
        # ruff sees to it that a name is used.
        return not node.name and not any(isinstance(each, ast.Raise) for each in ast.walk(node))

    assert places(nodes, is_silent) == []


def test_every_class_has_a_docstring(nodes):
    assert places(nodes, lambda _, node: isinstance(node, ast.ClassDef) and not ast.get_docstring(node)) == []


def test_a_class_name_means_one_thing(nodes):
    homes = collections.defaultdict(set)
    for path, node in nodes:
        if isinstance(node, ast.Module):
            for each in node.body:
                if isinstance(each, ast.ClassDef) and each.name not in PUBLIC_TWINS:
                    homes[each.name].add(str(path))
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def test_a_conditional_expression_is_no_statement(nodes):
    assert (
        places(nodes, lambda _, node: isinstance(node, ast.Expr) and isinstance(node.value, ast.IfExp)) == []
    )


def test_nothing_is_multiplied_by_a_condition(nodes):
    def is_condition(node):
        reads_as_one = re.match(r"bool\(|not |([\w.]*\.)?_?(is|has|may|can)_\w+$", ast.unparse(node))
        return reads_as_one or isinstance(node, ast.Compare)

    def is_wrong(_, node):
        is_product = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)
        return is_product and (is_condition(node.left) or is_condition(node.right))

    assert places(nodes, is_wrong) == []


def test_imports_form_no_circle():
    graph = grimp.build_graph("reconvene", cache_dir=None)
    # The package itself imports its public names only at their first use.
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules - {"reconvene"}}
    assert set(graphlib.TopologicalSorter(imports).static_order()) == graph.modules


# Each file that may unpickle, with what keeps a stranger's pickle from running there.
UNPICKLING = {
    "recovery/pickles/signing.py": "it checks the signature",
    "recovery/flat_values.py": "a treespec is this process's own, came signed, or was verified by `resuming`",
    "recovery/memory/files.py": "the agent's own files, and `mirroring` has authenticated what they mirror",
    "recovery/checkpoint/export.py": "its unpickler has only inert classes",
    "recovery/checkpoint/format_1.py": "its unpickler has no globals",
    "recovery/checkpoint/saver.py": "a worker's settings, over the agent's socket",
    "recovery/data/readers.py": "samples from this process's own children",
    "_compat/torch/checkpoint.py": "its unpickler has only inert classes",
    "_compat/torch/releases.py": "metadata that this process has just pickled",
    "horovod/torch/elastic/state.py": "the bytes came signed, or it loads only weights",
    "frameworks/trainer_loop.py": "it loads only weights",
    "horovod/call.py": "the caller's own files, which come over ssh",
    "launching/serialization.py": "a caller and its ranks, over their own sockets",
    "testing/rank_hooks.py": "code that this process has just compiled",
}


def test_nothing_else_unpickles(nodes):
    loading = re.compile(
        r"(\w*pickle|dill|marshal|torch|numpy|joblib)\.(loads?|_?Unpickler)$"
        r"|[\w.]*\.(read_metadata|\w+_object_list)$|(torch\.distributed|dist)\.\w*gather_object$"
    )

    def names_of(node):
        if isinstance(node, ast.ImportFrom):
            return [f"{node.module}.{alias.name}" for alias in node.names]
        return [ast.unparse(node)] if isinstance(node, ast.Attribute) else []

    assert {str(path) for path, node in nodes if any(map(loading.match, names_of(node)))} == UNPICKLING.keys()
