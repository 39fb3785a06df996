"""The keys that a node finds when it is given no token."""

import functools
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from reconvene.config import script_digest
from reconvene.config.home_key import home_key
from reconvene.config.node import resolve
from reconvene.errors import UsageError
from reconvene.membership.model import JobPolicy
from reconvene.spec import Command, CommandKind, JobSpec
from tests.support import unavailable


@pytest.fixture(autouse=True)
def key_file(tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_STATE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return tmp_path / ".local/state/reconvene/key"


def credentials(command, job_id="job", **variables):
    spec = JobSpec(command, policy=JobPolicy(job_id, 2, 2), rdzv_backend="c10d", rdzv_endpoint="head")
    return resolve(spec, variables).rendezvous.credentials


def give_away(path):
    if os.geteuid():
        unavailable("only root can give a file to another user")
    os.chown(path, 61_001, 61_001)


def test_all_who_make_the_key_at_once_get_the_same(key_file, monkeypatch):
    link, all_have_one = os.link, threading.Barrier(8, timeout=60)
    monkeypatch.setattr(os, "link", lambda *paths: (all_have_one.wait(), link(*paths)))
    warnings = []
    with ThreadPoolExecutor(8) as pool:
        (key,) = set(pool.map(home_key, [warnings] * 8))
    assert (key, len(key), warnings) == (key_file.read_bytes().strip(), 64, [])
    assert [*key_file.parent.iterdir()] == [key_file] and key_file.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda path: path.chmod(0o640), "other users have access to it"),
        (lambda path: path.chmod(0o602), "other users have access to it"),
        (give_away, "another user owns it"),
        (lambda path: path.write_text("short"), "it is too short"),
        (lambda path: path.symlink_to(path.rename(path.with_name("other"))), "it is a link"),
        (lambda path: (path.unlink(), os.mkfifo(path, 0o600)), "it is not a file"),
    ],
)
def test_a_key_that_others_may_know_is_not_used(key_file, spoil, problem):
    assert home_key(warnings := [])
    spoil(key_file)
    assert home_key(warnings) == b""
    assert warnings == [f"not using the key {key_file}, as {problem}; delete it to get a new one"]


def test_no_key_is_left_in_another_users_home(tmp_path):
    give_away(tmp_path)
    assert home_key(warnings := []) == b"" and not warnings and not [*tmp_path.iterdir()]


def test_keys_depend_on_the_id_and_a_token_or_one_node_needs_none(write, key_file, monkeypatch):
    command = Command(write("train.py", "pass"))
    assert credentials(command, RECONVENE_TOKEN="given").keys == [b"given"]
    resolve(JobSpec(command), {})
    assert not key_file.exists()
    assert (
        len({*credentials(command).keys, *credentials(command).keys, *credentials(command, "other").keys})
        == 4
    )
    with_home = credentials(command)
    monkeypatch.setenv("HOME", "/proc/none")
    assert credentials(command).keys == [with_home.script_key]
    os.mkfifo("piped")
    with pytest.raises(UsageError, match="give the job's token in RECONVENE_TOKEN"):
        credentials(Command("piped"))


def test_every_way_to_run_a_script_gives_the_key_of_its_contents(write, tmp_path):
    def digests(text):
        for name in ("train.py", "elsewhere/copy.py", "lab/__main__.py", "lab/train.py"):
            write(name, text)
        write("lab/__init__.py", "")
        (tmp_path / write("installed", f"#!{tmp_path}/bin/python\n{text}")).chmod(0o755)
        commands = [
            Command("train.py", ("--lr=1", "other.py")),
            Command("elsewhere/copy.py", kind=CommandKind.RUN_PATH),
            Command("lab"),
            *(Command(name, kind=CommandKind.MODULE) for name in ("train", "lab", "lab.train")),
            Command("./installed", kind=CommandKind.PROGRAM),
            Command(sys.executable, ("-u", "train.py", "other.py"), CommandKind.PROGRAM),
            Command("env", ("A=missing.py", sys.executable, "-m", "lab.train"), CommandKind.PROGRAM),
            Command(sys.executable, ("-m", "lab.train", "--config", "other.py"), CommandKind.PROGRAM),
            Command(sys.executable, ("-m", "cProfile", "train.py"), CommandKind.PROGRAM),
            Command(sys.executable, ("-u", "installed"), CommandKind.PROGRAM),
            Command("bash", ("-c", "cd . && python 'train.py'; echo done"), CommandKind.PROGRAM),
            Command("bash", ("-lc", "source env.sh && python -m lab.train"), CommandKind.PROGRAM),
        ]
        (digest,) = set(map(script_digest.of_command, commands))
        return digest

    write("other.py", "print(0)")
    write("env.sh", "true")
    assert "" != digests("print(1)") != digests("print(2)") != ""


def test_an_interpreter_itself_gives_no_key():
    def digest(*words):
        return script_digest.of_command(Command(words[0], words[1:], CommandKind.PROGRAM))

    assert digest("bash") == digest(sys.executable, "missing.py") == digest("env", sys.executable) == ""
    assert "" != digest("sh", "-c", "train --node=0") != digest("sh", "-c", "other") != ""
    assert digest("sh", "-c", "train --node=0") == digest("sh", "-c", "train --node=1")


def test_a_function_gives_the_key_of_its_file_or_else_of_its_code():
    ours = script_digest.of_command(Command(__file__))
    for function in (give_away, functools.partial(give_away, 1), functools.cache(give_away)):
        assert script_digest.of_function(function) == ours

    def in_a_notebook(body):
        exec(f"def train(): return {body}", cell := {"__name__": "cell"})
        return script_digest.of_function(cell["train"])

    assert (
        in_a_notebook("lambda: 1") == in_a_notebook("lambda: 1") != in_a_notebook("1") != in_a_notebook("2")
    )
