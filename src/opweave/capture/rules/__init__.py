"""How to trace the calls of what is not written in Python, or is better not interpreted."""

from opweave.capture.rules import (  # noqa: F401
    containers,
    copying,
    iteration,
    library,
    objects,
    operations,
    pure,
)
