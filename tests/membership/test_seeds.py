"""Random scenarios. `--seeds N` plays more, and `python -m tests.simulation --replay SEED` shows one."""

import pytest

from reconvene.membership import consensus, discovery
from reconvene.recovery.checkpoint import lease
from tests.simulation.scenario import attempt, play
from tests.simulation.twists import Twists

BATCHES = 30
PLAIN = Twists()  # A seed that is named here is to go on playing the story that it is named for.
each_batch = pytest.mark.parametrize(
    "batch", [0, *(pytest.param(batch, marks=pytest.mark.slow) for batch in range(1, BATCHES))]
)


@pytest.mark.timeout(0)  # Each seed is bounded, and their number is the caller's choice.
@each_batch
def test_the_invariants_hold(request, batch):
    seeds = range(batch, request.config.getoption("--seeds"), BATCHES)
    assert list(filter(None, map(attempt, seeds))) == []


@pytest.mark.timeout(0)
@each_batch
def test_the_invariants_hold_with_etcd(request, batch):
    seeds = range(batch, request.config.getoption("--seeds"), BATCHES)
    assert list(filter(None, (attempt(seed, uses_etcd=True) for seed in seeds))) == []


def test_two_groups_that_are_each_too_small_find_each_other_although_the_record_lags():
    play(11174, uses_etcd=True, twists=PLAIN)


@pytest.mark.parametrize("seed", [76, 5528, 38457])
def test_a_node_that_learns_of_a_recovery_second_hand_refills_its_slots(seed):
    play(seed, twists=PLAIN)


def test_a_node_that_hangs_before_it_reports_its_first_mirror_is_known_to_have_that():
    play(1971)


def test_draining_nodes_stay_to_make_up_a_size_at_which_another_can_hand_over():
    play(13842)


@pytest.mark.parametrize("seed", [39780, 60620, 71328, 74356])
def test_a_spare_that_still_loads_is_awaited_if_a_smaller_size_would_lose_the_state(seed):
    play(seed)


@pytest.mark.parametrize(
    "seed", [39321, 40412], ids=["no word of the first mirror", "a stop before the pause"]
)
def test_a_draining_node_with_the_only_copy_stays_although_its_last_word_is_old(seed):
    play(seed)


@pytest.mark.parametrize("seed", [86, 1266])
def test_a_commit_that_was_mirrored_and_then_handed_over_outlasts_the_next_round(seed):
    play(seed, uses_etcd=True)


def test_a_successor_registers_at_once_so_that_a_newcomer_starts_no_second_run():
    play(7560)


def test_the_mirrors_from_before_a_hand_over_count_when_nodes_are_chosen():
    play(79850)


def test_unequal_nodes_make_up_the_size_with_whichever_copies_of_the_records_fit_it():
    play(97694)


def test_the_wait_for_a_node_that_works_alone_and_then_exits_is_no_hang():
    play(68566)


def test_a_first_member_that_was_never_told_hears_of_its_run_while_it_follows_another_node():
    play(15006, twists=PLAIN)


def test_a_worker_that_alone_has_the_state_after_the_function_has_returned_may_become_rank_0():
    play(3357, uses_etcd=True, twists=Twists(world_sizes=True, mirrors=True))


@pytest.mark.parametrize("twists", [PLAIN, Twists(hangs=True, world_sizes=True, mirrors=True)])
def test_a_seed_replays_exactly(twists):
    first, second = [], []
    play(7, first.append, twists=twists)
    play(7, second.append, twists=twists)
    assert len(first) > 100 and first == second


def any_half_is_a_quorum(acceptor, nodes):
    return 2 * sum(node in acceptor.voters for node in nodes) >= len(acceptor.voters)


def the_dead_need_no_lease(acceptor, votes, silent, decisive=consensus.Acceptor.is_decisive):
    return decisive(acceptor, votes, silent) or all(
        id in votes or id in acceptor.dead for id in acceptor.voters
    )


def a_refusal_proves_death(calls, link, *, dead=False, refused=False, end=discovery.LeaderDiscovery.end):
    return end(calls, link, dead=dead or refused)


@pytest.mark.parametrize(
    ("owner", "name", "bug"),
    [
        (consensus.Acceptor, "is_quorum", any_half_is_a_quorum),
        (consensus.Acceptor, "is_decisive", the_dead_need_no_lease),
        (consensus.PaxosRound, "inherited", lambda round: None),
        (discovery.LeaderDiscovery, "end", a_refusal_proves_death),
    ],
    ids=["majority rule", "lease", "adoption", "forged reset"],
)
def test_a_planted_bug_is_found_and_replays_from_its_seed(monkeypatch, owner, name, bug):
    with monkeypatch.context() as planted:
        planted.setattr(owner, name, bug)
        seed = next(
            seed for seed in range(3000) if "the run has forked" in (attempt(seed, twists=PLAIN) or "")
        )
        with pytest.raises(AssertionError, match="the run has forked"):
            play(seed, twists=PLAIN)
    print("found at seed", seed)
    play(seed, twists=PLAIN)


@pytest.mark.parametrize(
    ("owner", "name", "bug", "complaint"),
    [
        (lease.Contender, "_is_free", lambda *_: True, "taken from a run that renews it"),
        (
            lease.LeaseFiles,
            "confirm",
            lambda files, tenure, reclaim: lease.Lease(files.owner, tenure),
            "two writers",
        ),
    ],
    ids=["taking", "publishing"],
)
@pytest.mark.slow
def test_a_planted_bug_in_the_folders_lease_is_found(monkeypatch, owner, name, bug, complaint):
    monkeypatch.setattr(owner, name, bug)
    # Those that last showed these bugs come first, which saves playing the hundreds before them.
    seeds = sorted(range(3000), key=lambda seed: seed not in (834, 632))
    assert any(complaint in (attempt(seed, twists=PLAIN) or "") for seed in seeds)


@pytest.mark.slow
def test_a_planted_bug_in_deciding_without_etcd_is_found(monkeypatch):
    def are_a_majority(acceptor, nodes):
        return 2 * sum(id in nodes for id in acceptor.voters) > len(acceptor.voters)

    monkeypatch.setattr(consensus.Acceptor, "is_everyone", are_a_majority)
    assert any(
        "the run has forked" in (attempt(seed, uses_etcd=True, twists=PLAIN) or "") for seed in range(20_000)
    )
