import collections
import contextlib
import gc
import os
import signal
import socket
import subprocess
import sys
import textwrap

import pytest

from tests.scripts import cheap_imports
from tests.support import DEADLINE, ROOT, SCRIPTS
from tests.support.cluster import Cluster
from tests.support.fleet import Fleet
from tests.support.jobs import Launcher
from tests.support.network import Network

# The folders whose tests are not about how an interpreter starts or ends. See scripts/frozen_libraries.
WITH_FROZEN_LIBRARIES = (
    "diagnosis",
    "doctor",
    "frameworks",
    "horovod",
    "membership",
    "recovery",
    "rendezvous",
    "schedulers",
    "ssh",
)
# These get only the part of that which is in scripts/cheap_imports.py.
WITH_CHEAP_IMPORTS = ("agent", "dask", "launching", "manual", "testing")
# OpenBLAS's threads spin for a while after NumPy's import, and OpenMP's after each operation.
WITHOUT_SPINNING = {"OPENBLAS_THREAD_TIMEOUT": "4", "OMP_WAIT_POLICY": "passive"}


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, default=3000, help="how many seeds the membership simulator plays")
    parser.addoption("--groups", type=int, default=40, help="how many groups the plugin's soak tests form")
    parser.addoption("--mutations", type=int, default=500, help="how many damaged inputs each parser gets")
    parser.addoption("--minutes", type=float, default=0, help="how long the soak lasts, beyond one round")
    parser.addoption("--hosts", type=int, default=4, help="on how many hosts the soak trains")
    parser.addoption("--soak-seed", type=int, default=0, help="which faults the soak deals")
    parser.addoption("--storage-seed", type=int, default=0, help="which faults the checkpoints' storage has")
    parser.addoption("--rounds", type=int, default=1, help="how often the table of injected faults is played")
    parser.addoption("--gpu", action="store_true", help="run the tests that need a GPU, and no others")
    parser.addoption(
        "--sample", type=int, metavar="N", help="run a third of each slow test's cases; N chooses which third"
    )
    parser.addoption("--cycles", type=int, default=24, help="how many Dask clusters each race test closes")
    parser.addoption(
        "--blows", type=int, help="how many workers or nodes each chaos test kills, freezes or cuts"
    )


def pytest_configure():
    """Keeps the tests' processes from inheriting what `nohup` or a shell's `&` has done to our signals.

    A program inherits a signal that is ignored or blocked, but not a handler, which does the same for us.
    """
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    for signum in (
        signal.SIGHUP,
        signal.SIGINT,
        signal.SIGQUIT,
        signal.SIGTERM,
        signal.SIGUSR1,
        signal.SIGUSR2,
    ):
        if signal.getsignal(signum) is signal.SIG_IGN:
            signal.signal(signum, signal.default_int_handler if signum == signal.SIGINT else lambda *_: None)


def pytest_sessionstart():
    os.environ.update(WITHOUT_SPINNING)
    if not os.path.exists(cheap_imports.STORED):
        subprocess.run([sys.executable, cheap_imports.__file__], check=True, timeout=DEADLINE)


def pytest_collection_modifyitems(config, items):
    sample = config.getoption("--sample")
    left_out = set() if sample is None else set(cases_left_out(items, sample))

    def is_wanted(item):
        needs_gpu = bool(item.get_closest_marker("gpu") or "gpu" in item.path.parts[-2:])
        return needs_gpu == config.getoption("--gpu") and item not in left_out

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


def cases_left_out(items, sample):
    """Every slow test keeps a case, and three samples in a row have all of them."""
    tests = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("slow") and not item.get_closest_marker("gpu"):
            tests[item.nodeid.partition("[")[0]].append(item)
    for cases in tests.values():
        yield from (case for index, case in enumerate(cases) if (index + sample) % min(len(cases), 3))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector from searching the imported libraries again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def own_state_folder(tmp_path_factory):
    """Keeps the key and the event logs of whatever the tests run out of the real home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture
def launch(request, tmp_path):
    """Starts launchers in tmp_path. The test fails if any process outlives its launcher."""
    launcher = Launcher(tmp_path)
    is_marked = any(map(request.node.get_closest_marker, ("plain_python", "releases", "gpu")))
    folder = request.path.relative_to(ROOT / "tests").parts[0]
    if not is_marked and folder in WITH_FROZEN_LIBRARIES:
        launcher.env["PYTHONPATH"] += f":{SCRIPTS}/frozen_libraries"
    elif not is_marked and folder in WITH_CHEAP_IMPORTS:
        launcher.env["PYTHONPATH"] += f":{SCRIPTS}/with_cheap_imports"
    yield launcher
    launcher.close()


@pytest.fixture
def write(tmp_path):
    def write_file(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return name

    return write_file


@pytest.fixture
def reserve_port():
    """Returns at each call a port that no one else is given, and that an agent can still listen on."""
    with contextlib.ExitStack() as cleanup:

        def reserve():
            reserved = cleanup.enter_context(socket.socket())
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reserved.bind(("127.0.0.1", 0))
            return reserved.getsockname()[1]

        yield reserve


@pytest.fixture
def port(reserve_port):
    return reserve_port()


@pytest.fixture
def network(tmp_path):
    with contextlib.closing(Network(tmp_path / "network")) as made:
        yield made


@pytest.fixture
def cluster(network, tmp_path):
    with contextlib.closing(Cluster(network, tmp_path / "ssh")) as made:
        yield made


@pytest.fixture
def fleet(network, launch, tmp_path):
    return Fleet(network, launch, tmp_path)
