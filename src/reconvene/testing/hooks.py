"""The pytest hooks that only a run with distributed tests registers."""

import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any

import pytest

from reconvene._compat import pytest as internals
from reconvene.launching import daemon_pool, imports, preloads
from reconvene.launching.errors import GroupError
from reconvene.testing import body, each_rank, marker
from reconvene.testing.runner import GroupRunner
from reconvene.testing.side_effects import SideEffects, patches_undone


class DistributedHooks:
    """The plugin that sends marked tests to ranks, and reports the failures of any test's group."""

    def __init__(self, session: pytest.Session) -> None:
        tests = [item for item in session.items if isinstance(item, pytest.Function)]
        marked = list(filter(marker.is_marked, tests))
        self._watched = {name for item in marked for name in item.fixturenames}
        # The side effects of the fixtures that are set up now, in the order of their set-up.
        self._effects: dict[pytest.FixtureDef[Any], SideEffects] = {}
        launching = [*marked, *(item for item in tests if "distributed" in item.fixturenames)]
        plugins = filter(inspect.ismodule, session.config.pluginmanager.get_plugins())
        conftests = [plugin.__name__ for plugin in plugins if imports.is_users(plugin.__name__)]
        modules = dict.fromkeys(item.module.__name__ for item in launching)
        # All at once, as a package that a later test adds costs a new fork server.
        preloads.want([*preloads.GROUP, "pytest", "cloudpickle", body.__name__, *conftests, *modules])

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: Any
    ) -> Generator[None, Any, Any]:
        """Records the side effects of a fixture that some marked test uses."""
        if fixturedef.argname not in self._watched:
            return (yield)
        home = getattr(fixturedef.func, "__module__", "")
        effects = self._effects[fixturedef] = SideEffects()
        if not (imports.is_users(home) or internals.is_pytests(home)):
            # Another plugin's patches are for that plugin, and a user could not fix one that cannot be sent.
            return (yield)
        parents = (request.node.getparent(kind) for kind in (pytest.Module, pytest.Class))
        with effects.recording(parent.obj for parent in parents if parent):
            return (yield)

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """Fails a marked test early if one of its fixtures needs `on_each_rank` and lacks it."""
        if isinstance(item, pytest.Function) and marker.is_marked(item):
            each_rank.check_dependencies(internals.fixtures_of(item))

    def pytest_fixture_post_finalizer(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        """Forgets the side effects of a fixture that was torn down."""
        self._effects.pop(fixturedef, None)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        """Replaces a marked test, while pytest calls it, with a function that runs it on every rank."""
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
        has_own_runner = type(item).runtest is not pytest.Function.runtest
        item.obj = awaited if has_own_runner and inspect.iscoroutinefunction(test) else on_every_rank
        try:
            return (yield)
        finally:
            item.obj = test

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Puts a rank's failure into the report, in place of the frames that waited for it."""
        report = yield
        if call.excinfo and report.failed:
            _show_rank_failure(report, call.excinfo.value, is_marked=marker.is_marked(item))
        return report

    def pytest_sessionfinish(self) -> None:
        """Stops the agents that were kept for further tests."""
        daemon_pool.dismiss_idle()

    def _run(self, item: pytest.Function, test: Callable[..., Any], arguments: dict[str, Any]) -> None:
        __tracebackhide__ = True
        used = {key.argname: each for key, each in self._effects.items() if key.argname in item.fixturenames}
        effects = [(name, effect) for name, each in used.items() for effect in each.active()]
        try:
            with patches_undone(used.values(), of_stdlib=True):
                work = body.from_item(item, test, arguments, effects)
                runner = GroupRunner(item, **marker.options(item))
                runner.run_work(work, while_packing=patches_undone(used.values(), of_stdlib=False))
        except (TypeError, ValueError) as error:
            if isinstance(error.__cause__, GroupError):
                raise
            raise pytest.fail.Exception(str(error), pytrace=False) from None


def _show_rank_failure(report: pytest.TestReport, raised: BaseException, *, is_marked: bool) -> None:
    failure = raised if isinstance(raised, GroupError) else raised.__cause__
    if not (isinstance(failure, GroupError) and internals.is_traceback(report.longrepr)):
        return
    # The test's own frames in this process show which of its groups it was.
    heading = None if is_marked else "The group was run from:"
    if internals.is_traceback(failure.rendering):
        shown = internals.replace_traceback(
            report.longrepr, failure.rendering, heading, f"rank {failure.rank}: "
        )
        headline = str(failure).partition("\n")[0]
        shown.addsection("ranks", "\n".join(filter(None, [headline, failure.aftermath])))
    else:
        text = internals.text_as_traceback(str(failure), report)
        shown = internals.replace_traceback(report.longrepr, text, heading)
    report.longrepr = shown
