"""The script of every worker of `horovod.run`."""

import torch.optim  # noqa: F401  For the warm start.

import reconvene.horovod.torch  # noqa: F401
from reconvene.horovod.call import answer_call

if __name__ == "__main__":
    answer_call()
