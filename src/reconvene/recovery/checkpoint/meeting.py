"""Lets the savers of a job find each other, and talk, through small files in its folder.

They can rely on nothing else, as the job's store and any of its nodes may be gone. Each saver leaves an
offer. The one that gets the turn, which is a lease of its own, reads the offers and invites their savers into
a team. A saver rewrites a file while it lives, so that the others stop waiting for one that has died.
"""

import contextlib
import errno
import functools
import itertools
import os
import secrets
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from reconvene import log
from reconvene._compat import linux
from reconvene.recovery.checkpoint import lease, ownership
from reconvene.recovery.checkpoint.lease import Contender, LeaseFiles, LeaseLost, Owner, Tenure
from reconvene.recovery.checkpoint.ranks import Team, side_by_side
from reconvene.recovery.checkpoint.storage import Storage
from reconvene.recovery.pickles import signing
from reconvene.worker import threads

TURNS = f"{ownership.DIRECTORY}/last-save"
MESSAGES = f"{ownership.DIRECTORY}/savers"
TERM = 10.0  # A saver that gives no sign of life for this long is taken to be dead.
# Savers look less often in a larger job, which shares one storage.
LOOK_EVERY = 0.02
LOOKS_PER_SECOND = 100
CLEAN_UP_TIMEOUT = 5.0
_OFFER, _HELP = "offer", "help"  # The second kind of offer is from a saver that never takes the turn.
_ABSENT = object()


