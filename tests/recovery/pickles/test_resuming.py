"""Resuming calls no function that a checkpoint names, and a commit names what a resume would refuse."""

import io
import json
import os
import pickle
import re
import shutil
import sys
import types
import zlib
from pathlib import Path

import pytest
import torch

import reconvene as rc
from reconvene._compat.torch import checkpoint as torch_checkpoint
from reconvene.errors import UsageError
from reconvene.recovery.checkpoint import export, format_1
from reconvene.recovery.pickles import verifier
from tests.support import SCRIPTS
from tests.support.checkpoints import commits, contents
from tests.support.jobs import RECONVENE

STORED = Path(__file__).parents[1] / "checkpoint"


class Planted:
    """Its pickle makes a directory."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def plant():
    os.mkdir("called")


class Indirect:
    """Its pickle has `dict` call one of this script's functions."""

    def __reduce__(self):
        return dict, (types.SimpleNamespace(keys=plant),)


def replace_file(checkpoint, name, change):
    """Changes a file as its folder's writer could, so that the checkpoint does not count as damaged."""
    data = change((checkpoint / name).read_bytes())
    (checkpoint / name).write_bytes(data)
    manifest = json.loads((checkpoint / "reconvene.json").read_text())
    manifest["files"][name] = {"size": len(data), "crc32": zlib.crc32(data)}
    (checkpoint / "reconvene.json").write_text(json.dumps(manifest))


@pytest.mark.releases
@pytest.mark.slow
def test_ordinary_values_of_the_first_release_open_and_are_saved_and_opened_again(launch, saved):
    shutil.copytree(STORED / "format_1_ordinary", saved)
    for launcher in ([sys.executable], [*RECONVENE, "--nproc-per-node=2"]):
        job = launch(SCRIPTS / "ordinary_values.py", saved, launcher=launcher).ends_with(0)
        assert "resumed 18 kinds" in job.out
    assert commits(saved) == [1, 2, 3]


@pytest.mark.slow
def test_an_old_unusual_value_is_named_with_the_line_that_opens_it(launch, saved, tmp_path):
    shutil.copytree(STORED / "format_1_unusual", saved)
    before, script = contents(saved), SCRIPTS / "unusual_value.py"
    job = launch("--nproc-per-node=2", "--max-restarts=3", script, saved).ends_with(1)
    refusal = (
        rf"cannot resume state.table from {saved}/commit-000000002, as its pickle uses __main__.open_table"
    )
    (line,) = set(re.findall(rf"CheckpointError: {refusal}.*elastic function: (.*)", job.err))
    assert line == "torch.serialization.add_safe_globals([open_table])" and "restarting" not in job.err
    assert contents(saved) == before and not (tmp_path / "opened").exists() and "found" not in job.out
    assert "found words" in launch(script, saved, line, launcher=[sys.executable]).ends_with(0).out


def train_once(folder, value=None):
    """In a rank: resumes from a folder, and saves a model and a value there."""
    state = rc.State(model=torch.nn.Linear(1, 1), value=None)
    state.checkpoint_to(folder)

    @rc.elastic
    def train(state):
        state.value = value
        state.commit()

    train(state)
    return state.commits


def forge(folder, planted):
    """In two ranks: writes checkpoints that call a function from each place where a pickle is."""
    rc.init()
    rank, real = torch.distributed.get_rank(), verifier.verify
    verifier.verify = lambda *_: None
    harmless = Planted(folder / "called-by-the-writer")
    train_once(folder / "shared", harmless)
    train_once(folder / "own", harmless if rank else 0)
    verifier.verify = real
    for name in ("metadata", "outside", "tensor"):
        train_once(folder / name)
    if rank == 0:
        change_files(folder, planted)
    torch.distributed.barrier()


def change_files(folder, planted):
    def metadata_with(**fields):
        def change(data):
            metadata = pickle.loads(data)
            for place in metadata.storage_data.values():
                vars(place).update(fields)
            return pickle.dumps(metadata)

        return change

    metadata, outside, tensor = (
        folder / name / "commit-000000001" for name in ("metadata", "outside", "tensor")
    )
    replace_file(metadata, ".metadata", lambda _: pickle.dumps(Planted(planted)))
    replace_file(outside, ".metadata", metadata_with(relative_path="../../secret"))
    torch.save(Planted(planted), file := io.BytesIO())
    name = next(tensor.glob("*.distcp")).name
    replace_file(tensor, name, lambda _: file.getvalue())
    replace_file(tensor, ".metadata", metadata_with(relative_path=name, offset=0, length=file.tell()))


