"""What a seed adds to its job beyond the faults of nodes and networks."""

import random
from typing import NamedTuple

from msgspec.structs import replace

from tests.simulation.hangs import HangLimits, Hangs
from tests.simulation.mirroring_workers import MirroringWorkers


class Twists(NamedTuple):
    hangs: bool = False
    world_sizes: bool = False
    mirrors: bool = False

    @classmethod
    def of(cls, seed):
        """They have their own dice, so the rest of a seed's job is the same with and without them."""
        dice = random.Random(f"twists {seed}")
        return cls(dice.random() < 0.2, dice.random() < 0.2, dice.random() < 0.25)

    def shape_policy(self, policy, size, dice):
        if self.world_sizes:
            # As `config.node` does, this keeps the allowed counts that are below the minimum.
            needed = dice.randint(policy.min_nodes, min(size, policy.max_nodes))
            counts = {needed, *(count for count in range(1, policy.max_nodes + 1) if dice.random() < 0.45)}
            in_range = [count for count in counts if count >= policy.min_nodes]
            policy = replace(policy, min_nodes=min(in_range), max_nodes=max(in_range), min_workers=0)
            policy = replace(policy, node_counts=frozenset(counts))
        if (self.hangs or self.mirrors) and dice.random() < 0.7:
            policy = replace(policy, max_restarts=9)  # Most are to outlive their failures.
        return policy

    def shape_world(self, world, dice):
        if self.world_sizes or (self.mirrors and dice.random() < 0.5):
            world.workers_per_node = dice.randint(1, 3)
        if self.hangs:
            limits = HangLimits(dice.choice([3.0, 6.0]), dice.choice([None, 4.0, 4.0, 8.0]))
            world.hangs, world.stalls = Hangs(world, limits, dice.choice([0.0, 0.0, 0.2, 0.6])), False
        if self.mirrors:
            world.kind_of_workers, world.mirror_lag = MirroringWorkers, dice.choice([0, 2, 8])
            world.has_rigid_state = dice.random() < 0.35
            if world.has_rigid_state and world.workers_per_node and dice.random() < 0.4:
                policy = world.policy  # The job resumes from a checkpoint that has such a state.
                counts = [n for n in range(1, policy.max_nodes + 1) if world.can_have([1] * n, 0)]
                world.required_size = world.workers_per_node * dice.choice(counts)
