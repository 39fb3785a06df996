"""The seeds reach hangs, allowed sizes and mirrors, and find the bugs that are planted in their rules."""

import math
from collections import Counter

import pytest
from msgspec.structs import replace

from reconvene.membership import followers, local_workers
from reconvene.membership.model import RequiredSize
from reconvene.membership.policy import failures, fixed_size, holders, placement, restart
from reconvene.recovery.memory import choice, mirror_placement
from tests.simulation.scenario import attempt, play
from tests.simulation.twists import Twists

HANGS, SIZES, MIRRORS = Twists(hangs=True), Twists(world_sizes=True), Twists(mirrors=True)
SIZES_AND_MIRRORS = Twists(world_sizes=True, mirrors=True)

REACHED = {
    "hang of rank",
    "hang of node",
    "hang of all",
    "hang that ends by itself",
    "node that works alone",
    "stall said",
    "stacks answered",
    "stacks unreadable",
    "stacks late",
    "stacks lost",
    "hang declared",
    "hang declared after a takeover",
    "hung rank named",
    "hung worker killed in a recovery",
    "generation cut to an allowed size",
    "generation at a required size",
    "generation at a size that the state refuses",
    "commit loaded in place",
    "commit from a mirror",
    "commit resharded",
    "commits made again",
    "state handed over",
    "state lost",
}


@pytest.mark.slow
def test_the_first_seeds_reach_all_that_they_are_meant_to():
    counts = Counter()
    for seed in range(3000):
        if any(Twists.of(seed)) and not counts.keys() >= REACHED:
            counts += play(seed).counts
    assert counts.keys() == REACHED


def one_node_makes_a_hang(view, while_running=restart._while_running):
    stalled = [each for each in view.followers.voters() if each.state.stalled]
    return failures.after_hang(view, stalled) if stalled and not view.gone else while_running(view)


def no_kill_is_excused(state, failure, with_failure=local_workers._with_failure):
    return with_failure(state, replace(failure, attempt=1000) if failure.killed_for else failure)


def cut_to_the_smallest(places, acceptor):
    return list(filter(None, places))[: acceptor.policy.min_nodes]


def the_oldest_comes_first(holdings, by_version=choice.by_version):
    return by_version(holdings)[::-1]


def leavers_are_mirrors_too(sites, leaving=(), holders=mirror_placement.mirror_holders):
    return holders(sites)


def hosts_do_not_matter(sites, leaving=(), holders=mirror_placement.mirror_holders):
    return holders([site._replace(host="") for site in sites], leaving)


# Each has the twists, a seed that has shown it, what is replaced by what, and the simulator's complaint.
BUGS = {
    "one node's stall": (HANGS, 45, restart, "_while_running", one_node_makes_a_hang, "was declared hung"),
    "no deadline for stacks": (HANGS, 13, followers, "STACKS_DEADLINE", math.inf, "hung generation to end"),
    "second charge": (HANGS, 17, local_workers, "_with_failure", no_kill_is_excused, "was charged"),
    "no cut": (SIZES, 15, placement, "_cut_to_size", lambda places, _: places, "does not allow"),
    "deep cut": (SIZES, 0, placement, "_cut_to_size", cut_to_the_smallest, "no convergence"),
    "any size": (MIRRORS, 5, fixed_size, "required", lambda _: RequiredSize(), "its state does not allow"),
    "partial commit": (MIRRORS, 0, choice.HeldCommit, "is_whole", True, "is not whole"),
    "oldest commit": (MIRRORS, 0, choice, "by_version", the_oldest_comes_first, "the job went back"),
    "mirror erased": (
        MIRRORS,
        138,
        choice,
        "to_keep",
        lambda _, chosen: chosen.version,
        "the state was lost",
    ),
    "mirror on a leaver": (
        MIRRORS,
        7,
        mirror_placement,
        "mirror_holders",
        leavers_are_mirrors_too,
        "that leaves",
    ),
    "mirror on the host": (
        MIRRORS,
        13,
        mirror_placement,
        "mirror_holders",
        hosts_do_not_matter,
        "owner's host",
    ),
    "early leave": (MIRRORS, 0, holders, "sole_holders", lambda *_: set(), "was let go"),
    "holder cut": (SIZES_AND_MIRRORS, 39, holders, "needed", lambda *_: set(), "starts without a node"),
}


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_found_by_a_seed_that_passes_without_it(monkeypatch, name):
    twists, likely, owner, attribute, bug, complaint = BUGS[name]
    with monkeypatch.context() as planted:
        planted.setattr(owner, attribute, bug)
        seed = next(
            seed for seed in (likely, *range(3000)) if complaint in (attempt(seed, twists=twists) or "")
        )
    print("found at seed", seed)
    play(seed, twists=twists)
