"""Reads mpirun's variables. None of them has the address of rank 0."""

from collections.abc import Mapping

from reconvene.constants import LOOPBACK
from reconvene.schedulers import slurm
from reconvene.schedulers.task import Task, number_in

# Rank, size, local rank and local size. srun sets PMI_RANK too, but not MPI_LOCALRANKID.
_FAMILIES = (
    tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    tuple(f"MV2_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)


def task(variables: Mapping[str, str]) -> Task | None:
    """Returns this process's task, or None unless Open MPI, MVAPICH or MPICH has started it."""
    for rank, size, local_rank, local_size in _FAMILIES:
        if rank in variables and local_rank in variables:
            count, here = number_in(variables, size), number_in(variables, local_size)
            name = variables.get("PMIX_NAMESPACE") or variables.get("SLURM_JOB_ID")
            elsewhere = None if here == count else variables.get("MASTER_ADDR") or slurm.first_node(variables)
            return Task(
                number=number_in(variables, rank, count),
                count=count,
                local_number=number_in(variables, local_rank, here),
                local_count=here,
                shares_hosts=here > 1,
                first_host=LOOPBACK if here == count else elsewhere,
                job_id=name and f"mpi-{name}",
            )
    return None
