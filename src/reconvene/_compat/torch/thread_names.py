"""How the names of torch's and CUDA's threads begin. Importing this does not import torch."""

from reconvene._compat.torch.frames import AUTOGRAD_THREAD

# These read and write only for the script's main thread: its collectives, its backward pass, and its batches.
WORKING_FOR_THE_SCRIPT = (b"pt_gloo", b"gloo_tcp", AUTOGRAD_THREAD, b"pt_data_pin")
# A process has such threads once it has started CUDA.
CUDA = b"cuda"
