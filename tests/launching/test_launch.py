import concurrent.futures
import functools
import os
import signal
import sys
import threading
import time
from dataclasses import dataclass
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist

import reconvene as rc
from reconvene.errors import LAUNCHER_FAILED
from reconvene.launching import daemon_pool, group
from reconvene.launching.rank import MAX_TRACE
from tests.scripts import living
from tests.support import total, until, without_waits


def on(rank, action):
    """The other ranks wait for this one in a collective."""

    def function():
        if dist.get_rank() == rank:
            action()
        total(1)

    return function


def throw(error):
    raise error


@pytest.fixture(autouse=True)
def one_fork_server(monkeypatch):
    """A group of one would otherwise have another OMP_NUM_THREADS, and so load torch again."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture
def patient(monkeypatch):
    """With the other ranks' errors, however busy the machine is."""
    monkeypatch.setattr(group, "AFTERMATH", 300)


@pytest.mark.releases
def test_closures_and_lambdas_run_on_a_ready_group_and_results_come_by_rank():
    scale = 10
    results = rc.launch(lambda offset: (dist.get_rank(), total(scale + offset)), 1, nproc=3)
    assert results == [(0, 33), (1, 33), (2, 33)]


def test_each_group_has_new_processes_and_a_new_store():
    def look():
        store = dist.distributed_c10d._get_default_store()
        seen = hasattr(torch, "mark"), store.add("visits", 1) > 2
        torch.mark = True
        return os.getpid(), seen

    runs = rc.launch(look, nproc=2) + rc.launch(look, nproc=2)
    assert len({pid for pid, _ in runs}) == 4
    assert {seen for _, seen in runs} == {(False, False)}


def test_ranks_have_their_own_randomness():
    assert len({*rc.launch(lambda: torch.rand(1).item(), nproc=3)}) == 3


@pytest.mark.slow
def test_tensors_and_large_values_go_both_ways_and_views_still_share():
    rows = list(torch.arange(4_000_000.0).reshape(1000, -1))
    ((doubled, text, half, leaf),) = rc.launch(
        lambda given: (
            [row.mul_(2) for row in given],
            b"x" * 200_000_000,
            torch.ones(2, dtype=torch.bfloat16),
            torch.ones(2, requires_grad=True) * 3,
        ),
        rows,
        nproc=1,
    )
    assert torch.equal(torch.stack(doubled), 2 * torch.stack(rows))
    assert len({row.untyped_storage().data_ptr() for row in doubled}) == 1
    assert (len(text), half.dtype, leaf.tolist()) == (200_000_000, torch.bfloat16, [3, 3])


def test_gradients_go_both_ways():
    def double(model):
        model.bias.grad *= 2
        return model

    model = torch.nn.Linear(1, 1)
    model(torch.ones(1)).backward()
    assert rc.launch(double, model, nproc=1)[0].bias.grad == 2


@pytest.mark.parametrize("init", [True, False])
def test_groups_that_a_function_forms_in_a_row_do_not_find_each_others_addresses(init):
    def function():
        for _ in range(3):
            if dist.is_initialized():
                dist.barrier()
                dist.destroy_process_group()
            time.sleep(0.2 * int(os.environ["RANK"]))  # Not a wait: it lets the other rank look too early.
            dist.init_process_group("gloo")
        return total(1)

    assert rc.launch(function, nproc=2, init=init) == [2, 2]


def test_the_callers_own_classes_come_back_unchanged():
    @dataclass
    class Point:
        x: int

        def norm(self):
            return abs(self.x)

    method = Point.norm
    assert rc.launch(lambda: Point(dist.get_rank()), nproc=2) == [Point(0), Point(1)]
    assert Point.norm is method


@pytest.mark.slow
def test_ranks_have_the_callers_variables_folder_and_path_as_they_are_now(monkeypatch, tmp_path):
    def look():
        import late_module

        return os.environ.get("EARLY"), os.environ["LATE"], os.getcwd(), late_module.VALUE

    monkeypatch.setenv("EARLY", "1")
    daemon_pool.dismiss_idle()
    # A function of this module, as `look` is. One that brought a new package would cost a new fork server.
    (fork_server, _) = rc.launch(lambda: os.getppid(), nproc=2)
    monkeypatch.delenv("EARLY")
    (tmp_path / "late_module.py").write_text("VALUE = 7")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert rc.launch(look, nproc=2, env={"LATE": "yes"})[0] == (None, "yes", str(tmp_path), 7)
    assert rc.launch(os.getppid, nproc=3)[0] == fork_server


