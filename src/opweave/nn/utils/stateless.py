"""The older home of `func.functional_call`."""

from opweave.func.modules import functional_call

__all__ = ["functional_call"]
