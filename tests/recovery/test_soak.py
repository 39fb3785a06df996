"""Training on many hosts under every kind of fault. `make soak` plays an hour of each test on 16 hosts."""

import collections
import itertools
import time
from types import SimpleNamespace

import pytest
import torch

import reconvene as rc
from tests.scripts import soak_model
from tests.support import DEADLINE
from tests.support.soak.faults import KINDS, Faults
from tests.support.soak.job import SoakedJob
from tests.support.soak.leaks import Leaks

# Each wait is bounded, and the length is the caller's choice.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(0)]

OF_EACH_KIND_IN_AN_HOUR = 50
UNEXPLAINED = r"Traceback|^reconvene: .*(\) (raised|exited|was killed by SIG(?!KILL))|has stalled|is damaged)"
RESUME = "^reconvene: resuming from "


@pytest.fixture
def soak(network, launch, tmp_path, request):
    """Plays these faults, and more for `--minutes`. Checks what holds for any model, and returns the job."""
    hosts, minutes, seed = map(request.config.getoption, ("--hosts", "--minutes", "--soak-seed"))

    def play(kind, first_faults):
        job = SoakedJob(network, launch, tmp_path, hosts, kind)
        faults, leaks = Faults(job, seed), Leaks(job)
        print(f"\nthe journal and the agents' output are in {tmp_path / 'logs'}")
        job.wait(lambda: list(tmp_path.glob("saved/commit-*")), "the first checkpoint")
        members, first = job.settle_on_at_least(hosts, DEADLINE), job.history.generation
        end, hand = time.monotonic() + 60 * minutes, first_faults
        while hand:
            for together in faults.in_rounds(hand):
                faults.deal(together, members)
                members = job.settle()
                leaks.sample(members)
            hand = time.monotonic() < end and faults.one_of_each_kind()
        leaks.sample(job.settle_on_at_least(hosts))
        job.finish()
        report(job, faults, leaks)

        assert min(faults.by_kind().values()) >= max(1, OF_EACH_KIND_IN_AN_HOUR * (minutes // 60))
        assert len(job.history.ends) == hosts
        # Unlimited restarts would hide a failure that no fault explains.
        assert not job.lines(UNEXPLAINED)
        assert_one_group_at_a_time(job.history)
        later = [entries[0] for generation, entries in job.history.entries.items() if generation > first]
        assert all(entry["steps"] for entry in later), "the job began again"
        leaks.assert_nothing_is_left()
        return job

    return play


def report(job, faults, leaks):
    history = job.history
    sizes = collections.Counter(entries[0]["size"] for entries in history.entries.values())
    made, end = sum(map(len, history.steps.values())), history.ends[0]
    print(f"faults: {faults.by_kind()}\n  {dict(faults.dealt)}\nrounds: {dict(faults.rounds)}")
    print(f"{history.storage_faults.total()} calls met a storage error; {len(job.lines(RESUME))} resumes")
    print(f"{len(history.entries)} generations trained, by size: {dict(sorted(sizes.items()))}")
    print(f"{end['steps']} steps in {end['epochs']} epochs, and {made - end['steps']} that were lost")
    print(f"the most that a process grew: {leaks.growth()}")


def assert_one_group_at_a_time(history):
    for generation, entries in history.entries.items():
        assert len({each["RANK"] for each in entries}) == len(entries), (generation, entries)
        starts = {(each["size"], each["steps"], each["made_by"]) for each in entries}
        assert len(starts) == 1, (generation, entries)
    # A frozen rank may finish its step late, but no step is begun once a later generation has made one.
    last_begun = 0
    for generation, steps in sorted(history.steps.items()):
        if steps:
            first_made = min(each["ended"] for records in steps.values() for each in records)
            assert last_begun < first_made, f"generation {generation} has trained beside an earlier one"
            last_begun = max(min(each["began"] for each in records) for records in steps.values())


def trained_alone(batches):
    """What one process without faults makes of these batches."""
    state = SimpleNamespace(**soak_model.training(soak_model.Model()))
    for step, samples in enumerate(batches, 1):
        soak_model.descend(state, state.model(torch.as_tensor(samples), step))
    return soak_model.results(state)


def test_fsdp2_on_a_stream_uses_every_sample_once(soak):
    job = soak("fsdp2", ["kill_node_and_mirror", "freeze_node", "cut_node", "reject_node", "fail_storage"])
    assert job.lines(RESUME), "the checkpoint was never needed"

    line, epochs = job.history.line(), job.history.ends[0]["epochs"]
    batches = [[sample for each in records for sample in each["samples"]] for records in line]
    used = collections.defaultdict(list)
    for records, batch in zip(line, batches, strict=True):
        used[records[0]["epoch"]] += batch
    assert list(used) == list(range(epochs))
    for epoch, samples in used.items():
        assert sorted(samples) == list(range(soak_model.SAMPLES)), f"in epoch {epoch}"

    # The ledger has been through every commit and checkpoint, so it shows that this line is the model's.
    expected = trained_alone(batches)
    for end in job.history.ends:
        assert end["results"]["ledger.uses"][::2] == [epochs] * soak_model.SAMPLES
        assert end["results"]["ledger.uses"] == expected["ledger.uses"]
        for name, values in expected.items():
            # A shard's last numbers may not be computed by the vector instructions that the whole's are.
            assert end["results"][name] == pytest.approx(values, rel=1e-11, abs=1e-11), name


def test_ddp_ends_with_the_very_weights_of_an_undisturbed_run(soak):
    history = soak("ddp", sorted({*itertools.chain(*KINDS.values())})).history
    # A lost node may cost one commit, also the one that its generation began with.
    for earlier, later in itertools.pairwise(sorted(history.entries)):
        start, committed = history.entries[later][0]["steps"], history.committed_by_all(earlier)
        assert start >= committed - 1, f"generation {later} went back from commit {committed} to {start}"

    loader = rc.ElasticLoader(range(soak_model.SAMPLES), soak_model.BATCH, seed=3)
    expected = trained_alone(batch for _ in range(history.ends[0]["epochs"]) for batch in loader)
    for end in history.ends:
        assert end["results"] == expected
