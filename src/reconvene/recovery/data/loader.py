"""`rc.ElasticLoader`, which divides global batches among however many ranks there are."""

import threading
import weakref
from collections.abc import Iterator, Sized
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.utils.data import Dataset, IterableDataset

from reconvene._compat import datasets
from reconvene.recovery import runtime
from reconvene.recovery.data import devices
from reconvene.recovery.data.hugging_face import DatasetsStream
from reconvene.recovery.data.indexed import IndexedSource
from reconvene.recovery.data.loop_check import LoopCheck
from reconvene.recovery.data.shards import FileStream, Shards
from reconvene.recovery.data.steps import Batches, Cursor, Source, Step, current_split
from reconvene.recovery.data.streamed import StreamedSource
from reconvene.recovery.data.wrappers import Wrappers, uncountable
from reconvene.recovery.errors import FatalRecoveryError

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

# These options of DataLoader are refused, and each has this replacement.
_REPLACED = {
    "batch_size": "global_batch_size",
    "sampler": "shuffle",
    "batch_sampler": "shuffle",
    "generator": "seed",
}
_loaders: "weakref.WeakSet[ElasticLoader]" = weakref.WeakSet()


class ElasticLoader:
    """Yields this rank's share of each global batch, and each sample once per epoch at any world size.

    Put it in the State, which then keeps its position. It also works without `rc.init`. A batch counts as
    used once the script gets it. The exception is one `next(iter(loader))` before the elastic function: that
    batch comes again. A loader that is not in the State starts from its beginning after a recovery.

    **Augmentation.** The dataset's code runs with the global CPU generators of torch, Python and NumPy seeded
    by the seed, the epoch and the sample. So a sample is augmented in the same way after a recovery and at
    any size. A generator that the dataset keeps for itself is not seeded. `collate_fn`, `__getitems__` and
    Hugging Face's `with_transform` are seeded once for each share, so their draws repeat only at the same
    size. The first share is fetched twice if the dataset turns out to draw random numbers.

    **Hugging Face streams.** A `datasets.IterableDataset` is read like `rc.Shards`, and needs no `set_epoch`.
    A batched `map` and a shuffle buffer each stay within one shard. After `take`, `skip`, `repeat`,
    `interleave_datasets`, `with_indices` or `drop_last_batch`, it counts as a single shard, which one rank
    reads for all. Shuffling without a seed and `split_dataset_by_node` are refused.

    **Prefetching.** Use `device` and `num_workers`. A generator or Python iterator of your own may also wrap
    the loader and read up to 16 batches ahead. On Python 3.11, following it slows that thread's Python code.
    The next commit raises RecoveryError if a wrapper reorders batches, holds several and changes all their
    tensors, reads in another thread, holds a batch through a rollback, or is `itertools.pairwise`. A batch
    that the loop itself takes with `next` counts as used at once, so do not read ahead that way.

    Args:
        dataset: Anything with a length and indices, an `rc.Shards`, or a `datasets.IterableDataset`.
        global_batch_size: The number of samples in one step, over all ranks.
        seed: Together with the epoch, it decides the order of the samples and their augmentation.
        shuffle: Whether each epoch has its own order.
        drop_last: Whether to leave out an epoch's last batch if it is not full. Set it with BatchNorm, which
            refuses a share of one sample.
        mesh: The data-parallel part of a DeviceMesh, such as `mesh["dp"]`. Ranks with the same position in it
            get the same samples.
        device: Where to move each batch, one step before it is needed. On CUDA the copy uses pinned memory
            and a side stream. Dicts, lists, tuples, dataclasses and objects with a `to` method are moved.
        **options: Other keywords of DataLoader, such as `num_workers` and `collate_fn`.

    Raises:
        TypeError: The dataset is another kind of stream, or an option would choose the batches.
        ValueError: The dataset has no batch, `in_order` is False, or the stream could not be resumed.
    """

    def __init__(
        self,
        dataset: Dataset[Any] | Shards[Any],
        global_batch_size: int,
        *,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        mesh: "DeviceMesh | None" = None,
        device: torch.device | str | int | None = None,
        **options: Any,
    ) -> None:
        _check_batch_size(global_batch_size)
        if taken := options.keys() & _REPLACED.keys():
            raise TypeError(f"ElasticLoader takes no {min(taken)}; see its {_REPLACED[min(taken)]}")
        if not options.get("in_order", True):
            raise ValueError("ElasticLoader needs in_order=True, or the ranks' shares would not match")
        if mesh is not None and not hasattr(mesh, "mesh_dim_names"):
            raise TypeError(f'mesh must be a DeviceMesh, such as mesh["dp"], not a {type(mesh).__name__}')
        self.dataset = dataset
        self.seed = seed
        self.mesh = mesh
        self._device = None if device is None else torch.device(device)
        self._source = _source_of(dataset, global_batch_size, shuffle, drop_last, options)
        self._has_indices = isinstance(self._source, IndexedSource)
        self._wrappers = Wrappers(Step(Cursor(), [], 1.0))
        self._loop_check = LoopCheck()
        self._batches: Batches | None = None
        self._batches_are_for: object = None
        self._generation = 0
        self._is_in_state = False
        self._batches_read = 0
        self._before_peek: Cursor | None = None
        """Where it was, if the script has taken just one batch, and that outside any elastic function."""
        self._maker = threading.get_ident()
        _loaders.add(self)

    @property
    def global_batch_size(self) -> int:
        """The samples in a step, over all ranks. A new value holds from the next batch, and is not saved."""
        return self._source.batch_size

    @global_batch_size.setter
    def global_batch_size(self, size: int) -> None:
        _check_batch_size(size)
        if size != self._source.batch_size:
            self._source.batch_size, self._batches = size, None
            self._loop_check.skip_pass()

    @property
    def epoch(self) -> int:
        """The number of finished passes over the dataset, which is 0 during the first.

        After a `break` or a recovery, the next pass continues the same epoch.
        """
        return self._wrappers.used.cursor.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self._move_to(
                self._wrappers.used.cursor._replace(epoch=epoch) if self._has_indices else Cursor(epoch)
            )

    @property
    def position(self) -> int:
        """How many samples of this epoch have been used, over all ranks."""
        return self._wrappers.used.cursor.position

    @position.setter
    def position(self, position: int) -> None:
        if position and not self._has_indices:
            raise ValueError("a stream's position can only be set to 0; see load_state_dict()")
        self._move_to(Cursor(self.epoch, position))

    @property
    def indices(self) -> list[Any]:
        """The indices of the samples in the last share, which are none if it was padding.

        In a stream, each is a pair of the shard's number and the sample's number within it.
        """
        return self._wrappers.surely_used().indices

    @property
    def weight(self) -> float:
        """The factor for this rank's mean loss that makes the mean over ranks that of the global batch.

        It is 1 when the batch divides evenly. If a batch has fewer samples than there are ranks, a rank gets
        one sample as padding, and its weight is 0.
        """
        return self._wrappers.surely_used().weight

    def __len__(self) -> int:
        """Returns the number of batches in a whole epoch. Raises TypeError for a stream."""
        if not isinstance(self._source, IndexedSource):
            raise TypeError("an ElasticLoader on a stream has no length")
        return len(self._source.starts(0))

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        """Yields this rank's shares of the rest of this epoch."""
        self._wrappers.begin_pass()
        generation = runtime.current().generation if runtime.is_started() else self._generation
        if self._generation not in (0, generation) and not self._is_in_state:
            self._move_to(Cursor())  # It starts again after a recovery, as a new worker's does.
        self._generation = generation
        is_in_function = runtime.is_started() and runtime.current().in_function
        # The check knows this iterator by the variable.
        _this_pass = self._loop_check.begin_pass(start := self._wrappers.latest.cursor)
        try:
            while read := self._read():
                self._batches_read += 1
                self._before_peek = None
                self._loop_check.note_read()
                self._wrappers.note_batch(*read)
                yield read[0]
        except GeneratorExit:
            if self._batches_read == 1 and not (self._is_in_state or is_in_function):
                self._before_peek = start
            raise
        finally:
            # This ends the workers. A stream's outlast a `break`, as new ones would have to reread.
            if self._has_indices:
                self._batches = None
        last = self._wrappers.latest
        self._wrappers.note_end(last._replace(cursor=Cursor(last.cursor.epoch + 1)))

    def state_dict(self) -> dict[str, Any]:
        """Returns the loader's place, which is the same on all ranks and does not depend on their number.

        Raises:
            RecoveryError: The loader is read ahead in a way that cannot be followed.
        """
        self._is_in_state = True
        cursor = self._wrappers.surely_used().cursor
        self._loop_check.note_commit(cursor, self.global_batch_size)
        return {
            "epoch": cursor.epoch,
            "position": cursor.position,
            "seed": self.seed,
            **self._source.save(cursor),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Goes to a saved place. Raises ValueError if the dataset has changed in mid-epoch."""
        cursor = self._source.load(saved)
        self._is_in_state = True
        self.seed = saved["seed"]
        self._move_to(cursor)

    def _move_to(self, cursor: Cursor) -> None:
        self._loop_check.skip_pass()
        self._before_peek = None
        # If only some ranks load the place that all are at, they must not begin a stream's rounds anew.
        if cursor != self._wrappers.latest.cursor:
            self._batches = None
        self._wrappers.move_to(self._wrappers.used._replace(cursor=cursor))

    def _read(self) -> tuple[Any, Step] | None:
        """Returns the next batch, or None at the epoch's end. It drops what was fetched for another place."""
        if not self._has_indices and dist.is_initialized() and dist.get_world_size() > 1:
            self._require_scripts_thread()
        cursor = self._wrappers.latest.cursor
        generation = runtime.is_started() and runtime.current().generation
        if isinstance(self._source, StreamedSource) and _lacks_peers():
            return self._peek_alone(self._source, cursor)
        batches, self._batches = self._batches, None  # One that has raised cannot go on.
        if batches is None or self._batches_are_for != (cursor, self.seed, generation):
            batches = self._source.batches(cursor, self.seed, current_split(self.mesh))
            if self._device:
                batches = devices.prefetched(batches, self._device)
        if read := next(batches, None):
            self._batches, self._batches_are_for = batches, (read[1].cursor, self.seed, generation)
        return read

    def _peek_alone(self, source: StreamedSource, cursor: Cursor) -> tuple[Any, Step] | None:
        """Returns a first batch to a new worker, whose peers are in the elastic function."""
        if self._batches_read:
            raise FatalRecoveryError(
                "a new worker cannot read more than one batch of a stream before the @rc.elastic function, "
                "as the other ranks are not there to read with it; use the ElasticLoader inside that function"
            )
        batches = source.one_batch_alone(cursor, self.seed, current_split(self.mesh))
        return next(devices.prefetched(batches, self._device) if self._device else batches, None)

    def _require_scripts_thread(self) -> None:
        """Raises in another thread, whose collectives would mix with the script's."""
        if threading.get_ident() not in (self._maker, threading.main_thread().ident):
            raise uncountable("its stream is read in another thread")


def take_back_peeks() -> None:
    """Gives each loader back the one batch of a `next(iter(loader))`, which was only looked at."""
    for loader in _loaders:
        if (cursor := loader._before_peek) is not None:  # noqa: SLF001
            loader._move_to(cursor)  # noqa: SLF001


def _lacks_peers() -> bool:
    return runtime.is_started() and runtime.current().has_placeholder_group


def _check_batch_size(size: object) -> None:
    if not isinstance(size, int) or size < 1:
        raise ValueError(f"global_batch_size must be a whole number above 0, not {size!r}")


def _source_of(dataset: Any, *settings: Any) -> Source:
    if isinstance(dataset, Shards):
        return StreamedSource(FileStream(dataset), *settings)
    if datasets.is_stream(dataset):
        return StreamedSource(DatasetsStream(dataset), *settings)
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
        raise TypeError(
            f"ElasticLoader cannot resume a {type(dataset).__name__}; it needs a dataset with a length and "
            "indices, a datasets.IterableDataset, or rc.Shards(files, read) for any other stream"
        )
    return IndexedSource(dataset, *settings)