@pytest.mark.slow
def test_a_variable_that_libraries_read_at_import_takes_effect(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert rc.launch(os.getenv, "OMP_NUM_THREADS", nproc=2) == ["1", "1"]
    assert rc.launch(torch.get_num_threads, nproc=2, env={"OMP_NUM_THREADS": "1"}) == [1, 1]
    assert rc.launch(torch.get_num_threads, nproc=2, env={"OMP_NUM_THREADS": "2"}) == [2, 2]


@pytest.mark.slow
def test_output_goes_to_the_callers_streams(capsys):
    rc.launch(lambda: (print(f"é{dist.get_rank()}"), os.write(2, b"low\n")), nproc=2)
    out, err = capsys.readouterr()
    assert (sorted(out.split()), without_waits(err)) == (["é0", "é1"], "low\nlow\n")


@pytest.mark.slow
def test_threads_may_launch_at_once():
    with concurrent.futures.ThreadPoolExecutor() as pool:
        futures = [pool.submit(rc.launch, total, value, nproc=2) for value in (1, 2, 3)]
        assert [future.result() for future in futures] == [[2, 2], [4, 4], [6, 6]]


def test_a_function_can_form_its_own_group_or_call_rc_init_or_destroy_the_group():
    def own():
        dist.init_process_group("gloo", timeout=timedelta(seconds=300))
        return total(1)

    assert rc.launch(own, nproc=2, init=False) == [2, 2]
    assert rc.launch(lambda: (rc.init(), rc.slot())[1], nproc=2) == [0, 1]
    assert rc.launch(dist.destroy_process_group, nproc=2) == [None, None]


def test_a_rank_that_is_done_keeps_its_store_and_its_connections_for_the_rest(tmp_path):
    def function():
        if dist.get_rank() == 0:
            dist.send(torch.ones(1), 1)
            return os.getpid()
        dist.recv(torch.zeros(1), 0)
        time.sleep(0.3)  # Not a wait: it gives rank 0 the chance to do wrong.
        return [each.pid for each in psutil.Process().parent().children()]

    first, siblings = rc.launch(function, nproc=2)
    assert first in siblings


def test_the_first_real_error_is_raised_with_its_traceback_and_its_consequences(patient):
    with pytest.raises(KeyError, match=r"^'lost'$") as caught:
        rc.launch(on(2, lambda: {}["lost"]), nproc=4)
    cause = caught.value.__cause__
    assert isinstance(cause, rc.GroupError) and (cause.rank, cause.exit_code) == (2, 1)
    assert str(cause).startswith("rank 2 of 4 raised KeyError: 'lost'\nTraceback")
    assert 'rc.launch(on(2, lambda: {}["lost"]), nproc=4)' in str(cause)
    assert "As a consequence:\n  ranks 0, 1, 3 lost a peer, and raised RuntimeError" in str(cause)


@pytest.mark.parametrize("signum", [signal.SIGSEGV, signal.SIGABRT])
def test_an_error_that_a_peer_makes_of_the_loss_is_not_the_cause(patient, signum):
    def function():
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signum)
        try:
            total(1)
        except RuntimeError:
            raise AssertionError("no sum") from None

    with pytest.raises(rc.GroupError, match=rf"(?s)^rank 1 .* by {signum.name}.*rank 0 raised Assert"):
        rc.launch(function, nproc=2)


def test_a_broken_connection_to_something_else_is_a_ranks_own_error(patient):
    def function():
        if dist.get_rank() == 1:
            raise ConnectionResetError("Connection reset by peer")
        try:
            total(1)
        except RuntimeError:
            raise AssertionError("no sum") from None

    with pytest.raises(ConnectionResetError):
        rc.launch(function, nproc=2)


def test_an_exit_with_the_launchers_own_status_is_still_the_ranks():
    with pytest.raises(rc.GroupError, match=f"^rank 0 of 1 exited with code {LAUNCHER_FAILED}") as caught:
        rc.launch(os._exit, LAUNCHER_FAILED, nproc=1, max_restarts=1)
    assert (caught.value.rank, caught.value.exit_code) == (0, LAUNCHER_FAILED)


class Picky(Exception):
    def __init__(self, what, where):
        super().__init__(f"{what} at {where}")
        self.where = where


