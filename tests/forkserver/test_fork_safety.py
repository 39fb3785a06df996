"""Each thing that makes a fork unsafe, with one script run both ways."""

import functools
import subprocess
import time

import pytest

from tests._compat.test_warm_start import BARE_TORCH
from tests.support import SCRIPTS, need, without_waits

# For a case that varies another.
slow = functools.partial(pytest.param, marks=pytest.mark.slow)

GENERATORS = """
    import multiprocessing, os, random
    import numpy.random, torch
    fresh = {
        "python": random.Random().random,
        "numpy": numpy.random.default_rng().random,
        "numpy legacy": numpy.random.RandomState().random,
        "numpy spawned": lambda parent=numpy.random.default_rng(): parent.spawn(1)[0].random(),
        "authkey": lambda: multiprocessing.current_process().authkey.hex(),
    }
    plain, large = torch.Generator(), torch.Generator().manual_seed(2**40)
    used = random.Random(5), numpy.random.default_rng(5), numpy.random.RandomState(5)
    [each.random() for each in used]
    chosen = {
        "python": random.Random(1).random,
        "python from a float": random.Random(0.5).random,
        "python from what looks like the clock": random.Random(int(os.environ["NOW"])).random,
        "used": lambda: [each.random() for each in used],
        "torch from a large number": lambda: torch.rand(1, generator=large).item(),
        "python from text": random.Random("seed").random,
        "numpy": numpy.random.default_rng(0x8C3C010CB4754C905776BDAC5EE7501).random,
        "numpy legacy": numpy.random.RandomState(3).random,
        "torch": lambda: torch.rand(1, generator=plain).item(),
    }
    shared = {"python": random.random, "numpy": numpy.random.random, "torch": lambda: torch.rand(2).tolist()}
    if "SEED" in os.environ:
        random.seed(1.5), numpy.random.seed(2), torch.manual_seed(2**63)
    (chosen if "SEED" in os.environ else fresh).update({f"shared {k}": v for k, v in shared.items()})
"""


@pytest.mark.parametrize("env", [{}, {"SEED": "1"}], ids=["unseeded", "seeded"])
@pytest.mark.slow
def test_generators_differ_unless_they_were_seeded_on_purpose(both_ways, write, library, env):
    library("lib", GENERATORS)
    env = {**env, "NOW": str(int(time.time()))}
    draw = "{name: draw() for name, draw in lib.%s.items()}"
    runs = both_ways(
        write("w.py", f"import lib, kit\nkit.record(f={draw % 'fresh'}, c={draw % 'chosen'})"), env=env
    )
    records = [record for job in runs for record in job.records()]
    assert [name for name in records[0]["f"] if len({str(r["f"][name]) for r in records}) < 4] == []
    assert all(record["c"] == records[0]["c"] for record in records)
    assert both_ways.runs("lib") == 1


@pytest.mark.parametrize(
    ("code", "why"),
    [
        ("value = os.environ['RANK']", "reads RANK (in risky)"),
        slow("value = os.getenv('LOCAL_RANK')", "reads LOCAL_RANK"),
        slow("value = 'MASTER_PORT' in os.environ", "reads MASTER_PORT"),
        ("os.environ['WORLD_SIZE'] = '1'", "sets WORLD_SIZE"),
        (
            "threading.Thread(target=threading.Event().wait, daemon=True, name='poll').start()",
            "thread (poll)",
        ),
        ("file = open(__file__); value = file.read(4)", "risky.py open"),
        slow("pair = socket.socketpair()", "keeps socket:"),
        slow("child = subprocess.Popen(['sleep', '1000'])", "starts a process"),
        ("import multiprocessing; lock = multiprocessing.get_context('fork').Lock()", "makes a lock"),
        ("subprocess.run('setsid sleep 1000 &', shell=True)", "starts a process"),
        ("import sys; sys.path.insert(0, 'vendored')", "to hide the script's settings"),
        ("folder = tempfile.TemporaryDirectory()", "makes the temporary directory"),
        ("import settings; value = settings.rank", "settings.py, which is part of the script"),
        ("assert b'RANK' in os.environ._data, 'no rank'", "raises AssertionError: no rank"),
    ],
)
def test_an_unsafe_import_is_left_to_the_workers(both_ways, write, library, code, why):
    library("safe")
    library("risky", f"import os, socket, subprocess, tempfile, threading\nvalue = None\n{code}")
    write("vendored/settings.py", "")
    write("settings.py", "import os\nrank = os.environ['RANK']")
    script = write(
        "w.py",
        """
        import safe
        import risky
        import os, threading, kit
        kit.record(value=risky.value, size=os.environ["WORLD_SIZE"], threads=threading.active_count())
        print("forked", safe.forked())
        """,
    )
    runs = both_ways(script)
    runs.agree()
    assert runs.stopped.startswith("`import risky`: it ") and why in runs.stopped
    assert runs.warm.out.count("True") == 2


