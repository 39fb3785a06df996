"""An import that takes what differs between cold workers is not shared by forks."""

import json
import re
import subprocess
import sys

import pytest

from tests.support import SCRIPTS, need

# Each case is imported in a fork of one process, under the fork server's own watcher.
WATCH = """
    import json, os, random, sys
    from reconvene.forkserver.fork_safety import ImportWatcher, UnsafeImport
    from reconvene.forkserver.patches import Patches
    from reconvene.forkserver.randomness import RandomGenerators

    sys.path.append("site-packages")
    with Patches() as patches:
        watcher = ImportWatcher(["RANK"], RandomGenerators())
        watcher.watch(patches)
        exec(os.environ["FIRST"])
        watcher.check()
        state = random.seed.__self__.getstate()
        for number in range(int(os.environ["CASES"])):
            if not os.fork():
                random.setstate(state)  # The fork has reseeded it.
                try:
                    __import__(f"case{number}")
                    watcher.check()
                    print(json.dumps(""), flush=True)
                except UnsafeImport as problem:
                    print(json.dumps(str(problem)), flush=True)
                os._exit(0)
            os.wait()
    os._exit(0)
"""
IMPORTS = "import ctypes, datetime, os, pathlib, random, secrets, subprocess, sys, tempfile, time, uuid\n"
ENTROPY, PID, SCAN = "takes entropy (in case", "asks for a process id (in ", "reads all environment variables"
CLOCK, DRAW = "seeds a generator after reading the clock (in case", "draws from a "

PYTHONS = {
    "os.urandom(8)": ENTROPY,
    "from os import urandom; random.Random(urandom(8))": ENTROPY,
    "secrets.token_hex()": ENTROPY,
    "random.SystemRandom().random()": ENTROPY,
    "uuid.uuid4()": ENTROPY,
    "uuid.uuid1()": ENTROPY,
    "pathlib.Path('/dev/urandom').open('rb').close()": ENTROPY,
    "import ssl; ssl.RAND_bytes(8)": ENTROPY,
    "copied = random.getstate()": DRAW,
    "import socket; socket.socket().getsockname()": "chooses a free port",
    "with tempfile.NamedTemporaryFile() as file: NAME = file.name": "chooses the temporary name",
    "SEED = time.time_ns() % 2**32": "keeps SEED after reading the clock",
    "class Config: seed = time.time_ns()": "keeps seed after reading the clock",
    "class Config: pass\nconfig = Config(); config.seed = time.time()": "keeps seed after reading the clock",
    "DEFAULTS = {'seed': time.time_ns(), 1: 2}": "keeps seed after reading the clock",
    "with tempfile.TemporaryDirectory() as NAME: pass": "chooses the temporary name",
    "pathlib.Path('/proc/self/status').read_text()": PID,
    "import posix; posix.getpid()": PID,
    "random.Random(time.thread_time_ns())": CLOCK,
    "os.readlink('/proc/self')": PID,
    "subprocess.getoutput('echo $RANK')": "runs a program that reads RANK",
    "random.Random().random()": DRAW,
    "own = random.Random(); own.random(); own.seed(1)": DRAW,
    "random.random(); random.seed(1)": DRAW,
    "random.getrandbits(8)": DRAW,
    "tempfile.mktemp()": "chooses the temporary name",
    "os.close(tempfile.mkstemp(dir='.')[0])": "for itself alone",
    "random.seed(time.time_ns() % 2**32)": CLOCK,
    "now = int(time.time()); random.Random(now + 1)": CLOCK,
    "random.Random(datetime.datetime.now().microsecond)": CLOCK,
    "from time import perf_counter; random.Random(perf_counter())": CLOCK,
    "random.Random(os.getpid())": PID,
    "os.getppid()": PID,
    "import psutil\ndef measure(pid=psutil.Process().pid): pass": PID,  # As codecarbon does.
    "dict(os.environ)": SCAN,
    "os.environ.copy()": SCAN,
    "[name for name in os.environb]": SCAN,
    "os.environb.get(b'RANK')": "reads RANK (in case",
    "os.getenvb(b'RANK')": "reads RANK (in case",
    "pathlib.Path('/proc/self/environ').read_bytes()": "reads /proc/self/environ",
    "os.close(os.open('/proc/self/cmdline', os.O_RDONLY))": "reads /proc/self/cmdline",
    "sys.argv[1:]": "reads ${local_rank} in sys.argv",
    "from sys import orig_argv": "reads ${local_rank} in sys.orig_argv",
    "ctypes.CDLL('./reader.so').rank()": "reads RANK (in compiled code)",
    "open('log', 'a')": "appends to log",
    # These are harmless.
    "started = time.time()": "",
    "SEED = 1; tempfile.NamedTemporaryFile().close()": "",
    "random.Random(0.5).random(), random.Random(2**70).random(), random.Random()": "",
    "random.seed(1); random.random()": "",
    "sys.argv[0], os.getenv('HOME'), ctypes.CDLL('./reader.so').home()": "",
    "subprocess.run('true')": "",
    "tempfile.gettempdir(); tempfile.TemporaryFile().close()": "",
    "pathlib.Path('cache').write_text('same'); open(os.devnull, 'a').close()": "",
    "import logging, urllib.request; logging.debug('%s', urllib.request.getproxies())": "",
}
NUMPYS_AND_TORCHS = {
    "numpy.random.default_rng().random()": DRAW,
    "numpy.random.RandomState().rand()": DRAW,
    "numpy.random.default_rng().spawn(1)": DRAW,
    "numpy.random.rand()": DRAW,
    "numpy.random.rand(); numpy.random.seed(1)": DRAW,
    "numpy.random.SeedSequence().entropy": ENTROPY,
    "numpy.random.default_rng(secrets.randbits(128))": ENTROPY,
    "numpy.random.RandomState(os.getpid())": PID,
    "numpy.random.default_rng(time.time_ns() % 2**32).random()": CLOCK,
    "numpy.random.RandomState(time.time_ns() % 2**32).rand()": CLOCK,
    "numpy.random.seed(time.time_ns() % 2**32)": CLOCK,
    "torch.rand(1)": DRAW,
    "torch.rand(1); torch.manual_seed(1)": DRAW,
    "torch.Generator().seed()": ENTROPY,
    "torch.initial_seed()": "takes entropy",
    "torch.manual_seed(time.time_ns() % 2**32)": CLOCK,
    "torch.Generator().manual_seed(time.time_ns() % 2**32)": CLOCK,
    "numpy.random.default_rng(2**100).random(), numpy.random.RandomState(1).rand()": "",
    "numpy.random.seed(1); numpy.random.rand(); numpy.random.default_rng()": "",
    "torch.manual_seed(2**40); torch.rand(1); torch.initial_seed()": "",
}
READER = """
    #include <stdlib.h>
    int rank(void) { return getenv("RANK") ? atoi(getenv("RANK")) : 0; }
    int home(void) { return getenv("HOME") != 0; }
"""


