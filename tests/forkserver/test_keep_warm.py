"""Launches with --keep-warm, on libraries that cost nothing to import."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import textwrap

import psutil
import pytest

from reconvene.agent import kept_servers
from reconvene.cli.main import main
from reconvene.ipc import kept_folder
from tests.scripts import living
from tests.support import DEADLINE, ROOT, SCRIPTS, need, unavailable, until
from tests.support.jobs import MARK
from tests.support.memory import limited_to
from tests.support.terminal import Terminal

NONE_KEPT = "none is kept for this script in this directory"
REPORT = "kit.record(forked=lib.forked())"


class Cycle:
    """Launches in one folder, whose kept fork servers no other test sees."""

    def __init__(self, launch, write, folder):
        self._launch, self._write, self._folder = launch, write, folder

    def script(self, body=REPORT, imports="import lib", name="train.py"):
        # The mark differs in each launch, so the script has to name it as its own.
        self._write(name, f"import os, sys\nimport kit\n{imports}\n{MARK!r}\n{textwrap.dedent(body)}")

    def start(self, *words, flags=(), script="train.py", **options):
        return self._launch("--keep-warm=600", *flags, script, *words, **options)

    def run(self, *words, status=0, **options):
        return self.start(*words, **options).ends_with(status)

    def reused(self, *words, **options):
        before = self.imports
        job = self.run(*words, **options)
        assert (why(job), self.imports) == ("", before), str(job)
        return job

    def anew(self, reason, *words, **options):
        before = self.imports
        job = self.run(*words, **options)
        assert (why(job), self.imports) == (reason.format(self._folder), before + 1), str(job)
        return job

    @property
    def imports(self):
        return len(path.read_text()) if (path := self._folder / "lib.runs").exists() else 0

    def kept(self):
        """The shell, the reaper and the fork server, and whatever else is below the first."""
        (server,) = kept_servers.listed()
        shell = psutil.Process(server.pid).parent()
        return [shell, *shell.children(recursive=True)]


def why(job):
    (reason,) = re.findall(r"reconvene: starting a new fork server, as (.*)", job.err) or [""]
    return reason


def all_end(processes):
    assert processes
    until(lambda: all(map(living.has_ended, processes)), f"{processes} to end", 30)


@pytest.fixture
def cycle(launch, write, library, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path / "t"))
    launch.env |= {
        "XDG_RUNTIME_DIR": str(tmp_path / "t"),
        "PYTHONPATH": f"{tmp_path}/site-packages:{SCRIPTS}",
    }
    library("lib")
    made = Cycle(launch, write, tmp_path)
    made.script()
    yield made
    if os.path.isdir(folder := kept_folder.path()):
        os.chown(folder, os.geteuid(), -1)
        os.chmod(folder, 0o700)
    kept_servers.stop(lambda _: True)


def test_a_kept_launch_imports_nothing_and_is_like_a_first_one(cycle, write, library, tmp_path):
    library(
        "lib", "import random\ngenerator = random.Random()\nos = __import__('os')\nos.environ['BY_LIB'] = '1'"
    )
    write("editable/mine.py", "VALUE = 1")
    body = """
        import mine, psutil, random
        names = "RATE", "FORMER"
        kit.record(
            values=[mine.VALUE, {}], argv=[sys.argv, sys.orig_argv], path=sys.path, folder=os.getcwd(),
            variables=dict(os.environ), input=sys.stdin.read() if kit.rank() == 0 else "",
            shown=[psutil.Process().cmdline(), sorted(psutil.Process().environ())],
            draws=[random.random(), lib.generator.random()],
        )
        print("to stderr", file=sys.stderr)
    """
    path = {"PYTHONPATH": f"{tmp_path}/site-packages:editable:{SCRIPTS}"}

    def run(how, text, *words, workers, **env):
        write("input", text)
        with open(tmp_path / "input") as stdin:
            return how(*words, flags=[f"--nproc-per-node={workers}"], env=path | env, stdin=stdin)

    cycle.script(body.format(1))
    first = run(cycle.anew, "one", NONE_KEPT, "--lr=1", workers=3, RATE="1", FORMER="1")
    write("editable/mine.py", "VALUE = 22")
    write("output.txt", "")
    cycle.script(body.format(22), imports="\nimport json\nimport lib")
    kept = run(cycle.reused, "two", "--lr=2", "${local_rank}", workers=2, RATE="2")
    assert main(["cool"]) == 0
    new = run(cycle.anew, "two", NONE_KEPT, "--lr=2", "${local_rank}", workers=2, RATE="2")

    def comparable(record):
        varying = re.compile(rf"{MARK}|MASTER_PORT|RECONVENE_|TORCHELASTIC_(RUN_ID|ERROR_FILE)")
        variables = {key: "" if varying.match(key) else value for key, value in record["variables"].items()}
        return record | {"pid": 0, "draws": 0, "variables": variables}

    assert list(map(comparable, kept.by_rank())) == list(map(comparable, new.by_rank()))
    zero, one = kept.by_rank()
    assert (zero["values"], zero["input"], one["argv"][0]) == ([22, 22], "two", ["train.py", "--lr=2", "1"])
    assert [zero["variables"].get(name) for name in ("RATE", "FORMER", "BY_LIB")] == ["2", None, "1"]
    assert kept.err.count("to stderr") == 2
    draws = [draw for job in (first, kept) for record in job.records() for draw in record["draws"]]
    assert len(set(draws)) == 10


def test_between_launches_it_holds_nothing_of_the_job(cycle, tmp_path):
    body = """
        import subprocess, time
        orphan = subprocess.Popen(["setsid", "sleep", "600"])
        kit.record(orphan=orphan.pid)
        kit.wait_for("go")
    """
    cycle.script(body)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    for _ in ("first", "kept"):
        job = cycle.start(flags=["--max-restarts=1"], env={"API_KEY": "hunter2"}, **pipes)
        assert b"orphan" in job.process.stdout.readline()
        until(lambda job=job: living.named(job.processes(), "reconvene-ahead"), "a pre-forked process")
        (tmp_path / "go").touch()
        job.process.communicate(timeout=DEADLINE)  # It returns only once no one holds the pipes.
        (tmp_path / "go").unlink()
        assert (job.process.returncode, job.processes()) == (0, [])
        _, _, server = kept = cycle.kept()
        assert server.cmdline() == ["reconvene-fork-server"]
        for process in kept:
            assert process.cwd() == "/"
            assert "hunter2" not in str(process.environ())
            assert {os.readlink(f"/proc/{process.pid}/fd/{each}") for each in range(3)} == {os.devnull}
    assert cycle.imports == 1


def test_a_terminal_is_the_new_launchs_for_a_debugger_and_ctrl_c(cycle):
    body = """
        import signal
        breakpoint()
        signal.signal(signal.SIGINT, signal.default_int_handler)  # pdb has taken it.
        print("waiting")
        kit.wait_for("never")
    """
    cycle.script(body)
    for answer in (6, 7):
        with Terminal() as terminal:  # Its block ends only once no one holds it.
            job = cycle.start(stdin=terminal.streams["stdout"], **terminal.streams)
            until(lambda: "(Pdb)" in terminal.text, "the prompt")
            terminal.type(f"p {answer} * 111")
            terminal.type("c")
            until(lambda: "waiting\n" in terminal.text, "the script to go on")
            job.signal(signal.SIGINT)
            job.ends_with(130)
        assert f"{answer * 111}\n" in terminal.text
        assert "KeyboardInterrupt" in terminal.text
    assert cycle.imports == 1
    cycle.script()
    cycle.anew("the kind of standard input has changed")


@pytest.mark.parametrize(("flag", "target"), [("-m", "train"), ("--run-path", "train.py")])
def test_other_forms_are_kept_after_a_failure_and_inside_an_import(cycle, library, flag, target):
    library("ranked/__init__", "from . import safe\nimport os\nRANK = os.environ['RANK']")
    library("ranked/safe")
    body = "kit.record(argv=sys.argv[1:], rank=ranked.RANK)\nsys.exit(int(sys.argv[1]))"
    cycle.script(body, imports="import lib\nimport ranked")
    cycle.run("3", flags=[flag], script=target, status=3)
    job = cycle.reused("0", "more", flags=[flag], script=target)
    assert [(each["argv"], each["rank"]) for each in job.records()] == [(["0", "more"], "0")]
    assert "`import ranked`: it reads RANK" in job.err


def test_a_change_of_files_that_an_import_has_used_is_noticed(cycle, library, write, tmp_path):
    text = """
        import os, sub.module
        SETTING = open("lib.conf").read()
        HAS_MORE = os.path.exists("more.conf")
        try:
            import optional
        except ImportError:
            pass
    """
    library("lib", text)
    for name in ("site-packages/sub/__init__.py", "site-packages/sub/module.py", "lib.conf"):
        write(name, "")
    cycle.anew(NONE_KEPT)
    for name, reason in (
        ("site-packages/sub/module.py", "has changed"),
        ("lib.conf", "has changed"),
        ("more.conf", "is new"),
        ("site-packages/optional.py", "is new"),
    ):
        write(name, "# Edited.")
        cycle.anew(f"{{}}/{name} {reason}")
    (tmp_path / "site-packages/other-1.0.dist-info").mkdir()
    cycle.anew("{}/site-packages/other-1.0.dist-info is new")
    (tmp_path / "site-packages/optional.py").unlink()
    cycle.anew("{}/site-packages/optional.py is gone")
    write("lib.py", "forked = lambda: 'mine'")
    job = cycle.run()
    assert (why(job), job.records()[0]["forked"]) == (f"{tmp_path}/lib.py is new", "mine")


@pytest.mark.parametrize(
    ("question", "change", "reason"),
    [
        ("os.access('more', os.F_OK)", "touch more", "more is new"),
        ("os.path.lexists('more')", "ln -s nowhere more", "more is new"),
        ("os.path.realpath('latest')", "ln -sfn v2 latest", "latest has changed"),
        ("os.path.getsize('data')", "echo more >> data", "data has changed"),
        ("open('table', 'w').close()", "echo row >> table", "table has changed"),
        ("open('table', 'w').close()", "rm table", "table is gone"),
    ],
)
def test_a_change_of_a_file_that_an_import_has_asked_about_or_written_is_noticed(
    cycle, library, tmp_path, question, change, reason
):
    subprocess.run("mkdir v1 v2; ln -s v1 latest; touch data", shell=True, cwd=tmp_path, check=True)
    library("lib", f"import os\n{question}")
    cycle.anew(NONE_KEPT)
    cycle.reused()
    subprocess.run(change, shell=True, cwd=tmp_path, check=True)
    cycle.anew(f"{{}}/{reason}")


def test_a_file_that_is_edited_while_the_imports_run_is_read_again(cycle, library, write, tmp_path):
    write("lib.conf", "old")
    library(
        "lib", "import ctypes\nSETTING = open('lib.conf').read()\nctypes.CDLL(None).truncate(b'lib.conf', 1)"
    )
    cycle.script("kit.record(setting=lib.SETTING)")
    cycle.anew(NONE_KEPT)
    assert cycle.anew("{}/lib.conf has changed").records()[0]["setting"] == "o"


def test_it_outlasts_a_syntax_error_in_the_script(cycle):
    cycle.anew(NONE_KEPT)
    cycle.script("print(")
    assert "SyntaxError" in cycle.reused(status=1).err
    cycle.script()
    cycle.reused()


def test_it_is_not_kept_after_a_sitecustomize_whose_reads_no_one_has_seen(cycle, write, tmp_path):
    write("site-packages/sitecustomize.py", "")
    assert f"not kept: it has loaded {tmp_path}/site-packages/sitecustomize.py" in cycle.run().err
    assert not kept_servers.listed()


def test_a_change_of_variables_or_arguments_that_an_import_may_have_read_is_noticed(cycle, library):
    text = """
        import ctypes, os, sys
        getenv = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)(("getenv", ctypes.CDLL(None)))
        SEEN = [os.environ.get("MODE"), (getenv(b"HIDDEN") or b"").decode(), sys.argv[1:]]
    """
    library("lib", text)
    cycle.script("kit.record(seen=lib.SEEN, mode=os.environ.get('MODE'))")
    cycle.anew(NONE_KEPT)
    cycle.reused(env={"OLDPWD": "/elsewhere", "SSH_CONNECTION": "another"})
    cycle.anew("MODE has changed, which is read at import", env={"MODE": "a"})
    env = {"MODE": "a", "HIDDEN": "b"}
    cycle.anew("HIDDEN has changed, which compiled code may read at import", env=env)
    job = cycle.anew("the arguments have changed, which are read at import", "c", env=env)
    assert job.records()[0]["seen"] == ["a", "b", ["c"]]


def test_a_change_of_the_scripts_imports_is_noticed(cycle, library):
    library("lib", "import os\nMODE = os.environ.get('MODE')")
    library("other")
    cycle.anew(NONE_KEPT)
    cycle.script("kit.record(forked=other.forked())", imports="import lib, other")
    assert cycle.anew("`import other` is now among the imports to preload").records()[0]["forked"]
    cycle.script("kit.record(mode=lib.MODE)", imports="import other\nos.environ['MODE'] = 'set'\nimport lib")
    assert cycle.anew("`import lib` is no longer among the imports to preload").records()[0]["mode"] == "set"


def test_a_warning_at_import_is_repeated_and_names_the_right_line(cycle, library):
    library("lib", "import warnings\nwarnings.warn('old', stacklevel=2)")
    assert "train.py:3: UserWarning: old" in cycle.anew(NONE_KEPT).err
    assert "train.py:3: UserWarning: old" in cycle.reused().err
    cycle.script(imports="\nimport lib")
    assert "train.py:4: UserWarning: old" in cycle.anew("`import lib` has moved to another line").err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prefix", "what"),
    [
        (["sh", "-c", 'umask 017; exec "$@"', "sh"], "the umask"),
        (["prlimit", "--nofile=333"], "a resource limit"),
        (["nice"], "the priority"),
        (["ionice", "-c3"], "the priority"),
        (["nohup"], "the ignored signals"),
        (["taskset", "-c", str(min(os.sched_getaffinity(0)))], "the CPU affinity"),
        (["setpriv", "--no-new-privs"], "the privileges"),
        (["setpriv", "--groups=61001"], "the user or the groups"),
        (["unshare", "--ipc"], "a namespace"),
    ],
    ids=lambda each: each if isinstance(each, str) else each[0],
)
def test_what_workers_inherit_from_the_launcher_is_never_an_earlier_ones(cycle, prefix, what):
    need(prefix[0])
    if subprocess.run([*prefix, "true"], capture_output=True).returncode or len(os.sched_getaffinity(0)) < 2:
        unavailable(f"{prefix[0]} cannot change {what} here")
    cycle.anew(NONE_KEPT)
    earlier = cycle.kept()
    cycle.anew(f"{what} changed since the kept one started", prefix=prefix)
    all_end(earlier)


def test_another_control_group_gets_its_own(cycle):
    cycle.anew(NONE_KEPT)
    with limited_to(1024) as prefix:
        cycle.anew("the control group changed since the kept one started", prefix=prefix)
        assert main(["cool"]) == 0


@pytest.mark.slow
def test_a_changed_reconvene_or_interpreter_is_noticed(cycle, tmp_path):
    shutil.copytree(ROOT / "src/reconvene", tmp_path / "site-packages/reconvene")
    cycle.anew(NONE_KEPT)
    with open(tmp_path / "site-packages/reconvene/forkserver/reaper.py", "a") as file:
        file.write("# Upgraded.\n")
    cycle.anew("reconvene changed since the kept one started")
    (python := tmp_path / "bin/python").parent.mkdir()
    shutil.copy(sys.executable, python)
    libraries = os.path.dirname(psutil.__path__[0])
    env = {"PYTHONHOME": sys.base_prefix, "PYTHONPATH": f"{tmp_path}/site-packages:{SCRIPTS}:{libraries}"}
    options = {"launcher": [python, "-m", "reconvene", "run"], "env": env}
    cycle.anew(NONE_KEPT, **options)
    python.touch()
    cycle.anew("the interpreter changed since the kept one started", **options)


def test_the_users_own_modules_are_never_kept(cycle, write, tmp_path):
    write("mine.py", "")
    job = cycle.run(flags=["--preload=mine"])
    assert f"the fork server is not kept: it has loaded {tmp_path}/mine.py, which is your own" in job.err
    assert (kept_servers.listed(), job.processes()) == ([], [])


def test_an_import_that_keeps_the_terminal_is_not_kept(cycle, library):
    library("lib", "import os\nos.dup(2)")
    with Terminal() as terminal:
        cycle.run(**terminal.streams)
    assert "the fork server is not kept: an import keeps the terminal open" in terminal.text
    assert kept_servers.listed() == []


def test_of_two_launches_at_once_one_has_it_and_one_is_kept(cycle, tmp_path):
    cycle.anew(NONE_KEPT)
    cycle.script(f"{REPORT}\nkit.wait_for('go')")
    jobs = [cycle.start(), cycle.start()]
    for job in jobs:
        job.wait_for('"forked": true')
    (tmp_path / "go").touch()
    assert sorted(bool(why(job.ends_with(0))) for job in jobs) == [False, True]
    assert (cycle.imports, len(kept_servers.listed())) == (2, 1)


def test_a_killed_launcher_takes_its_workers_and_the_kept_one_along(cycle, tmp_path):
    cycle.anew(NONE_KEPT)
    kept = cycle.kept()
    cycle.script(
        "import subprocess\nsubprocess.Popen(['setsid', 'sleep', '600'])\nkit.record()\nkit.wait_for('x')"
    )
    job = cycle.start()
    job.wait_for('"RANK"')
    processes = job.processes()
    job.signal(signal.SIGKILL)
    all_end([*kept, *processes])
    assert (cycle.imports, kept_servers.listed(), list(tmp_path.glob("t/torchelastic_*"))) == (1, [], [])


@pytest.mark.parametrize(
    ("victim", "signum", "reason"),
    [
        (1, signal.SIGKILL, NONE_KEPT),
        (1, signal.SIGTERM, NONE_KEPT),
        (2, signal.SIGKILL, NONE_KEPT),
        pytest.param(1, signal.SIGSTOP, "the kept one did not answer in 2 s", marks=pytest.mark.slow),
        pytest.param(2, signal.SIGSTOP, "the kept one has ended, or does not answer", marks=pytest.mark.slow),
    ],
)
def test_a_launch_goes_on_if_the_kept_one_is_dead_or_frozen(cycle, victim, signum, reason):
    cycle.anew(NONE_KEPT)
    kept = cycle.kept()
    kept[victim].send_signal(signum)
    if signum != signal.SIGSTOP:
        all_end(kept)
    assert cycle.anew(reason).records()[0]["forked"]
    all_end([kept[victim], kept[2]])
    assert len(cycle.kept()) == len(kept) == 3
    assert len(os.listdir(kept_folder.path())) == 1


def test_it_expires_and_without_the_flag_nothing_is_taken_or_kept(cycle, launch):
    job = launch("train.py", env={"PET_KEEP_WARM": "600"}).ends_with(0)
    kept = cycle.kept()
    assert why(job) == NONE_KEPT
    job = launch("--keep-warm=0", "train.py", env={"PET_KEEP_WARM": "600"}).ends_with(0)
    assert (job.err, job.processes(), cycle.imports, cycle.kept()) == ("", [], 2, kept)
    cycle.reused(flags=["--keep-warm=0.1"])
    all_end(kept)
    assert os.listdir(kept_folder.path()) == []


@pytest.mark.slow
def test_only_the_newest_few_are_kept(cycle):
    names = [f"train{number}.py" for number in range(kept_servers.MAX_KEPT + 1)]
    for name in names:
        cycle.script(name=name)
        cycle.anew(NONE_KEPT, script=name)
        if name == names[0]:
            oldest = cycle.kept()
    assert [each.offer.kept.script for each in kept_servers.listed()] == names[:0:-1]
    all_end(oldest)


def test_status_shows_it_and_cool_stops_it(cycle, tmp_path, capfd):
    cycle.anew(NONE_KEPT)
    kept = cycle.kept()
    name = f"fork server for train.py in {tmp_path} (pid {kept[1].pid})"
    main(["status", str(kept[1].pid)])
    assert re.search(rf"The {re.escape(name)} is kept for another \d+ min", capfd.readouterr().out)
    assert main(["cool", "other.py"]) == 1
    assert "no fork server is kept for 'other.py'" in capfd.readouterr().err
    assert main(["cool", "train.py"]) == 0
    assert capfd.readouterr().out == f"stopped the {name}\n"
    assert living.has_ended(kept[2])
    all_end(kept)


def test_the_flag_says_when_it_has_no_effect(cycle):
    job = cycle.run(flags=["--no-warm"])
    assert "--keep-warm has no effect with --no-warm" in job.err
    assert kept_servers.listed() == []


@pytest.fixture
def as_another_user():
    """Calls a function with the effective user id that a socket records as it connects or listens."""
    if os.geteuid():
        unavailable("only root can be other users")

    def call(function, *arguments):
        os.seteuid(61_001)
        try:
            return function(*arguments)
        finally:
            os.seteuid(0)

    return call


def test_a_folder_that_is_not_private_is_not_used(cycle, as_another_user):
    cycle.anew(NONE_KEPT)
    os.chmod(folder := kept_folder.path(), 0o770)
    assert f"not kept: other users have access to {folder}" in cycle.anew(NONE_KEPT).err
    os.chmod(folder, 0o700)
    os.chown(folder, 61_001, -1)
    assert f"not kept: another user owns {folder}" in cycle.anew(NONE_KEPT).err


def test_both_ends_go_by_the_peers_user_and_not_only_by_the_folder(cycle, as_another_user):
    cycle.anew(NONE_KEPT)
    (name,) = os.listdir(kept_folder.path())
    folder = kept_folder.open_folder(make=False)
    path = os.open(name, os.O_PATH, dir_fd=folder)
    with socket.socket(socket.AF_UNIX) as caller, socket.socket(socket.AF_UNIX) as impostor:
        os.chmod(name, 0o666, dir_fd=folder)
        as_another_user(caller.connect, f"/proc/self/fd/{path}")
        caller.settimeout(DEADLINE)
        assert caller.recv(1) == b""
        impostor.bind(kept_folder.address(folder, f"{name.partition('-')[0]}-1"))
        as_another_user(impostor.listen)
        cycle.reused()
        with impostor.accept()[0] as called:
            assert called.recv(1) == b""
    os.close(path)
    os.close(folder)


@pytest.mark.slow
def test_torch_trains_in_a_kept_launch_with_new_seeds(cycle):
    body = """
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        model(torch.ones(2)).sum().backward()
        torch.optim.SGD(model.parameters()).step()
        kit.record(draws=[torch.rand(1, dtype=torch.double).item(), numpy.random.rand()])
        torch.distributed.destroy_process_group()
    """
    cycle.script(body, imports="import lib, numpy.random, torch")
    flags = ["--nproc-per-node=2"]
    jobs = cycle.anew(NONE_KEPT, flags=flags), cycle.reused("--more", flags=flags)
    assert len({draw for job in jobs for record in job.records() for draw in record["draws"]}) == 8