def test_job_wide_variables_are_safe(both_ways, write, library):
    library(
        "lib",
        """
        import os
        value = [os.environ[name] for name in ("OMP_NUM_THREADS", "LOCAL_WORLD_SIZE")]
        os.environ["SET_BY_LIBRARY"] = "kept"
        """,
    )
    script = write(
        "w.py", "import lib, os, kit\nkit.record(value=[*lib.value, os.environ['SET_BY_LIBRARY']])"
    )
    assert both_ways(script, env={"RANK": "5"}).agree()[0]["value"] == ["1", "2", "kept"]
    assert both_ways.runs("lib") == 1


def test_an_import_that_kills_the_fork_server_is_left_to_the_workers(both_ways, write, library):
    library("lib", "import os\nif 'RANK' not in list(os.environ): os.abort()")
    runs = both_ways(write("w.py", "import lib, kit\nkit.record()"))
    assert runs.agree() and "ended the process" in runs.stopped


def test_a_module_that_hides_the_standard_librarys_means_a_plain_start(both_ways, write):
    write("app/tempfile.py", "mine = True")
    runs = both_ways(write("app/w.py", "import tempfile, kit\nkit.record(mine=tempfile.mine)"))
    assert runs.agree() and "app/tempfile.py hides" in runs.stopped


@pytest.mark.parametrize(
    "setter",
    ["os.environ['MODE'] = 'fast'", "import configure", slow("import decorated"), slow("import named")],
)
def test_nothing_is_preloaded_past_a_statement_that_could_set_a_variable(both_ways, write, library, setter):
    library("early")
    library("late", "import os\nmode = os.getenv('MODE')")
    write("named.py", "import os\ndef resolve(): os.environ['MODE'] = 'fast'\nROOT = resolve()")
    write("configure.py", "import os\nos.environ.update(MODE='fast')")
    write("decorated.py", "import os\ndef now(f): f()\n@now\ndef setup(): os.environ['MODE'] = 'fast'")
    script = write("w.py", f"import os, early\n{setter}\nimport late, kit\nkit.record(mode=late.mode)")
    assert both_ways(script).agree()[0]["mode"] == "fast"
    assert (both_ways.runs("early"), both_ways.runs("late")) == (1, 2)


def test_the_users_modules_are_looked_through_but_run_only_in_workers(both_ways, write, library):
    for name in ("first", "second", "optional", "guarded"):
        library(name)
    library("unwanted", "raise SystemExit(9)")
    write("project/__init__.py", "from . import model")
    write(
        "project/model.py",
        """
        from __future__ import annotations
        import dataclasses, logging, typing
        import first
        if typing.TYPE_CHECKING:
            import unwanted
        log = logging.getLogger(__name__)
        @dataclasses.dataclass(frozen=True)
        class Model:
            width: int = 3
        from .data import *
        if __name__ == "__main__":
            import unwanted
        """,
    )
    write("project/data.py", "import sys, second\nmade_in = sys.argv[1]")
    script = write(
        "w.py",
        """
        import project, kit
        try:
            import absent
        except ImportError:
            import optional
        if __name__ == "__main__":
            import guarded
            kit.record(made_in=project.model.made_in)
        """,
    )
    assert [record["made_in"] for record in both_ways(script, "${local_rank}").agree()] == ["0", "1"]
    assert [both_ways.runs(name) for name in ("first", "second", "optional", "guarded")] == [1] * 4


@pytest.mark.slow
def test_a_late_torch_is_warned_of_and_preload_brings_it_in(launch, write):
    script = write("w.py", "import sys\nprint('torch' in sys.modules)\nimport torch")
    job = launch(script).ends_with(0)
    assert job.out == "False\n" and "the leading imports end at w.py line 2" in job.err
    job = launch("--preload", "torch", script).ends_with(0)
    assert (job.out, without_waits(job.err)) == ("True\n", "")


def test_preload_takes_the_users_own_module_and_is_still_watched(both_ways, write):
    write("own.py", "import ctypes\nimported_by = ctypes.CDLL(None).getpid()")
    write("ranked.py", "import os\nrank = os.environ['RANK']")
    script = write("w.py", "import own, ranked, os, kit\nkit.record(forked=own.imported_by != os.getpid())")
    runs = both_ways("--preload=own", "--preload=ranked", script)
    assert [[record["forked"] for record in job.records()] for job in runs] == [[True, True], [False, False]]
    assert "reads RANK" in runs.stopped


