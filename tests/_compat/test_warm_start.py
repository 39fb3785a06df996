"""A private name that the fork server needs and does not find is named on the console, once."""

import re
import sys
import types

import pytest

from reconvene._compat import UnsupportedRelease, numpy
from reconvene._compat.torch import releases
from tests.support import SCRIPTS, without_waits

pytestmark = pytest.mark.releases

# It has none of the names that are patched, and it is quick to import.
BARE_TORCH = {
    "torch/__init__.py": """
        import array, torch.library
        class Generator:
            def get_state(self): return array.array("B")
            seed = initial_seed = manual_seed = lambda *_: 0
        default_generator = Generator()
    """,
    "torch/library.py": "",
    "torch/distributed.py": "def is_available(): return True\ndef TCPStore(*_, **__): pass",
}
WITHOUT_GLIBC = """
    import sys
    sys.modules["reconvene._compat.glibc"].libc = type("libc", (), {})
"""


@pytest.fixture
def run(launch, write, tmp_path):
    """Returns the lines of standard error, and whether the workers were forked after importing `lib`."""

    def run(script, libraries, *flags):
        for name, text in {"lib.py": "import ctypes\npid = ctypes.CDLL(None).getpid()", **libraries}.items():
            write(f"site-packages/{name}", text)
        write("w.py", f"import lib, os, kit\n{script}\nkit.record(warm=lib.pid != os.getpid())")
        env = {"PYTHONPATH": f"{tmp_path}/site-packages:{SCRIPTS}", "OMP_NUM_THREADS": "1"}
        job = launch("--nproc-per-node=2", "--tee=2", *flags, "w.py", env=env).ends_with(0)
        (is_warm,) = {record["warm"] for record in job.records()}
        return without_waits(job.err).splitlines(), is_warm

    return run


def test_each_guard_that_torch_has_no_name_for_is_said_once_and_in_no_workers_stream(run):
    lines, is_warm = run(
        "import other_libc, torch.distributed", BARE_TORCH | {"other_libc.py": WITHOUT_GLIBC}
    )
    assert is_warm and [re.sub(r", so .+", "", line) for line in lines] == [
        "reconvene: libc has no __res_init",
        "reconvene: torch.distributed has no barrier",
        "reconvene: torch.distributed has no destroy_process_group",
        "reconvene: torch.distributed has no ProcessGroup._get_backend",
        "reconvene: torch.distributed has no Reducer",
        "reconvene: torch.library has no finalizers",
    ]


def test_a_python_without_a_name_starts_its_workers_cold(run):
    without = "import random, sys\nif sys.argv == ['w.py']: del random._urandom"
    (line,), is_warm = run("", {"sitecustomize.py": without})
    assert not is_warm and line.startswith("reconvene: warm start cannot work, as random has no _urandom; ")


def test_a_lightning_whose_rank_cannot_be_set_again_is_left_to_the_workers(run):
    module = "import os\ndef rank_zero_only(): pass\nrank_zero_only.rank = os.getenv('RANK')"
    statement = "import lightning_fabric.utilities.rank_zero"
    libraries = {"lightning_fabric/__init__.py": "", "lightning_fabric/utilities/rank_zero.py": module}
    (line,), is_warm = run(statement, libraries)
    assert is_warm and f"`{statement}`" in line and "has no _get_rank" in line


def test_a_system_other_than_linux_is_said_once_to_have_no_warm_start(run):
    elsewhere = """
        import sys
        if "reconvene" in sys.orig_argv:
            import reconvene.agent.spawner, types
            reconvene.agent.spawner.linux = types.SimpleNamespace(IS_LINUX=False)
    """
    assert run("", {"sitecustomize.py": elsewhere}) == (
        ["reconvene: no warm start, as it needs Linux"],
        False,
    )


def test_a_numpy_that_hides_its_seeds_is_refused():
    with pytest.raises(UnsupportedRelease, match="warm start cannot work, as object has no _seed_seq"):
        numpy.seeds_of(object())


def test_an_old_torch_without_a_name_is_refused(monkeypatch):
    monkeypatch.setattr(releases, "installed", lambda: "2.6.0")
    monkeypatch.setitem(sys.modules, "torch.distributed.distributed_c10d", types.ModuleType("c10d"))
    with pytest.raises(UnsupportedRelease, match="c10d has no _new_group_with_tag"):
        releases.delegate_new_group()


@pytest.mark.slow
@pytest.mark.parametrize("name", [releases.GLOO_THREAD, "renamed"])
def test_the_installed_torch_has_every_name_and_a_worker_misses_gloos_threads(run, name):
    script = f"""import torch.distributed as dist
from reconvene._compat.torch import warm_start
warm_start.GLOO_THREAD = {name!r}
dist.init_process_group("gloo")
dist.destroy_process_group()"""
    lines, is_warm = run(script, {}, "--nproc-per-node=1")
    said = re.findall(r"reconvene: (.*)", "\n".join(lines))
    missed = "Gloo has no thread named renamed, so a worker may abort as it ends"
    assert is_warm and said == ([missed] if name == "renamed" else [])
