"""Durable checkpoints."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from tests.support import ROOT, SCRIPTS, until

REGRESSION = SCRIPTS / "regression.py"
# Written by regression.py with STEPS=40 and EVERY=20. Every release must go on resuming from it.
FORMAT_1 = ROOT / "tests" / "recovery" / "format_1"


@pytest.fixture
def saved(tmp_path):
    return tmp_path / "saved"


@pytest.fixture
def train(launch):
    def start(workers, steps, every=20, **options):
        env = {"STEPS": str(steps), "CHECKPOINTS": "saved", "EVERY": str(every)}
        if not workers:
            return launch(REGRESSION, launcher=[sys.executable], env=env, **options)
        return launch(f"--nproc-per-node={workers}", REGRESSION, env=env, **options)

    return start


def commits(folder):
    return sorted(int(path.name[7:]) for path in folder.glob("commit-*") if path.name[7:].isdigit())


@pytest.mark.slow
def test_the_last_few_are_kept_and_resumed_at_any_size(train, saved, tmp_path, assert_undisturbed):
    train(3, 45, every=10).ends_with(0)
    assert commits(saved) == [30, 40, 45] and len(list(saved.iterdir())) == 3
    job = train(2, 60).ends_with(0)
    assert job.events("enter")[0]["steps"] == 45 and f"resuming from {saved}/commit-000000045" in job.err
    assert_undisturbed(job)

    dcp_to_torch_save(saved / f"commit-{commits(saved)[-1]:09}", tmp_path / "plain.pt")
    assert (
        torch.load(tmp_path / "plain.pt")["model.weight"][0].tolist() == job.events("end")[0]["weights"][:8]
    )


@pytest.mark.slow
def test_format_1_is_resumed(train, saved, assert_undisturbed):
    shutil.copytree(FORMAT_1, saved)
    job = train(2, 50).ends_with(0)
    assert job.events("enter")[0]["steps"] == 40
    assert_undisturbed(job)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("file", "damage", "complaint"),
    [
        ("__0_0.distcp", flip_a_bit, "__0_0.distcp has changed"),
        (".metadata", lambda path: path.write_bytes(b"x"), ".metadata has 1 of"),
        ("__0_0.distcp", lambda path: path.unlink(), "__0_0.distcp is missing"),
        ("reconvene.json", lambda path: path.write_text("[]"), "reconvene.json cannot be understood"),
    ],
)
@pytest.mark.slow
def test_a_damaged_one_is_named_and_set_aside_and_the_one_before_is_used(
    train, saved, file, damage, complaint
):
    shutil.copytree(FORMAT_1, saved)
    damage(saved / "commit-000000040" / file)
    job = train(2, 21).ends_with(0)
    assert job.events("enter")[0]["steps"] == 20 and f"commit-000000040 is damaged ({complaint}" in job.err
    assert len(list(saved.glob("commit-000000040.damaged-*"))) == 1


@pytest.mark.parametrize(
    ("change", "complaint"), [({"format": 2}, "from a newer reconvene"), ({"files": {}}, "every checkpoint")]
)
@pytest.mark.slow
def test_training_never_starts_anew_over_checkpoints_that_it_cannot_read(train, saved, change, complaint):
    shutil.copytree(FORMAT_1, saved)
    for manifest in saved.glob("*/reconvene.json"):
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    assert complaint in train(0, 50).ends_with(1).err and commits(saved) == [20, 40]


def test_a_kill_during_a_save_leaves_the_last_whole_one(run, saved):
    text = """
        rc.init()
        state = rc.State(steps=0, weights=torch.zeros(1000))
        state.checkpoint_to("saved", every_commits=2)
        import glob
        syncing = os.fsync
        def fsync(descriptor):
            if os.path.exists("saved/commit-000000002") and glob.glob("saved/.draft-*") and once("stuck"):
                time.sleep(999)
            syncing(descriptor)
        os.fsync = fsync

        @rc.elastic
        def train(state):
            kit.record(event="enter", steps=state.steps, weight=float(state.weights[-1]))
            while state.steps < 5:
                state.steps += 1
                state.weights += 1
                state.commit()
                kit.record(event="step", step=state.steps)

        train(state)
    """
    job = run(3, text=text)
    job.wait_for('"step": 5', times=3)
    until(lambda: (saved.parent / "stuck").exists(), "the second save")
    job.process.kill()
    until(lambda: not job.processes(), "its workers to end")
    assert commits(saved) == [2] and list(saved.glob(".draft-*"))
    entries = run(2, text=text).ends_with(0).events("enter")
    assert [(record["steps"], record["weight"]) for record in entries] == [(2, 2)] * 2
    assert not list(saved.glob(".*"))


@pytest.mark.slow
def test_a_timed_one_catches_ranks_that_drift_apart_at_one_commit(run, saved):
    text = """
        rc.init()
        state = rc.State()
        sets = [rc.ProcessSet([slot]) for slot in range(3)]
        ours = state.part(sets[rc.slot()], steps=0)
        state.checkpoint_to("saved", every_seconds=0.3, keep=100)

        @rc.elastic
        def train(state):
            kit.record(event="enter", steps=ours.steps, commits=state.commits)
            while ours.steps < 150 and not os.path.exists("resumed"):
                time.sleep(0.004 * (3 + rc.slot()))
                ours.steps += 1
                state.commit()

        train(state)
    """
    run(3, text=text).ends_with(0)
    *timed, final = commits(saved)
    assert timed and final == 150
    shutil.rmtree(saved / "commit-000000150")
    (saved.parent / "resumed").touch()
    entries = run(3, text=text).ends_with(0).events("enter")
    assert [(record["steps"], record["commits"]) for record in entries] == [(timed[-1], timed[-1])] * 3


@pytest.mark.slow
def test_a_full_disk_stops_no_training_but_fails_the_last_save(train, saved):
    job = train(2, 45, prefix=("sh", "-c", 'ulimit -f 8; exec "$@" >/dev/null', "-"), stderr=subprocess.PIPE)
    said = job.process.communicate()[1].decode()
    assert job.process.returncode == 1 and not list(saved.iterdir())
    assert (
        "cannot write the checkpoint of commit 20" in said
        and "cannot write the checkpoint of commit 40" in said
    )
    assert "RecoveryError: cannot write a checkpoint in" in said


SHARDED = """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    rc.init()
    torch.manual_seed(0)
    data = torch.randn(60, 5, dtype=torch.float64)
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 5)).double()
    if dist.get_world_size() > 1:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    loader = rc.ElasticLoader(data, 10)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    state = rc.State(model=model, optimizer=optimizer, loader=loader, steps=0)
    state.checkpoint_to(os.environ["FOLDER"], every_commits=4)

    @rc.elastic
    def train(state):
        kit.record(event="enter", steps=state.steps, size=dist.get_world_size())
        while True:
            for batch in loader:
                if rc.slot() == 1 and state.steps == 6 and once("died"):
                    kit.wait_for("saved/commit-000000004")
                    die()
                state.optimizer.zero_grad()
                ((model(batch) - batch).square().mean() * loader.weight).backward()
                state.optimizer.step()
                state.steps += 1
                state.commit()
                if state.steps == int(os.environ["STEPS"]):
                    return
                time.sleep(float(os.environ.get("PAUSE", 0)))

    train(state)
    with torch.no_grad():
        kit.record(event="end", output=model(data[:1])[0].tolist())