def test_an_exception_that_pickle_would_spoil_arrives_whole():
    with pytest.raises(Picky, match=r"^leak at 7$") as caught:
        rc.launch(on(0, lambda: throw(Picky("leak", 7))), nproc=2)
    assert caught.value.where == 7


@pytest.mark.parametrize(
    ("action", "exit_code", "words"),
    [
        (lambda: throw(OSError("held", threading.Lock())), 1, r"raised OSError.*\nTraceback"),
        (lambda: throw(KeyboardInterrupt()), 1, "raised KeyboardInterrupt"),
        (lambda: sys.exit(3), 3, "raised SystemExit: 3"),
        (lambda: sys.exit(0), 1, "raised SystemExit: 0"),
        (lambda: os._exit(0), 0, "exited with code 0 before its function had returned"),
        (lambda: os._exit(7), 7, "exited with code 7"),
        (lambda: os.abort(), -6, r"was killed by SIGABRT\n(?s:.*)os.abort\(\)"),
        (lambda: signal.raise_signal(signal.SIGSEGV), -11, r"was killed by SIGSEGV\n(?s:.*)raise_signal"),
        (lambda: signal.raise_signal(signal.SIGKILL), -9, "was killed by SIGKILL"),
        (lambda: signal.raise_signal(signal.SIGTERM), -15, "was killed by SIGTERM"),
    ],
)
def test_each_kind_of_end_is_named(patient, action, exit_code, words):
    with pytest.raises(rc.GroupError, match=f"^rank 1 of 3 {words}") as caught:
        rc.launch(on(1, action), nproc=3)
    assert (caught.value.rank, caught.value.exit_code) == (1, exit_code)
    assert "ranks 0, 2 lost a peer" in str(caught.value)


def test_a_failure_does_not_wait_for_ranks_that_are_busy_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(group, "GRACE", 0.2)

    def function():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        child = psutil.Popen(["sleep", "1000"], start_new_session=True)
        (tmp_path / str(child.pid)).touch()
        (tmp_path / str(os.getpid())).touch()
        # Not a collective, which rank 0's exit could break while rank 1 is still inside.
        until(lambda: len(os.listdir(tmp_path)) == 4, "both ranks' children")
        time.sleep(1000 * dist.get_rank())
        raise ValueError("x" * 2 * MAX_TRACE)

    with pytest.raises(ValueError) as caught:
        rc.launch(function, nproc=2)
    assert "rank 1 had yet to end, and was stopped" in str(caught.value.__cause__)
    assert [psutil.pid_exists(int(name)) for name in os.listdir(tmp_path)] == [False] * 4


def test_a_timeout_shows_every_rank_even_one_that_holds_the_gil_or_is_frozen(tmp_path):
    import ctypes

    def function():
        if dist.get_rank() == 0:
            ctypes.PyDLL(None).sleep(1000)
        elif dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        elif dist.get_rank() < 4:
            threading.Thread(target=lambda: time.sleep(1000), daemon=True).start()
            total(1)

    with pytest.raises(rc.GroupTimeout) as caught:
        rc.launch(function, nproc=5, timeout=3)
    title, *parts = str(caught.value).split("\n\n")
    assert title == "timed out after 3 s" and isinstance(caught.value, TimeoutError)
    assert [part.partition("\n")[0] for part in parts] == [
        "rank 0 stood at",
        "rank 1 stood at",
        "ranks 2, 3 stood at",
        "rank 4 had returned",
    ]
    assert "ctypes.PyDLL(None).sleep(1000)" in parts[0] and "signal.SIGSTOP" in parts[1]
    assert "dist.all_reduce(tensor, group=group)" in parts[2] and "in another thread" in parts[2]


def test_a_timeout_counts_from_the_start_of_the_function(tmp_path, monkeypatch):
    loaded, real = tmp_path / "loaded", group.now

    class SlowToLoad:
        def __reduce__(self):
            return loaded.touch, ()

    # By the caller's clock, loading takes longer than the timeout.
    monkeypatch.setattr(group, "now", lambda: real() + (101 if loaded.exists() else 0))
    assert rc.launch(lambda _: 1, SlowToLoad(), nproc=1, timeout=100) == [1]
    assert loaded.exists()


