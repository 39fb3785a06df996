"""Saving and resuming, and what a checkpoint holds."""

import io
import json
import pickle
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import reconvene as rc
from tests.support import SCRIPTS, until
from tests.support.checkpoints import commits
from tests.support.jobs import RARE_GC

REGRESSION = SCRIPTS / "regression.py"
# Written by regression.py with STEPS=40 and EVERY=20. Every release must go on resuming from it.
FORMAT_1 = Path(__file__).with_name("format_1")


@pytest.fixture
def train(launch):
    def start(workers, steps, every=20, **options):
        env = {"STEPS": str(steps), "CHECKPOINTS": "saved", "EVERY": str(every)}
        if not workers:
            return launch(REGRESSION, launcher=[sys.executable], env=env, **options)
        return launch(f"--nproc-per-node={workers}", REGRESSION, env=env, **options)

    return start


@pytest.mark.slow
def test_the_last_few_are_kept_and_resumed_at_any_size(train, saved, tmp_path, assert_undisturbed):
    first = train(3, 45, every=10).ends_with(0)
    assert commits(saved) == [30, 40, 45] and len(list(saved.glob("*commit-*"))) == 3
    job = train(2, 60).ends_with(0)
    assert job.events("enter")[0]["steps"] == 45
    writer = rf"\S+'s regression.py on \S+ \(pid {first.pid}, job \S+\)"
    assert re.search(
        rf"resuming from {saved}/commit-000000045, which {writer} wrote at 20\d\d-\d\d-\d\dT", job.err
    )
    earlier, later = (json.loads((saved / f"commit-{n:09}/reconvene.json").read_text()) for n in (45, 60))
    assert later["run"] != earlier["run"] and later["epoch"] == earlier["epoch"] + 1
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


@pytest.mark.parametrize("release", ["torch-2.6", pytest.param("torch-2.16", marks=pytest.mark.releases)])
@pytest.mark.slow
def test_one_from_another_release_is_resumed_and_the_next_would_open_there(train, saved, tmp_path, release):
    shutil.copytree(FORMAT_1.with_name("format_2") / release, saved)
    stored = saved / "commit-000000020"
    dcp_to_torch_save(stored, tmp_path / "plain.pt")
    job = train(2, 21).ends_with(0)
    assert job.events("enter")[0]["steps"] == 20
    # The trace sums the weights of all steps.
    weights, trace = torch.tensor(job.events("end")[0]["weights"], dtype=torch.float64).split(8)
    torch.testing.assert_close(trace - weights, torch.load(tmp_path / "plain.pt")["trace"])
    assert pickled_forms(saved / "commit-000000021/.metadata") == pickled_forms(stored / ".metadata")


def pickled_forms(path):
    """The classes that a pickle names, each with the length of its state if that is a tuple."""
    forms = set()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            def note(_, state):
                forms.add((name, isinstance(state, tuple) and len(state)))

            forms.add((module, name))
            return type(name, (), {"__init__": lambda *_: None, "__setstate__": note})

    Unpickler(io.BytesIO(path.read_bytes())).load()
    return forms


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
    ("change", "complaint"), [({"format": 4}, "from a newer reconvene"), ({"files": {}}, "every checkpoint")]
)
@pytest.mark.slow
def test_training_never_starts_anew_over_checkpoints_that_it_cannot_read(train, saved, change, complaint):
    shutil.copytree(FORMAT_1, saved)
    for manifest in saved.glob("*/reconvene.json"):
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    assert complaint in train(0, 50, prefix=RARE_GC).ends_with(1).err and commits(saved) == [20, 40]


