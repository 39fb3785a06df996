"""ElasticLoader inside wrappers, which may read it ahead of the script."""

import collections
import importlib.util
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import reconvene as rc
from reconvene.recovery.data import frame_events

pytestmark = pytest.mark.releases


def new_loader(**options):
    return rc.ElasticLoader(torch.arange(22), 4, **options)


def passing(batches, change=lambda batch: batch):
    for batch in batches:
        yield change(batch)


def ahead(batches, depth=1, change=lambda batch: batch):
    held = collections.deque()
    for batch in batches:
        held.append(change(batch))
        if len(held) > depth:
            yield held.popleft()
    yield from held


def begun(batches):
    def rest(held):
        for batch in batches:
            yield held
            held = batch
        yield held

    batches = iter(batches)
    return rest(next(batches))


class Prefetcher:
    def __init__(self, batches):
        self.batches = iter(batches)
        self.preload()

    def preload(self):
        batch = next(self.batches, None)
        self.held = None if batch is None else batch.double()

    def next(self):
        batch = self.held
        self.preload()
        return batch


class Iterating(Prefetcher):
    def __init__(self, batches):
        self.source = batches

    def __iter__(self):
        super().__init__(self.source)
        return self

    def __next__(self):
        if self.held is None:
            raise StopIteration
        return self.next()


def calling_next(batches):
    return iter(Prefetcher(batches).next, None)


def bar(batches):
    """The environments of other releases lack tqdm."""
    tqdm = importlib.util.find_spec("tqdm") and importlib.import_module("tqdm").tqdm
    return tqdm(batches, disable=True) if tqdm else passing(batches)


WRAPPERS = {
    "none": iter,
    "tqdm": bar,
    "builtins": lambda loader: (b for _, (b, _) in enumerate(zip(loader, itertools.count(), strict=False))),
    "passing": lambda loader: passing(loader, torch.clone),
    "ahead": ahead,
    "far ahead with copies": lambda loader: ahead(loader, 3, torch.Tensor.double),
    "past the end": lambda loader: ahead(loader, 9),
    "begun": begun,
    "class": Iterating,
    "next": calling_next,
    "stacked": lambda loader: bar(ahead(Iterating(bar(loader)))),
}


def seen_through(wrap, loader):
    def look():
        return loader.indices, loader.weight, loader.epoch, loader.state_dict()

    seen = []
    for stop in (2, 1, None, None):  # The first two passes are left, as by `break`.
        for batch in itertools.islice(wrap(loader), stop):
            seen.append((batch.tolist(), *look()))
        seen.append(look())
    return seen


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize("options", [{}, {"device": "cpu"}])
def test_a_batch_counts_when_the_script_gets_it(wrap, options):
    expected = seen_through(iter, new_loader())
    assert seen_through(wrap, loader := new_loader(**options)) == expected and loader.epoch == 2
    assert loader._wrappers not in frame_events._watchers  # On Python 3.11 that would slow all that follows.


@pytest.mark.parametrize("wrap", [ahead, Iterating])
def test_a_prefetcher_is_followed_under_a_debugger(wrap):
    earlier = sys.gettrace()
    sys.settrace(lambda *_: None)
    try:
        assert seen_through(wrap, new_loader()) == seen_through(iter, new_loader())
    finally:
        sys.settrace(earlier)


def test_a_prefetcher_is_followed_from_one_epoch_into_the_next():
    def places(wrap):
        loader = new_loader()
        batches = wrap(batch for _ in range(2) for batch in loader)
        return [(batch.tolist(), loader.epoch, loader.position) for batch in batches], loader.epoch

    assert places(lambda batches: ahead(batches, 2)) == places(iter)


@pytest.mark.parametrize(
    "merge", [list, torch.cat, lambda two: [b.double() for b in two], lambda two: two[1]]
)
@pytest.mark.parametrize("wrap", [iter, ahead])
def test_batches_that_are_grouped_or_dropped_all_count(wrap, merge):
    def pairs(batches):
        for first in batches:
            yield merge([first, next(batches)])

    loader = new_loader()
    assert [loader.state_dict()["position"] for _ in pairs(wrap(loader))] == [8, 16, 22]
    batches = iter(wrap(loader))
    next(batches), next(batches)
    assert (loader.epoch, loader.state_dict()["position"]) == (1, 8)


