"""Copies a rank's values to the CPU, so that they can be written while training goes on."""

import torch

from reconvene.recovery import flat_values, replication
from reconvene.recovery.checkpoint import layout
from reconvene.recovery.checkpoint.planning import RankValues
from reconvene.recovery.flat_values import FlatValue
from reconvene.recovery.partitioned_state import PartitionedState
from reconvene.recovery.sharing import Key, Sharing


def stage(state: PartitionedState, rank: int, writes: set[str], buffers: dict[Key, FlatValue]) -> RankValues:
    """Copies the state into the `buffers` of the save before.

    Of a large replicated value it takes only the digest and the modules' buffers, unless this rank `writes`
    its part, or it is known to differ.
    """
    state.record_sets()
    sharings, diverged, live = state.sharings(), state.diverged, state.flatten()
    values, digests = {}, {}
    for key in buffers.keys() - live.keys():
        del buffers[key]
    for key, value in live.items():
        is_replica = sharings[key] is Sharing.REPLICATED and key not in diverged and key[0] not in writes
        if is_replica and sum(tensor.nbytes for tensor in value.tensors) >= layout.SMALL:
            digests[key], absent = replication.digest(value), torch.empty(0, device="cpu")
            kept = [each if number in value.buffers else absent for number, each in enumerate(value.tensors)]
            value = value._replace(tensors=kept)
        values[key] = buffers[key] = flat_values.copy_of(value, buffers.pop(key, None), "cpu")
    parts = tuple(state.parts)
    return RankValues(
        rank, parts, values, sharings, digests, set(digests), state.differing, state.first_digests
    )
