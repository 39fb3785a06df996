"""An unsafe import is paused where it becomes so. What comes before, and after if it may, is preloaded."""

import re

import pytest

from reconvene.forkserver.importer import BETWEEN_SNAPSHOTS, TRIAL_DEADLINE

READS_RANK = "import os\nrank = int(os.getenv('RANK', 0))\n"
STARTS_THREAD = "import threading\nthreading.Thread(target=threading.Event().wait, daemon=True).start()\n"
# Long enough for a snapshot to follow it.
TAKES_LONG = f"import time\ntime.sleep({BETWEEN_SNAPSHOTS})"


@pytest.fixture
def run(both_ways, write):
    """Returns the runs, and which of the named modules the warm workers had from the fork server."""

    def start(imports, values="", *, names, **options):
        forked = f"print(*(f'forked:{{name}}' for name in {names.split()} if sys.modules[name].forked()))"
        runs = both_ways(
            write("w.py", f"{imports}\nimport sys, kit\nkit.record({values})\n{forked}"), **options
        )
        runs.agree()
        return runs, " ".join(dict.fromkeys(re.findall(r"forked:([\w.]+?)(?=\s|forked|\{)", runs.warm.out)))

    return start


@pytest.mark.parametrize("unsafe", [READS_RANK, STARTS_THREAD], ids=["seen at once", "seen afterwards"])
def test_no_slow_import_runs_twice_however_late_the_unsafe_one(run, both_ways, library, unsafe):
    library("early", TAKES_LONG)
    library("needed", TAKES_LONG)
    library("big/__init__", "import needed\nfrom . import risky\ncomplete = True")
    library("big/risky", unsafe)
    runs, forked = run("import early\nimport big", "big=big.complete", names="early needed big big.risky")
    assert (both_ways.runs("early"), both_ways.runs("needed"), forked) == (1, 1, "early needed big")
    assert runs.lines[0].startswith("stops in `import big`: it ")


def test_unsafe_imports_cost_only_themselves(run, library):
    for name in ("needed", "between", "last"):
        library(name)
    library("first", f"import needed\nos = __import__('os')\n{READS_RANK}def log(): pass")
    library("second", STARTS_THREAD)
    imports = "import first\nfrom first import log\nimport between, second, last, threading"
    values = "rank=first.rank, threads=threading.active_count()"
    runs, forked = run(imports, values, names="needed between second last")
    assert forked == "needed between last"
    assert [line.partition(":")[0] for line in runs.lines] == [
        "skips the rest of `import first`",
        "skips `import second`",
    ]


@pytest.mark.parametrize(
    ("effect", "why"),
    [
        ("os.environ['MODE'] = 'fast'", "sets MODE"),
        ("shared.mode = 'fast'", "changes shared.mode"),
        ("shared.Model.mode = 'fast'", "changes shared.Model.mode"),
        ("shared.MODES.append('fast')", "changes shared.MODES"),
        (f"time.sleep({TRIAL_DEADLINE}); shared.mode = 'fast'", "does not finish a short trial"),
    ],
    ids=["variable", "attribute", "class", "list", "too late"],
)
def test_nothing_overtakes_an_import_that_changes_what_others_see(run, library, effect, why):
    library("shared", "mode = None\nMODES = []\nclass Model: mode = None")
    library("risky", f"import shared, time\n{READS_RANK}{effect}")
    library(
        "later", "import os, shared\nsaw = [os.getenv('MODE'), shared.mode, shared.Model.mode, *shared.MODES]"
    )
    runs, forked = run("import risky, later", "saw=later.saw", names="shared later")
    assert "fast" in runs.agree()[0]["saw"] and forked == "shared"
    assert runs.stopped.endswith(f"reads RANK (in risky), and {why}")


def test_a_worker_starts_cold_if_the_import_changes_more_with_its_rank(run, library):
    library("risky", f"{READS_RANK}if rank: os.environ['QUIET'] = '1'")
    library("later", "import os\nquiet = os.getenv('QUIET')")
    runs, _ = run("import risky, later", "quiet=later.quiet", names="later")
    assert [record["quiet"] for record in runs.agree()] == [None, "1"]
    assert re.findall("rank (.) starts cold: `import risky` sets QUIET", runs.warm.err) == ["1"]


