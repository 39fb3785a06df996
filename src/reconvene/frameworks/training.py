"""Commits one training of a framework at each step, as an elastic function's State is committed.

A framework's loop cannot be entered again, so all workers restart after a failure. They look at the commit in
memory before the framework sets the training up, and load it just before the first step.
"""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch.distributed as dist

from reconvene import log
from reconvene.console import say
from reconvene.ipc.worker_protocol import ExitAction, SaveStatus
from reconvene.recovery import flat_values, healing, loop, startup, transfer
from reconvene.recovery.checkpoint import location
from reconvene.recovery.errors import Interrupted, RecoveryError, is_lost_connection
from reconvene.recovery.memory import choice, files, worker_memory
from reconvene.recovery.memory.choice import HeldCommit
from reconvene.recovery.memory.files import NodeFiles
from reconvene.recovery.partitions import Partition
from reconvene.recovery.random_states import RankLocal
from reconvene.recovery.runtime import current
from reconvene.recovery.sharing import SHARED
from reconvene.recovery.state_store import StateStore
from reconvene.worker import signal_guard

PROGRESS = "progress"  # The name of the value that holds all but the model and its optimizers.


def say_without_commits(reason: str) -> None:
    """Has rank 0 say that a training makes no commits, and why."""
    if _from_agent("RANK") == 0:
        say(f"a failure will cost the steps since the last checkpoint: {reason}")


def _from_agent(name: str) -> int:
    """Returns one of this worker's variables, which accelerate's one process is started without."""
    orders = current().orders
    assert orders
    return int(orders.assignment.variables[name])


def own_entry(entries: list[Any]) -> Any:
    """Returns this rank's entry in a checkpoint, or at another size rank 0's."""
    return entries[dist.get_rank() if len(entries) == dist.get_world_size() else 0]


class _LoopProgress(RankLocal):
    """The framework's own counters and small states."""

    def __init__(self, read: Callable[[], dict[str, Any]], restore: Callable[[dict[str, Any]], None]) -> None:
        self.state_dict, self.load_state_dict = read, restore


