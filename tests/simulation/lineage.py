"""What one run's commits promise, and whether each choice of nodes and of a commit keeps that."""

import itertools
from typing import NamedTuple

from reconvene.recovery.memory.headers import Version


class Copies(NamedTuple):
    """A commit, and for each rank the ids of the nodes that were given its record."""

    version: Version
    holders: frozenset
    world_size: int

    def is_whole_on(self, nodes):
        return not any(each.isdisjoint(nodes) for each in self.holders)


def copies_on(nodes, version):
    holders = {}
    for workers in nodes:
        for each in workers.memory.holdings(workers.agent.id):
            if each.header.version == version:
                holders.setdefault(each.header.rank, set()).add(each.node)
    return Copies(version, frozenset(map(frozenset, holders.values())), len(holders))


class Lineage:
    def __init__(self, world):
        self._world = world
        self._origins = {}
        """By generation, the commit from which it went on, or None."""
        self._made = None
        """The last commit that every rank has made."""
        self._mirrored = self._last_mirrored = None
        self._kept = None
        """The commit to go back to without a node. It is an earlier generation's until one is mirrored."""
        self._has_ended = False

    @property
    def _promises(self):
        return [] if self._has_ended else [each for each in (self._made, self._mirrored, self._kept) if each]

    def is_held_by(self, node):
        return any(node in each for promise in self._promises for each in promise.holders)

    def end(self):
        self._has_ended = True

    def made(self, version, nodes):
        holders = frozenset(frozenset([each.agent.id]) for each in nodes)
        self._made = Copies(version, holders, nodes[0].assignment.world_size)

    def kept(self, version, nodes):
        self._kept = copies_on(nodes, version)

    def mirrored(self, version, nodes, *, is_round):
        self._mirrored = self._last_mirrored = self._kept = copies = copies_on(nodes, version)
        self._world.timeline.note("", f"MIRRORED {version}")
        # A third copy may be left from a hand-over.
        assert all(len(each) >= 2 for each in copies.holders) or not is_round, (
            f"a record has no mirror: {copies}"
        )
        hosts = {each.agent.id: each.agent.host for each in nodes}
        if is_round and len(set(hosts.values())) > 1:
            assert all(len({hosts[id] for id in each}) >= 2 for each in copies.holders), (
                "a mirror is on its owner's host"
            )

    def handed_over(self, version, nodes, leaving):
        self._made = copies_on(nodes, version)
        assert self._made.is_whole_on({each.agent.id for each in nodes} - leaving), (
            "the state was handed to a node that leaves"
        )
        self._world.count("state handed over")

    def check_choice(self, nodes, commit):
        """A generation goes on from a whole commit, and loses nothing that its nodes were given."""
        self._world.timeline.note("", f"CHOSEN {commit and commit.version}")
        if commit:
            ranks = {each.header.rank for each in commit.holdings}
            assert ranks == set(range(commit.world_size)), f"{commit.version} is not whole"
        ids = {each.agent.id for each in nodes}
        for promise in self._promises:
            if promise.is_whole_on(ids):
                assert commit, f"the state was lost, although these nodes were given all of {promise.version}"
                assert self._follows(commit.version, promise.version), (
                    f"the job went back to {commit.version}, although it could have had {promise.version}"
                )

    def go_on_from(self, nodes, commit):
        ids, count = {each.agent.id for each in nodes}, self._world.count
        self._origins[nodes[0].assignment.generation] = commit and commit.version
        if commit and sum(not each.is_mirror for each in commit.holdings) < commit.world_size:
            count("commit from a mirror")
        if commit and self._made and commit.version.commit < self._made.version.commit:
            count("commits made again")
        if commit and commit.world_size != nodes[0].assignment.world_size:
            count("commit resharded")
        if self._promises and not commit:
            count("state lost")
        # A commit that has lost a copy protects nothing more, until the next one is mirrored.
        if not (commit and self._mirrored and all(len(each & ids) > 1 for each in self._mirrored.holders)):
            self._mirrored = commit and self._mirrored_again(nodes, commit.version)
        self._made = commit and copies_on(nodes, commit.version)
        self._kept = self._mirrored or self._made

    def proposed(self, followers, before, job_state):
        """The policy lets no node go, and starts without none, if the state is whole only with that."""
        if job_state.outcome or self._has_ended or not self._kept:
            return
        members = {each.node.id for each in job_state.membership.unpack().members}
        staying = {id: each for id, each in followers.present.items() if not each.state.leaving}
        lasting = {id for id, each in staying.items() if not each.state.drain}
        earlier = {each.node.id for each in before.membership.unpack().members}
        # State is handed over within a generation, so an idle member can no more take it than a spare.
        takers = {id for id in earlier & lasting if not before.is_idle(staying[id].node)}
        if job_state.generation > before.generation:
            if not self._is_whole_on(members):
                assert not self._could_be_whole(members | lasting, staying, job_state), (
                    "a generation starts without a node whose state is needed"
                )
        elif let_go := (staying.keys() - lasting) & (earlier - members):
            rest = (staying.keys() & members) | lasting
            if takers and not self._is_whole_on(rest):
                assert not self._could_be_whole(rest | let_go, staying, job_state), (
                    "a node whose state is needed was let go"
                )

    def _mirrored_again(self, nodes, chosen):
        """The last mirrored commit, if a node has come back with the copies that it had lost."""
        last = self._last_mirrored
        copies = last and self._follows(chosen, last.version) and copies_on(nodes, last.version)
        is_whole = copies and copies.world_size == last.world_size
        return copies if is_whole and all(len(each) > 1 for each in copies.holders) else None

    def _is_whole_on(self, nodes):
        return any(promise.is_whole_on(nodes) for promise in self._promises)

    def _could_be_whole(self, nodes, followers, job_state):
        """Whether some of these nodes have all of the state, and make a size that the job may have."""
        policy, world = job_state.policy, self._world
        size = self._kept.world_size if world.has_rigid_state else 0
        return any(
            self._kept.is_whole_on(chosen)
            and world.can_have([followers[id].node.workers for id in chosen], size)
            for count in range(policy.min_nodes, policy.max_nodes + 1)
            for chosen in itertools.combinations(nodes & followers.keys(), count)
        )

    def _follows(self, version, ancestor):
        while version and version.generation > ancestor.generation:
            version = self._origins[version.generation]
        return bool(version) and version.generation == ancestor.generation and version >= ancestor
