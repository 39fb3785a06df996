"""Tests that pass. They are the plugin's users."""

import asyncio
import functools
import logging
import os
import random
import threading
import types
import unittest
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from reconvene.testing import on_each_rank

SETTINGS = types.SimpleNamespace(mode="usual", nested={"depth": 1})
FROM_SETUP_MODULE = None


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def setup_module():
    global FROM_SETUP_MODULE
    FROM_SETUP_MODULE = os.getpid()


@pytest.mark.distributed(world_size=[1, 2, 3], backend="gloo")
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
@pytest.mark.releases
def test_the_body_runs_on_every_rank(dtype, rank, world_size, tmp_path):
    tensor = torch.tensor(rank + 1, dtype=dtype)
    dist.all_reduce(tensor)
    assert tensor == sum(range(world_size + 1))
    assert (rank, world_size) == (dist.get_rank(), dist.get_world_size())
    assert gathered(tmp_path) == [tmp_path] * world_size
    assert FROM_SETUP_MODULE not in (None, os.getpid())


@pytest.mark.parametrize("size", [pytest.param(size, marks=pytest.mark.distributed(size)) for size in (1, 2)])
def test_a_parameter_can_carry_the_marker(size):
    assert dist.get_world_size() == size


@pytest.mark.distributed(2, env={"FROM": "class"})
class TestInAClass:
    @classmethod
    def setup_class(cls):
        cls.shared = "class"

    def setup_method(self):
        self.own = "method"

    @pytest.fixture(autouse=True)
    @on_each_rank
    def place(self, rank):
        self.rank = rank

    def test_set_up_methods_reach_the_ranks(self):
        assert (self.shared, self.own, gathered(self.rank)) == ("class", "method", [0, 1])

    @pytest.mark.distributed(world_size=3)
    def test_the_closest_marker_wins_and_the_rest_adds_up(self):
        assert (dist.get_world_size(), os.environ["FROM"]) == (3, "class")


@pytest.mark.distributed(2)
class TestWithUnittest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.shared = 1

    def setUp(self):
        self.own = 2

    def test_runs_on_every_rank(self):
        self.assertEqual(gathered(self.shared + self.own), [3, 3])


@pytest.mark.distributed(2)
async def test_a_coroutine_is_run(tmp_path, witnessed):
    await asyncio.sleep(0)
    witnessed.with_name(f"rank {dist.get_rank()}").touch()


@pytest.fixture
def witnessed(tmp_path):
    yield tmp_path / "x"
    assert sorted(os.listdir(tmp_path)) == ["rank 0", "rank 1"]


@pytest.fixture
def journal(tmp_path):
    """In pytest's process, so its teardown comes after that of the ranks."""
    yield tmp_path / "journal"
    steps = (tmp_path / "journal").read_text().split()
    assert steps == ["set-up"] * 3 + ["body"] * 3 + ["teardown"] * 3


@pytest.fixture(params=["a"])
@on_each_rank
def resource(request, journal, rank, monkeypatch):
    def note(step):
        threading.Event().wait(0.1 * rank)  # Not a wait: without barriers, the steps would mix.
        with journal.open("a") as file:
            file.write(f"{step}\n")

    monkeypatch.setattr(SETTINGS, "mode", request.param)
    note("set-up")
    yield threading.Lock(), note
    note("teardown")


@pytest.mark.distributed(3)
def test_fixtures_on_each_rank_have_barriers_around_the_body(resource):
    lock, note = resource
    with lock:
        note("body")
    assert SETTINGS.mode == "a"


@pytest.fixture
@on_each_rank
def maker():
    return os.getpid()


def test_such_a_fixture_is_an_ordinary_one_elsewhere(maker):
    assert maker == os.getpid()


def answer():
    return "real"


@pytest.fixture(scope="module")
def seeded():
    state = torch.get_rng_state(), random.getstate()
    torch.manual_seed(5)
    random.seed(5)
    yield torch.rand(1).item(), random.random()
    torch.set_rng_state(state[0])
    random.setstate(state[1])


