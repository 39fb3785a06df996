"""Logs a large job's generation as the change from the one before, as its nodes would fill the log."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from reconvene.diagnosis.events import AnyEvent, Generation, NodeRanks

MAX_ALWAYS_LISTED = 16


class Shortener:
    """Shortens the generations of one log, in their order."""

    def __init__(self) -> None:
        self._nodes: tuple[NodeRanks, ...] = ()

    def shorten(self, event: AnyEvent) -> AnyEvent:
        """Returns the event as it is to be written."""
        if not isinstance(event, Generation):
            return event
        earlier, self._nodes = self._nodes, event.nodes
        if not earlier or len(event.nodes) <= MAX_ALWAYS_LISTED:
            return event
        if earlier == event.nodes:
            return replace(event, nodes=(), left=())
        before, now = (dict.fromkeys(map(_identity, nodes)) for nodes in (earlier, event.nodes))
        change = replace(
            event,
            nodes=tuple(node for node in event.nodes if _identity(node) not in before),
            left=tuple((host, pid) for host, pid, workers in before if (host, pid, workers) not in now),
        )
        return change if _changed(earlier, change) == event.nodes else event  # It cannot say a new order.


def in_full(events: Iterable[AnyEvent]) -> Iterator[AnyEvent]:
    """Yields a log's events, each generation with all of its nodes."""
    nodes: tuple[NodeRanks, ...] = ()
    for event in events:
        if isinstance(event, Generation):
            nodes = event.nodes if event.left is None else _changed(nodes, event)
            event = replace(event, nodes=nodes, left=None)
        yield event


def _identity(node: NodeRanks) -> tuple[str, int, int]:
    return node.host, node.pid, node.workers


def _changed(earlier: tuple[NodeRanks, ...], change: Generation) -> tuple[NodeRanks, ...]:
    """Returns the nodes after a change. The new ones have their ranks, and the others fill in, in order."""
    if not (change.left or change.nodes):
        return earlier
    left, new, rank = set(change.left or ()), list(reversed(change.nodes)), 0
    nodes: list[NodeRanks] = []
    for node in earlier:
        while new and new[-1].first_rank <= rank:
            nodes.append(new.pop())
            rank += nodes[-1].workers
        if (node.host, node.pid) not in left:
            nodes.append(
                node if node.first_rank == rank else NodeRanks(node.host, node.pid, rank, node.workers)
            )
            rank += node.workers
    return (*nodes, *reversed(new))
