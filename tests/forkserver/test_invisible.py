"""A forked worker is what `python -u script.py` would be."""

import functools
import re
import signal
import subprocess
import zipapp

import pytest

from tests.support import SCRIPTS, without_waits

# For a case that varies another.
slow = functools.partial(pytest.param, marks=pytest.mark.slow)

INTROSPECT = """
    "The docstring."
    import lib, gc, os, signal, subprocess, sys, threading, traceback, kit
    main = sys.modules["__main__"]
    with open("/proc/self/status") as status:
        signals = [line for line in status if line.startswith(("SigBlk", "SigIgn", "SigCgt", "Name"))]
    shown = subprocess.getoutput(f"cat /proc/{os.getpid()}/environ").split("\\0")
    kit.record(
        main=[main.__file__, main.__package__, main.__doc__],
        names=[name for name in vars(main) if name.startswith("_")],
        spec=main.__spec__ and main.__spec__.name,
        argv=[sys.argv, sys.orig_argv],
        path=sys.path,
        finders=[type(finder).__name__ for finder in sys.meta_path],
        stack=[frame.name for frame in traceback.extract_stack()],
        signals=signals,
        wakeup=signal.set_wakeup_fd(-1),
        descriptors=len(os.listdir("/proc/self/fd")),
        own_session=os.getsid(0) == os.getpid(),
        streams=[(s.encoding, s.errors, s.write_through, s.seekable()) for s in (sys.stdout, sys.stderr)],
        main_thread=[threading.main_thread().native_id == os.getpid(), threading.active_count()],
        collecting=gc.isenabled(),
        environment=sorted(os.environ),
        python_path=os.environ.get("PYTHONPATH"),
        seen_by_library=lib.seen,
        shown_arguments=subprocess.getoutput(f"cat /proc/{os.getpid()}/cmdline"),
        shown_variables=sorted(each.partition("=")[0] for each in shown),
        shown_rank=sorted(each for each in shown if each.startswith(("RANK=", "PYTHONPATH="))),
    )
    sys.stdout.reconfigure(encoding="utf-8")
"""


@pytest.mark.parametrize(
    "command",
    [
        slow("app/__main__.py"),
        "link.py",
        "app",
        "app.pyz",
        "-m app",
        slow("-m app.__main__"),
        "--run-path link.py",
    ],
)
def test_the_interpreter_looks_the_same(both_ways, write, library, tmp_path, command):
    library("lib", "import signal, sys\nsignal.signal(signal.SIGCHLD, lambda *_: 0)\nseen = sys.path[0]")
    write("app/__main__.py", INTROSPECT)
    (tmp_path / "link.py").symlink_to("app/__main__.py")
    zipapp.create_archive(tmp_path / "app", tmp_path / "app.pyz")
    runs = both_ways(*command.split(), "--rank=${local_rank}", "é")
    assert runs.agree()[1]["argv"][0][1:] == ["--rank=1", "é"]
    assert both_ways.runs("lib") == (2 if command == "app.pyz" else 1)


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("def f(): raise ValueError('x')\nf()", 1),
        slow("raise SystemExit('a message')", 1),
        ("raise KeyboardInterrupt", 130),
        ("import nowhere", 1),
        ("def (", 1),
        slow("exit(256 + 9)", 9),
    ],
)
def test_tracebacks_and_exit_codes(both_ways, write, ending, status):
    runs = both_ways("--nproc-per-node=1", write("w.py", f"import json\n{ending}"), status=status)
    warm, cold = (re.sub(r"pid \d+", "", without_waits(job.err)) for job in runs)
    assert warm == cold


def test_exit_handlers_threads_and_unflushed_files(both_ways, write, library, tmp_path):
    library("lib", "import atexit\natexit.register(print, 'library exit')")
    script = write(
        "w.py",
        """
        import lib, atexit, threading
        atexit.register(print, "script exit")
        threading.Thread(target=lambda: (threading.main_thread().join(), print("thread"))).start()
        unflushed = open("unflushed", "a")
        unflushed.write("x")
        """,
    )
    runs = both_ways("--nproc-per-node=1", script)
    assert [job.out for job in runs] == ["thread\nscript exit\nlibrary exit\n"] * 2
    assert (tmp_path / "unflushed").read_text() == "xx"


LEFT_FOR_THE_END = {
    "a file on a library's class": "lib.Cache.file = open('left', 'a'); lib.Cache.file.write('x')",
    "a finalizer on a library's class": "lib.Cache.it = lib.Marker()",
    "a generator's finally": "lib.Cache.it = lib.marking(); next(lib.Cache.it)",
    "a finalizer that an exit handler makes": "lib.at_exit.append(lib.Marker)",
    "a weak reference to a global": "it = lib.Cache(); lib.keep(weakref.ref(it, lib.mark))",
}


