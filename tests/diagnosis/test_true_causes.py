"""Exceptions that are caught, long or misleading, and what a report says of restarts and other failures."""

import re
import runpy
import signal

import pytest

from reconvene.agent.streams import Stream
from reconvene.diagnosis import root_cause
from reconvene.membership.model import Failure, FailureKind, Outcome
from reconvene.reasons import Code
from reconvene.text import exception_summary, traceback_within
from tests.support import SCRIPTS, until
from tests.support.terminal import Terminal

CATCHERS = {
    "by_click": "click.exceptions.ClickException",
    "by_absl": "absl.app.UsageError",
    "by_hand": "ValueError",
    "by_a_logger": "ValueError",
    "without_a_word": "ValueError",
    "with_no_status": "ValueError",
    "by_hydra": "ValueError",
}


def headlines(output):
    found = re.findall(r"^reconvene: (?:\S+ FAILED: )?(rank \d) \(local.*?\) (.*)", output, re.MULTILINE)
    return [re.sub(r"; (restart|recovery) \d+ of \d+$", "", f"{who} {how}") for who, how in found]


def restarts(number):
    return f"--max-restarts={number}", "--max-backoff=0"


def output_of(launch, is_terminal, status, *words, **options):
    if not is_terminal:
        return launch(*words, **options).ends_with(status).err
    with Terminal() as terminal:
        launch(*words, **options, **terminal.streams).ends_with(status)
    return terminal.text


@pytest.mark.slow
@pytest.mark.parametrize(("is_terminal", "exit_takes"), [(True, "999"), (False, "0")])
def test_an_exception_that_is_turned_into_an_exit_is_the_cause(launch, is_terminal, exit_takes):
    words = ("--nproc-per-node=2", *restarts(len(CATCHERS) - 1), SCRIPTS / "catching.py", *CATCHERS)
    output = output_of(launch, is_terminal, 1, *words, env={"EXIT_TAKES": exit_takes})
    found = [line.removesuffix(", after 6 restarts") for line in headlines(output)]
    assert found == [f"rank 1 raised {kind}: bad batch" for kind in CATCHERS.values()], output
    report = output.rpartition("FAILED")[2]
    assert re.search(r"\| Traceback(.|\n)*in train\n.*raise error", report), report


