"""Importing this makes DeepSpeed run on any CPU without compiling anything."""

import os
import sys

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed.comm.torch  # noqa: F401
from deepspeed.accelerator import get_accelerator

# It would build an all-reduce over shared memory, which takes minutes. Training never uses it.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
# torch computes in float16 on every CPU, but DeepSpeed allows that only where it is fast.
type(get_accelerator()).is_fp16_supported = lambda _: True

# These settings choose torch's optimizer, also under CPU offload. DeepSpeed's own would be compiled.
TORCH_ADAM = {
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}},
    "zero_force_ds_cpu_optimizer": False,
}
