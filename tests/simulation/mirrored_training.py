"""What the ranks of one generation do together: heal, commit, mirror with a lag, and hand over.

The choices are production's. Each `yield` lets time pass, so a fault can come between any two nodes' parts.
"""

from reconvene.constants import SHARED
from reconvene.ipc.worker_protocol import MirrorStage
from reconvene.recovery.memory import choice, mirror_placement
from reconvene.recovery.memory.headers import Version


class MirroredTraining:
    def __init__(self, world, group, lineage):
        self._world = world
        self._group = group
        self._lineage = lineage
        self._nodes = []
        self._sites = []
        self._latest = self._reported = None
        self._is_stopping = self._is_in_round = False
        group.steps.threads.append(self._train())

    def _train(self):
        group = self._group
        ranked = sorted(group.assignments.items(), key=lambda each: each[1].first_rank)
        self._nodes = nodes = [workers for workers, assignment in ranked if assignment.local_ranks]
        for workers in nodes:
            site = mirror_placement.Site(workers.agent.id, workers.agent.host.name)
            self._sites += [site] * len(workers.assignment.local_ranks)
        if not (yield from self._heal()):
            return
        holders = mirror_placement.mirror_holders(self._sites)
        if not holders:
            self._report(nodes[0], MirrorStage.MIRRORED, holders)
            self._lineage.kept(self._latest, nodes)
        yield from self._each(lambda workers: workers.enter())
        group.steps.threads.append(self._rounds(holders))
        while not all(workers.is_told_to_stop for workers in nodes):
            generation, serial, commit = self._latest
            yield from self._commit(Version(generation, serial + 1, commit + 1))
            yield
        yield from self._hand_over()

    def _heal(self):
        """As `healing.heal` and `Committer.begin`. Returns whether the training can go on."""
        nodes, size = self._nodes, len(self._sites)
        holdings = [each for workers in nodes for each in workers.memory.holdings(workers.agent.id)]
        held = choice.by_version(holdings)
        chosen = choice.choose(held, [SHARED], size)
        commit = chosen.get(SHARED)
        self._lineage.check_choice(nodes, commit)
        needed = commit.world_size if commit else self._world.required_size
        if self._world.has_rigid_state and needed not in (0, size):
            self._world.count("generation at a size that the state refuses")
            yield from self._each(lambda workers: workers.require_size(needed))
            return False
        if not (commit or self._world.required_size) and any(workers.has_trained for workers in nodes):
            yield from self._each(lambda workers: workers.ask_for_restart())
            return False
        self._lineage.go_on_from(nodes, commit)
        seats = [
            choice.Seat(each.assignment.slots[local_rank], each.agent.id, (SHARED,))
            for each in nodes
            for local_rank in each.assignment.local_ranks
        ]
        source, stable = commit and commit.version, commit and choice.to_keep(held, commit)

        def begin(workers):
            holders, site = (
                mirror_placement.mirror_holders(self._sites),
                self._sites[workers.assignment.first_rank],
            )
            to_come = mirror_placement.ranks_held(self._sites, holders, site)
            workers.note_stable(MirrorStage.HEALED, choice.ranks_on(workers.agent.id, held, stable), to_come)
            workers.memory.keep_only(stable, source)

        yield from self._each(begin)
        if commit and choice.is_in_place(chosen, seats):
            self._world.count("commit loaded in place")
            self._latest = source
            return True
        serial = max((each.header.version.serial for each in holdings), default=0)
        entry = Version(nodes[0].assignment.generation, serial + 1, source.commit if source else 0)
        yield from self._commit(entry)
        stable = stable if len(nodes) > 1 else entry
        yield from self._each(lambda workers: workers.memory.keep_only(stable, entry))
        return True

    def _commit(self, version):
        version = version._replace(generation=self._nodes[0].assignment.generation)
        yield from self._each(lambda workers: workers.memory.write(version, workers.assignment))
        self._latest = version
        self._lineage.made(version, self._nodes)

    def _rounds(self, holders):
        while not self._is_stopping:
            version = self._latest
            for workers in self._nodes:
                workers.memory.wanted = version
            self._is_in_round = True
            yield from self._settle(version, holders, MirrorStage.MIRRORED)
            self._is_in_round = False
            yield from self._lag()
            while self._latest == version:
                yield

    def _hand_over(self):
        self._is_stopping = True
        while self._is_in_round:  # `Mirroring.hand_over` joins the thread, which ends between two rounds.
            yield
        leaving = {workers.agent.id for workers in self._nodes if workers.is_leaving}
        holders = mirror_placement.mirror_holders(self._sites, leaving) if leaving else {}
        yield from self._settle(self._latest, holders, MirrorStage.HANDED_OVER)
        if holders:
            self._lineage.handed_over(self._latest, self._nodes, leaving)
        yield from self._each(lambda workers: workers.stop_at_commit(was_leaving=workers.agent.id in leaving))

    def _settle(self, version, holders, stage):
        if holders:
            incoming = {}
            for workers in self._nodes:
                if (holder := holders.get(workers.assignment.first_rank)) is not None:
                    incoming.setdefault(self._sites[holder].node, []).append(workers.assignment)
            files = {
                each: each.memory.take_mirror_file(version)
                for each in self._nodes
                if each.agent.id in incoming
            }

            def receive(workers):
                if workers in files:
                    workers.memory.receive(files[workers], version, incoming[workers.agent.id])

            yield from self._lag()
            yield from self._each(receive)
            self._lineage.mirrored(version, self._nodes, is_round=stage is MirrorStage.MIRRORED)

        def make_stable(workers):
            is_mirrored, workers.memory.stable = workers.memory.stable == version, version
            if holders and stage != self._reported:
                earlier = mirror_placement.mirror_holders(self._sites)
                self._report(workers, stage, holders, *([earlier] if self._reported and is_mirrored else []))

        yield from self._each(make_stable)
        self._reported = stage

    def _report(self, workers, stage, *placements):
        site = self._sites[workers.assignment.first_rank]
        ranks = {rank for each in placements for rank in mirror_placement.ranks_held(self._sites, each, site)}
        workers.note_stable(stage, tuple(sorted(ranks)))

    def _lag(self):
        for _ in range(self._world.random.randint(0, self._world.mirror_lag)):
            yield

    def _each(self, action):
        """Some nodes act a tick before the others."""
        random, nodes = self._world.random, self._nodes
        early = random.sample(nodes, random.randrange(len(nodes))) if random.random() < 0.4 else []
        for workers in early:
            action(workers)
        if early:
            yield
        for workers in nodes:
            if workers not in early:
                action(workers)
