"""`torch._custom_ops`: an older home of `library.get_ctx`."""

from opweave.library import get_ctx
