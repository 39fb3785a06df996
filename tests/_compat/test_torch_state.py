"""A torch that lacks a private name which commits or checkpoints rely on is named at the start."""

import importlib.util

import pytest
import torch
from torch.distributed.checkpoint import FileSystemReader, FileSystemWriter

import reconvene as rc
from reconvene import _compat
from reconvene._compat import UnsupportedRelease
from reconvene._compat.torch import checkpoint, state


@pytest.fixture
def import_again(monkeypatch):
    """Returns a function that gives a new copy of a module, and what its probes have said."""

    def load(original):
        monkeypatch.setattr(_compat, "_say_once", (said := []).append)
        module = importlib.util.module_from_spec(original.__spec__)
        original.__spec__.loader.exec_module(module)
        return module, said

    return load


def test_without_foreach_copy_tensors_are_copied_one_by_one(monkeypatch, import_again):
    monkeypatch.delattr(torch, "_foreach_copy_")
    module, said = import_again(state)
    module.copy_all(targets := [torch.zeros(1), torch.zeros(2)], [torch.ones(1), torch.ones(2)])
    assert said == ["torch has no _foreach_copy_, so commits are slower"] and torch.cat(targets).sum() == 3


def test_a_module_whose_hooks_cannot_be_seen_is_taken_to_have_some(monkeypatch, import_again):
    monkeypatch.delattr(torch.nn.Module, "_save_to_state_dict")
    module, (said,) = import_again(state)
    assert "has no _save_to_state_dict" in said and not module.has_default_state_dict(torch.nn.ReLU())


def test_a_hook_or_an_override_in_any_submodule_is_seen():
    class Extra(torch.nn.Module):
        def get_extra_state(self):
            return 1

    hooked = torch.nn.ReLU()
    hooked.register_state_dict_pre_hook(lambda *_: None)
    models = [torch.nn.Sequential(inner) for inner in (torch.nn.ReLU(), hooked, Extra())]
    assert list(map(state.has_default_state_dict, models)) == [True, False, False]


def test_a_scaler_that_could_not_be_reset_is_refused_when_it_is_put_in_a_state():
    scaler = torch.amp.GradScaler("cpu")
    del scaler._per_optimizer_states
    with pytest.raises(UnsupportedRelease, match="has no _per_optimizer_states"):
        rc.State(scalers=[scaler])


@pytest.mark.parametrize("kind", [FileSystemWriter, FileSystemReader])
def test_a_torch_that_would_not_use_our_files_is_refused(monkeypatch, import_again, kind):
    def without_fs(self, path, real=kind.__init__):
        real(self, path)
        del self.fs

    monkeypatch.setattr(kind, "__init__", without_fs)
    with pytest.raises(UnsupportedRelease, match=f"checkpoints cannot work, as {kind.__name__} has no fs"):
        import_again(checkpoint)