@pytest.mark.slow
def test_a_kill_during_a_save_leaves_the_last_whole_one(run, saved):
    text = """
        rc.init()
        state = rc.State(steps=0, weights=torch.zeros(1000))
        state.checkpoint_to("saved", every_commits=2)
        syncing = os.fsync
        def fsync(descriptor):
            file = os.readlink(f"/proc/self/fd/{descriptor}")  # The lease is synced too, at any moment.
            if "commit-000000004" in file and file.endswith(".distcp") and once("stuck"):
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
    assert commits(saved) == [2] and list(saved.glob(".commit-*"))
    entries = run(2, text=text).ends_with(0).events("enter")
    assert [(record["steps"], record["weight"]) for record in entries] == [(2, 2)] * 2
    assert not list(saved.glob(".commit-*"))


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
                    while state._state_store.checkpoints.saved_commit < 4:
                        time.sleep(0.01)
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
def test_sharded_state_comes_back_from_memory_and_from_a_checkpoint_at_any_size(run, saved):
    (expected,) = run(1, text=SHARDED, env={"FOLDER": "other", "STEPS": "16"}).ends_with(0).events("end")
    job = run(3, "--max-restarts=1", text=SHARDED, env={"FOLDER": "saved", "STEPS": "9"}).ends_with(0)
    _, again = sorted({record["steps"] for record in job.events("enter")})
    assert again in (5, 6) and "restart 1 of 1" in job.err and "going back" not in job.err
    manifest = json.loads((saved / "commit-000000008/reconvene.json").read_text())
    assert commits(saved) == [4, 8, 9] and manifest["continues"].endswith("/1/4")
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

        from reconvene.recovery.checkpoint.writer import Writer
        def add(writer, save, real=Writer.add):
            real(writer, save)
            kit.touch("saving")
        Writer.add = add

        @rc.elastic
        def train(state):
            while state.steps < 3:
                state.steps += 1
                state.commit()
            total(1)
            if rc.slot() == 1 and once("died"):
                kit.wait_for("saving")
                die()

        train(state)
        """).ends_with(0)  # fmt: skip
    assert commits(saved) == [3]


@pytest.mark.slow
def test_a_kill_between_the_renames_that_replace_one_loses_nothing(train, saved, assert_undisturbed):
    shutil.copytree(FORMAT_1, saved)
    (saved / "commit-000000040").rename(saved / "commit-000000040.replaced")
    job = train(0, 41, prefix=RARE_GC).ends_with(0)
    assert job.events("enter")[0]["steps"] == 40
    assert_undisturbed(job)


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


def with_sets(folder):
    """Trains as the script that wrote format_1_with_sets did. Format 1 names our modules for such a state."""
    rc.init()
    model = torch.nn.Sequential(torch.nn.Embedding(3, 2), torch.nn.Linear(2, 3))
    model[1].weight = model[0].weight
    local, first = rc.ProcessSet.per_host(), rc.ProcessSet([0])
    state = rc.State(model=model, kept=None)
    ours = state.part(first, critic=torch.nn.Linear(1, 1, bias=False))
    state.checkpoint_to(folder)

    @rc.elastic
    def train(state):
        if state.commits == 0:
            twice = torch.arange(3)
            state.kept = [local, {first: rc.Member(1, 2, "h", 3)}, twice, twice]
            torch.nn.init.constant_(model[0].weight, 5)
            torch.nn.init.constant_(ours.critic.weight, 7)
        state.commit()

    train(state)
    sets, members, twice, again = state.kept
    assert sets == local and members == {first: rc.Member(1, 2, "h", 3)} and twice is again
    return state.commits, [*twice.tolist(), model[1].weight.mean().item(), ours.critic.weight.item()]


def test_format_1_with_process_sets_opens_whole_and_format_3_names_none_of_our_modules(distributed, saved):
    shutil.copytree(FORMAT_1.with_name("format_1_with_sets"), saved)
    for commits_made in (2, 3):
        assert distributed(1).run(lambda: with_sets(saved)) == [(commits_made, [0, 1, 2, 5, 7])]
    stored = {
        commit: b"".join(map(Path.read_bytes, (saved / f"commit-{commit:09}").iterdir())) for commit in (1, 3)
    }
    assert b"reconvene." in stored[1] and b"reconvene." not in stored[3]


@pytest.mark.distributed(world_size=2)
def test_very_many_small_tensors_are_packed_and_come_back_as_they_were(tmp_path):
    def make(seed):
        numbers = torch.Generator().manual_seed(seed)
        kinds = [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.float8_e4m3fn, torch.complex64]
        shapes = [(), (0,), (3,), (2, 5), (7, 1, 2)]
        mixed = [(torch.rand(shapes[n % 5], generator=numbers) * 2).to(kinds[n % 6]) for n in range(1200)]
        alike = torch.nn.ParameterList(torch.rand(2, 2, generator=numbers).double() for _ in range(50))
        large = torch.rand(100_000, generator=numbers)
        state = rc.State(mixed=mixed, alike=alike, large=large)
        state.checkpoint_to(tmp_path)
        return state, [*mixed, *alike.parameters(), large]

    rc.init()
    state, expected = make(1)
    rc.elastic(lambda state: state.commit())(state)
    state, _ = make(2)
    rc.elastic(lambda state: None)(state)
    for found, wanted in zip([*state.mixed, *state.alike.parameters(), state.large], expected, strict=True):
        assert (found.dtype, found.shape, found.tolist()) == (wanted.dtype, wanted.shape, wanted.tolist())
    keys = FileSystemReader(tmp_path / "commit-000000001").read_metadata().state_dict_metadata
    assert len(keys) < 12 and "large" in keys


