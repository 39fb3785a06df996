"""Dask clusters that need no fixed port and end in order, and torch groups on Dask clusters."""

try:
    import distributed  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "reconvene.dask needs Dask: pip install distributed, or install reconvene with its dask extra",
        name=error.name,
    ) from error

from reconvene.dask.in_job import connect
from reconvene.dask.local_cluster import cluster
from reconvene.dask.torch_group import launch

__all__ = ["cluster", "connect", "launch"]
