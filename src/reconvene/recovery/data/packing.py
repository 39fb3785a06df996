"""Pickles samples for another process."""

import io
import pickle
from typing import Any

import torch

from reconvene import log


class _SamplePickler(pickle.Pickler):
    """Pickles only a tensor's own elements. Otherwise each row would take its whole shard along."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or value.layout != torch.strided:
            return NotImplemented
        with log.suppress(TypeError, RuntimeError):  # NumPy is several times faster, but lacks some types.
            return torch.from_numpy, (value.numpy(),)
        return value.detach().clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def pack(samples: object) -> bytes:
    """Returns bytes for `pickle.loads`. Raises TypeError if a sample cannot be pickled."""
    file = io.BytesIO()
    try:
        _SamplePickler(file, pickle.HIGHEST_PROTOCOL).dump(samples)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TypeError(
            f"a stream's samples pass between processes, so they must be picklable: {error}"
        ) from None
    return file.getvalue()
