"""Counts MPI calls from outside gnopt, for the scripts that run on ranks."""

FROM_EVERY_RANK = ("gather", "alltoall", "scatter")


class Recorder:
    """An mpi4py communicator that lists the ``names`` of the methods called on it, or on a split of it."""

    def __init__(self, comm, names=None):
        self.comm = comm
        self.names = [] if names is None else names

    def __getattr__(self, name):
        method = getattr(self.comm, name)

        def recorded(*arguments, **options):
            if not name.startswith("Get_"):
                self.names.append(name)
            result = method(*arguments, **options)
            return Recorder(result, self.names) if name == "Split" else result

        return recorded

    def calls_of(self, function, *arguments, **options):
        start = len(self.names)
        function(*arguments, **options)
        return self.names[start:]


def gathers(names):
    """Return those calls in which something travels from every rank to another."""
    return [name for name in names if any(word in name.lower() for word in FROM_EVERY_RANK)]
