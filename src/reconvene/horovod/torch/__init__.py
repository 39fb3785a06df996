"""Horovod's interface for PyTorch, which scripts import as `hvd`."""

from reconvene.horovod.common.util import check_extension
from reconvene.horovod.torch import elastic
from reconvene.horovod.torch.compression import Compression
from reconvene.horovod.torch.functions import (
    allgather_object,
    broadcast_object,
    broadcast_optimizer_state,
    broadcast_parameters,
)
from reconvene.horovod.torch.mpi_ops import *
from reconvene.horovod.torch.optimizer import DistributedOptimizer
from reconvene.horovod.torch.sync_batch_norm import SyncBatchNorm
