"""What an agent remembers of the training, so that it outlasts all of the node's workers."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from reconvene.agent.worker import PHASES, Worker
from reconvene.ipc.worker_protocol import Rollback, SaveStatus, WorkerStatus
from reconvene.membership.model import HeldRecords, LoopStage, RequiredSize


class History:
    """How far the job has come, what its state asks of this node, where it saves, and how saving goes."""

    def __init__(self, on_news: Callable[[SaveStatus | Rollback], None]) -> None:
        self._on_news = on_news
        self._run = ""
        self._rollback: Rollback | None = None
        self.reached = (0, 0, 0)
        """The generation, the number of the State and the commit of the furthest worker."""
        self.folder = ""
        """The checkpoint folder of the script's first State."""
        self.folder_is_finished = False
        self.tenure = ""
        self.saves: SaveStatus | None = None
        self.holds_commits = False
        self._held_records = HeldRecords()
        self.required_size = RequiredSize()
        self._must_stay_after = 0
        self._is_in_run = self._has_healed = False

    @property
    def held_records(self) -> HeldRecords:
        """What the node has of the stable commit. It counts once a worker here has healed to the end."""
        return self._held_records if self._has_healed else HeldRecords()

    @property
    def must_stay(self) -> bool:
        """Whether the workers have stopped without handing their state over, and not gone on since."""
        return bool(self._must_stay_after)

    @property
    def has_unsaved_commit(self) -> bool:
        """Whether the workers were last seen beyond the last good save."""
        return self.reached[2] > ((self.saves and self.saves.commit) or 0)

    def enter(self, run: str) -> None:
        """Notes the run that the next workers are in. A new one counts its generations from 1 again."""
        self._is_in_run = True
        if run != self._run:
            self._run, self.reached = run, (0, *self.reached[1:])

    def leave_run(self) -> None:
        """Forgets what the workers have said of their state, and ignores what they still say."""
        self.holds_commits = self._is_in_run = self._has_healed = False
        self._held_records, self.required_size, self._must_stay_after = HeldRecords(), RequiredSize(), 0

    def read_commits(self, workers: Iterable[Worker]) -> None:
        """Reads how far these workers have come, also if they are dead."""
        self.reached = max([self.reached, *(worker.status_file.commit for worker in workers)])

    def update(self, earlier: WorkerStatus, status: WorkerStatus) -> None:
        """Takes the news from a worker's status. Several workers tell the same, and it is passed on once."""
        if (status.folder, status.folder_is_finished) != (earlier.folder, earlier.folder_is_finished):
            self.folder, self.folder_is_finished = status.folder, status.folder_is_finished
        if status.tenure != earlier.tenure:
            self.tenure = status.tenure
        if status.saves and status.saves != earlier.saves:
            self.note_saves(status.saves, earlier.saves)
        if status.rollback and status.rollback not in (earlier.rollback, self._rollback):
            self._rollback = status.rollback
            self._on_news(status.rollback)
        if self._is_in_run:
            self._note_state(earlier, status)

    def note_saves(self, saves: SaveStatus, its_earlier: SaveStatus | None) -> None:
        """Takes what a worker or a saver says of the folder. A saver knows only of its own save."""
        if saves.commit is None and saves.error and self.saves and self.saves.folder == saves.folder:
            saves = replace(self.saves, error=saves.error)
        if self._is_news(saves, its_earlier):
            self.saves = saves
            self._on_news(saves)

    def _note_state(self, earlier: WorkerStatus, status: WorkerStatus) -> None:
        if status.holds_commits is not None and status.holds_commits != earlier.holds_commits:
            self.holds_commits, self._has_healed = status.holds_commits, True
        if (stable := status.stable_commit) and stable != earlier.stable_commit:
            as_of = (stable.generation, int(stable.stage))
            held = HeldRecords(as_of, stable.ranks, stable.is_per_rank, stable.ranks_to_come)
            # The node's workers all say the same, but a slow one may say it late.
            self._held_records = max(held, self._held_records, key=lambda each: each.as_of)
        size = (status.required_size, status.size_reason)
        if status.required_size is not None and size != (earlier.required_size, earlier.size_reason):
            self.required_size = RequiredSize(status.required_size, status.size_reason, status.generation)
        has_gone_on = (
            status.generation > self._must_stay_after and PHASES[status.phase].stage > LoopStage.OUTSIDE
        )
        if status.must_stay and not earlier.must_stay:
            self._must_stay_after = status.generation
        elif has_gone_on and not status.must_stay:
            self._must_stay_after = 0

    def _is_news(self, saves: SaveStatus, its_earlier: SaveStatus | None) -> bool:
        known = self.saves
        if known is None or saves.folder != known.folder:
            return True
        if saves.commit != known.commit:
            return saves.commit is not None and saves.at >= known.at
        # A worker that has never known of an error cannot tell that it is over.
        return saves.error != known.error and bool(saves.error or (its_earlier and its_earlier.error))
