import os

from mpi4py import MPI


def main():
    ranks, vendor = int(os.environ["GPULOCK_CHECK_RANKS"]), MPI.get_vendor()[0]
    answered = MPI.COMM_WORLD.allreduce(1)
    if answered != ranks:
        seen = f"mpiexec started {ranks} ranks, and each sees {answered}"
        raise RuntimeError(f"{seen}: it belongs to another MPI than the {vendor} that mpi4py loaded")
    return f"they reach each other through {vendor}"
