"""The script of every worker of `horovod.run`."""

import torch.optim  # noqa: F401  For the warm start.

import reconvene.horovod.torch  # noqa: F401
from reconvene.horovod import runner

if __name__ == "__main__":
    runner.answer_call()
