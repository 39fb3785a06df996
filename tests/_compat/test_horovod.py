import runpy

import pytest
import torch
import torch.distributed as dist
from torch.nn.modules import batchnorm

import reconvene.horovod.torch as hvd
from reconvene import _compat
from reconvene._compat.torch import horovod


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (dist.ProcessGroup, "_register_backend"),
        (dist.ProcessGroup, "_set_default_backend"),
        (batchnorm, "_BatchNorm"),
    ],
)
def test_a_missing_name_fails_the_import(monkeypatch, owner, name):
    monkeypatch.delattr(owner, name)
    with pytest.raises(
        _compat.UnsupportedRelease, match=f"^Horovod's interface cannot work, as .* has no {name}"
    ):
        runpy.run_path(horovod.__file__)


@pytest.mark.releases
def test_a_step_that_torch_has_not_marked_as_hooked_is_reported(monkeypatch):
    said, plain = [], torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
    monkeypatch.setattr(_compat, "_say_once", said.append)
    hvd.DistributedOptimizer(plain)
    assert said == []
    monkeypatch.setattr(torch.optim.Optimizer, "_patch_step_function", lambda _: None)
    hvd.DistributedOptimizer(plain)
    assert said == ["SGD has no step.hooked, so the optimizer's step hooks may run twice"]