@pytest.mark.parametrize(
    ("work", "is_unsafe"),
    [("numpy.ones((600, 600)) @ numpy.ones((600, 600))", False), ("torch.ones(2000, 2000).sum()", True)],
    ids=["openblas", "openmp"],
)
@pytest.mark.slow
def test_thread_pools(both_ways, write, library, work, is_unsafe):
    library("lib", f"import numpy, torch\ndef work(): return float(({work}).sum())\nwork()")
    script = write("w.py", "import lib, kit\nkit.record(result=lib.work())")
    runs = both_ways(script, env={"OMP_NUM_THREADS": "2"})
    runs.agree()
    assert "starts a thread" in runs.stopped if is_unsafe else not runs.lines and both_ways.runs("lib") == 1


def test_an_initialised_cuda_driver_stops_preloading(both_ways, write, library, tmp_path):
    """With a stand-in for the driver that, like the real one, cannot be used after a fork."""
    need("cc")
    source = write(
        "cuda.c",
        """
        #include <unistd.h>
        static int owner;
        int cuInit(int flags) { if (!owner) owner = getpid(); return owner == getpid() ? 0 : 3; }
        int cuDeviceGetCount(int *count) { return owner == getpid() ? 0 : 3; }
        """,
    )
    build = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", "libcuda.so.1"]
    subprocess.run(build, cwd=tmp_path, check=True)
    library("loads", "import ctypes\ndriver = ctypes.CDLL('./libcuda.so.1')")
    library("initialises", "import loads\nloads.driver.cuInit(0)")
    runs = both_ways(
        write("w.py", "import loads, initialises, kit\nkit.record(error=loads.driver.cuInit(0))")
    )
    assert runs.agree()[0]["error"] == 0
    assert runs.stopped == "`import initialises`: it initialises CUDA"


@pytest.mark.parametrize(
    ("setting", "preloaded", "verbose"),
    [
        ("os.environ['TOKENIZERS_PARALLELISM'] = '0'", True, False),
        ("os.environ['TORCHDYNAMO_VERBOSE'] = '1'", False, True),
        ("os.environ['TORCHDYNAMO_' + 'VERBOSE'] = '1'", False, True),
        ("variables = os.environ; variables['TORCHDYNAMO_VERBOSE'] = '1'", False, True),
    ],
    ids=["unrelated", "named", "computed", "aliased"],
)
def test_the_compiler_is_preloaded_unless_the_script_configures_it(
    launch, write, tmp_path, setting, preloaded, verbose
):
    for name, text in BARE_TORCH.items():
        write(f"site-packages/{name}", text)
    write("site-packages/torch/_dynamo.py", "import os\nverbose = 'TORCHDYNAMO_VERBOSE' in os.environ")
    write("site-packages/torch/optim.py", "import torch._dynamo")
    script = write(
        "w.py",
        f"""
        import os, sys, torch, kit
        preloaded = "torch._dynamo" in sys.modules
        {setting}
        import torch.optim
        kit.record(preloaded=preloaded, verbose=torch._dynamo.verbose)
        """,
    )
    env = {"PYTHONPATH": f"{tmp_path}/site-packages:{SCRIPTS}"}
    (record,) = launch(script, env=env).ends_with(0).records()
    assert (record["preloaded"], record["verbose"]) == (preloaded, verbose)


def test_a_discarded_fork_server_cleans_up_after_its_imports(both_ways, write, library, tmp_path):
    library(
        "lib",
        """
        import atexit, os, subprocess, tempfile
        lock = open("lock", "x")
        atexit.register(os.remove, "lock")
        folder = tempfile.TemporaryDirectory()
        helper = subprocess.Popen(["sleep", "1000"], start_new_session=True)
        """,
    )
    script = write(
        "w.py",
        """
        import lib, psutil, time, kit, living
        while psutil.Process(lib.helper.pid).name() != "sleep":  # Popen may return before it has its name.
            time.sleep(0.01)
        reaper = living.named(psutil.Process().parents(), "reconvene-reap")[0]
        kit.record(helpers=len(living.named(reaper.children(recursive=True), "sleep")))
        """,
    )
    assert both_ways("--nproc-per-node=1", script).agree()[0]["helpers"] == 1
    assert list(tmp_path.glob("t/*")) == []
