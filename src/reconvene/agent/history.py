"""What an agent remembers of the training, so that it outlasts all of the node's workers."""

from collections.abc import Callable, Iterable

from reconvene.agent.worker import Worker
from reconvene.ipc.worker_protocol import Rollback, SaveStatus, WorkerStatus


class History:
    """How far the job has come, where it saves, and how saving goes."""

    def __init__(self, on_news: Callable[[SaveStatus | Rollback], None]) -> None:
        self._on_news = on_news
        self._run = ""
        self._rollback: Rollback | None = None
        self.reached = (0, 0, 0)
        """The generation, the number of the State and the commit of the furthest worker."""
        self.folder = ""
        """The checkpoint folder of the script's first State."""
        self.folder_is_finished = False
        self.saves: SaveStatus | None = None

    def enter(self, run: str) -> None:
        """Notes the run that the next workers are in. A new one counts its generations from 1 again."""
        if run != self._run:
            self._run, self.reached = run, (0, *self.reached[1:])

    def read_commits(self, workers: Iterable[Worker]) -> None:
        """Reads how far these workers have come, also if they are dead."""
        self.reached = max([self.reached, *(worker.status_file.commit for worker in workers)])

    def update(self, earlier: WorkerStatus, status: WorkerStatus) -> None:
        """Takes the news from a worker's status. Several workers tell the same, and it is passed on once."""
        if (status.folder, status.folder_is_finished) != (earlier.folder, earlier.folder_is_finished):
            self.folder, self.folder_is_finished = status.folder, status.folder_is_finished
        if status.saves and status.saves != earlier.saves and self._is_news(status.saves, earlier.saves):
            self.saves = status.saves
            self._on_news(status.saves)
        if status.rollback and status.rollback not in (earlier.rollback, self._rollback):
            self._rollback = status.rollback
            self._on_news(status.rollback)

    def _is_news(self, saves: SaveStatus, its_earlier: SaveStatus | None) -> bool:
        known = self.saves
        if known is None or saves.folder != known.folder:
            return True
        if saves.commit != known.commit:
            return saves.commit is not None and saves.at >= known.at
        # A worker that has never known of an error cannot tell that it is over.
        return saves.error != known.error and bool(saves.error or (its_earlier and its_earlier.error))
