"""What scripts use as `hvd.elastic`, to train on while workers come and go."""

from reconvene.horovod.common.elastic import run
from reconvene.horovod.torch.elastic.sampler import ElasticSampler
from reconvene.horovod.torch.elastic.state import TorchState

__all__ = ["ElasticSampler", "TorchState", "run"]
