"""Inside a worker: state that outlives a generation, and groups that are cut and formed again."""

from reconvene._compat.torch import releases

releases.require_supported(ImportError)