@pytest.fixture
def patched(monkeypatch):
    monkeypatch.setenv("FROM", "fixture")
    monkeypatch.setattr(SETTINGS, "mode", "patched")
    monkeypatch.setitem(SETTINGS.nested, "depth", 2)
    monkeypatch.setattr("os.cpu_count", lambda: 99)
    with mock.patch("os.getlogin", lambda: "gone before the test"):
        pass
    with mock.patch(f"{__name__}.answer", lambda: "mocked"), mock.patch.dict(SETTINGS.nested, more=3):
        yield


@pytest.mark.distributed(2)
@pytest.mark.usefixtures("patched")
@pytest.mark.parametrize("again", [False, True])
def test_what_fixtures_patch_and_seed_reaches_the_ranks(seeded, again):
    assert (torch.rand(1).item(), random.random()) == seeded
    assert (os.environ["FROM"], os.cpu_count(), answer()) == ("fixture", 99, "mocked")
    assert (SETTINGS.mode, SETTINGS.nested) == ("patched", {"depth": 2, "more": 3})
    assert os.getlogin.__name__ == "getlogin"


@pytest.fixture
def disguised(monkeypatch, caplog):
    real = answer
    monkeypatch.setattr(f"{__name__}.answer", functools.wraps(real)(lambda: f"{real()}, wrapped"))
    caplog.set_level(logging.DEBUG, "lib")
    with mock.patch("subprocess.Popen", None), mock.patch("builtins.open", None):
        yield


@pytest.mark.distributed(1)
def test_a_patch_in_the_originals_name_and_one_that_would_break_the_launcher(disguised, caplog, mocker):
    logging.getLogger("lib").debug("heard")
    assert (answer(), open, caplog.messages) == ("real, wrapped", None, ["heard"])
    mocker.patch(f"{__name__}.answer", return_value=5)
    assert answer() == 5


@pytest.mark.distributed(2)
@pytest.mark.parametrize("world_size", [3])
def test_a_parameter_of_that_name_is_the_size(world_size):
    assert dist.get_world_size() == world_size == 3


@pytest.mark.distributed(2)
def test_and_no_test_that_does_not_use_them():
    assert (SETTINGS.mode, answer(), "FROM" in os.environ) == ("usual", "real", False)
    assert len(set(gathered(torch.rand(1).item()))) == 2


@pytest.mark.distributed(2)
def test_each_rank_has_its_own_capturing_fixtures(rank, capfd, caplog, recwarn):
    os.write(1, b"%d" % rank)
    with caplog.at_level(logging.INFO):
        logging.getLogger("lib").info("rank %d", rank)
    warnings.warn("careful", stacklevel=1)
    assert (capfd.readouterr().out, caplog.messages, len(recwarn)) == (str(rank), [f"rank {rank}"], 1)


@pytest.mark.distributed(1)
def test_the_runs_warning_filters_hold_in_the_ranks():
    with pytest.raises(UserWarning):
        warnings.warn("an error, by this project's settings", stacklevel=1)


def test_the_fixture_gives_results_by_rank(distributed):
    def draw(seed, *, extra):
        torch.manual_seed(seed + dist.get_rank() + extra)
        return torch.get_rng_state()

    for rank, state in enumerate(distributed(4).run(draw, 42, extra=1)):
        assert torch.equal(state, torch.Generator().manual_seed(43 + rank).get_state())


def test_the_fixture_passes_on_errors_and_warnings(distributed):
    def check():
        assert [dist.get_rank(), 5] == [0, 5]

    with pytest.raises(AssertionError, match="At index 0 diff: 1 != 0"):
        distributed(2).run(check)
    with pytest.warns(FutureWarning, match="soon"):
        distributed(1).run(warnings.warn, "soon", FutureWarning)
