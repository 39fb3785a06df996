"""The lease on a folder of checkpoints."""

import json
import os
import shutil
import signal
import time

import psutil
import pytest

from reconvene.recovery.checkpoint import lease
from reconvene.recovery.checkpoint.lease import Contender, LeaseFiles, LeaseLost, Owner
from reconvene.recovery.checkpoint.storage import Storage
from tests.scripts import living
from tests.support import until
from tests.support.checkpoints import commits, contents
from tests.support.fleet import WAIT_FOR_ALL
from tests.support.jobs import RARE_GC

HOLD = 'state.steps == 3 and (kit.record(event="held"), kit.wait_for("go"))'
WAITING = "for the lease on"


def age_the_lease(saved):
    for path in saved.glob(".lease/*.json"):
        os.utime(path, (time.time() - 2 * lease.TERM,) * 2)


def kill(job):
    living.each_of(job.processes(), psutil.Process.kill)
    until(lambda: not job.processes(), "its processes to end")


def move_to_another_machine(saved):
    for path in saved.glob(".lease/*.json"):
        found = json.loads(path.read_text())
        found["owner"]["processes"] = ["elsewhere/1 1 1"]
        path.write_text(json.dumps(found))


@pytest.mark.slow
def test_a_second_job_is_refused_and_told_whose_folder_it_is(count, saved, tmp_path):
    first = count(2, steps=5, options="every_commits=2", step=HOLD)
    until(lambda: commits(saved), first.__str__)
    before = contents(saved)
    second = count(2, "--max-restarts=3").ends_with(1)
    assert f"{saved} is in use by " in second.err and f"(pid {first.pid}, job " in second.err
    assert not second.records() and "restart 1" not in second.err and contents(saved) == before
    (tmp_path / "go").touch()
    assert first.ends_with(0).events("end")[0]["weight"] == 5


@pytest.mark.parametrize("proof", ["its processes", "a requeue", "its age", "a release", "none"])
@pytest.mark.slow
def test_a_job_waits_for_a_dead_run_only_if_nothing_shows_its_end(count, saved, proof):
    slurm = {"SLURM_JOB_ID": "7"} if proof == "a requeue" else {}
    first = count(1, options="every_commits=2", step=HOLD, env=slurm)
    first.wait_for("held")
    until(lambda: commits(saved), first.__str__)
    if proof == "a release":
        first.signal(signal.SIGINT)
        first.ends_with(130)
    kill(first)
    if proof != "its processes":
        move_to_another_machine(saved)
    if proof == "its age":
        age_the_lease(saved)
    else:  # However slowly the next job starts, the lease has not run out by then.
        for path in saved.glob(".lease/*.json"):
            os.utime(path, (time.time() + 999,) * 2)
    second = count(2, steps=4, env=slurm and slurm | {"SLURM_RESTART_COUNT": "1"}).ends_with(0)
    assert second.events("enter")[0]["steps"] == (3 if proof == "a release" else 2)
    assert (WAITING in second.err) == (proof == "none")


@pytest.mark.slow
def test_a_job_that_wakes_after_its_folder_was_taken_stops_and_changes_nothing(count, saved, tmp_path):
    first = count(2, "--max-restarts=3", options="every_commits=2", step=HOLD)
    first.wait_for("held", times=2)
    until(lambda: commits(saved), first.__str__)
    living.each_of(frozen := first.processes(), psutil.Process.suspend)
    age_the_lease(saved)
    second = count(1, steps=3).ends_with(0)
    before = contents(saved)
    (tmp_path / "go").touch()
    living.each_of(frozen, psutil.Process.resume)
    assert "has been taken over by" in first.ends_with(1).err and f"(pid {second.pid}, " in first.err
    assert contents(saved) == before


@pytest.mark.slow
def test_resuming_follows_the_line_that_training_took_and_not_the_highest_number(count, saved, tmp_path):
    count(0, steps=9, options="every_commits=2, keep=9", prefix=RARE_GC).ends_with(0)
    late = tmp_path / "late"
    late.mkdir()
    for commit in (6, 8, 9):
        (saved / f"commit-{commit:09}").rename(late / f"commit-{commit:09}")
    count(0, steps=5, prefix=RARE_GC).ends_with(0)
    shutil.copytree(late, saved, dirs_exist_ok=True)  # As a run that had lost the lease might still publish.
    shutil.rmtree(saved / ".lease")  # As after a copy of the checkpoints alone.
    job = count(0, steps=7, prefix=RARE_GC).ends_with(0)
    assert job.events("enter")[0]["steps"] == 5
    assert "skipping commit-000000009, as training did not continue from it" in job.err
    assert count(0, steps=7, prefix=RARE_GC).ends_with(0).events("enter")[0]["steps"] == 7


