"""A cold worker has the hooks of a warm one, and neither its script nor its children see how they came."""

import json
import os
import sys

import pytest

LOOK = """
    import json, os, subprocess, sys
    import random
    child = "import faulthandler, os; print(faulthandler.is_enabled(), os.getenv('PYTHONPATH'))"
    print(json.dumps({
        "path": [sys.path, os.getenv("PYTHONPATH")],
        "child": subprocess.getoutput(f'{sys.executable} -c "{child}"'),
        "customized": getattr(sys.modules.get("sitecustomize"), "seen", "sitecustomize" in sys.modules),
        "own_random": hasattr(random, "is_mine"),
        "hooks": __import__("faulthandler").is_enabled(),
    }))
"""


@pytest.mark.parametrize(
    ("path", "first", "has_hooks"),
    [
        (None, "", True),
        ("", "", True),
        ("custom", "", True),
        (None, "export PYTHONPATH=$PYTHONPATH:custom;", True),
        ("custom", "export PYTHONPATH=more:$PYTHONPATH;", True),
        (None, "export PYTHONPATH=${PYTHONPATH:-custom};", False),
    ],
)
def test_python_under_a_wrapper(launch, write, path, first, has_hooks):
    write("custom/sitecustomize.py", "import os, sys\nseen = [os.getenv('PYTHONPATH'), list(sys.path)]")
    write("app/random.py", "is_mine = True")
    del launch.env["PYTHONPATH"]
    env = {} if path is None else {"PYTHONPATH": path}
    command = ["-c", f"{first} {sys.executable} {write('app/w.py', LOOK)}"]
    plain = json.loads(launch(*command, launcher=["sh"], env=env).ends_with(0).out)
    ours = json.loads(launch("--no-python", "sh", *command, env=env).ends_with(0).out)
    assert ours == plain | {"hooks": has_hooks}


def test_a_crash_has_its_stack_under_another_interpreter_that_lacks_reconvene(launch, write):
    script = """
        import ctypes, importlib.util
        assert not importlib.util.find_spec("reconvene")
        def crashing(): ctypes.string_at(0)
        crashing()
    """
    python = os.path.realpath(sys.executable)
    if python == sys.executable or sys.prefix == sys.base_prefix:
        pytest.skip("this is no virtual environment")
    job = launch(write("w.py", script), env={"PYTHON_EXEC": python}).ends_with(139)
    assert "in crashing" in job.err


def test_a_wrappers_earlier_python_is_not_taken_for_the_failure(launch):
    command = f"{sys.executable} -c 'import absent' 2>/dev/null; {sys.executable} -c 'exit(3)'"
    assert "No module" not in launch("--no-python", "sh", "-c", command).ends_with(3).err
