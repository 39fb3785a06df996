"""The hooks of a run that has distributed tests."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any

import pytest

from reconvene.launching import daemon_pool, imports, preloads
from reconvene.launching.errors import GroupError
from reconvene.testing import body, each_rank, marker, reports
from reconvene.testing.effects import Effects, lifted
from reconvene.testing.groups import Group


class Session:
    def __init__(self, session: pytest.Session) -> None:
        tests = [item for item in session.items if isinstance(item, pytest.Function)]
        marked = list(filter(marker.is_marked, tests))
        self._watched = {name for item in marked for name in item.fixturenames}
        self._effects: dict[pytest.FixtureDef[Any], Effects] = {}
        """Of the fixtures that are set up, in that order."""
        users = [*marked, *(item for item in tests if "distributed" in item.fixturenames)]
        plugins = filter(inspect.ismodule, session.config.pluginmanager.get_plugins())
        conftests = [plugin.__name__ for plugin in plugins if imports.is_users(plugin.__name__)]
        modules = dict.fromkeys(item.module.__name__ for item in users)
        preloads.want([*preloads.GROUP, "pytest", body.__name__, *conftests, *modules])

    def maker_for(self, item: pytest.Item) -> Callable[..., Group]:
        return functools.partial(Group, item)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: Any
    ) -> Generator[None, Any, Any]:
        if fixturedef.argname not in self._watched:
            return (yield)
        home = getattr(fixturedef.func, "__module__", "")
        # Another plugin's patches are for that plugin, and a user could not mend one that cannot be sent.
        is_ours_to_carry = imports.is_users(home) or home.startswith("_pytest")
        holders = (request.node.getparent(kind) for kind in (pytest.Module, pytest.Class))
        effects = self._effects[fixturedef] = Effects()
        with effects.recorded(h.obj for h in holders if h) if is_ours_to_carry else contextlib.nullcontext():
            return (yield)

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if isinstance(item, pytest.Function) and marker.is_marked(item):
            each_rank.refuse_early_use(item)

    def pytest_fixture_post_finalizer(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        self._effects.pop(fixturedef, None)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        if not (isinstance(item, pytest.Function) and marker.is_marked(item)):
            return (yield)
        test = item.obj

        @functools.wraps(test)
        def on_every_rank(**arguments: Any) -> None:
            __tracebackhide__ = True
            self._run(item, test, arguments)

        @functools.wraps(test)
        async def awaited(**arguments: Any) -> None:
            __tracebackhide__ = True
            on_every_rank(**arguments)

        # pytest-asyncio's kind of item insists on a coroutine.
        wants_coroutine = (
            inspect.iscoroutinefunction(test) and type(item).runtest is not pytest.Function.runtest
        )
        item.obj = awaited if wants_coroutine else on_every_rank
        try:
            return (yield)
        finally:
            item.obj = test

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if call.excinfo and report.failed:
            reports.blame_the_rank(report, call.excinfo.value, is_marked=marker.is_marked(item))
        return report

    def pytest_sessionfinish(self) -> None:
        daemon_pool.dismiss_idle()

    def _run(self, item: pytest.Function, test: Callable[..., Any], arguments: dict[str, Any]) -> None:
        __tracebackhide__ = True
        recorded = {
            key.argname: each for key, each in self._effects.items() if key.argname in item.fixturenames
        }
        effects = [(name, effect) for name, each in recorded.items() for effect in each.in_force()]
        try:
            with lifted(recorded.values(), of_python=True):
                work = body.of_item(item, test, arguments, effects)
                Group(item, **marker.options(item)).do(work, lifted(recorded.values(), of_python=False))
        except (TypeError, ValueError) as error:
            if isinstance(error.__cause__, GroupError):
                raise
            raise pytest.fail.Exception(str(error), pytrace=False) from None
