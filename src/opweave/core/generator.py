"""Sources of random numbers."""


class Generator:
    """A stream of random bits."""
