"""What a change of members costs each node of a large job, in the simulator."""

import collections
import random

import msgspec
import pytest
from msgspec.structs import replace

from reconvene.membership import followers, packing
from reconvene.membership import messages as m
from reconvene.membership.clock import default_heartbeat_timeout, heartbeat_interval
from reconvene.membership.members import JobMember, MemberList
from reconvene.membership.model import JobPolicy, Node, Timeouts
from reconvene.membership.packing import PackedMembers
from reconvene.membership.policy import placement
from reconvene.membership.watches import STAGGER
from tests.simulation.world import World


def formed(size, trap=None):
    world = World(JobPolicy("job", size // 2, size), Timeouts(last_call=10), serve=True)
    for number in range(size):
        world.start(f"host{number:03}-", workers=8).trap = trap
    world.until(lambda: len(world.training) == size, 10, "the first generation")
    world.run(1 + size * STAGGER)
    by_id = {agent.id: agent for agent in world.agents}
    return world, [by_id[each.node.id] for each in world.agents[0].peer.job_state.membership.unpack().members]


def record_messages(world):
    sent = []
    for agent in world.living:
        agent.trap = sent.append
    return sent


def goes_on(world, within):
    """The seconds until all that live are in one new generation."""
    began, generation = world.now, max(each.peer.job_state.generation for each in world.living[:2])

    def has_gone_on():
        assignments = [agent.workers.assignment for agent in world.training]
        wanted = (generation + 1, len(world.living))
        return [(each.generation, each.node_count) for each in assignments] == [wanted] * len(world.living)

    world.until(has_gone_on, within, "the next generation")
    return world.now - began


def largest_list_sent_to_a_member(size):
    world, succession = formed(size)
    sent = record_messages(world)
    succession[size // 2].kill()
    goes_on(world, 2)
    newcomer = world.start("newcomer", workers=8)
    goes_on(world, 2)
    *to_members, to_newcomer = sorted(len(packed_members(message)) for message in sent)
    assert to_newcomer > 8 * size and newcomer.workers.training
    return to_members[-1]


def packed_members(message):
    job_state = getattr(getattr(message, "proposal", message), "job_state", None)
    return msgspec.msgpack.encode(job_state and job_state.membership)


@pytest.mark.parametrize("size", [20, 160])
def test_only_the_change_is_sent_when_a_node_leaves_and_one_joins(size):
    assert largest_list_sent_to_a_member(size) < 150


@pytest.mark.parametrize("dead_successors", [0, 1, 2])
def test_a_takeover_needs_no_call_and_followers_unpack_no_list(monkeypatch, dead_successors):
    world, succession = formed(60)
    sent, unpack, unpacked = record_messages(world), PackedMembers.unpack, []
    monkeypatch.setattr(PackedMembers, "unpack", lambda packed: unpacked.append(1) or unpack(packed))
    for agent in (*succession[: 1 + dead_successors], succession[30]):
        agent.kill()
    goes_on(world, 1)
    kinds = collections.Counter(map(type, sent))
    assert succession[1 + dead_successors].has_quorum
    assert kinds[m.Hello] == 0 and kinds[m.Join] >= len(world.living) - 1
    assert len(unpacked) < 10


def test_a_takeover_falls_back_to_calls_if_every_standby_has_died_too():
    world, succession = formed(60)
    for agent in succession[:4]:
        agent.kill()
    goes_on(world, 5)
    assert succession[4].has_quorum


def test_a_takeover_passes_over_a_standby_that_has_lost_power_with_the_coordinator():
    world, succession = formed(40)
    for agent in succession[:2]:
        world.power_off(agent.host)
    goes_on(world, 2 * world.policy.heartbeat_timeout)
    assert succession[2].has_quorum


def test_a_node_whose_own_link_is_reset_returns_to_its_coordinator_and_no_worker_is_disturbed():
    world, succession = formed(40)
    node, job_state = succession[20], succession[0].acceptor.job_state
    world.network.reset(node.sockets[node.peer._role.link])
    world.run(10)
    assert node.peer._role.id == succession[0].id
    assert succession[0].acceptor.job_state is job_state and len(world.training) == 40


def test_a_node_gets_no_lease_before_it_has_been_told_the_job_state(monkeypatch):
    monkeypatch.setattr(followers, "MAX_GREETING_BYTES", 1)
    sent = []
    formed(16, sent.append)
    news = sent[next(index for index, each in enumerate(sent) if isinstance(each, m.Learn)) :]
    waiting = [each for each in news if isinstance(each, m.Heartbeat) and each.lease == followers.NEVER]
    assert len(waiting) >= 13


@pytest.mark.parametrize(
    ("nodes", "timeout", "interval"), [(2, 3, 0.5), (1024, 3, 0.5), (2048, 6, 1), (4096, 12, 2)]
)
def test_a_very_large_job_has_fewer_heartbeats_and_allows_a_longer_silence(nodes, timeout, interval):
    assert default_heartbeat_timeout(nodes) == timeout and heartbeat_interval(nodes, timeout) == interval
    assert heartbeat_interval(nodes, timeout=1.5) == 0.5


@pytest.mark.parametrize("seed", range(10))
def test_any_series_of_changes_unpacks_to_the_same_list_and_stays_bounded(seed):
    dice, numbers = random.Random(seed), iter(range(10**6))

    def new_node():
        number = next(numbers)
        return Node(
            f"{dice.getrandbits(32):08x}", f"h{number}", number, dice.randint(1, 3), command=f"c{number}"
        )

    nodes, before, held = [new_node() for _ in range(100)], MemberList(), PackedMembers()
    for _ in range(100):
        for _ in range(dice.choice([0, 1, 1, 5])):
            nodes.pop(dice.randrange(len(nodes)))
        for _ in range(dice.choice([0, 1, 1, 5])):
            nodes.insert(dice.randrange(len(nodes)), new_node())
        members = [
            JobMember(node, "b" if dice.random() < 0.002 else "a", rank) for rank, node in enumerate(nodes)
        ]
        commands = tuple(dict.fromkeys([*before.commands, *(node.command for node in nodes)]))
        wanted = MemberList(placement.in_succession(members, dice.choice(nodes).id), commands, True)
        if dice.random() < 0.8:
            wanted = placement.with_slots(wanted, before)
        if dice.random() < 0.1:  # As a job winds down, its ranks have gaps.
            wanted = replace(wanted, members=wanted.members[::2])
        packed = held.changed_to(wanted)
        assert packed.in_brief(held).in_full(held) == packed and packed.unpack() == wanted
        assert len(packed.tables) <= packing.MAX_TABLES
        before, held = wanted, packed