@pytest.mark.releases
@pytest.mark.parametrize(
    ("first", "cases"),
    [
        ("", PYTHONS),
        pytest.param("import numpy.random, torch, torch._dynamo", NUMPYS_AND_TORCHS, marks=pytest.mark.slow),
    ],
    ids=["python", "numpy and torch"],
)
def test_each_route_is_seen(launch, write, tmp_path, first, cases):
    need("cc")
    subprocess.run(
        ["cc", "-shared", "-fPIC", write("r.c", READER), "-o", "reader.so"], cwd=tmp_path, check=True
    )
    for number, code in enumerate(cases):
        write(f"site-packages/case{number}.py", f"{IMPORTS}{first}\n{code}")
    if first:
        first += "; from reconvene._compat.torch import releases; releases.put_off_template_folder()"
    env = {"FIRST": first, "CASES": str(len(cases)), "OMP_NUM_THREADS": "1"}
    job = launch(write("w.py", WATCH), "--rank=${local_rank}", launcher=[sys.executable], env=env).ends_with(
        0
    )
    seen = dict(zip(cases, map(json.loads, job.out.splitlines()), strict=True))
    assert {
        code: said for code, said in seen.items() if cases[code] not in said or (not cases[code] and said)
    } == {}


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("value = random.Random(time.time_ns() % 2**32).random", lambda values, pids: len(set(values)) == 2),
        ("def value(pid=os.getpid()): return pid", lambda values, pids: values == pids),
        ("value = lambda rank=sys.argv[1]: rank", lambda values, pids: values == ["0", "1"]),
        ("value = lambda copy=os.environ.copy(): copy['RANK']", lambda values, pids: values == ["0", "1"]),
    ],
    ids=["clock", "pid", "arguments", "variables"],
)
def test_each_worker_gets_its_own(launch, write, library, tmp_path, code, expected):
    library("lib", IMPORTS + code)
    env = {"PYTHONPATH": f"{tmp_path}/site-packages:{SCRIPTS}"}
    script = write("w.py", "import lib, kit\nkit.record(value=lib.value())")
    job = launch("--nproc-per-node=2", script, "${local_rank}", env=env).ends_with(0)
    assert expected(*([record[name] for record in job.by_rank()] for name in ("value", "pid")))
    assert re.search("warm start stops (before|in) `import lib`", job.err)


def test_an_import_that_appends_does_so_once_for_each_worker(launch, write, library, tmp_path):
    library("lib", "with open('log', 'a') as log: log.write('.')")
    env = {"PYTHONPATH": f"{tmp_path}/site-packages"}
    launch("--nproc-per-node=2", write("w.py", "import lib"), env=env).ends_with(0)
    assert (tmp_path / "log").read_text() == ".."


def test_what_a_library_has_copied_while_it_was_watched_is_the_real_thing(both_ways, write, library):
    library(
        "lib",
        """
        from os import getpid
        from time import time
        class Timer:
            clock, opener = time, open
        def make(held=time):
            return lambda: held
        closure = make()
        """,
    )
    script = """
        import lib, ctypes, os, time, kit
        same = [lib.getpid is os.getpid, lib.time is lib.Timer().clock is lib.closure() is time.time]
        kit.record(same=[*same, lib.Timer.opener is open], left=os.popen("env | grep -c ^RECONVENE_").read())
    """
    assert both_ways(write("w.py", script)).agree()[0]["same"] == [True] * 3
    assert both_ways.runs("lib") == 1


def test_a_restart_loads_a_library_that_was_upgraded(launch, write, library, tmp_path):
    library("lib", "version = 1")
    script = """
        import lib, pathlib, kit
        kit.record(version=lib.version)
        if kit.restarts() == 1:
            path = pathlib.Path(lib.__file__)
            path.write_text(path.read_text().replace("= 1", "= 22"))
        exit(kit.restarts() < 2)
    """
    env = {"PYTHONPATH": f"{tmp_path}/site-packages:{SCRIPTS}"}
    job = launch("--max-restarts=2", write("w.py", script), env=env).ends_with(0)
    assert [record["version"] for record in job.records()] == [1, 1, 22]
    assert (tmp_path / "lib.runs").read_text() == ".."
