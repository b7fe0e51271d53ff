"""What the launcher's environment says: how many ranks it started, and how many cores they may use."""

import os

REMEDY = (
    "use the mpiexec of the MPI that mpi4py loads, or srun with --mpi=pmi2 (MPICH) or --mpi=pmix (Open MPI)"
)

# SLURM_NTASKS is no guide: it is also set for a plain `python` in a batch script.
_SIZES_AND_RANKS = {
    "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_RANK",
    "PMI_SIZE": "PMI_RANK",
    "SLURM_STEP_NUM_TASKS": "SLURM_PROCID",
}


def launched() -> tuple[int, int]:
    """The number of ranks that were started, and this one's number."""
    for size, rank in _SIZES_AND_RANKS.items():
        if size in os.environ:
            return int(os.environ[size]), int(os.environ.get(rank, 0))
    return 1, 0


def suits(library: str) -> bool:
    """Whether the launcher speaks the protocol that this MPI usually does. Some builds speak both."""
    if "Open MPI" in library:
        return "PMIX_RANK" in os.environ or "OMPI_COMM_WORLD_SIZE" in os.environ
    return "PMI_SIZE" in os.environ or not ("PMIX_RANK" in os.environ or "OMPI_COMM_WORLD_SIZE" in os.environ)


def visible_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def allotted_threads(rivals: int, neighbours: int) -> int:
    """This rank's share of its cores, which ``rivals`` ranks use, on a node that has ``neighbours`` ranks.

    Slurm does not always bind a job to the cores that it allots.
    """
    cores = len(visible_cores())
    on_node, for_task = (int(os.environ.get(f"SLURM_CPUS_{name}", 0)) for name in ("ON_NODE", "PER_TASK"))
    in_step = for_task if "SLURM_STEP_NUM_TASKS" in os.environ else 0
    return max(1, min(cores // rivals, in_step or on_node // neighbours or cores))
