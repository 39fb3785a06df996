"""The names of torch with which groups are formed and aborted are there, and a missing one is loud."""

import importlib.util
import math
import mmap
import types
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

import reconvene
from reconvene import _compat
from reconvene._compat import UnsupportedRelease
from reconvene._compat.torch import c10d, frames, gloo, nccl, releases
from reconvene.diagnosis import frames as our_frames

pytestmark = pytest.mark.releases


@pytest.fixture(autouse=True)
def _nothing_has_been_said():
    _compat._say_once.cache_clear()


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (distributed_c10d, "_get_default_store"),
        (type(distributed_c10d._world), "group_count"),
        (type(distributed_c10d._world), "pg_names"),
        (dist.ProcessGroup, "_get_backend"),
        (torch._C, "Future"),
    ],
)
def test_recovery_cannot_be_imported_without(monkeypatch, owner, name):
    monkeypatch.delattr(owner, name)
    with pytest.raises(UnsupportedRelease, match=name):
        c10d.__spec__.loader.exec_module(importlib.util.module_from_spec(c10d.__spec__))


def test_backends_cannot_be_intercepted_without_gloos_class(monkeypatch):
    monkeypatch.delattr(distributed_c10d, "ProcessGroupGloo")
    with pytest.raises(UnsupportedRelease, match="ProcessGroupGloo"):
        gloo.intercept_backends(lambda build, _: build())


def test_a_build_for_gpus_tells_which_are_in_use_or_is_refused(monkeypatch):
    if torch.backends.cuda.is_built():
        nccl.require_gpu_names()
    monkeypatch.delattr(torch._C, "_cuda_hasPrimaryContext", raising=False)
    with pytest.raises(UnsupportedRelease, match="_cuda_hasPrimaryContext"):
        nccl.require_gpu_names()


def test_nccls_options_have_a_timeout_or_are_refused(monkeypatch):
    if dist.is_nccl_available():
        assert nccl.default_options()._timeout == dist.default_pg_timeout
    monkeypatch.setattr(dist, "ProcessGroupNCCL", types.SimpleNamespace(Options=object), raising=False)
    with pytest.raises(UnsupportedRelease, match="_timeout"):
        nccl.default_options()


def test_a_backend_that_does_not_count_its_collectives_is_named(capfd):
    assert hasattr(dist.ProcessGroupGloo, "_get_sequence_number_for_group")
    assert math.isnan(nccl.count_collectives(object()))
    assert "has no _get_sequence_number_for_group" in capfd.readouterr().err


def test_gpus_that_cannot_be_told_apart_are_mentioned(monkeypatch, capfd):
    for name in ("_raw_device_uuid_nvml", "_raw_device_uuid_amdsmi"):
        monkeypatch.delattr(torch.cuda, name)
    assert nccl.gpu_uuids() == []
    assert "has no _raw_device_uuid" in capfd.readouterr().err


def test_an_operation_whose_wait_would_not_be_wrapped_is_named(monkeypatch, capfd):
    c10d.waitable_classes()
    assert capfd.readouterr().err == ""
    monkeypatch.setattr(dist, "Work", type("Work", (), {}))
    bypassing = type("WorkGloo", (dist.Work,), {"wait": None})
    c10d.waitable_classes()
    assert f"{bypassing.__name__} has its own wait" in capfd.readouterr().err


@pytest.mark.parametrize("name", ["torch/distributed/gone.py", "torch/version.py"])
def test_a_file_that_is_gone_or_has_lost_its_code_is_named(monkeypatch, capfd, name):
    frames.probe.__wrapped__()
    assert capfd.readouterr().err == ""
    monkeypatch.setitem(frames.COLLECTIVES, name, b"def all_reduce(")
    frames.probe.__wrapped__()
    assert f"{name} has moved" in capfd.readouterr().err


def test_our_own_files_that_wait_for_peers_exist():
    names = (*our_frames._OUR_COLLECTIVES, *our_frames._OUR_OTHER_WAITS)
    assert [name for name in names if not (Path(reconvene.__path__[0]).parent / name).exists()] == []


def test_a_collective_of_a_later_release_is_found_by_its_signature(monkeypatch):
    monkeypatch.setattr(dist.ProcessGroup, "novel", vars(dist.ProcessGroup)["allreduce"], raising=False)
    operations = c10d.group_operations.__wrapped__()
    assert "novel" in operations and operations.isdisjoint({"rank", "size", "shutdown", "_get_backend"})


@pytest.mark.slow
def test_torchs_libraries_hold_the_variables_and_thread_names_that_no_probe_can_find():
    expected = {"libtorch_cpu.so": [frames.AUTOGRAD_THREAD.decode()]}
    if not releases.is_before((2, 8)):
        expected["libtorch_cpu.so"].append(gloo.LAZY_INIT_VARIABLE)
    if dist.is_nccl_available() and torch.version.cuda:
        expected["libtorch_cuda.so"] = [*nccl.WHEN_RECOVERING, *nccl.DEFAULTS_WHEN_RECOVERING]
    loaded = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    for library, names in expected.items():
        (path,) = (each for each in loaded if each.endswith(f"/{library}"))
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as code:
            assert [name for name in names if code.find(name.encode()) < 0] == []
