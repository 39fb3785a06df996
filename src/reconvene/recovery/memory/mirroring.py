"""Keeps one commit whole and safe from the loss of a node, while training goes on.

Committing waits for no one, so the ranks' latest commits need not be the same. A thread on each rank
therefore works in rounds, on a group of its own:

1. The ranks agree on a commit, which each keeps from being overwritten once it has made it.
2. They compare the digests of their values at that commit, and so learn which differ by rank.
3. Each sends its record to a worker on another node.

That commit is then the stable one, and the one before it is let go.
"""

import itertools
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from reconvene import log
from reconvene.console import say
from reconvene.ipc.worker_protocol import MirrorStage, StableCommit
from reconvene.recovery import exchange, replication
from reconvene.recovery.errors import Interrupted, is_lost_connection
from reconvene.recovery.memory import files
from reconvene.recovery.memory.commits import Commits
from reconvene.recovery.memory.files import HEADER_SIZE, CommitFile, Record
from reconvene.recovery.memory.headers import Header, Version
from reconvene.recovery.memory.mirror_placement import Site, mirror_holders, ranks_held
from reconvene.recovery.memory.shard_exchange import undividable
from reconvene.recovery.partitioned_state import PartitionedState
from reconvene.recovery.pickles.signing import Unauthenticated
from reconvene.recovery.pipeline import CHUNK, Pipeline
from reconvene.recovery.runtime import Runtime
from reconvene.recovery.sharing import Key, Sharing
from reconvene.worker import threads

logger = log.get_logger(__name__)

CPU_SHARE = 0.05  # Agreeing and checking take at most this share of a core, and so of the GIL.
# On one node a round only checks, so the pauses start short and double up to this.
FIRST_PAUSE, LONGEST_PAUSE = 0.1, 1.0
# The time between two checks of all replicated tensors doubles likewise.
FIRST_CHECK_INTERVAL, LONGEST_CHECK_INTERVAL = 2.0, 60.0
MAX_LEAD = 64


class Offer(NamedTuple):
    """What one rank has of the agreed commit."""

    is_closing: bool
    header: Header | None
    parts: tuple[str, ...] = ()
    digests: Mapping[Key, int] = {}
    uses_randomness: bool = False
    index_digest: bytes = b""  # As an offer is signed, this authenticates the record that follows it.


