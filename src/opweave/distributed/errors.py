"""What goes wrong between processes."""


class DistError(RuntimeError):
    """The base of the errors of `distributed`."""


class DistBackendError(DistError):
    """MPI failed, a rank has exited, or time ran out."""
