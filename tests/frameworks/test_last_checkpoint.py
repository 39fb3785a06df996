"""Which of a framework's own checkpoints is resumed from."""

import contextlib
import errno
import os
import sys

import pytest
import torch
from fsspec.implementations.local import LocalFileSystem
from safetensors.torch import save_file

from reconvene.frameworks import files
from tests.support import ROOT, until
from tests.support.object_stores import S3

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.pt", "last.ckpt", "state.json"])
def test_a_file_is_whole_only_at_its_full_length(tmp_path, name):
    path, tensors, storage = tmp_path / name, {"weight": torch.ones(20)}, files.open_folder(tmp_path)
    savers = {".safetensors": save_file, ".json": lambda _, path: path.write_text('{"step": 12}')}
    savers.get(path.suffix, torch.save)(tensors, path)
    assert files.is_whole(storage, name, path.stat().st_size)
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        assert not files.is_whole(storage, name, size), size


def write_like_deepspeed(folder, *, is_finished=True):
    (folder / "checkpoint").mkdir(parents=True)
    for name in ("mp_rank_00_model_states.pt", "zero_pp_rank_0_mp_rank_00_optim_states.pt"):
        torch.save({}, folder / "checkpoint" / name)
    (folder / ("latest" if is_finished else "zero_to_fp32.py")).write_text("checkpoint")


def test_lightnings_is_found_also_under_deepspeed_and_each_that_is_passed_over_is_named(
    tmp_path, monkeypatch, capfd
):
    from reconvene.frameworks.lightning import last_checkpoint

    monkeypatch.setenv("HOME", str(tmp_path))
    assert last_checkpoint("~/ck") is None
    folder = tmp_path / "ck"
    for step in (9, 10, 11):
        write_like_deepspeed(folder / f"step={step}.ckpt")
    os.truncate(folder / "step=11.ckpt/checkpoint/mp_rank_00_model_states.pt", 50)
    write_like_deepspeed(folder / "step=12.ckpt", is_finished=False)
    (folder / "step=13.ckpt").write_bytes(b"PK")
    for typed in (folder, "~/ck", f"file://{folder}"):
        assert last_checkpoint(typed) == str(folder / "step=10.ckpt")
        said = capfd.readouterr().err
        assert [f"step={step}.ckpt, as" in said for step in range(9, 14)] == [False, False, True, True, True]


def test_a_read_that_fails_once_does_not_pass_a_good_checkpoint_over(tmp_path, monkeypatch):
    from reconvene.frameworks.transformers import last_checkpoint

    def cat_file(*_, **__):
        monkeypatch.undo()
        raise OSError(errno.EIO, "Input/output error")

    for step in (1, 2):
        (tmp_path / f"checkpoint-{step}").mkdir()
        (tmp_path / f"checkpoint-{step}/trainer_state.json").write_text("{}")
    monkeypatch.setattr(LocalFileSystem, "cat_file", cat_file)
    assert last_checkpoint(tmp_path) == str(tmp_path / "checkpoint-2")
    with pytest.raises(ValueError, match="Trainer cannot save to s3://bucket/run"):
        last_checkpoint("s3://bucket/run")


def test_lightning_is_stopped_and_resumed_in_s3(launch, write, network, tmp_path):
    script = (
        (ROOT / "examples/lightning_trainer.py").read_text().replace('"checkpoints"', '"s3://bucket/run"')
    )
    with contextlib.closing(S3(network.host("store"), tmp_path / "s3")) as s3:
        job = launch(write("s.py", script), "--steps=100000000", on=s3.host, env=s3.env)
        until(lambda: s3.ask("fs.glob('bucket/run/*.ckpt')"), job.__str__)
        job.process.terminate()
        job.ends_with(143)
        (stopped,) = s3.ask("fs.glob('bucket/run/stopped-step=*.ckpt')")
        step = int(stopped.rpartition("=")[2].removesuffix(".ckpt"))
        again = launch("s.py", f"--steps={step + 1}", launcher=[sys.executable], on=s3.host, env=s3.env)
        assert f"starting at step {step} " in again.ends_with(0).out
