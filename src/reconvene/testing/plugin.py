"""The plugin's entry point, which every pytest run loads. Only a run with a distributed test loads more."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import pytest

from reconvene.testing import marker
from reconvene.testing.each_rank import on_each_rank
from reconvene.testing.marker import RETRIED

if TYPE_CHECKING:
    from distributed import Client

    from reconvene.testing.runner import GroupRunner

_HOOKS = "reconvene-session"


def pytest_addoption(parser: pytest.Parser) -> None:
    """Adds the ini option and the flag for the timeout of distributed tests."""
    parser.addini("distributed_timeout", "seconds for a distributed test that names none", default="120")
    parser.getgroup("reconvene").addoption(
        "--distributed-timeout",
        metavar="SECONDS",
        help="the timeout of every distributed test, whatever it names; 0 for none",
    )


def pytest_configure(config: pytest.Config) -> None:
    """Declares the marker."""
    usage = f"{marker.NAME}(world_size, backend=None, timeout=120)"
    config.addinivalue_line("markers", f"{usage}: run the test on every rank of a new process group")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Makes one test for each size that a marker lists."""
    marker.parametrize(metafunc)


def pytest_collection_finish(session: pytest.Session) -> None:
    """Loads the rest of the plugin if a marked test was collected."""
    if any(marker.is_marked(item) for item in session.items):
        _register_hooks(session)


def pytest_terminal_summary(terminalreporter: "pytest.TerminalReporter") -> None:
    """Lists the groups that were formed again. It is here since xdist's main process collects no tests."""
    reports = itertools.chain(*terminalreporter.stats.values())
    last = (report for report in reports if getattr(report, "when", None) == "teardown")
    retries = [(each.nodeid, why) for each in last for key, why in each.user_properties if key == RETRIED]
    if retries:
        terminalreporter.section("distributed groups that were formed again", yellow=True)
    for test, why in retries:
        terminalreporter.line(f"{test}: {why}")


@pytest.fixture
def distributed(request: pytest.FixtureRequest) -> Callable[..., "GroupRunner"]:
    """Makes groups: `distributed(4).run(function, *arguments)` returns the function's results by rank.

    The fixture takes a `world_size`, and the keywords `backend`, `timeout`, `max_restarts`, `faults`, `env`
    and `init` of `rc.launch`. With `backend="nccl"` and too few GPUs, the test is skipped. The default
    timeout is `distributed_timeout` in pytest's ini file, or 120 s. Imports and set-up have their own limit
    of 300 s, or the timeout if that is longer. `OMP_NUM_THREADS` is 1 unless it is set.

    The marker `pytest.mark.distributed` takes the same arguments, except `max_restarts`. There, a list of
    world sizes makes one test for each, and a test parameter named `world_size` overrides it. Markers on a
    module, a class and a function add up, and the closest wins. A marker without arguments is only a label.

    A group of four needs 15 ephemeral ports. One that a test destroys itself, or whose rank dies, can hold 6
    of them for another minute.
    """
    from reconvene.testing.runner import GroupRunner

    _register_hooks(request.session)
    return functools.partial(GroupRunner, request.node)


@pytest.fixture
def world_size(request: pytest.FixtureRequest) -> int:
    """Gives the number of ranks of a test that has the `distributed` marker."""
    size: int = marker.world_size(request.node)
    return size


@pytest.fixture
@on_each_rank
def rank(world_size: int) -> int:
    """Gives each rank of a test that has the `distributed` marker its own number."""
    return int(os.environ["RANK"])


@pytest.fixture
def dask_cluster() -> Iterator[Callable[..., "Client"]]:
    """Makes clusters that end with the test: `dask_cluster(workers=2, ...)` returns a client of a new one."""
    from reconvene.dask import cluster  # isort: skip  It says what to install.
    import dask

    # Clients that close out of order leave Dask's default scheduler pointing at one of them.
    with dask.config.set(scheduler=dask.config.get("scheduler", None)), contextlib.ExitStack() as clusters:
        yield lambda *arguments, **options: clusters.enter_context(cluster(*arguments, **options))


def _register_hooks(session: pytest.Session) -> None:
    from reconvene.testing.hooks import DistributedHooks

    if not session.config.pluginmanager.has_plugin(_HOOKS):
        session.config.pluginmanager.register(DistributedHooks(session), _HOOKS)
