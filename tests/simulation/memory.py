"""One node's commit files. Its workers act together, so a record here stands for one of each of them."""

from reconvene.constants import SHARED
from reconvene.recovery.memory.choice import Holding
from reconvene.recovery.memory.headers import Header


def headers_of(version, assignment):
    """Those of a node's records of a state in which no rank can stand in for another."""
    size = assignment.world_size
    return [
        Header(
            version, True, True, False, 0, assignment.slots[each], assignment.rank_of(each), size, *[0] * 5
        )
        for each in assignment.local_ranks
    ]


class NodeMemory:
    """It keeps and overwrites what `Commits` and `Mirroring` do."""

    def __init__(self):
        self.own = {}
        """By version, the assignment under which it was made."""
        self.mirrors = [None, None]
        """Each file's version, and the assignments of the nodes whose records it has."""
        self.latest = self.stable = self.wanted = None

    def holdings(self, node):
        held = [(version, assignment, False) for version, assignment in self.own.items()]
        for version, assignments in filter(None, self.mirrors):
            held += [(version, assignment, True) for assignment in assignments]
        return [
            Holding(node, header, is_mirror, (SHARED,))
            for version, assignment, is_mirror in held
            for header in headers_of(version, assignment)
        ]

    def write(self, version, assignment):
        kept = (self.latest, self.stable, self.wanted)
        self.own = {each: self.own[each] for each in kept if each in self.own} | {version: assignment}
        self.latest = version

    def keep_only(self, stable, latest):
        self.stable, self.latest, self.wanted = stable, latest, latest
        self.own = {each: made for each, made in self.own.items() if each in (stable, latest)}
        self.mirrors = [file if file and file[0] in (stable, latest) else None for file in self.mirrors]

    def take_mirror_file(self, version):
        def is_stable(number):
            return bool(file := self.mirrors[number]) and file[0] == self.stable

        spare, other = sorted((0, 1), key=is_stable)
        if version == self.stable and is_stable(other):
            return other
        self.mirrors[spare] = None
        return spare

    def receive(self, number, version, assignments):
        kept = self.mirrors[number][1] if self.mirrors[number] else []
        self.mirrors[number] = version, [*kept, *assignments]
