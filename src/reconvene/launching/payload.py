"""What a caller sends to each of its ranks, and what a rank that raises sends back."""

import contextlib
import inspect
import linecache
import os
import secrets
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.abc import Loader
from importlib.machinery import SourceFileLoader
from typing import Any, BinaryIO

from reconvene._compat.multiprocessing import is_importing_main
from reconvene.launching import imports, preloads, rank_coverage, serialization
from reconvene.launching.faults import Fault
from reconvene.launching.rank_protocol import CallerConnection


class RankHooks:
    """What a front end adds to each rank. `open` is entered before any of the user's modules is imported."""

    modules: Sequence[str] = ()
    """Installed modules that `loader` is to load too."""

    def open(self, caller: CallerConnection, /) -> contextlib.AbstractContextManager[object]:
        """Returns a context that spans the rank's life."""
        return contextlib.nullcontext()

    def loader(self, name: str, file: str) -> Loader:
        """Returns the loader for one of the user's modules."""
        return SourceFileLoader(name, file)

    def check(self) -> None:
        """Runs after the function has returned, and may raise to fail the rank."""

    def render(self, error: BaseException) -> Any:
        """Returns what the caller is to find in `GroupError.rendering` if this error is the cause."""
        return None

    def is_minor(self, error: BaseException) -> bool:
        """Tells whether any other rank's error matters more than this one."""
        return False


@dataclass
class Work:
    """A function with its arguments, which each rank calls."""

    function: Callable[..., Any]
    arguments: Sequence[Any] = ()
    keywords: Mapping[str, Any] = field(default_factory=dict)

    def set_up(self, cleanup: contextlib.ExitStack) -> None:
        """Prepares a rank once the group has formed. `cleanup` unwinds after the last barrier."""

    def run(self) -> object:
        """Calls the function and returns its result. A coroutine is run to its end."""
        result = self.function(*self.arguments, **self.keywords)
        if inspect.iscoroutine(result):
            import asyncio

            return asyncio.run(result)
        return result

    def parts(self) -> Iterator[tuple[str, object]]:
        """Yields all that has to be pickled, the most specific first, each with the words for it."""
        name = getattr(self.function, "__name__", "the function")
        yield from ((f"argument {index + 1} of {name}", each) for index, each in enumerate(self.arguments))
        yield from ((f"argument {key!r} of {name}", value) for key, value in self.keywords.items())
        if inspect.isfunction(self.function) and _pickle_error(self.function):
            used = inspect.getclosurevars(self.function)
            for variable, value in {**used.globals, **used.nonlocals}.items():
                yield f"{variable!r}, which {name} uses,", value
        yield name, self.function

    def check_picklable(self) -> None:
        """Raises a TypeError that names the first part which cannot be pickled and unpickled, if any."""
        for words, part in self.parts():
            if problem := _pickle_error(part):
                raise TypeError(f"{words} cannot reach the ranks: {problem}{self.advice()}") from None

    def advice(self) -> str:
        """Returns what to add to the message of `check_picklable`'s error."""
        return ""


def _pickle_error(value: object) -> str:
    try:
        serialization.round_trip(value)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return ""


def pack_work(work: Work, contents: serialization.Contents, faults: Sequence[Fault] = ()) -> BinaryIO:
    """Pickles the work as a rank expects it. Faults go in the same pickle, as they refer to its functions."""
    try:
        return serialization.pack((work, faults), contents=contents)
    except Exception:
        work.check_picklable()
        raise


@dataclass(frozen=True)
class RankOptions:
    """How a rank forms its group and deals with its agent."""

    init: bool = False
    backend: str | None = None
    may_restart: bool = True
    """Whether the job may go on after a failure. If so a rank prints its traceback, and can recover."""


@dataclass(frozen=True)
class RankSpec:
    """All that a rank takes over from its caller before it unpickles the work."""

    options: RankOptions
    hooks: RankHooks
    folder: str
    path: list[str]
    argv: list[str]
    main_file: str | None
    modules: dict[str, imports.ModuleLocation]
    sources: dict[str, Any]
    """Entries of `linecache` for code that is in no file, such as a notebook's."""
    coverage: rank_coverage.CoverageSettings | None
    secret: str = field(default_factory=secrets.token_hex, repr=False)
    """It takes the place of the job's in a group whose ranks do not talk to their agent."""


@dataclass(frozen=True)
class Raised:
    """A rank's account of the exception that has ended it."""

    time: float
    summary: str
    trace: str
    is_lost_peer: bool
    has_lost_peer: bool
    """Whether it is the loss of a peer, or was raised while that was handled."""
    is_exit: bool
    """Whether it is how Python code obeys a signal."""
    is_mistake: bool
    """Whether it is how torch refuses an argument, which another try would not fix."""
    is_minor: bool
    rendering: Any


class Payload:
    """A `RankSpec` and the work, packed once for all ranks and all tries."""

    def __init__(
        self,
        work: Work | bytes,
        options: RankOptions,
        hooks: RankHooks,
        faults: Sequence[Fault] = (),
        preload: Sequence[str] | None = None,
    ) -> None:
        """Packs the work, unless it is bytes that `pack_work` has made elsewhere.

        `preload` names the modules for the fork server to import. By default they are chosen from the work.
        """
        if imports.in_progress or is_importing_main():
            raise RuntimeError(
                "a new process is importing the module that launches it; launch from a function, "
                'or under `if __name__ == "__main__":`'
            )
        contents = serialization.Contents()
        packed = serialization.as_file(work) if isinstance(work, bytes) else pack_work(work, contents, faults)
        names = {code.co_filename for code in contents.code}
        spec = RankSpec(
            options,
            hooks,
            folder=os.getcwd(),
            path=[os.fspath(entry) for entry in sys.path],
            argv=sys.argv,
            main_file=getattr(sys.modules.get("__main__"), "__file__", None),
            modules=imports.locations(hooks.modules),
            sources={n: linecache.cache[n] for n in names if n in linecache.cache and not os.path.exists(n)},
            coverage=rank_coverage.settings(),
        )
        self.files: list[BinaryIO] = [serialization.pack(spec, contents=contents), packed]
        if spec.coverage:
            preloads.want(["coverage"])
        self.preload = preload or preloads.choose(contents, forms_group=options.init)

    def close(self) -> None:
        """Closes the packed files."""
        for file in self.files:
            file.close()
