"""What scripts and libraries ask of Horovod's build, and the helpers that they borrow from it."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from reconvene import log

T = TypeVar("T")

EXTENSIONS = ["tensorflow", "torch", "mxnet"]


def extension_available(ext_base_name: str, verbose: bool = False) -> bool:
    """Tells whether Horovod's interface for this framework is here, which only PyTorch's is."""
    return ext_base_name == "torch"


def check_extension(ext_name: str, ext_env_var: str, pkg_path: str, *args: str) -> None:
    """Raises ImportError for any extension but `horovod.torch`, which needs no compiled file here."""
    if not extension_available(ext_name.removeprefix("horovod.")):
        raise ImportError(f"Extension {ext_name} has not been built: reconvene has Horovod's PyTorch parts")


def gloo_built(verbose: bool = False) -> bool:
    """Returns True, since Gloo comes with torch."""
    return True


def nccl_built(verbose: bool = False) -> bool:
    """Tells whether the installed torch has NCCL."""
    return dist.is_nccl_available()


def cuda_built(verbose: bool = False) -> bool:
    """Tells whether the installed torch is built for CUDA."""
    return torch.version.cuda is not None


def rocm_built(verbose: bool = False) -> bool:
    """Tells whether the installed torch is built for ROCm."""
    return torch.version.hip is not None


def mpi_built(verbose: bool = False) -> bool:
    """Returns False, since there is no MPI, DDL or oneCCL here."""
    return False


ddl_built = ccl_built = mpi_built


def gpu_available(ext_base_name: str = "torch", verbose: bool = False) -> bool:
    """Tells whether this framework is here and can use a GPU."""
    return extension_available(ext_base_name) and torch.cuda.is_available()


def num_rank_is_power_2(num_rank: int) -> bool:
    """Tells whether this number of ranks is a power of 2, as Adasum needs."""
    return num_rank > 0 and num_rank.bit_count() == 1


def is_iterable(x: Any) -> bool:
    """Tells whether `iter` accepts the value."""
    with log.suppress(TypeError):
        iter(x)
        return True
    return False


def split_list(l: Sequence[T], n: int) -> list[Sequence[T]]:  # noqa: E741  It is Horovod's name.
    """Cuts a list into `n` runs, of which the first ones take the remainder."""
    starts = [index * (len(l) // n) + min(index, len(l) % n) for index in range(n)]
    return [l[start:end] for start, end in itertools.pairwise([*starts, len(l)])]


@contextlib.contextmanager
def env(**kwargs: str | None) -> Iterator[None]:
    """Sets these environment variables for the length of the block, except those given as None."""
    wanted = {name: value for name, value in kwargs.items() if value is not None}
    before = {name: os.environ[name] for name in wanted if name in os.environ}
    os.environ.update(wanted)
    try:
        yield
    finally:
        for name in wanted:
            os.environ.pop(name, None)
        os.environ.update(before)
