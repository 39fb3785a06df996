"""What names a commit and describes a record of it. It needs no torch."""

from typing import NamedTuple


class Version(NamedTuple):
    """Names one copy of the state. Entering the elastic function makes a copy too, but counts no commit."""

    generation: int
    serial: int
    commit: int


class Header(NamedTuple):
    """What is known of a record without reading it."""

    version: Version
    is_resumable: bool  # Whether a worker that runs the script from the top may go on from it.
    is_per_rank: bool  # Whether the state is known to need every rank's record.
    uses_randomness: bool  # Whether training is known to change the generators or the buffers.
    run: int  # A checksum of the run's id.
    slot: int
    rank: int
    world_size: int
    slices: int  # Among how many workers the replicated tensors are divided, or 0 if there are none.
    sample: int  # A checksum of a few of those tensors, which is equal on all ranks while they are replicas.
    slice_bytes: int
    own_bytes: int
    index_bytes: int

    @property
    def mirrored_bytes(self) -> int:
        """Returns the length of what a mirror has after its header."""
        return self.own_bytes + self.index_bytes