class Meeting(Team):
    """One saver's part in one try to save. Once it leads or has been invited, it is a member of a team."""

    def __init__(self, storage: Storage, epoch: int, owner: Owner, give_up: float) -> None:
        self._storage = storage
        self._prefix = f"{epoch}-"
        self._give_up = give_up
        self._name = self._prefix + secrets.token_hex(8)
        me = (linux.process_identity(os.getpid()),)
        self._turns = LeaseFiles(storage, TURNS, replace(owner, run=self._name, processes=me, slurm=None))
        self._contender = Contender(self._turns, term=TERM)
        self._turn: Tenure | None = None
        self._members = [self._name]
        self._step = 0
        self._files: set[str] = set()
        self._signs: dict[str, tuple[object, float, float]] = {}
        """Each saver's last sign of life, when that came, and when it was last looked for."""
        self._offers: dict[str, Any] = {}

    @contextlib.contextmanager
    def offering(
        self, offer: object, keep_lease: Callable[[], object], *, only_helps: bool
    ) -> Iterator[None]:
        """Shows this saver to the others during the block. While it leads, it calls `keep_lease`."""
        is_over, writing = threading.Event(), threading.Lock()

        def show_life() -> None:
            for count in itertools.count():
                if is_over.wait(lease.RENEW_EVERY):
                    return
                with writing, log.suppress(OSError, LeaseLost):
                    if not is_over.is_set():
                        self._write(f"{self._name}.life", count)
                        if self._turn:
                            self._turns.renew(self._turn)
                            keep_lease()

        threads.start_thread("reconvene-lease", show_life)
        try:
            self._offers[self._name] = offer
            self._write(f"{self._name}.{_HELP if only_helps else _OFFER}", offer)
            yield
        finally:
            is_over.set()
            if writing.acquire(timeout=CLEAN_UP_TIMEOUT):
                self._leave()

    def is_invited(self) -> bool:
        """Looks for an invitation, and joins that team."""
        if f"{self._name}.answer-0" not in self._list():
            return False
        self._members = self._receive(f"{self._name}.answer-0", None)
        self.rank, self.size = self._members.index(self._name), len(self._members)
        return True

    def has_leader(self) -> bool:
        """Tells whether a saver was there at the last look that may take the turn."""
        return any(name.endswith(_OFFER) for name in self._files)

    def takes_turn(self) -> bool:
        """Tries once to become the saver that leads."""
        rival = self._contender.rival and self._contender.rival.lease
        ended = [name for name in rival.owner.processes if linux.has_ended(name)] if rival else []
        self._turn = self._contender.take(time.monotonic(), ended)
        return self._turn is not None

    def offers(self) -> dict[str, Any]:
        """Returns the offers that are there now, by saver, with this one's first."""
        present = {name.partition(".")[0]: name for name in self._list() if name.endswith((_OFFER, _HELP))}
        new = [saver for saver in present if saver not in self._offers]
        found = side_by_side([functools.partial(self._read, present[saver]) for saver in new])
        self._offers |= {saver: each for saver, each in zip(new, found, strict=True) if each is not _ABSENT}
        return {saver: each for saver, each in self._offers.items() if saver in (self._name, *present)}

    def invite(self, savers: Collection[str]) -> None:
        """Makes a team of this saver, which comes first, and the others."""
        self._members, self.size = list(savers), len(savers)
        self._distribute([self._members] * self.size)

    def pause(self) -> None:
        """Waits before the next look. Raises OSError once the time for the save is over."""
        if time.monotonic() > self._give_up:
            raise OSError(errno.ETIMEDOUT, "the other nodes have not finished")
        savers = sum(name.endswith((_OFFER, _HELP)) for name in self._files)
        self._storage.sleep(max(LOOK_EVERY, savers / LOOKS_PER_SECOND))

    def _collect(self, value: object) -> list[Any] | None:
        self._step += 1
        if self.rank:
            self._write(f"{self._name}.result-{self._step}", value)
            return None
        results, waiting = {self._name: value}, self._members[1:]
        while waiting:
            before, files = self._files, self._list()
            if f"{self._name}.answer-0" in files:  # Otherwise the two would wait for each other.
                raise OSError(errno.EAGAIN, "another saver has taken the turn, as this one was held up")
            came = [saver for saver in waiting if f"{saver}.result-{self._step}" in files]
            found = side_by_side(
                [functools.partial(self._read, f"{each}.result-{self._step}") for each in came]
            )
            results |= {saver: each for saver, each in zip(came, found, strict=True) if each is not _ABSENT}
            for saver in waiting:
                if saver not in results and self._has_gone(saver, before):
                    results[saver] = OSError(errno.ECONNRESET, "the saver of another node has gone")
                    self._remove([name for name in files if name.startswith(saver)])
            if waiting := [saver for saver in waiting if saver not in results]:
                self.pause()
        return [results[saver] for saver in self._members]

    def _distribute(self, values: Sequence[Any] | None) -> Any:
        if values is None:
            return self._receive(f"{self._name}.answer-{self._step}", self._members[0])
        others = zip(self._members[1:], values[1:], strict=True)
        side_by_side(
            [functools.partial(self._write, f"{to}.answer-{self._step}", each) for to, each in others]
        )
        return values[0]

    def _receive(self, name: str, sender: str | None) -> Any:
        while True:
            before = self._files
            if name in self._list() and (value := self._read(name)) is not _ABSENT:
                return value
            if sender and self._has_gone(sender, before):
                raise OSError(errno.ECONNRESET, "the saver of another node has gone")
            self.pause()

    def _has_gone(self, saver: str, before: set[str]) -> bool:
        """Tells whether a saver had left by the look `before` the last one, or has stopped showing life."""
        if not any(f"{saver}.{kind}" in files for kind in (_OFFER, _HELP) for files in (before, self._files)):
            return True
        now = time.monotonic()
        sign, came, looked = self._signs.setdefault(saver, (_ABSENT, now, now))
        if now < looked + lease.RENEW_EVERY / 2:
            return False
        found = self._read(f"{saver}.life")
        self._signs[saver] = found, came if found == sign else now, now
        return found == sign and now > came + TERM

    def _list(self) -> set[str]:
        self._files = {name for name in self._storage.list(MESSAGES).sizes if name.startswith(self._prefix)}
        return self._files

    def _write(self, name: str, value: object) -> None:
        self._storage.write(f"{MESSAGES}/{name}", signing.dumps(value))

    def _read(self, name: str) -> Any:
        with log.suppress(FileNotFoundError, signing.Unauthenticated):  # It is half written, or a stranger's.
            return signing.loads(self._storage.read(f"{MESSAGES}/{name}"))
        return _ABSENT

    def _remove(self, names: Collection[str]) -> None:
        side_by_side([functools.partial(self._storage.remove, f"{MESSAGES}/{name}") for name in names])

    def _leave(self) -> None:
        """Removes this saver's files, and if it has led those of earlier runs. What stays does no harm."""
        with log.suppress(OSError, LeaseLost):
            names = self._storage.list(MESSAGES).sizes
            ours = [name for name in names if name.startswith(self._name)]
            self._remove(
                [*ours, *(name for name in names if self._turn and not name.startswith(self._prefix))]
            )
            if self._turn:
                self._turns.renew(self._turn, release=True)
