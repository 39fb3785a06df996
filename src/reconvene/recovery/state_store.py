"""What lies behind one `rc.State`: its parts, its commits, its checkpoints and its callbacks."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from reconvene.recovery import runtime
from reconvene.recovery.memory.commits import Commits
from reconvene.recovery.memory.files import NodeFiles
from reconvene.recovery.memory.headers import Version
from reconvene.recovery.partitioned_state import PartitionedState
from reconvene.recovery.partitions import Partition
from reconvene.recovery.process_sets import ProcessSet, name_of_part
from reconvene.recovery.sharing import SHARED, Key

if TYPE_CHECKING:  # It is slow to load, so only `checkpoint_to` does that.
    from reconvene.recovery.checkpoint.checkpoints import Checkpoints


class StateStore(PartitionedState):
    """All that belongs to one `rc.State`, and lasts from one entry of an elastic function to the next."""

    def __init__(self) -> None:
        super().__init__()
        self.of_sets: dict[ProcessSet, Partition] = {}
        self.memory: Commits | None = None
        self.private_files: NodeFiles | None = None
        """If set, the State only counts commits, and keeps that count here and not with the agent."""
        self.frameworks_folder = ""
        """Where the framework saves and loads the checkpoints, if its callback has made this State."""
        self.read_step: Callable[[], int] | None = None
        """It returns the framework's own count of steps, if that may differ from the commits."""
        self.passes_over_memory = False
        """Whether the framework has loaded a checkpoint that is later than what memory holds."""
        self.needs_memory = False
        """Whether the framework has set its training up for a commit, and cannot go on without one."""
        self.is_current = False
        """Whether the values are later than the last commit, as the elastic function has been left."""
        self.is_resumable = False
        """Whether it is in the script's first elastic function, the only one that a new worker reaches."""
        self.size_at_entry = 0  # How many ranks there were when the elastic function was last entered.
        self.structures: dict[Key, int] | None = None  # Checksums of those of the modules and optimizers.
        self.checkpoints: Checkpoints | None = None
        self.first_verified = Version(0, 0, 0)
        """Earlier commits were made without a folder, so they may hold what a resume would refuse."""
        self.reset_callbacks: list[Callable[[], object]] = []
        self.stop_callbacks: list[Callable[[], object]] = []
        self.commit: Callable[[], None] | None = None  # It is set while an elastic function runs.

    @property
    def step(self) -> int:
        """The step that goodput goes by, and that checkpoints are named for."""
        return self.read_step() if self.read_step else self.commits

    @property
    def is_frameworks(self) -> bool:
        """Whether a framework's callback has made it."""
        return bool(self.frameworks_folder)

    @property
    def has_checkpoints(self) -> bool:
        """Whether a new worker would find checkpoints, ours or a framework's."""
        return bool(self.checkpoints) or self.is_frameworks

    def find_parts(self) -> None:
        """Sets `parts` for a new generation."""
        me = runtime.current().me
        named = {name_of_part(each, me): part for each, part in self.of_sets.items()}
        self.parts = {SHARED: self.main} | {name: part for name, part in named.items() if name}
        if self.checkpoints:
            if self.memory and self.main.allowlist is not self.checkpoints.allowlist:
                self.first_verified = Version(self.generation, self.memory.serial + 1, 0)
            for part in self.parts.values():
                part.allowlist = self.checkpoints.allowlist