@pytest.mark.releases
@pytest.mark.slow
def test_a_checkpoint_whose_pickle_calls_a_function_is_refused(distributed, tmp_path):
    planted = tmp_path / "called"
    distributed(2).run(lambda: forge(tmp_path, planted))
    shutil.rmtree(tmp_path / "called-by-the-writer", ignore_errors=True)
    causes = {
        "shared": "cannot resume state.value from .* uses posix.mkdir",
        "own": "cannot resume state.value from .* uses posix.mkdir",
        "metadata": "refusing .metadata of .* uses posix.mkdir",
        "outside": "refusing .metadata of .* '../../secret', which is not in the checkpoint",
        "tensor": "refusing a tensor of .* uses posix.mkdir",
    }
    before = {name: contents(tmp_path / name) for name in causes}

    def resume():
        rc.init()
        for name, cause in causes.items():
            with pytest.raises(rc.RecoveryError, match=cause):
                train_once(tmp_path / name)

    distributed(2).run(resume)
    for name, cause in causes.items():
        options = {"output": tmp_path / "weights.pt", "name": None, "as_safetensors": False}
        if cause.startswith("refusing"):
            with pytest.raises(UsageError, match=cause):
                export.export(str(tmp_path / name), **options)
        else:
            assert export.export(str(tmp_path / name), **options).tensors == 2
    assert not list(tmp_path.glob("called*"))
    assert {name: contents(tmp_path / name) for name in causes} == before


@pytest.mark.distributed(world_size=1)
def test_a_resume_does_not_call_a_function_that_the_checkpoint_holds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rc.init()
    train_once(tmp_path / "saved", Indirect())
    shutil.rmtree("called", ignore_errors=True)  # The writer trusts its own pickles.
    with pytest.raises(rc.RecoveryError, match=r"cannot resume state\.value from .* would call plant"):
        train_once(tmp_path / "saved")
    assert not os.path.exists("called")


def test_the_outline_of_format_1_calls_nothing(tmp_path):
    with pytest.raises(pickle.UnpicklingError, match=r"uses posix\.mkdir"):
        format_1.outline(pickle.dumps(Planted(tmp_path / "called")))
    assert not (tmp_path / "called").exists()


def test_the_metadata_cannot_change_torchs_classes():
    change = (
        b"ctorch.distributed.checkpoint.metadata\nMetadataIndex\n" + pickle.dumps((None, {"fqn": 1}), 3)[2:-1]
    )
    with pytest.raises(pickle.UnpicklingError):
        torch_checkpoint.TensorReader(lambda _: io.BytesIO(change + b"b."), [])
    assert not hasattr(torch_checkpoint.MetadataIndex, "fqn")


@pytest.mark.distributed(world_size=1)
@pytest.mark.parametrize("has_room", [True, False])
def test_a_value_is_named_at_its_first_commit_if_there_is_a_folder(tmp_path, monkeypatch, has_room):
    if not has_room:
        monkeypatch.setattr("reconvene.recovery.memory.limits.shortage", lambda *_: "there is none")
    rc.init()
    state = rc.State(hooks=[], steps=0)

    @rc.elastic
    def train(state, unusual_at):
        for step in range(3):
            state.hooks += [os.getpid] * (step == unusual_at)
            state.steps += 1
            state.commit()

    train(state, 1)
    state.checkpoint_to(tmp_path / "late")
    refusal = r"state.hooks cannot be committed, .*add_safe_globals\(\[resolve_name\(.posix:getpid.\)\]\)$"
    with pytest.raises(rc.RecoveryError, match=refusal):
        train(state, None)
    assert state.steps == 3 and not commits(tmp_path / "late")

    state = rc.State(hooks=[], steps=0)
    state.checkpoint_to(tmp_path / "early")
    with pytest.raises(rc.RecoveryError, match=refusal):
        train(state, 1)
    assert state.steps == 2


@pytest.mark.slow
def test_the_job_ends_at_such_a_commit_and_the_one_before_is_saved(count, saved):
    step = "state.hook = os.getpid if state.steps == 4 else None"
    job = count(2, "--max-restarts=3", step=step).ends_with(1)
    assert "state.hook cannot be committed" in job.err and len(job.events("enter")) == 2
    assert commits(saved) == [4]
