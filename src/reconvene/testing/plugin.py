"""What every pytest run loads. The rest is imported only by a run that has a distributed test."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from reconvene.testing import marker
from reconvene.testing.each_rank import on_each_rank

if TYPE_CHECKING:
    from distributed import Client

    from reconvene.testing.groups import Group
    from reconvene.testing.session import Session

RETRIED = "formation retried"
_SESSION = "reconvene-session"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("distributed_timeout", "seconds for a distributed test that names none", default="120")
    parser.getgroup("reconvene").addoption(
        "--distributed-timeout",
        metavar="SECONDS",
        help="the timeout of every distributed test, whatever it names; 0 for none",
    )


def pytest_configure(config: pytest.Config) -> None:
    marker.register(config)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marker.parametrize(metafunc)


def pytest_collection_finish(session: pytest.Session) -> None:
    if any(marker.is_marked(item) for item in session.items):
        _session(session)


def pytest_terminal_summary(terminalreporter: "pytest.TerminalReporter") -> None:
    reports = (report for kind in terminalreporter.stats.values() for report in kind)
    last = (report for report in reports if getattr(report, "when", None) == "teardown")
    retries = [(each.nodeid, why) for each in last for name, why in each.user_properties if name == RETRIED]
    if retries:
        terminalreporter.section("distributed groups that were formed again", yellow=True)
    for test, why in retries:
        terminalreporter.line(f"{test}: {why}")


@pytest.fixture
def distributed(request: pytest.FixtureRequest) -> Callable[..., "Group"]:
    """`distributed(4).run(function, *arguments)` runs the function on a new group, for results by rank."""
    return _session(request.session).maker_for(request.node)


@pytest.fixture
def world_size(request: pytest.FixtureRequest) -> int:
    """The size of a distributed test's group."""
    size: int = marker.world_size(request.node)
    return size


@pytest.fixture
@on_each_rank
def rank(world_size: int) -> int:
    """In a distributed test, the rank that runs it."""
    return int(os.environ["RANK"])


@pytest.fixture
def dask_cluster() -> Iterator[Callable[..., "Client"]]:
    """`dask_cluster(workers=2, ...)` is a client of a new cluster, which ends with the test."""
    from reconvene.dask import cluster  # isort: skip  It says what to install.
    import dask

    # Clients that close out of order leave Dask's default scheduler pointing at one of them.
    with dask.config.set(scheduler=dask.config.get("scheduler", None)), contextlib.ExitStack() as clusters:

        def start(*arguments: Any, **options: Any) -> "Client":
            return clusters.enter_context(cluster(*arguments, **options))

        yield start


def _session(session: pytest.Session) -> "Session":
    from reconvene.testing.session import Session

    plugins = session.config.pluginmanager
    if not (found := plugins.get_plugin(_SESSION)):
        plugins.register(found := Session(session), _SESSION)
    assert isinstance(found, Session)
    return found
