"""What a caller sends to each of its ranks, and what a rank that raises sends back."""

import contextlib
import inspect
import linecache
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.abc import Loader
from importlib.machinery import SourceFileLoader
from typing import Any, BinaryIO

from reconvene.launching import imports, preloads, rank_coverage, serialization
from reconvene.launching.faults import Fault
from reconvene.launching.rank_protocol import CallerConnection


class RankHooks:
    """The surroundings of the function in a rank. It is opened before any of the user's modules is."""

    modules: Sequence[str] = ()
    """Installed modules that `loader` is to load too."""

    def open(self, line: CallerConnection) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def loader(self, name: str, file: str) -> Loader:
        return SourceFileLoader(name, file)

    def check(self) -> None:
        """After the function. It may raise."""

    def render(self, error: BaseException) -> Any:
        return None

    def is_minor(self, error: BaseException) -> bool:
        """Any other rank's error matters more."""
        return False


@dataclass
class Work:
    function: Callable[..., Any]
    arguments: Sequence[Any] = ()
    keywords: Mapping[str, Any] = field(default_factory=dict)

    def set_up(self, cleanup: contextlib.ExitStack) -> None:
        """In a rank, once the group has formed."""

    def run(self) -> object:
        result = self.function(*self.arguments, **self.keywords)
        if inspect.iscoroutine(result):
            import asyncio

            return asyncio.run(result)
        return result

    def parts(self) -> Iterator[tuple[str, object]]:
        """All that has to be pickled, the most specific first, each with the words for it."""
        name = getattr(self.function, "__name__", "the function")
        yield from ((f"argument {index + 1} of {name}", each) for index, each in enumerate(self.arguments))
        yield from ((f"argument {key!r} of {name}", value) for key, value in self.keywords.items())
        if inspect.isfunction(self.function) and flaw_of(self.function):
            used = inspect.getclosurevars(self.function)
            for variable, value in {**used.globals, **used.nonlocals}.items():
                yield f"{variable!r}, which {name} uses,", value
        yield name, self.function

    def refuse_flaws(self) -> None:
        for words, part in self.parts():
            if flaw := flaw_of(part):
                raise TypeError(f"{words} cannot reach the ranks: {flaw}{self.advice()}") from None

    def advice(self) -> str:
        return ""


def flaw_of(value: object) -> str:
    try:
        serialization.round_trip(value)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return ""


@dataclass(frozen=True)
class InitOptions:
    init: bool = False
    backend: str | None = None
    is_judged: bool = True
    """By the agent, which reads what the rank prints, and may restart it."""


@dataclass(frozen=True)
class RankSpec:
    manner: InitOptions
    stage: RankHooks
    folder: str
    path: list[str]
    argv: list[str]
    main_file: str | None
    modules: dict[str, imports.ModuleLocation]
    sources: dict[str, Any]
    """Entries of `linecache` for code that is in no file, such as a notebook's."""
    coverage: rank_coverage.Settings | None


@dataclass(frozen=True)
class Raised:
    time: float
    summary: str
    trace: str
    is_lost_peer: bool
    has_lost_peer: bool
    """It is such an error, or was raised while one was handled."""
    is_minor: bool
    rendering: Any


class Payload:
    """The brief and the work, packed once for all ranks and all tries."""

    def __init__(
        self,
        work: Work,
        manner: InitOptions,
        stage: RankHooks,
        faults: Sequence[Fault] = (),
        preload: Sequence[str] | None = None,
    ) -> None:
        """Without `preload`, that is chosen for this work and all earlier work together."""
        spawned = getattr(sys.modules.get("multiprocessing.process"), "_current_process", None)
        if imports.in_progress or getattr(spawned, "_inheriting", False):
            raise RuntimeError(
                "a new process is importing the module that launches it; launch from a function, "
                'or under `if __name__ == "__main__":`'
            )
        contents = serialization.Contents()
        try:
            packed = serialization.pack((work, faults), contents=contents)
        except Exception:
            work.refuse_flaws()
            raise
        names = {code.co_filename for code in contents.code}
        sources = {n: linecache.cache[n] for n in names if n in linecache.cache and not os.path.exists(n)}
        coverage = rank_coverage.settings()
        path = [os.fspath(entry) for entry in sys.path]
        main_file = getattr(sys.modules.get("__main__"), "__file__", None)
        modules = imports.places(stage.modules)
        brief = RankSpec(manner, stage, os.getcwd(), path, sys.argv, main_file, modules, sources, coverage)
        self.files: list[BinaryIO] = [serialization.pack(brief, contents=contents), packed]
        preloads.want(["coverage"] if coverage else [])
        self.preload = preload or preloads.choose(contents, forms_group=manner.init)

    def close(self) -> None:
        for file in self.files:
            file.close()