def test_an_import_that_sets_what_the_unsafe_one_reads_does_not_overtake_it(run, library):
    library("risky", f"{READS_RANK}mode = os.getenv('MODE')")
    library("later", "import os\nos.environ['MODE'] = 'fast'")
    runs, forked = run("import risky, later", "mode=risky.mode", names="later")
    assert runs.agree()[0]["mode"] is None and not forked


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_library_that_tries_to_import_the_unsafe_one_gets_it_whole(run, library, has_begun):
    library("needed")
    library("risky", f"{'import needed' * has_begun}\n{READS_RANK}")
    library("lazy", "def rank():\n    import risky\n    return risky.rank")
    library("eager", "try:\n    from risky import rank\nexcept BaseException:\n    rank = None")
    runs, forked = run("import risky, lazy, eager", "ranks=[lazy.rank(), eager.rank]", names="lazy eager")
    assert [record["ranks"] for record in runs.agree()] == [[0, 0], [1, 1]] and forked == "lazy"


def test_the_script_gets_the_error_of_a_paused_import_at_its_own_line(both_ways, write, library):
    library("needed")
    library("risky", f"import needed\n{READS_RANK}if rank: raise ImportError('not here')")
    script = """
        import traceback, kit
        try:
            import risky
            frames = []
        except ImportError as error:
            frames = [(frame.lineno, frame.line) for frame in traceback.extract_tb(error.__traceback__)]
        kit.record(frames=frames[:1] + frames[-1:])
    """
    records = both_ways(write("w.py", script)).agree()
    assert [len(record["frames"]) for record in records] == [0, 2]
    assert both_ways.runs("risky") <= 2  # It is 1 if loading has been slow enough for a snapshot inside it.


def test_workers_do_not_go_on_from_one_reading_of_the_clock(launch, write, library, tmp_path):
    library("needed")
    library(
        "lib",
        f"import random, time\nnow = time.time_ns()\nimport needed\n{READS_RANK}own = random.Random(now)",
    )
    script = write("w.py", "import lib, kit\nkit.record(value=lib.own.random())")
    env = {"PYTHONPATH": f"{tmp_path}/site-packages:{launch.env['PYTHONPATH']}"}
    job = launch("--nproc-per-node=2", script, env=env).ends_with(0)
    assert len({record["value"] for record in job.records()}) == 2


def test_restarts_go_on_from_the_pause_and_no_snapshot_is_left(launch, write, library, tmp_path):
    library("needed", TAKES_LONG + "\nprint('loaded')")
    library("risky", "import needed, os\nprint('trying')\ncount = os.environ['TORCHELASTIC_RESTART_COUNT']")
    script = """
        import risky, psutil, kit
        server = psutil.Process().parent()
        kit.record(count=risky.count, above=server.parent().name())
        exit(not kit.restarts())
    """
    env = {"PYTHONPATH": f"{tmp_path}/site-packages:{launch.env['PYTHONPATH']}"}
    job = launch("--max-restarts=1", write("w.py", script), env=env).ends_with(0)
    assert [(each["count"], each["above"]) for each in job.records()] == [(n, "reconvene-reap") for n in "01"]
    assert (tmp_path / "needed.runs").read_text() == "."
    assert re.findall("loaded|trying", job.out) == ["loaded", "trying"] * 2


def test_a_crash_after_a_pause_is_not_blamed_on_the_paused_import(run, library):
    library("risky", READS_RANK)
    library("crashes", "import os\nif b'MASTER_PORT' not in os.environ._data: os._exit(1)")
    runs, forked = run("import risky, crashes", "rank=risky.rank", names="crashes")
    assert not forked and runs.lines[-1].endswith("has ended the process, or stood still")


def test_going_back_runs_only_the_exit_handlers_of_what_is_undone(both_ways, write, library):
    keeps = "import atexit, os\nopen('{0}', 'w').close()\natexit.register(os.remove, '{0}')\n"
    library("early", keeps.format("early.kept") + TAKES_LONG)
    library("risky", f"{READS_RANK}if 'RANK' not in os.environ: exec({keeps.format('risky.kept')!r})")
    script = "import early, risky, glob, os, kit\nkit.record(kept=glob.glob('*.kept'))\nos._exit(0)"
    assert both_ways(write("w.py", script)).agree()[0]["kept"] == ["early.kept"]
    assert both_ways.runs("early") == 1


