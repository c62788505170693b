import mpi4py

mpi4py.rc.initialize = False  # starting MPI can hang inside a scheduler's job, and login nodes may forbid it


def main():
    from mpi4py import MPI

    name, version = MPI.get_vendor()
    return f"it loads {name} {'.'.join(map(str, version))}"
