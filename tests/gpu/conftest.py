import textwrap

import pytest

from tests.recovery.conftest import PREAMBLE, assert_undisturbed  # noqa: F401


@pytest.fixture(autouse=True, scope="session")
def _require_a_gpu():
    import torch

    assert torch.cuda.device_count(), f"torch {torch.__version__} finds no GPU"


@pytest.fixture
def run(launch, write):
    """Starts a script on one node. With `import gpu` its ranks get NCCL, even if they share a GPU."""

    def start(workers, *flags, text, env=None):
        script = write("train.py", PREAMBLE + textwrap.dedent(text))
        words = (f"--nproc-per-node={workers}", "--max-backoff=0", *flags, script)
        return launch(*words, env={"NCCL": "real", **(env or {})})

    return start
