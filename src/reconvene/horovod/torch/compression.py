"""Ways to make tensors smaller while they are reduced."""

from typing import Any

import torch
from torch import Tensor


class Compressor:
    """The base class of compressions. Subclass it for one of your own."""

    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, Any]:
        """Returns the tensor to send, and whatever `decompress` needs as its `ctx`."""
        return tensor, None

    @staticmethod
    def decompress(tensor: Tensor, ctx: Any) -> Tensor:
        """Returns the reduced tensor in its original form."""
        return tensor


class NoneCompressor(Compressor):
    """Sends tensors as they are."""


class FP16Compressor(Compressor):
    """Sends floating-point tensors in half precision."""

    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, torch.dtype]:
        """Returns the tensor to send, and its original type."""
        return tensor.half() if tensor.is_floating_point() else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: Tensor, ctx: torch.dtype) -> Tensor:
        """Converts the tensor back to its original type."""
        return tensor.to(ctx)


class Compression:
    """The built-in values for a `compression` argument."""

    none = NoneCompressor
    fp16 = FP16Compressor
