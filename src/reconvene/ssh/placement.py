"""Decides which agents to start and to retire, so that those that run match the hosts that are listed."""

from collections.abc import Collection, Iterator, Sequence

from reconvene.ssh.hosts import Hosts
from reconvene.ssh.plan import SizeLimits
from reconvene.ssh.protocol import Progress
from reconvene.ssh.remote_agent import Placement, RemoteAgent


def to_start(
    listed: Hosts, agents: Sequence[RemoteAgent], limits: SizeLimits, cooling_down: Collection[str]
) -> list[Placement]:
    """Returns where to start agents. A host with more slots gets another, so that no worker is disturbed."""
    unwanted = _unwanted(listed, agents)
    # An unwanted agent that the job cannot spare yet must not keep its successors from starting.
    if limits.are_met_by(listed.values()):
        replaced = [agent for agent, can_go in to_retire(listed, agents, limits) if not can_go]
        agents = [agent for agent in agents if agent not in replaced]
    room = limits.max_slots
    if room is not None:
        room -= sum(agent.slots or 0 for agent in agents)
    placements = []
    for host, slots in listed.items():
        there = [agent for agent in agents if agent.host == host]
        if host in cooling_down or any(agent in unwanted for agent in there):
            continue
        if slots is None:
            if not there:
                placements.append(Placement(host, None, 0))
            continue
        first, count = _lowest_gap(there, slots)
        if room is not None:
            count = min(count, room)
            room -= max(count, 0)
        if count > 0:
            placements.append(Placement(host, count, first))
    return placements


def to_retire(
    listed: Hosts, agents: Sequence[RemoteAgent], limits: SizeLimits
) -> Iterator[tuple[RemoteAgent, bool]]:
    """Yields each agent that is no longer wanted, and whether the job can spare it yet."""
    staying = [agent for agent in agents if not agent.is_retiring]
    for agent in _unwanted(listed, staying):
        others = [each for each in staying if each is not agent and each.progress >= Progress.JOINED]
        has_successor = any(each.progress >= agent.progress for each in others)
        enough_stay = limits.are_met_by([each.slots for each in others])
        can_go = agent.progress < Progress.JOINED or (has_successor and enough_stay)
        if can_go:
            staying.remove(agent)
        yield agent, can_go


def _unwanted(listed: Hosts, agents: Sequence[RemoteAgent]) -> list[RemoteAgent]:
    """Returns the agents that are retiring, or whose slots are no longer all listed."""

    def fits(agent: RemoteAgent) -> bool:
        slots = listed.get(agent.host, 0)
        return slots is None or agent.first_local_rank + (agent.slots or 1) <= slots

    return [agent for agent in agents if agent.is_retiring or not fits(agent)]


def _lowest_gap(there: Sequence[RemoteAgent], slots: int) -> tuple[int, int]:
    """Returns the first local rank that no agent has, and how many are free from it on."""
    first = 0
    for agent in sorted(there, key=lambda agent: agent.first_local_rank):
        if agent.first_local_rank > first:
            return first, agent.first_local_rank - first
        first += agent.slots or slots
    return first, slots - first
