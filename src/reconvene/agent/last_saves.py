"""Has workers save their last commit before they end, if no one else is going to keep it."""

import asyncio
import contextlib
import signal
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence

from reconvene import log
from reconvene.agent.worker import Worker
from reconvene.ipc import worker_protocol as to_worker
from reconvene.ipc.worker_protocol import ExitAction
from reconvene.text import rank_list

POLL = 0.005
WORTH_SAYING = 2.0  # A longer wait gets a line on the console.
# A worker gets this much more than its own timeout for a save, so that it can say why that has failed.
MARGIN = 5.0
# A scheduler that signals every process reaches the agent within this time.
SIGNAL_SPREAD = 0.5


class LastSaves:
    """Orders this node's workers to save their last commit, and waits until they have."""

    def __init__(self, answer_deadline: float, say: Callable[[str], None]) -> None:
        self._answer_deadline = answer_deadline
        self._say = say
        self.underway: list[Worker] = []
        """The workers that have been ordered to save, once for each order that is not over."""
        self.are_skipped = False
        """Whether the user, or --shutdown-timeout, leaves no time for them."""
        self.node_is_stopping = asyncio.Event()

    def savers(self, workers: Iterable[Worker]) -> list[Worker]:
        """Returns those that hold a commit which they could save."""
        return [] if self.are_skipped else [worker for worker in workers if worker.parts_to_save]

    def order(
        self, workers: Sequence[Worker], *, ends_job: bool
    ) -> contextlib.AbstractAsyncContextManager[None]:
        """Orders a save at once. The block is entered when it is done, and no commit comes until its end."""
        for worker in workers:
            worker.last_saves += 1
            worker.connection.send(to_worker.SaveLastCommit(ends_job))
            worker.child.signal(signal.SIGCONT)
        self.underway += workers
        return self._saved({worker: worker.last_saves for worker in workers})

    @contextlib.asynccontextmanager
    async def _saved(self, orders: dict[Worker, int]) -> AsyncIterator[None]:
        try:
            await self._wait(orders)
            yield
        finally:
            for worker in orders:
                self.underway.remove(worker)
                worker.connection.send(to_worker.ResumeCommits())

    async def _wait(self, orders: dict[Worker, int]) -> None:
        began, has_said = time.monotonic(), False

        def patience(worker: Worker) -> float:
            assert worker.status
            has_begun = worker.status.last_saves_begun >= orders[worker]
            return worker.status.save_timeout + MARGIN if has_begun else self._answer_deadline

        while not self.are_skipped:
            busy = [w for w, n in orders.items() if w.alive and w.status and w.status.last_saves_done < n]
            if not busy:
                return
            waited, longest = time.monotonic() - began, max(map(patience, busy))
            ranks = rank_list(sorted(worker.rank for worker in busy))
            if waited > longest:
                self._say(f"gave up after {longest:g} s waiting for {ranks} to save the last commit")
                return
            if waited > WORTH_SAYING and not has_said:
                has_said = True
                self._say(
                    f"waiting up to {longest:g} s for {ranks} to save the last commit; "
                    "a second Ctrl-C skips that"
                )
            await asyncio.sleep(POLL)

    def is_sole_holder(self, worker: Worker, others: Iterable[Worker]) -> bool:
        """Tells whether some of the state would leave this node with the worker."""
        staying = (other for other in others if other is not worker and not other.is_exiting)
        peers = (other for other in staying if other.generation >= worker.generation)
        kept = {part for peer in peers for part in peer.parts_to_save}
        return not self.are_skipped and not kept.issuperset(worker.parts_to_save)

    async def answer_exit_request(
        self, worker: Worker, signum: int, others: Callable[[], Iterable[Worker]]
    ) -> None:
        """Answers a worker that is about to end by an exception, or by this signal."""
        worker.was_signalled |= bool(signum)
        if signum and not worker.is_dismissed:
            with log.suppress(TimeoutError):
                async with asyncio.timeout(SIGNAL_SPREAD):
                    await self.node_is_stopping.wait()
        if worker.is_dismissed:
            action = ExitAction.SAVE if worker in self.underway and not self.are_skipped else ExitAction.EXIT
        elif signum and self.node_is_stopping.is_set():
            action = ExitAction.STAY
        else:
            action = ExitAction.SAVE if self.is_sole_holder(worker, others()) else ExitAction.EXIT
            worker.is_exiting = True
        worker.connection.send(to_worker.ExitAnswer(action))