@pytest.mark.parametrize("first", ["", READS_RANK], ids=["seen", "after the pause"])
def test_a_paused_import_may_hide_a_module_beside_the_script(run, write, library, first):
    library("needed")
    library("risky", f"import needed, sys\n{first}import second\nsys.path.insert(0, 'vendored')")
    library("second")
    write("vendored/settings.py", "whose = 'library'")
    write("settings.py", "whose = 'script'")
    runs, _ = run("import risky, settings", "whose=settings.whose", names="")
    assert runs.agree()[0]["whose"] == "library" and ("starts cold" in runs.warm.err) == bool(first)


@pytest.mark.parametrize(
    ("call", "value"),
    [
        ("logging.basicConfig(level={})", "logging.root.level"),
        ("random.seed({})", "random.random()"),
        ("signal.signal(signal.SIGUSR1, lambda *_: {})", "signal.getsignal(signal.SIGUSR1)()"),
    ],
    ids=["logging", "seed", "signal"],
)
def test_calls_that_set_up_the_process_keep_their_order(run, library, call, value):
    modules = "import logging, random, signal\n"
    library("risky", modules + READS_RANK + call.format(10))
    library("later", modules + call.format(20))
    run(f"{modules}import risky, later", f"value={value}", names="")


def test_another_thread_does_not_wait_for_a_paused_import(run, library):
    library("needed")
    library("risky", f"import needed\n{READS_RANK}")
    library(
        "later",
        """
        import threading
        found = []
        thread = threading.Thread(target=lambda: found.append(__import__("risky").rank))
        thread.start()
        thread.join()
        """,
    )
    runs, _ = run("import risky, later", "found=later.found", names="")
    assert [record["found"] for record in runs.agree()] == [[0], [1]]


def test_a_process_that_an_import_forks_runs_as_it_would(run, library):
    library("probe", READS_RANK)
    library(
        "lib",
        """
        import os
        if not (child := os.fork()):
            import probe
            os._exit(7)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        """,
    )
    assert run("import lib", "status=lib.status", names="")[0].agree()[0]["status"] == 7


def test_no_import_is_paused_inside_an_import_hook(run, library):
    library("needed")
    library("part", READS_RANK)
    library(
        "risky",
        """
        import sys
        class Hook:
            def find_spec(name, *_):
                if name == "part":
                    import needed
        sys.meta_path.insert(-1, Hook)
        import part
        """,
    )
    run("import risky", "rank=risky.part.rank", names="")


def test_no_import_is_paused_while_it_configures_logging(run, library):
    library("sinks", "from logging import NullHandler")
    config = {"version": 1, "handlers": {"only": {"class": "sinks.NullHandler"}}}
    library("risky", f"import logging.config\nlogging.config.dictConfig({config})\n{READS_RANK}")
    run("import risky", "rank=risky.rank", names="")


def test_nothing_overtakes_an_import_that_removes_a_name(run, library):
    library("shared", "def old(): pass")
    library("risky", f"import shared\n{READS_RANK}del shared.old")
    library("later", "import shared\nhas_old = hasattr(shared, 'old')")
    runs, _ = run("import risky, later", "has_old=later.has_old", names="")
    assert runs.stopped.endswith("removes shared.old")


def test_ctrl_c_ends_a_worker_that_is_finishing_an_import(launch, write, library, tmp_path):
    library("risky", f"import signal\n{READS_RANK}if 'MASTER_PORT' in os.environ: signal.raise_signal(2)")
    library("later")
    script = write("w.py", "import risky, later")
    job = launch(script, env={"PYTHONPATH": f"{tmp_path}/site-packages"}).ends_with(130)
    assert "KeyboardInterrupt" in job.err and "starts cold" not in job.err


@pytest.mark.slow
def test_a_later_import_that_needs_the_paused_ones_lock_is_left_to_the_workers(run, library):
    library("guard", "import threading\nlock = threading.Lock()")
    library("needed")
    library("holder", f"import guard\nwith guard.lock:\n    import needed\n{READS_RANK}")
    library("later", "import guard\nwith guard.lock:\n    complete = True")
    runs, forked = run("import guard\nimport holder\nimport later", "done=later.complete", names="later")
    assert forked == "" and "stood still" in runs.lines[-1]
