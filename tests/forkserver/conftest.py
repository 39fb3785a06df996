import re
import textwrap
from dataclasses import dataclass

import pytest

from tests.support import SCRIPTS


@dataclass
class Runs:
    warm: object
    cold: object

    def __iter__(self):
        return iter((self.warm, self.cold))

    @property
    def stopped(self):
        """The one line that says why less was preloaded, from the statement on."""
        (line,) = self.lines or ["`"]
        return line[line.index("`") :].removesuffix("`")

    @property
    def lines(self):
        return re.findall(r"reconvene: warm start (.*)", self.warm.err)

    def agree(self):
        """The records, which must be the same both ways."""
        warm, cold = (
            [{k: v for k, v in record.items() if k != "pid"} for record in job.by_rank()] for job in self
        )
        assert warm
        for ours, theirs in zip(warm, cold, strict=True):
            assert {name: (ours[name], theirs[name]) for name in theirs if ours[name] != theirs[name]} == {}
        return warm


@pytest.fixture
def library(write):
    """Installs a module. Each run of its code leaves a dot in `NAME.runs`. It knows if it is `forked`."""

    def install(name, text=""):
        module = name.removesuffix("/__init__").replace("/", ".")
        # Not by `open`, as an import that is seen to append is not preloaded.
        count = f"with __import__('io').FileIO('{module}.runs', 'a') as _runs: _runs.write(b'.')\n"
        pid = "__import__('ctypes').CDLL(None).getpid()"
        forked = f"forked = lambda imported_by={pid}: imported_by != {pid}\n"
        write(f"site-packages/{name}.py", count + forked + textwrap.dedent(text))

    return install


@pytest.fixture
def both_ways(launch, tmp_path):
    """Runs one command cold and then warm, on two workers. `runs(NAME)` counts the warm one's imports."""

    def run(*words, status=0, env=None, **options):
        env = {"PYTHONPATH": f"{tmp_path}/site-packages:{SCRIPTS}", **(env or {})}
        cold = launch("--nproc-per-node=2", "--no-warm", *words, env=env, **options).ends_with(status)
        for count in tmp_path.glob("*.runs"):
            count.unlink()
        return Runs(launch("--nproc-per-node=2", *words, env=env, **options).ends_with(status), cold)

    run.runs = lambda name: len((tmp_path / f"{name}.runs").read_text())
    return run
