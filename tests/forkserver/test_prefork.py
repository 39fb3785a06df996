"""The processes that are forked before a restart needs them."""

import os
import signal
import textwrap

import psutil
import pytest

from reconvene.forkserver.import_plan import ImportPlan
from reconvene.forkserver.parent import PREFORK_NAME
from reconvene.forkserver.script_analysis import ScriptAnalysis
from tests.scripts import living
from tests.support import until

FAILS_ON_DEMAND = """
    import os, random, signal, sys, kit
    throw = random.random()
    kit.record(restarts=kit.restarts(), parent=os.getppid(), throw=throw, pending=list(signal.sigpending()))
    kit.restarts() or kit.wait_for("fail")
    sys.exit(not kit.restarts())
"""


def preforked(job):
    children = psutil.Process(job.records()[0]["parent"]).children()
    return {each.pid for each in living.named(children, PREFORK_NAME)}


def wait_beside_forks(job):
    job.wait_for("throw", times=2)
    until(lambda: len(preforked(job)) == 3, "a fork for each worker and the store")
    return job, preforked(job)


@pytest.fixture
def waiting(launch, write):
    return wait_beside_forks(launch("--nproc-per-node=2", "--max-restarts=1", write("w.py", FAILS_ON_DEMAND)))


def restarted(job, folder):
    (folder / "fail").touch()
    records = job.ends_with(0).records()
    assert len({record["throw"] for record in records}) == len(records) == 4
    assert [record["pending"] for record in records] == [[]] * 4
    return {record["pid"] for record in records if record["restarts"]}


@pytest.mark.releases
def test_a_restart_uses_them(waiting, tmp_path):
    job, forks = waiting
    assert restarted(job, tmp_path) < forks


def test_signals_from_before_their_time_do_not_reach_the_workers(waiting, tmp_path):
    job, forks = waiting
    for pid in forks:
        for signum in (signal.SIGTERM, signal.SIGUSR1):
            os.kill(pid, signum)
    assert restarted(job, tmp_path) < forks


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGSTOP])
def test_those_that_are_dead_or_frozen_are_passed_over(waiting, tmp_path, signum):
    job, forks = waiting
    for pid in forks:
        os.kill(pid, signum)
    assert restarted(job, tmp_path).isdisjoint(forks)


def test_one_that_is_frozen_ends_the_wait_for_the_others_too(waiting, tmp_path):
    job, forks = waiting
    os.kill(min(forks, key=lambda pid: (psutil.Process(pid).create_time(), pid)), signal.SIGSTOP)
    assert restarted(job, tmp_path).isdisjoint(forks)


@pytest.mark.slow
def test_a_script_that_only_sends_heartbeats_has_them_all(launch, write, tmp_path):
    beats = "import torch\nimport reconvene as rc\nrc.heartbeat()\n"
    script = write("w.py", beats + textwrap.dedent(FAILS_ON_DEMAND))
    job, forks = wait_beside_forks(launch("--nproc-per-node=2", "--max-restarts=1", script))
    assert restarted(job, tmp_path) < forks


@pytest.mark.parametrize(
    ("text", "recovers"),
    [
        ("import reconvene as rc\nrc.elastic(train)(rc.State())", True),
        ("from reconvene import State as S, elastic as e", True),
        ("import reconvene\nfrom horovod.torch.elastic import TorchState, run", True),
        ("import reconvene\ntorch.distributed.elastic.multiprocessing.errors.record(main)", False),
        ("import reconvene\nclass State: ...\nState()", False),
        ("arguments.elastic and State()", False),
    ],
)
def test_an_elastic_function_is_told_from_other_uses_of_its_names(write, tmp_path, text, recovers):
    assert (
        ScriptAnalysis(ImportPlan(script=str(tmp_path / write("w.py", text)), module=None)).recovers
        == recovers
    )


@pytest.mark.slow
def test_one_of_them_serves_as_the_store(launch, write, tmp_path):
    meets = "import torch.distributed as dist\nstore, *_ = next(dist.rendezvous('env://'))\n"
    script = write("w.py", meets + textwrap.dedent(FAILS_ON_DEMAND))
    job, forks = wait_beside_forks(launch("--nproc-per-node=2", "--max-restarts=1", script))
    assert restarted(job, tmp_path) < forks
