"""What the launcher's environment says: how many ranks it started, and how many cores they may use."""

import os
import re

REMEDY = (
    "use the mpiexec of the MPI that mpi4py loads, or srun with --mpi=pmi2 (MPICH) or --mpi=pmix (Open MPI)"
)

# SLURM_NTASKS is no guide: it is also set for a plain `python` in a batch script.
_SIZE_AND_RANK_VARIABLES = {
    "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_RANK",
    "PMI_SIZE": "PMI_RANK",
    "SLURM_STEP_NUM_TASKS": "SLURM_PROCID",
}


def launched() -> tuple[int, int]:
    """Return the number of ranks that were started, and this one's number."""
    for size, rank in _SIZE_AND_RANK_VARIABLES.items():
        if size in os.environ:
            return int(os.environ[size]), int(os.environ.get(rank, 0))
    return 1, 0


def suits(library: str) -> bool:
    """Return whether the launcher speaks the protocol that this MPI usually does. Some builds speak both."""
    speaks_pmix = "PMIX_RANK" in os.environ or "OMPI_COMM_WORLD_SIZE" in os.environ
    speaks_pmi = "PMI_SIZE" in os.environ
    if "Open MPI" in library:
        return speaks_pmix
    return speaks_pmi or not speaks_pmix


def choose_network(library: str) -> None:
    """Before MPI starts, keep an MPICH that has both UCX and libfabric from hanging under ``srun``.

    With UCX, MPICH 5.0.2 sends the other nodes its address together with unrelated memory. Runs of zeros are
    compressed, so it depends on that memory whether a line gets too long for Slurm 22.05's PMI server, which
    sets PMI_JOBID. A line of 1,054 characters hung the job. With libfabric, the longest had 64.
    """
    spans_nodes = int(os.environ.get("SLURM_STEP_NUM_NODES", 1)) > 1
    has_both = re.search(r"MPICH Device:\s+ch4:ucx\W+ofi", library) is not None
    if spans_nodes and has_both and "PMI_JOBID" in os.environ:
        os.environ.setdefault("MPIR_CVAR_CH4_NETMOD", "ofi")


def visible_cores() -> set[int]:
    """Return the numbers of the cores on which this process may run."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def allotted_threads(ranks_on_cores: int, ranks_on_node: int) -> int:
    """Return this rank's share of its cores. Both counts of ranks include this one."""
    threads = len(visible_cores()) // ranks_on_cores
    # Slurm does not always bind a job to the cores that it allots.
    allotted = _slurm_cores(ranks_on_node)
    if allotted:
        threads = min(threads, allotted)
    return max(1, threads)


def _slurm_cores(ranks_on_node: int) -> int:
    """Return the cores that Slurm allots to this rank, or 0 if it does not say."""
    per_task = int(os.environ.get("SLURM_CPUS_PER_TASK", 0))
    is_task_of_srun = "SLURM_STEP_NUM_TASKS" in os.environ
    if is_task_of_srun and per_task:
        return per_task
    return int(os.environ.get("SLURM_CPUS_ON_NODE", 0)) // ranks_on_node