class Mirroring:
    """One rank's part in the rounds, from one entry of the elastic function to its end."""

    def __init__(
        self,
        runtime: Runtime,
        state: PartitionedState,
        commits: Commits,
        group: dist.ProcessGroup,
        sites: Sequence[Site],
        holders: dict[int, int],
    ) -> None:
        self.error: Exception | None = None  # What has ended the thread, unless that was a peer's loss.
        self._runtime = runtime
        self._state = state
        self._commits = commits
        self._group: dist.ProcessGroup | None = group
        self._sites = sites
        self._holders = holders
        self._reported: StableCommit | None = None
        self._closing = threading.Event()
        self._random_digest: int | None = None
        self._has_said_no_room = False
        self._thread = threads.start_thread("reconvene-mirror", self._work)

    def close(self) -> None:
        """Ends the rounds on all ranks, without waiting for that."""
        self._closing.set()
        with self._commits.changed:
            self._commits.changed.notify_all()

    def join(self, seconds: float | None = None) -> None:
        """Closes, and waits for the thread, which ends once all ranks have heard or its group is aborted."""
        self.close()
        self._thread.join(seconds)

    def forget_group(self) -> None:
        """Lets go of the group, which is about to be destroyed."""
        self._group = None

    def hand_over(self, is_leaving: bool) -> None:
        """Checks the last commit, and mirrors it on nodes that stay. All ranks have stopped, and call it."""
        state = self._state
        self._runtime.update_status(waits_to_hand_over=True)  # This group leaves the deadline to the agent.
        try:
            self.join()
            self._runtime.check()
            self._commits.flush()
            answers = exchange.gather((is_leaving, self._commits.serial, state.is_per_rank), self._group)
        finally:
            self._runtime.update_status(waits_to_hand_over=False)
        leaves, serials, are_per_rank = zip(*answers, strict=True)
        if any(are_per_rank):  # The rounds do not compare shards, and the size may be about to change.
            state.note_differing(state.differing | undividable(state, self._group), state.sharings())
        leaving = {site.node for site in itertools.compress(self._sites, leaves)}
        self._holders = mirror_holders(self._sites, leaving) if leaving else {}
        offer = self._offer(max(serials), is_full_check=False)
        is_mirrored = offer.header is not None and offer.header.version == self._commits.stable
        kept = self._reported.ranks if self._reported and is_mirrored else ()
        if self._settle(exchange.gather(offer, self._group)) and self._holders:
            self._report(MirrorStage.HANDED_OVER, kept)

    def _report(self, stage: MirrorStage, kept: Collection[int] = ()) -> None:
        """Tells the agent whose records are here by now, as the job must keep one of each two copies."""
        position, is_per_rank = self._commits.position, self._state.is_per_rank
        if self._reported and (self._reported.stage, self._reported.is_per_rank) == (stage, is_per_rank):
            return
        ranks = {*kept, *ranks_held(self._sites, self._holders, self._sites[position.rank])}
        self._reported = StableCommit(position.generation, stage, tuple(sorted(ranks)), is_per_rank)
        self._runtime.update_status(stable_commit=self._reported)

    def _work(self) -> None:
        try:
            self._run_rounds()
        except (Exception, Interrupted) as error:
            log.swallowed(error)
            if isinstance(error, Exception) and not (is_lost_connection(error) or self._runtime.has_ended):
                self.error = error.with_traceback(None)  # Its frames would keep the group alive.

    def _run_rounds(self) -> None:
        commits = self._commits
        assert commits.latest
        target, is_full_check, lead = commits.wanted or commits.latest.serial, False, 0
        check_due, check_interval, pause = 0.0, FIRST_CHECK_INTERVAL, FIRST_PAUSE
        rested_at = time.thread_time()
        if not self._holders:  # Nothing is urgent, and the first steps need the cores.
            self._closing.wait(pause)
        while True:
            with commits.changed:  # For as long as the script takes to commit.
                commits.changed.wait_for(lambda: commits.serial >= target or self._closing.is_set())  # noqa: B023
            offer = Offer(True, None) if self._closing.is_set() else self._offer(target, is_full_check)
            offers = exchange.gather(offer, self._group)
            if any(each.is_closing for each in offers):
                return
            work, began = time.thread_time() - rested_at, time.monotonic()
            if is_settled := self._settle(offers):
                self._report(MirrorStage.MIRRORED)
            transfer, rested_at = time.monotonic() - began, time.thread_time()
            # A rank that is ahead by more than the lead has overwritten the commit before it hears of it.
            lead = lead // 2 if is_settled else min(2 * lead + 1, MAX_LEAD)
            if is_full_check and is_settled:
                check_due = time.monotonic() + check_interval
                check_interval = min(2 * check_interval, LONGEST_CHECK_INTERVAL)
            # The link is the training's alone for at least half of the time.
            self._closing.wait(max(transfer, work / CPU_SHARE, 0 if self._holders else pause))
            pause = min(2 * pause, LONGEST_PAUSE)
            with commits.changed:
                commits.wanted = commits.serial
                is_due = time.monotonic() >= check_due and bool(offer.header and offer.header.slices)
            answers = exchange.gather((commits.wanted, is_due, self._closing.is_set()), self._group)
            if any(is_closing for *_, is_closing in answers):
                return
            # A full check reads the live tensors, so it needs a commit that no rank has made yet.
            is_full_check = any(is_due for _, is_due, _ in answers)
            latest = max(serial for serial, *_ in answers)
            target = max(latest + lead + int(is_full_check), target + 1)
            with commits.changed:
                commits.wanted, commits.check_at = target, target if is_full_check else None

    def _offer(self, serial: int, is_full_check: bool) -> Offer:
        commits = self._commits
        record, (checked, checksums) = commits.record(serial), commits.checksums
        if record is None or (is_full_check and checked != serial):
            return Offer(False, None)
        digests = digests_of(record, self._state.diverged)
        random = [digests[key] for key, layout in record.layouts.items() if layout.sharing is Sharing.RANDOM]
        buffers = (record.tensors(key)[n] for key, layout in record.layouts.items() for n in layout.buffers)
        earlier, self._random_digest = (
            self._random_digest,
            replication.checksum(buffers, hash((*random,)) % 2**32),
        )
        uses_randomness = earlier not in (None, self._random_digest)
        digests |= checksums if is_full_check else {}
        index_digest = record.index_digest() if self._holders else b""
        return Offer(False, record.header, record.index.parts, digests, uses_randomness, index_digest)

    def _settle(self, offers: Sequence[Offer]) -> bool:
        """Takes what the offers show, and mirrors their commit. Returns whether that has become stable."""
        headers = [offer.header for offer in offers if offer.header]
        if len(headers) < len(offers) or len({header.version for header in headers}) > 1:
            return False
        state, commits = self._state, self._commits
        record = commits.record(headers[0].version.serial)
        assert record
        state.uses_randomness |= any(offer.uses_randomness for offer in offers)
        unequal = replication.differing([each.digests for each in offers], [each.parts for each in offers])
        sliced = {key for key, layout in record.layouts.items() if layout.is_sliced}
        if len({header.sample for header in headers}) > 1 and not unequal & sliced:
            unequal |= sliced  # The samples do not say which value it is.
        state.note_differing(unequal, {key: layout.sharing for key, layout in record.layouts.items()})
        if unequal & sliced or len({header.sample for header in headers}) > 1:
            return False
        if self._holders and not all(exchange.gather(self._mirror(record, offers), self._group)):
            return False
        logger.debug("commit %d is stable", record.header.version.commit)
        with commits.changed:
            commits.stable = record.header.version
        return True

    def _mirror(self, record: Record, offers: Sequence[Offer]) -> bool:
        """Sends this rank's record, and receives those that it mirrors. Returns whether it has kept them."""
        rank = record.header.rank
        headers = (offer.header for offer in offers if offer.header)
        incoming = [header for header in headers if self._holders.get(header.rank) == rank]
        file = self._file_for(record.header.version)
        kept = list(file.records())
        new = [header for header in incoming if all(each.header.rank != header.rank for each in kept)]
        sizes = (files.aligned(HEADER_SIZE + each.mirrored_bytes) for each in new)
        *starts, end = itertools.accumulate(sizes, initial=kept[-1].end if kept else 0)
        has_room = not new or self._make_room(file, end + HEADER_SIZE)
        places = list(zip(new, starts, strict=True)) if has_room else []
        receives: dict[int, Sequence[Tensor]] = {
            header.rank: file.data(end)[start + HEADER_SIZE :][: header.mirrored_bytes].split(CHUNK)
            for header, start in places
        }
        receives |= {
            each.rank: _scratch(each.mirrored_bytes) for each in incoming if each.rank not in receives
        }
        sends = {self._holders[rank]: record.mirrored().split(CHUNK)} if rank in self._holders else {}
        with Pipeline(self._group, self._runtime.check) as messages:
            messages.trade(sends, receives)
        for header, start in places:
            copy = Record(file, start, header._replace(slice_bytes=0))
            if copy.index_digest() != offers[header.rank].index_digest:
                raise Unauthenticated(
                    f"commit {header.version.commit} of rank {header.rank} has been changed on its way "
                    f"to its mirror on rank {rank}, and was not read"
                )
        if places:
            file.erase(end)
        for header, start in reversed(places):
            file.write_header(header._replace(slice_bytes=0), start)
        return has_room

    def _file_for(self, version: Version) -> CommitFile:
        """Returns the mirror file that takes a commit: the stable commit's own, or else the other, erased.

        A hand-over may bring the stable commit again. If that came to fill both files, the next round would
        overwrite records that the job still needs.
        """

        def is_stable(file: CommitFile) -> bool:
            return (header := file.header()) is not None and header.version == self._commits.stable

        spare, other = sorted(self._commits.node.mirrors, key=is_stable)
        if version == self._commits.stable and is_stable(other):
            return other
        spare.erase()
        return spare

    def _make_room(self, file: CommitFile, size: int) -> bool:
        """Grows a mirror file to this size, and returns whether there was room."""
        try:
            file.reserve(size)
        except OSError as error:
            if not self._has_said_no_room:
                self._has_said_no_room = True
                trouble = "another node's commits cannot be mirrored here, so its loss costs more"
                say(f"{trouble}: {error.strerror}")
            return False
        return True


def digests_of(record: Record, skipped: Collection[Key] = ()) -> dict[Key, int]:
    """Returns the digest of each value that a record holds whole."""
    keys = [
        key
        for key, layout in record.layouts.items()
        if not (layout.is_sliced or layout.sharing is Sharing.SHARDED or key in skipped)
    ]
    return {key: replication.digest(value) for key, value in files.assemble(record, keys, []).items()}


def _scratch(size: int) -> list[Tensor]:
    """Returns chunks that take a record which is not kept, as its sender cannot be told so."""
    chunk = torch.empty(CHUNK, dtype=torch.uint8, device="cpu")
    return [chunk[: size - start] for start in range(0, size, CHUNK)]