"""


@pytest.mark.slow
def test_sharded_state_comes_back_from_a_checkpoint_at_any_size(run):
    (expected,) = run(1, text=SHARDED, env={"FOLDER": "other", "STEPS": "16"}).ends_with(0).events("end")
    job = run(3, "--max-restarts=1", text=SHARDED, env={"FOLDER": "saved", "STEPS": "9"}).ends_with(0)
    assert [record["steps"] for record in job.events("enter")] == [0] * 3 + [
        4
    ] * 3 and "restart 1 of 1" in job.err
    for workers, steps in ((1, 11), (2, 16)):
        job = run(workers, text=SHARDED, env={"FOLDER": "saved", "STEPS": str(steps)}).ends_with(0)
    assert job.events("enter")[0]["steps"] == 11
    assert [record["output"] for record in job.events("end")] == [
        pytest.approx(expected["output"], rel=1e-9)
    ] * 2


@pytest.mark.slow
def test_a_sharded_job_saves_before_it_grows(fleet, script):
    fleet.tell("died")
    fleet.configure("1:2", "--rdzv-conf=last_call_timeout=0", "--nproc-per-node=2")
    command = [script(SHARDED.replace("every_commits=4", ""))]
    env = {"FOLDER": "saved", "STEPS": "100000", "PAUSE": "0.02"}
    fleet.start("A", command=command, env=env).wait_for('"enter"')
    joiner = fleet.start("B", command=command, env=env)
    joiner.wait_for('"size": 4')
    assert joiner.events("enter")[0]["steps"] > 0


@pytest.mark.slow
def test_a_death_during_the_last_save_does_not_lose_it(run, saved):
    run(2, "--max-restarts=1", text="""
        rc.init()
        state = rc.State(steps=0)
        state.checkpoint_to("saved")

        @rc.elastic
        def train(state):
            while state.steps < 3:
                state.steps += 1
                state.commit()
            total(1)
            if rc.slot() == 1 and once("died"):
                time.sleep(0.5)
                die()

        train(state)
        """).ends_with(0)  # fmt: skip
    assert commits(saved) == [3]


@pytest.mark.slow
def test_a_kill_between_the_renames_that_replace_one_loses_nothing(train, saved):
    shutil.copytree(FORMAT_1, saved)
    (saved / "commit-000000040").rename(saved / "commit-000000040.replaced")
    assert train(0, 41).ends_with(0).events("enter")[0]["steps"] == 40


@pytest.mark.slow
def test_the_part_of_an_inactive_set_is_kept_until_the_set_is_back(run, saved):
    text = """
        rc.init()
        state = rc.State()
        ours = state.part(second := rc.ProcessSet([1]), steps=0)
        state.checkpoint_to("saved", every_commits=1, keep=1)

        @rc.elastic
        def train(state):
            for _ in range(3):
                ours.steps += 1
                state.commit()

        train(state)
        if second.included():
            kit.record(event="end", steps=ours.steps, commits=state.commits)
    """
    *_, job = (run(workers, text=text).ends_with(0) for workers in (2, 1, 2))
    assert [(record["steps"], record["commits"]) for record in job.events("end")] == [(6, 9)]
    assert f"starts again from checkpoint {saved}/commit-000000003" in job.err and commits(saved) == [9]