ENDINGS = {
    "try: {}['key']\nexcept KeyError: sys.exit(5)": "raised KeyError: 'key'",
    "try: 1 / 0\nexcept Exception: log.exception('no')\nsys.exit(5)": (
        "exited with code 5, after it had logged ZeroDivisionError: division by zero"
    ),
    "try: 1 / 0\nexcept Exception: traceback.print_exc(); os._exit(5)": (
        "exited with code 5, after it had logged ZeroDivisionError: division by zero"
    ),
    "try: 1 / 0\nexcept Exception: preloaded.exit(5)": "raised ZeroDivisionError: division by zero",
    "pickle.loads(pickle.dumps(type('Cli', (), {'quit': sys.exit})().quit))(4)": "exited with code 4",
    "try: 1 / 0\nexcept Exception: give_up()": "raised ZeroDivisionError: division by zero",
    # The script has got over these.
    "try: open('checkpoint')\nexcept OSError: train()": "exited with code 6",
    "try: 1 / 0\nexcept Exception: log.exception('no')\nargparse.ArgumentParser().error('no')": (
        "exited with code 2"
    ),
    "try: 1 / 0\nexcept Exception: log.exception('no')\nfor _ in range(9): rc.heartbeat()\nsys.exit(5)": (
        "exited with code 5"
    ),
    "try: 1 / 0\nexcept Exception: log.exception('no')\nos.kill(os.getpid(), 9)": "was killed by SIGKILL",
    "raise ValueError('x' * 10**7)": f"raised ValueError: {'x' * 188}...",
    "raise ValueError('first\\n' + 'more\\n' * 2 * 10**6)": "raised ValueError: first",
    "raise ExceptionGroup('two', [KeyError(1), OSError('last')])": (
        "raised ExceptionGroup: two (2 sub-exceptions)"
    ),
    "print('out'); print('err', file=sys.stderr); sys.pth": (
        "raised AttributeError: module 'sys' has no attribute 'pth'. Did you mean: 'path'?, after 13 restarts"
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("is_terminal", [False, True])
def test_how_a_script_ends_is_told_alike_on_a_terminal_and_in_a_pipe(launch, write, tmp_path, is_terminal):
    write("site-packages/preloaded.py", "from sys import exit")
    env = {"PYTHONPATH": f"{tmp_path}/site-packages:{SCRIPTS}"}
    script = write(
        "w.py",
        f"""
        import argparse, logging as log, os, pickle, sys, traceback
        import preloaded, kit, reconvene as rc
        def give_up():
            sys.exit(5)
        def train():
            for step in range(9):
                sys.exit(6)
        exec({[*ENDINGS]}[kit.restarts()])
        """,
    )
    output = output_of(launch, is_terminal, 1, *restarts(len(ENDINGS) - 1), script, env=env)
    assert headlines(output) == [f"rank 0 {how}" for how in ENDINGS.values()]
    assert re.search(
        r"restarts\n  \| out\n  \| err\n  \| Traceback(.|\n)*\| AttributeError.*'path'\?", output
    )


def test_a_terminal_stays_as_it_is_for_the_script_and_its_debugger(launch, write):
    script = write(
        "w.py",
        """
        import io, os, sys
        assert sys.stdout is sys.__stdout__ and type(sys.stdout) is io.TextIOWrapper and sys.stdout.isatty()
        assert os.ttyname(0) == os.ttyname(1) == os.ttyname(2)
        breakpoint()
        print("first")
        print("second")
        """,
    )
    with Terminal() as terminal:
        job = launch(script, stdin=terminal.streams["stdout"], **terminal.streams)
        for number, command in enumerate(["until 6", "step", "continue"], 1):
            until(lambda: terminal.text.count("(Pdb)") >= number or not job.running, lambda: terminal.text)  # noqa: B023
            terminal.type(command)
        job.ends_with(0)
    assert "second" in terminal.text and "terminal_copy" not in terminal.text


@pytest.mark.parametrize("message", ["é" * 10**6, "line\n" * 10**6, ("é" * 5000 + "\n") * 200], ids=range(3))
def test_a_long_message_keeps_its_type_and_its_frames(message):
    start = 'Traceback (most recent call last):\n  File "w.py", line 1, in <module>\nValueError: '
    text = traceback_within(16000, start + message)
    assert text.startswith(start + message[:4]) and len(text.encode()) <= 16000
    assert exception_summary(text).startswith("ValueError: ")


@pytest.mark.parametrize("chunk", [4096, 2**16, 2**24])
def test_a_long_line_of_a_foreign_worker_keeps_its_start_and_the_lines_before(chunk):
    stream, data = Stream(), b"before\nValueError: " + b"x" * 10**6 + b" end\nafter\n"
    for start in range(0, len(data), chunk):
        stream.feed(data[start : start + chunk])
    assert re.fullmatch(rb"before\nValueError: [x.]+ end\nafter\n", stream.tail)


@pytest.mark.slow
def test_the_users_own_broken_connection_is_the_cause_and_no_recovery_is_promised(launch, write):
    script = write(
        "w.py",
        """
        import os, torch, torch.distributed as dist, reconvene as rc, kit
        if kit.restarts() == 0:  # Its peer fails first, as it ends slowly.
            dist.init_process_group("gloo")
            if kit.rank() == 1:
                dist.destroy_process_group()
                kit.wait_for("lost")
                raise ConnectionResetError(104, "Connection reset by peer")
            try:
                dist.barrier()
            finally:
                kit.touch("lost")
        raise RuntimeError("the database: Connection closed by peer")
        """,
    )
    job = launch("--nproc-per-node=2", *restarts(1), script).ends_with(1)
    first, second = headlines(job.err)
    assert first == "rank 1 raised ConnectionResetError: [Errno 104] Connection reset by peer"
    assert second.endswith("raised RuntimeError: the database: Connection closed by peer, after 1 restart")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("failure", "status", "is_promised"), [("1 / 0", 1, False), ("os.kill(os.getpid(), 9)", 137, True)]
)
def test_a_recovery_is_promised_only_where_it_would_help(launch, write, failure, status, is_promised):
    script = write(
        "w.py",
        f"""
        import os, torch.distributed as dist, reconvene as rc
        rc.init()
        @rc.elastic
        def train(state):
            dist.barrier()
            {failure} if dist.get_rank() else dist.barrier()
        train(rc.State())
        """,
    )
    job = launch("--nproc-per-node=2", script).ends_with(status)
    assert ("the job would have recovered" in job.err) == is_promised


def test_a_foreign_workers_broken_connection_comes_before_a_lost_peer():
    lost, unclear = (
        Failure(0, 0, "", 0, 1, kind=kind, maybe_consequence=True)
        for kind in (FailureKind.PEER_LOSS, FailureKind.EXIT)
    )
    assert Failure(0, 0, "", 0, 1).precedence < unclear.precedence < lost.precedence


def test_restarts_that_all_end_in_one_error_say_so(launch, write):
    script = write("w.py", "import kit\nraise KeyError(f'{object()} is missing on rank {kit.rank()}')")
    job = launch("--nproc-per-node=3", *restarts(2), script).ends_with(1)
    assert headlines(job.err)[-1].endswith(", after 2 restarts that ended in the same error")


def test_ranks_that_are_killed_at_once_are_not_each_others_consequences(launch, write):
    script = write("w.py", "import kit, signal\nkit.record()\nsignal.pause()")
    job = launch("--nproc-per-node=9", script)
    job.wait_for("RANK", times=9)
    pids = {int(each["RANK"]): each["pid"] for each in job.records()}
    job.signal(signal.SIGSTOP)
    victims = [each for each in job.processes() if each.pid in pids.values() and each.pid != pids[8]]
    for victim in victims:
        victim.kill()
    until(lambda: not any(each.is_running() for each in victims), lambda: "the workers to die")
    job.signal(signal.SIGCONT)
    report = job.ends_with(137).err
    assert re.search(r"meanwhile: each of ranks [-, 0-7]+ was killed by SIGKILL", report)
    assert "as a consequence: the job ended for 1 other worker\n" in report


def test_many_ways_to_fail_make_a_short_report():
    others = {rank: Code.EXITED(code=rank) for rank in range(1, 10)}
    outcome = Outcome(1, Code.EXITED(code=99), Failure(0, 0, "", 0, 99), tuple(others), others, 10)
    lines = root_cause.summary("w.py", outcome, None).splitlines()
    assert lines[-2:] == ["  meanwhile: rank 6 exited with code 6", "  meanwhile: ranks 7-9 failed too"]


@pytest.mark.slow
def test_a_barrier_in_a_handler_is_no_failure_and_too_large_a_message_is_no_crash(launch, write):
    script = """
        import datetime, signal, kit, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        if kit.restarts() == 0:
            (dist.recv if kit.rank() else dist.send)(torch.ones(4 if kit.rank() else 8), 1 - kit.rank())
            dist.barrier()
        hasty = dist.new_group(timeout=datetime.timedelta(seconds=5))
        if kit.rank() == 1:
            signal.pause()
        def load():
            try:
                return open("cache")
            except OSError:
                dist.barrier(hasty)
                return "built"
        load()
    """
    output = output_of(launch, True, 1, "--nproc-per-node=2", *restarts(1), write("w.py", script))
    too_large, absent = headlines(output)
    assert too_large.startswith("rank 1 was sent a larger tensor") and absent.startswith("rank 1 did not"), (
        output
    )


@pytest.mark.parametrize(
    ("result", "is_absorbed"),
    [*((each, False) for each in ("", "1", "None", "False", "os.EX_IOERR")), ("'built'", True), ("os", True)],
)
def test_a_handler_that_returns_a_status_leaves_and_one_with_a_result_goes_on(
    write, tmp_path, result, is_absorbed
):
    script = f"""
        import os
        from reconvene.ipc.caught_exceptions import is_being_absorbed
        def main():
            try:
                1 / 0
            except Exception as error:
                found.append(is_being_absorbed(error))
                return {result}
        main()
    """
    assert runpy.run_path(str(tmp_path / write("w.py", script)), {"found": []})["found"] == [is_absorbed]
