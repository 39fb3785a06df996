"""A release that lacks a private name which launching or Dask clusters rely on is never passed over."""

import importlib.util
import multiprocessing.spawn
import sys
from types import SimpleNamespace

import distributed
import pytest
import torch
from torch.distributed import distributed_c10d

import reconvene as rc
from reconvene import _compat
from reconvene._compat import coverage, dask
from reconvene._compat.multiprocessing import is_importing_main
from reconvene._compat.torch import launcher


@pytest.fixture
def said(monkeypatch):
    lines = []
    monkeypatch.setattr(_compat, "_say_once", lines.append)
    return lines


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        *((distributed.Client, name) for name in ("_start", "_reconnect", "_handle_report", "_close")),
        (distributed.Worker, "_register_with_scheduler"),
    ],
)
def test_an_override_of_dask_that_overrides_nothing_fails_the_import(monkeypatch, owner, name):
    monkeypatch.delattr(owner, name)
    spec = importlib.util.spec_from_file_location("again", dask.__file__)
    with pytest.raises(_compat.UnsupportedRelease, match=f"has no {name};"):
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


def test_ucx_without_its_insides(monkeypatch, said):
    ucxx = SimpleNamespace(create_endpoint=print)
    monkeypatch.setitem(sys.modules, "ucxx", ucxx)
    monkeypatch.setitem(sys.modules, "distributed_ucxx.ucxx", SimpleNamespace(init_once=lambda: None))
    with pytest.raises(_compat.UnsupportedRelease, match="has no create_listener"):
        dask.start_ucx(1)
    ucxx.create_listener = print
    monkeypatch.delattr(distributed.core.Server, "_stop_listeners")
    dask.start_ucx(1)
    assert dask.ucx_server(SimpleNamespace(prefix="tcp://")) is None
    assert dask.ucx_server(SimpleNamespace(prefix="ucx://")) is None
    dask.drop_ucx_connections(object())
    missing = [line.partition("has no ")[2].partition(",")[0] for line in said]
    assert missing == ["_stop_listeners", "ucxx_server", "_handler_tracker._futures"]


def test_logs_specs_without_their_fields_are_refused():
    config = rc.LaunchConfig(1, 1, 1, logs_specs=SimpleNamespace(root_log_dir=""))
    with pytest.raises(_compat.UnsupportedRelease, match="has no _redirects"):
        rc.elastic_launch(config, "true")()


@pytest.mark.parametrize(
    ("owner", "name", "use"),
    [
        (distributed_c10d, "rendezvous", launcher.keep_formations_apart),
        (torch, "UntypedStorage", launcher.storage_classes),
        (multiprocessing.spawn, "_check_not_importing_main", is_importing_main),
        (SimpleNamespace(_data=None), "_data", lambda: coverage.can_merge(object())),
    ],
)
def test_what_is_lost_without_a_name_is_said(monkeypatch, said, owner, name, use):
    monkeypatch.delattr(owner, name)
    assert not use()
    (line,) = said
    assert f"has no {name}, so" in line
