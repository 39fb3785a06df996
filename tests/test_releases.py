"""What depends on the release of torch, and on how Python was built."""

import os
import sys

import pytest
import torch

from reconvene._compat import linux
from reconvene._compat.torch import releases
from tests.support.jobs import COMMAND

TOO_OLD = f"torch 2.6 or newer is needed, but {sys.executable} has 2.5.1+cu124"


@pytest.fixture
def with_torch(write, tmp_path):
    """Returns the variables under which Python finds a torch of this version, which cannot be imported."""

    def install(version):
        write("site-packages/torch/__init__.py", "raise SystemExit('torch was imported')")
        write("site-packages/torch/version.py", f"__all__ = ['__version__']\n__version__ = {version!r}\n")
        return {"PYTHONPATH": str(tmp_path / "site-packages")}

    return install


@pytest.mark.releases
def test_the_version_is_read_as_torch_has_it():
    assert releases.installed() == torch.__version__


@pytest.mark.parametrize("words", ["run w.py", "doctor", "export saved w.pt"])
def test_a_command_names_a_torch_that_is_too_old_in_one_line(launch, write, with_torch, words):
    write("w.py", "")
    job = launch(*words.split(), launcher=COMMAND, env=with_torch("2.5.1+cu124")).ends_with(2)
    assert job.err == f"reconvene: {TOO_OLD}\n"


@pytest.mark.parametrize("call", ["rc.init()", "rc.launch(print, nproc=1)"])
def test_the_library_names_a_torch_that_is_too_old(launch, with_torch, call):
    code = f"import reconvene as rc; {call}"
    job = launch("-c", code, launcher=[sys.executable], env=with_torch("2.5.1+cu124")).ends_with(1)
    assert job.err.splitlines()[-1] == f"ImportError: {TOO_OLD}"


@pytest.mark.parametrize("version", ["2.6.0a0+git1234567", "2.10.0", "3.0.0.dev20300101", "unknown"])
def test_no_other_version_is_refused(launch, write, with_torch, version):
    assert launch(write("w.py", "print('ran')"), env=with_torch(version)).ends_with(0).out == "ran\n"


@pytest.mark.parametrize("has_memfd", [True, False])
@pytest.mark.releases
def test_a_memory_file_has_no_path_and_can_be_opened_through_proc(monkeypatch, has_memfd):
    if not has_memfd:
        monkeypatch.setattr(linux, "_memfd_create", None)
    with open(linux.memory_file("its-name"), "wb", buffering=0) as file:
        file.write(b"text")
        link = f"/proc/self/fd/{file.fileno()}"
        assert "its-name" in os.readlink(link) and os.readlink(link).startswith("/memfd:") == has_memfd
        assert os.fstat(file.fileno()).st_nlink == 0 and not os.get_inheritable(file.fileno())
        with open(link, "rb") as again:
            assert again.read() == b"text"


@pytest.mark.slow
@pytest.mark.releases
def test_workers_with_the_compiler_preloaded_share_no_temporary_folder_and_end_quietly(
    launch, write, tmp_path
):
    script = write(
        "w.py",
        """
        import os, sys, torch, kit
        preloaded = "torch._dynamo" in sys.modules
        torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])
        from torch.distributed.nn.jit import instantiator
        instantiator.instantiate_non_scriptable_remote_module_template()
        folder = getattr(instantiator, "INSTANTIATED_TEMPLATE_DIR_PATH", None)  # Only old releases have one.
        kit.record(preloaded=preloaded, folder=folder or os.getpid())
        """,
    )
    job = launch("--nproc-per-node=2", script).ends_with(0)
    first, second = job.records()
    assert first["preloaded"] and second["preloaded"] and "leaked" not in job.err
    assert first["folder"] != second["folder"] and not list(tmp_path.glob("t/tmp*"))
