"""The private path by which libraries reach collation."""

from opweave.utils.data._utils import collate

__all__ = ["collate"]
