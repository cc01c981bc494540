"""cuSPARSELt, which is absent."""

from opweave.core.absent_devices import is_available

__all__ = ["get_max_alg_id", "is_available", "version"]


def version() -> None:
    return None


get_max_alg_id = version
