"""The environment with UCX, which `make test-slow` sets up beside its own."""

import sys
from pathlib import Path

from tests.support import unavailable

UCX_PYTHON = Path(sys.prefix) / "ucx" / "bin" / "python"
WITHOUT_GPU = {"UCX_TLS": "tcp", "UCX_WARN_UNUSED_ENV_VARS": "n"}


def python_for(protocol):
    if protocol == "ucx" and not UCX_PYTHON.exists():
        unavailable("the environment with UCX is missing; `make test-slow` makes it")
    return str(UCX_PYTHON) if protocol == "ucx" else sys.executable
