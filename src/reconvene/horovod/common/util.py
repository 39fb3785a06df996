"""What scripts and libraries ask of Horovod's build."""

import torch
import torch.distributed as dist


def gloo_built(verbose: bool = False) -> bool:
    return True


def nccl_built(verbose: bool = False) -> bool:
    return dist.is_nccl_available()


def cuda_built(verbose: bool = False) -> bool:
    return torch.version.cuda is not None


def rocm_built(verbose: bool = False) -> bool:
    return torch.version.hip is not None


def mpi_built(verbose: bool = False) -> bool:
    return False


ddl_built = ccl_built = mpi_built


def gpu_available(ext_base_name: str = "torch", verbose: bool = False) -> bool:
    return torch.cuda.is_available()