class Training:
    """One call of a framework's training. All ranks make it, and call its methods together."""

    def __init__(self, folder: str, read_step: Callable[[], int] | None = None) -> None:
        """Connects to the agent, and looks for a commit of the training that saves to this folder."""
        self._folder = folder
        self._runtime = startup.adopt("reconvene's callback")
        self._state = StateStore()
        self._state.frameworks_folder, self._state.read_step = folder, read_step
        self._cleanup = contextlib.ExitStack()
        self._attempt: loop.Attempt | None = None
        self._held: HeldCommit | None = None
        self._is_apart = dist.get_world_size() != _from_agent("WORLD_SIZE")
        self.recalled: dict[str, Any] | None = None
        """This rank's progress, or else a peer's, at the commit that the training is to go on from."""
        self.needs_checkpoint = True
        """Whether the framework should load its checkpoint, as that may be later, or the commit may fail."""
        if not (self._runtime.states or self._is_apart):
            self._look()

    @property
    def has_begun(self) -> bool:
        """Whether the ranks are between `begin` and the training's end."""
        return self._attempt is not None

    def progress(
        self, read: Callable[[], dict[str, Any]], restore: Callable[[dict[str, Any]], None]
    ) -> object:
        """Returns the value for PROGRESS, which holds what these two functions read and restore."""
        return _LoopProgress(lambda: read() | {"folder": self._folder}, restore)

    def gather(self, value: object) -> list[Any]:
        """Returns each rank's value, for a checkpoint. `own_entry` takes one of them."""
        return self._runtime.gather(value)

    def pass_over_memory(self) -> None:
        """Has the training go on from the framework's checkpoint, and not from the commit."""
        self._state.passes_over_memory, self.recalled, self.needs_checkpoint = True, None, True

    def begin(self, values: dict[str, Any], step: int, save: Callable[[], None]) -> None:
        """Loads the commit into these values, or else commits them as they are.

        Args:
            values: All that a step changes, by name. Without any, steps are only counted.
            step: The step that the framework is at, from its checkpoint or the start.
            save: Has the framework save a checkpoint, when all ranks have stopped at one commit.
        """
        runtime, state = self._runtime, self._state
        if self._is_apart and values:
            say_without_commits("the workers train apart, as the framework has made no group of them all")
        is_first = not runtime.states  # No new worker could go on from a later training's commit.
        values = {} if self._is_apart or not is_first else self._if_all_can_commit(values)
        for name, value in values.items():
            state.main.put(name, value)
        state.commits, state.private_files = step, None if values else NodeFiles((), None)
        state.needs_memory = bool(self.recalled)
        state.stop_callbacks.append(save)
        self._cleanup.enter_context(signal_guard.guarded(self._on_signal))
        self._cleanup.enter_context(loop.entered(runtime, state, Training))
        self._attempt = loop.Attempt(runtime, state, None, Training)
        self._cleanup.callback(self._attempt.close)
        with self.or_else_from_checkpoint(lambda error: not is_lost_connection(error)):
            if self.recalled and not values:
                raise RecoveryError("this training makes no commits")
            self._attempt.begin()
            if self.recalled and self._held and state.commits != self._held.version.commit:
                healing.wait_for_restart(runtime)  # The framework was set up for another commit.

    @contextlib.contextmanager
    def or_else_from_checkpoint(self, is_from_commit: Callable[[Exception], bool]) -> Iterator[None]:
        """Starts all workers again without the commit, after an error that it may have caused."""
        with self._until_the_generation_ends():
            try:
                yield
            except Exception as error:
                if not (self.has_begun and self.recalled and self._held and is_from_commit(error)):
                    raise
                if not (records := worker_memory.of(self._runtime).files.records()):
                    raise
                log.swallowed(error)
                why = f"{type(error).__name__}: {error}".partition("\n")[0]
                commit = self._held.version.commit
                say(f"commit {commit} cannot be loaded, so the job goes back to its checkpoint: {why}")
                for record in records:
                    record.end_training()
                healing.wait_for_restart(self._runtime)

    def commit(self) -> None:
        """Commits a step. If all ranks are to stop there, it saves, and raises SystemExit."""
        if self._state.commit:
            with self._until_the_generation_ends():
                self._state.commit()

    def note_save(self, step: int, folder: str) -> None:
        """Tells the agent that the framework has saved this step."""
        self._runtime.update_status(saves=SaveStatus(location.without_password(folder), step, time.time()))

    def finish(self) -> None:
        """Ends a training that has made its last step, once all ranks have."""
        if self._attempt and not self._is_apart:
            with self._until_the_generation_ends():
                self._attempt.finish()
        self.close()

    def close(self, error: BaseException | None = None) -> None:
        """Ends the training, whether it has finished or has raised this error."""
        self._attempt = None
        self._cleanup.__exit__(type(error) if error else None, error, error.__traceback__ if error else None)
        self._runtime.leave()

    def _look(self) -> None:
        runtime = self._runtime
        assert runtime.orders
        node = worker_memory.of(runtime).files
        answers = runtime.gather(
            (node.id, healing.holdings_of(runtime, node), runtime.orders.assignment.reached)
        )
        nodes, holdings, reached = zip(*answers, strict=True)
        commits = healing.resumable_commits([each for theirs in holdings for each in theirs])
        if not (held := choice.choose(commits, [SHARED], len(nodes)).get(SHARED)):
            return
        self.recalled = self._read_progress(held, node, nodes)
        # A script may take its next training from a queue, or pass over those that are done.
        if not any(runtime.gather((folder := self.recalled["folder"]) == self._folder)):
            if dist.get_rank() == 0:
                say(f"skipping the commits in memory, as their training saved to {folder}")
            self.pass_over_memory()
            return
        # A node that has been a spare may hold a commit of long ago.
        generation, _, commit = max(reached)
        is_recent = held.version.generation >= generation or held.version.commit >= commit - 1
        self._held, self.needs_checkpoint = held, not (held.is_whole and is_recent)

    def _read_progress(self, held: HeldCommit, node: NodeFiles, nodes: Sequence[str]) -> dict[str, Any]:
        """Returns the progress in this rank's record, or in another on its node, or in another node's."""
        rank, key, found = dist.get_rank(), (SHARED, PROGRESS), {}
        holders = {each.node for each in held.holdings}
        donors = [each for each, its_node in enumerate(nodes) if its_node in holders]
        if rank in donors:
            record = min(filter(held.includes, node.records()), key=lambda each: each.header.rank != rank)
            found = files.assemble(record, [key], [])
        needy = sorted(set(range(len(nodes))).difference(donors))
        flat = transfer.broadcast(found, donors, needy, self._runtime.control)[key]
        _, progress, _ = flat_values.unflatten(flat.treespec, lambda number: flat.tensors[number].clone())
        return dict(progress)

    def _if_all_can_commit(self, values: dict[str, Any]) -> dict[str, Any]:
        trouble, trial = "", Partition()
        try:
            for name, value in values.items():
                trial.put(name, value)
            trial.check()
        except RecoveryError as error:
            trouble = str(error).removeprefix("state.")
        if not (trouble := next(filter(None, self._runtime.gather(trouble)), "")):
            return values
        say_without_commits(f"the {trouble}")
        return {}

    @contextlib.contextmanager
    def _until_the_generation_ends(self) -> Iterator[None]:
        try:
            yield
        except Interrupted as error:
            log.swallowed(error)
            self._runtime.join_next()

    def _on_signal(self, signum: int) -> None:
        agent = self._runtime.agent
        if not agent or agent.ask_to_exit() is not ExitAction.STAY:
            signal_guard.die(signum)