class Unloadable:
    def __reduce__(self):
        return int, ("x",)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda lock: rc.launch(print, 1, lock, nproc=1), "^argument 2 of print cannot reach the ranks"),
        (lambda lock: rc.launch(lambda: lock, nproc=1), "^'lock', which <lambda> uses, cannot reach"),
        (lambda _: rc.launch(print, Unloadable(), nproc=1), "^argument 1 of print .*: ValueError"),
        (lambda _: rc.launch(threading.Lock, nproc=1), "result cannot be sent to the caller"),
        (lambda _: rc.launch(Unloadable, nproc=1), "result of rank 0 cannot be opened"),
        (lambda _: rc.launch(print, nproc=1, env={"MASTER_PORT": "1"}), "cannot set MASTER_PORT"),
        (lambda _: rc.launch(4, nproc=1), "the first argument is the function"),
        (lambda _: rc.launch(print, nproc=0), "1 or more, not 0"),
        (lambda _: rc.launch(print, nproc=5000), "from 1 to 4096"),
        (lambda _: rc.launch(print, nproc=1, timeout=-1), "timeout=-1"),
        (lambda _: rc.launch(print, nproc=1, env={"A": 1}), "env= takes strings"),
    ],
)
def test_mistakes_are_named(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call(threading.Lock())


class Saboteur:
    """Unpickling it in rank 1 spoils the first few formations."""

    def __init__(self, folder, tries, action):
        self.arguments = folder, tries, action

    def __reduce__(self):
        return sabotage, self.arguments


def sabotage(folder, tries, action):
    if os.environ.get("RANK") == "1" and len(os.listdir(folder)) < tries:
        (folder / str(os.getpid())).touch()
        dist.init_process_group = lambda *_, **__: action()


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (lambda: throw(RuntimeError("no mesh")), "rank 1 of 3 raised RuntimeError: no mesh"),
        (lambda: os._exit(9), "rank 1 of 3 exited with code 9"),
    ],
)
def test_a_formation_that_fails_is_tried_again_by_all_and_reported(
    tmp_path, capsys, monkeypatch, action, words
):
    monkeypatch.setattr(group, "AFTERMATH", 0.1)
    assert rc.launch(lambda _: print("body") or total(1), Saboteur(tmp_path, 2, action), nproc=3) == [3] * 3
    out, err = capsys.readouterr()
    assert out.split() == ["body"] * 3
    for attempt in (1, 2):
        assert f"reconvene: the group did not form in try {attempt} of 3: {words}" in err


def test_with_restarts_too_a_failed_formation_is_tried_again_and_costs_none(tmp_path, capsys, monkeypatch):
    def restarts(_):
        return os.environ["TORCHELASTIC_RESTART_COUNT"]

    monkeypatch.setattr(group, "AFTERMATH", 0.1)
    saboteur = Saboteur(tmp_path, 1, functools.partial(os._exit, 9))
    assert rc.launch(restarts, saboteur, nproc=2, max_restarts=1) == ["0", "0"]
    assert "did not form in try 1 of 3: rank 1 of 2 exited with code 9" in capsys.readouterr().err


def test_a_formation_that_hangs_is_given_up_with_the_stacks(tmp_path, monkeypatch):
    monkeypatch.setattr(group, "FORMATION_DEADLINE", 0.5)
    saboteur = Saboteur(tmp_path, 99, functools.partial(time.sleep, 1000))
    with pytest.raises(rc.GroupTimeout, match=r"did not form in 3 tries.*took more than 0.5 s\n\n.*rank"):
        rc.launch(print, saboteur, nproc=2)
    assert len(os.listdir(tmp_path)) == 3


def test_a_function_that_fails_runs_once(tmp_path):
    def function():
        (tmp_path / str(os.getpid())).touch()
        raise RuntimeError("Gloo connectFullMesh failed")

    with pytest.raises(RuntimeError, match="connectFullMesh"):
        rc.launch(function, nproc=1)
    assert len(os.listdir(tmp_path)) == 1


@pytest.mark.parametrize("generations_up", [1, 2, 4], ids=["fork_server", "reaper", "agent"])
@pytest.mark.slow
def test_the_loss_of_our_own_processes_fails_one_group_at_most(generations_up):
    def ancestor():
        return psutil.Process().parents()[generations_up - 1].pid

    victim = psutil.Process(rc.launch(ancestor, nproc=2)[0])
    victim.kill()
    until(lambda: living.has_ended(victim), "its end")
    assert rc.launch(total, 1, nproc=2) == [2, 2]
    with pytest.raises(rc.GroupError):
        rc.launch(
            lambda: (dist.get_rank() and os.kill(ancestor(), signal.SIGKILL), time.sleep(1000)), nproc=2
        )
    assert rc.launch(total, 1, nproc=2) == [2, 2]