@pytest.mark.slow
@pytest.mark.parametrize("statement", LEFT_FOR_THE_END.values(), ids=LEFT_FOR_THE_END)
def test_what_is_left_for_pythons_end_is_finalized(launch, write, library, tmp_path, statement):
    library(
        "lib",
        """
        import atexit, ctypes, functools, os
        def mark(*_, write=functools.partial(os.write, 1, b"x")): write()
        def keep(thing): ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
        def marking():
            try: yield
            finally: mark()
        class Cache: pass
        class Marker: __del__ = mark
        at_exit = []
        atexit.register(lambda: setattr(Cache, "made", [make() for make in at_exit]))
        """,
    )
    script = write("w.py", f"import lib, weakref\ndef main(): pass\n{statement}")
    (left := tmp_path / "left").touch()
    job = launch(script, env={"PYTHONPATH": f"{tmp_path}/site-packages"}).ends_with(0)
    assert (job.out + left.read_text(), without_waits(job.err)) == ("x", "")


def test_what_was_preloaded_is_frozen_while_the_script_runs(launch, write):
    assert int(launch(write("w.py", "import gc\nprint(gc.get_freeze_count())")).ends_with(0).out) > 1000


def test_stdin_is_inherited(launch, write):
    job = launch(write("w.py", "import json\nprint(input().upper())"), stdin=subprocess.PIPE)
    job.process.communicate(b"typed\n")
    assert job.ends_with(0).out == "TYPED\n"


def test_multiprocessing_works_by_every_method(both_ways, write):
    script = write(
        "w.py",
        """
        import multiprocessing, kit
        def square(number):
            return __name__, number * number
        if __name__ == "__main__":
            for method in ("spawn", "fork", "forkserver"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    kit.record(result=pool.apply(square, [3]))
        """,
    )
    assert both_ways(script).agree()[0]["result"] == ["__mp_main__", 9]


@pytest.mark.releases
def test_what_an_import_prints_is_in_each_workers_log(both_ways, write, library):
    library("lib", "import os\nprint('hello')\nos.write(2, b'careful\\n')")
    for job in both_ways("--tee=3", write("w.py", "import lib")):
        assert sorted(job.out.split()) == ["[default0]:hello", "[default1]:hello"]
        assert sorted(re.findall(r".*careful", job.err)) == ["[default0]:careful", "[default1]:careful"]
    assert both_ways.runs("lib") == 1


def test_the_users_sitecustomize_still_runs(both_ways, write, library):
    library("sitecustomize", "import sys\nsys.customized = True")
    script = write(
        "w.py", "import sitecustomize, sys, kit\nkit.record(it=[sitecustomize.__file__, sys.customized])"
    )
    assert both_ways(script).agree()[0]["it"][1]


def test_a_seed_that_sitecustomize_gives_is_kept(both_ways, write, library):
    library("sitecustomize", "import random\nrandom.seed(1)")
    assert both_ways(write("w.py", "import random, kit\nkit.record(it=random.random())")).agree()


def test_a_restart_runs_the_script_as_it_is_then(launch, write):
    script = write("w.py", "import json\nopen(__file__, 'w').write('print(\"mended\")')\nexit(1)")
    assert launch("--max-restarts=1", script).ends_with(0).out == "mended\n"


@pytest.mark.parametrize("command", ["w.py", "-m w", "--run-path w.py"])
def test_what_a_library_does_to_the_interpreter_stands(both_ways, write, library, command):
    library(
        "lib",
        """
        import gc, subprocess, sys, warnings
        seen = sys.argv[:2]
        sys.argv.remove("--mine")
        gc.disable()
        warnings.warn("old", stacklevel=2)
        mask = subprocess.check_output(["grep", "SigBlk", "/proc/self/status"], text=True)
        class Buffer:
            def __del__(self, write=sys.stdout.write): write("flushed\\n")
        buffer = Buffer()
        buffer.cycle = buffer
        """,
    )
    write(
        "w.py",
        "import gc, sys\nimport lib, kit\nkit.record(it=[lib.seen, sys.argv, gc.isenabled(), lib.mask])",
    )
    runs = both_ways(*command.split(), "--mine", "rest")
    assert runs.agree()[1]["it"][1][1:] == ["rest"]
    assert all("w.py:2: UserWarning: old" in job.err and job.out.count("flushed") == 2 for job in runs)
    assert both_ways.runs("lib") == 1


def test_an_empty_python_path_stays_empty(both_ways, write):
    script = write("app/w.py", "import os, sys\nprint(sys.path, repr(os.environ['PYTHONPATH']))")
    runs = both_ways(script, env={"PYTHONPATH": "", "PYTHONDEVMODE": "1", "OMP_NUM_THREADS": "1"})
    assert runs.warm.out == runs.cold.out
    assert [without_waits(job.err) for job in runs] == ["", ""]


def test_a_signal_reaches_a_worker_that_runs_before_its_agent_knows_its_pid(launch, write, library, tmp_path):
    library("lib", "import os, kit\nos.register_at_fork(after_in_parent=lambda: kit.wait_for('sent'))")
    script = """
        import lib, signal, kit
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        kit.record(ready=True)
        signal.sigwait([signal.SIGUSR1])
    """
    job = launch(write("w.py", script), env={"PYTHONPATH": f"{tmp_path}/site-packages:{SCRIPTS}"})
    job.wait_for("ready")
    job.signal(signal.SIGUSR1)
    (tmp_path / "sent").touch()
    assert "warm start stops" not in job.ends_with(0).err