def test_a_last_commit_that_is_saved_again_keeps_its_name_and_has_what_changed_after_it(distributed, saved):
    @rc.elastic
    def train(state):
        at_entry = state.weights.mean().item()
        while state.commits < 4:
            state.weights += 1
            state.commit()
        state.weights += 100
        return at_entry

    def function():
        rc.init()
        (state := rc.State(weights=torch.zeros(1000))).checkpoint_to(saved, every_commits=2)
        return train(state)

    assert distributed(2).run(function) == [0, 0]
    assert sorted(path.name for path in saved.glob("*commit-*")) == ["commit-000000002", "commit-000000004"]
    assert distributed(1).run(function) == [104]


@pytest.mark.parametrize(
    ("options", "back_to", "reason"),
    [
        (None, 0, "and the script does not call checkpoint_to"),
        ("", 0, "and there is no checkpoint yet"),
        ("every_commits=4", 4, "so the job resumes from its latest checkpoint"),
    ],
    ids=["no folder", "no checkpoint", "a checkpoint"],
)
@pytest.mark.slow
def test_going_back_is_said_and_recorded_when_memory_holds_nothing(count, events, options, back_to, reason):
    setup = """
        from reconvene.recovery.memory import limits
        limits.shortage = lambda *_: "there is no room"
    """
    step = f"""
        if state.steps == 6 and not kit.restarts():
            kit.wait_for(*["saved/commit-000000004"] * {bool(back_to)})
            kit.meet("all")
            die()
    """
    job = count(2, "--max-restarts=1", steps=8, options=options, setup=setup, step=step).ends_with(0)
    ((reached, commit, said),) = [(e["reached"], e["commit"], e["reason"]) for e in events("rollback")]
    assert (reached, commit) == (6, back_to) and said.endswith(reason)
    assert job.err.count(f"going back from commit 6 to commit {back_to}: {said}") == 1


@pytest.mark.parametrize("victims", ["1", "0", "01"])
@pytest.mark.slow
def test_new_workers_take_the_jobs_folder_though_the_script_names_another(count, tmp_path, victims):
    step = f"""
        if state.steps == 3 and not kit.restarts():
            while not glob.glob("run-*/commit-000000002"):
                time.sleep(0.01)
            kit.meet("all")
            os.environ["RANK"] in "{victims}" and die()
    """
    folder = 'f"run-{time.time_ns()}"'
    job = count(
        2, "--max-restarts=1", folder=folder, steps=6, options="every_commits=2", step=step
    ).ends_with(0)
    assert [record["steps"] for record in job.events("enter")] == [0, 0, 3, 3]
    assert [commits(folder) for folder in tmp_path.glob("run-*") if commits(folder)] == [[2, 4, 6]]
    assert "uses the job's directory" in job.err and "cannot" not in job.err


@pytest.mark.slow
def test_a_sweep_that_skips_its_finished_trials_after_a_restart_keeps_their_folders_apart(run):
    job = run(1, "--max-restarts=1", text="""
        rc.init()

        @rc.elastic
        def train(state):
            kit.record(event="enter", commits=state.commits)
            state.commit()

        for trial in range(2):
            if once(f"trial {trial}"):
                (state := rc.State()).checkpoint_to(f"lr{trial / 1000:f}")
                train(state)
                trial or die()
        """).ends_with(0)  # fmt: skip
    assert [record["commits"] for record in job.events("enter")] == [0, 0] and "resuming" not in job.err
    assert "that training had finished and is saved, and the script now names another directory" in job.err


@pytest.mark.slow
def test_a_job_that_loses_a_node_after_its_training_does_not_train_again(fleet, counting):
    end = 'kit.record(event="trained"); kit.wait_for("done")'
    command = [counting(steps=3, options=None, end=end)]
    fleet.configure("1:2")
    first, second = (fleet.start(name, command=command) for name in "AB")
    for agent in (first, second):
        agent.wait_for("trained")
    fleet.kill("B")
    first.wait_for("lost B")
    fleet.tell("done")
    assert "the job is not run again" in first.ends_with(201).err and len(first.events("enter")) == 1
