"""`reconvene export`."""

import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from reconvene.cli.main import main

STORED = Path(__file__).parent
SAVING = """
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.device_mesh import init_device_mesh

    class Settings:
        pass

    rc.init()
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.BatchNorm1d(7), torch.nn.Linear(7, 3))
    others = {"many": torch.nn.ParameterList(torch.rand(2) for _ in range(1100))}
    others["tied"] = torch.nn.Sequential(*[torch.nn.Linear(2, 2)] * 2)
    others["wrapped"] = torch.nn.Linear(2, 2)
    others["with_child"] = torch.nn.ModuleDict({"module": torch.nn.Linear(2, 2)})
    pair = others["with_wrapped"] = torch.nn.ModuleDict({"g": torch.nn.Linear(2, 2)})
    pair["d"] = torch.nn.ModuleDict({"module": torch.nn.Linear(2, 2)})
    modules = {"model": model, **{f"others.{name}": module for name, module in others.items()}}
    torch.save({name: each.state_dict() for name, each in modules.items()}, f"expected-{kit.rank()}.pt")
    others["wrapped"] = torch.nn.parallel.DistributedDataParallel(others["wrapped"])
    pair["g"] = torch.compile(torch.nn.parallel.DistributedDataParallel(pair["g"]))
    pair["d"] = torch.nn.parallel.DistributedDataParallel(pair["d"])
    if dist.get_world_size() > 1:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    else:
        model = torch.compile(model)
    optimizer = torch.optim.Adam(model.parameters())
    state = rc.State(model=model, others=others, optimizer=optimizer, settings=Settings())
    state.checkpoint_to("saved")
    rc.elastic(lambda state: state.commit())(state)
"""


@pytest.fixture
def export(monkeypatch, tmp_path, capfd):
    def run(*words, status=0):
        assert main(["export", *map(str, words)]) == status
        return capfd.readouterr().err

    monkeypatch.chdir(tmp_path)
    return run


@pytest.mark.parametrize("workers", [1, 3], ids=["compiled", "sharded"])
@pytest.mark.slow
def test_each_module_comes_out_whole_under_its_own_keys(run, export, saved, workers):
    run(workers, text=SAVING).ends_with(0)
    names = "model, others.many, others.tied, others.with_child, others.with_wrapped, others.wrapped"
    assert f"--name: {names}" in export(saved, "w.pt", status=2)
    for name, expected in torch.load("expected-0.pt").items():
        export(saved, "w.safetensors", f"--name={name}")
        export(saved / "commit-000000001", "w.pt", f"--name={name}")
        for found in (safetensors.torch.load_file("w.safetensors"), torch.load("w.pt", weights_only=True)):
            torch.testing.assert_close(found, dict(expected), rtol=0, atol=0)


@pytest.mark.releases
def test_checkpoints_of_the_oldest_and_the_newest_torch_give_the_same_weights(export):
    for release in ("torch-2.6", "torch-2.16"):
        export(STORED / "format_2" / release, f"{release}.pt")
    torch.testing.assert_close(torch.load("torch-2.6.pt"), torch.load("torch-2.16.pt"))


@pytest.mark.releases
def test_format_1_is_exported_and_a_damaged_checkpoint_is_named_and_left_as_it_is(export, saved):
    shutil.copytree(STORED / "format_1", saved)
    assert "wrote 2 tensors of model from" in export("saved/", "latest.pt")
    (saved / "commit-000000040/__0_0.distcp").write_bytes(b"")
    said = export(f"file://{saved}", "earlier.pt")
    assert "commit-000000040, as it is damaged" in said and "commit-000000020 to earlier.pt" in said
    latest, earlier = torch.load("latest.pt"), torch.load("earlier.pt")
    assert list(latest) == ["weight", "bias"] and not latest["weight"].equal(earlier["weight"])
    assert sorted(path.name for path in saved.iterdir()) == ["commit-000000020", "commit-000000040"]


def test_a_process_sets_module_is_exported_by_name(export):
    export(STORED / "format_1_with_sets", "w.pt", "--name=ProcessSet([0])critic")
    assert torch.load("w.pt")["weight"].item() == 7


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (("nowhere", "w.pt"), "there is no checkpoint"),
        ((STORED / "format_1", "w.onnx"), "must end in .safetensors"),
        ((STORED / "format_1", "no/w.pt"), "there is no directory no"),
        ((STORED / "format_1", "s3://bucket/w.pt"), "not a URL"),
        (
            (STORED / "format_1", "w.pt", "--name=optimizer"),
            "no module 'optimizer'; choose one with --name: model",
        ),
        (("abfs://container/run", "w.pt"), "driver is missing"),
    ],
)
def test_bad_input_is_refused_by_name_and_nothing_is_written(export, tmp_path, words, complaint):
    assert complaint in export(*words, status=2) and not list(tmp_path.iterdir())
