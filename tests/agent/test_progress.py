"""When a worker's progress is taken to have ended, from made-up readings of its threads."""

import itertools
from types import SimpleNamespace

import pytest

from reconvene.agent.progress import WorkerProgress
from reconvene.diagnosis import usage


@pytest.mark.parametrize("hangs_at", [7, 44, 100])
def test_a_main_thread_that_polls_in_its_hang_is_idle_from_within_an_interval_of_it(monkeypatch, hangs_at):
    wakings = itertools.count()
    monkeypatch.setattr(usage, "of_thread", lambda *_: usage.Usage(sleeps=next(wakings)))
    monkeypatch.setattr(usage, "of_torch_threads", lambda _: usage.TorchThreads(min(progress.age, hangs_at)))
    status_file = SimpleNamespace(heartbeats=SimpleNamespace(beats=0))
    progress = WorkerProgress(SimpleNamespace(pid=1, status=None, status_file=status_file))
    while progress.idle < 60:
        progress.count(1)
        progress.sample_torch_threads(15)
        if progress.idle >= 45:
            progress.needs_stack()
    assert hangs_at + 60 <= progress.age <= hangs_at + 75
