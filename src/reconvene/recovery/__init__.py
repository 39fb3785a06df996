"""Inside a worker: state that outlives a generation, and groups that are cut and formed again."""

from reconvene.processes import releases

releases.require_supported(ImportError)