@pytest.mark.parametrize("wrap", [iter, ahead])
def test_a_generator_that_trains_sees_its_own_batch(wrap):
    def train():
        for step, batch in enumerate(wrap(loader)):
            assert loader.indices == batch.tolist()
            if step % 4 == 3:
                yield {"loss": batch.sum()}

    loader = new_loader()
    assert [loader.state_dict()["position"] for _ in train()] == [16]
    assert loader.state_dict()["epoch"] == 1


def test_long_runs_of_batches_count_if_they_are_merged_and_are_refused_if_they_are_held():
    def merged(batches):
        yield torch.cat(list(itertools.islice(batches, 30)))

    loader = rc.ElasticLoader(torch.arange(99), 2)
    assert [loader.state_dict()["position"] for _ in merged(loader)] == [60]
    with pytest.raises(rc.RecoveryError, match="more than 16"):
        [loader.weight for _ in ahead(loader, 17)]


def test_what_cannot_be_counted_is_refused():
    def swapped(batches):
        for first in batches:
            yield from (next(batches), first)

    def after_rollback(loader):
        saved, batches = loader.state_dict(), ahead(loader)
        next(batches)
        loader.load_state_dict(saved)
        return batches

    def in_thread(loader):
        with ThreadPoolExecutor() as pool:
            return iter(pool.submit(list, itertools.islice(loader, 2)).result())

    for wrap, count, cause in [
        (lambda loader: ahead(loader, change=lambda batch: batch + 0.5), 1, r"ahead\(\) has read 2 batches"),
        (lambda loader: swapped(iter(loader)), 2, "another order"),
        (after_rollback, 1, "before the rollback"),
        (in_thread, 1, "another thread"),
    ]:
        batches = wrap(loader := new_loader())
        list(itertools.islice(batches, count))
        for ask in (loader.state_dict, lambda loader=loader: loader.weight):
            with pytest.raises(rc.RecoveryError, match=f"{cause}.*device="):
                ask()
        loader.epoch = 1
        next(iter(loader))
        assert loader.weight == 1


def train(loader, batches, *, extra=0, each=1):
    """Takes some batches before the loop, and then commits after each few."""
    for _ in range(extra):
        next(batches)
    for step, _ in enumerate(batches, 1):
        if step % each == 0:
            loader.state_dict(), loader.state_dict()  # A commit may ask more than once.


@pytest.mark.parametrize("each", [1, 3])
@pytest.mark.parametrize(
    "wrap", [iter, passing, lambda loader: enumerate(zip(itertools.chain(loader, [None]), strict=True))]
)
def test_pairwise_is_refused(wrap, each):
    loader = rc.ElasticLoader(range(40), 2)
    with pytest.raises(rc.RecoveryError, match=r"itertools\.pairwise.*device="):
        train(loader, itertools.pairwise(wrap(loader)), each=each)
    assert loader.position == 2 * (2 * each + 1)


@pytest.mark.parametrize(("extra", "each"), [(1, 1), (1, 3), (4, 1)])
@pytest.mark.parametrize("wrap", [iter, passing])
def test_a_loop_that_seems_to_read_ahead_is_told_so_once(capfd, wrap, extra, each):
    loader, unrelated = rc.ElasticLoader(range(40), 2), itertools.pairwise(new_loader())
    next(unrelated)
    for _ in range(2):
        train(loader, wrap(loader), extra=extra, each=each)
    assert capfd.readouterr().err.count(f"took {extra + each} batches") == 1


def test_loops_that_hold_no_batch_are_left_in_peace(capfd):
    loader = rc.ElasticLoader(range(41), 2)
    for wrap in WRAPPERS.values():
        train(loader, wrap(loader))
        train(loader, wrap(loader), each=2)
    next(iter(loader))
    train(loader, loader)
    train(loader, itertools.chain([next(batches := iter(loader))], batches))
    train(loader, itertools.pairwise(itertools.chain([None], loader)), each=2)
    for step, _ in enumerate(loader):
        if step and step % 3 == 0:
            loader.state_dict()
    assert loader.epoch == 2 * len(WRAPPERS) + 4 and not capfd.readouterr().err
