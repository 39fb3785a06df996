"""What a worker needs to recover: state that outlives a generation, and groups that are formed again."""

from reconvene._compat.torch import releases

releases.require_supported(ImportError)