@pytest.mark.slow
def test_a_second_run_founded_in_a_partition_never_trains_over_the_first(fleet, counting, saved):
    command = [counting(options="every_commits=20", pause=0.01)]
    fleet.configure("1:3", WAIT_FOR_ALL)
    for name in "ABC":
        fleet.start(name, command=command)
    real = fleet.agents["B"]
    until(lambda: commits(saved), fleet.__repr__)
    fleet.cut("A")
    fleet.kill("A")
    real.wait_for('"enter"', times=2)
    second = fleet.start("A", "--rdzv-conf=last_call_timeout=0", command=command)
    second.wait_for(rf"{WAITING} .*, which is held by .* on [BC] ")
    seen = max(commits(saved))
    until(lambda: max(commits(saved), default=0) > seen + 400, fleet.__repr__)
    assert not second.records()
    fleet.heal("A")
    second.wait_for('"enter"')
    fleet.finish()
    (steps,) = {record["steps"] for agent in fleet.agents.values() for record in agent.events("end")}
    runs = {json.loads(path.read_text())["run"] for path in saved.glob("commit-*/reconvene.json")}
    assert max(commits(saved)) == steps and len(runs) == 1


class Interleaved:
    """A storage that lets a rival act before its n-th call."""

    def __init__(self, storage, calls, rival):
        self._storage, self._calls, self._rival = storage, calls, rival

    def __getattr__(self, name):
        self._calls -= 1
        if self._calls == 0:
            self._rival()
        return getattr(self._storage, name)


@pytest.mark.parametrize("rivals", [1, 2])
@pytest.mark.parametrize("call", range(1, 8))
def test_of_runs_that_take_a_released_lease_at_once_exactly_one_holds_it(tmp_path, call, rivals):
    storage, holders = Storage.open(str(tmp_path)), {}

    def take(name, files=storage, *, release=False):
        files = LeaseFiles(files, "lease", Owner(name, name))
        if tenure := Contender(files).take(0):
            holders[name] = tenure
            if release:
                files.renew(holders.pop(name), release=True)

    def rival():
        for number in range(rivals):  # A second one clears the first one's file away.
            take(f"rival {number}", release=number < rivals - 1)

    take("earlier", release=True)
    take("ours", Interleaved(storage, call, rival))
    ((name, tenure),) = holders.items()
    assert LeaseFiles(storage, "lease", Owner(name, name)).confirm(tenure, reclaim=False).tenure == tenure


@pytest.mark.parametrize(("job", "is_reclaimed"), [("ours", True), ("another", False)])
def test_the_lease_is_taken_back_only_from_a_younger_run_of_the_same_job(tmp_path, job, is_reclaimed):
    storage = Storage.open(str(tmp_path))
    older, younger = (LeaseFiles(storage, "lease", owner) for owner in (Owner("a", "ours"), Owner("b", job)))
    first = Contender(older).take(0)
    second = Contender(younger, term=0).take(0)
    with pytest.raises(LeaseLost):
        older.confirm(first, reclaim=False)
    if is_reclaimed:
        assert older.renew(first, reclaim=True).discarded == (second.epoch,)
    with pytest.raises(LeaseLost):
        younger.renew(second, reclaim=True) if is_reclaimed else older.renew(first, reclaim=True)


@pytest.mark.slow
def test_a_script_may_remove_its_folder_once_training_is_over(run, tmp_path):
    run(3, text="""
    import shutil
    from reconvene.recovery.checkpoint import lease

    rc.init()
    state = rc.State(steps=0)
    state.checkpoint_to("saved", every_commits=1)
    rc.elastic(lambda state: state.commit())(state)
    if dist.get_rank() == 0:
        shutil.rmtree("saved")
    total(1)
    time.sleep(1.5 * lease.RENEW_EVERY)  # Nothing shows that a renewal has been left out.
    """).ends_with(0)  # fmt: skip
    assert not (tmp_path / "saved").exists()
