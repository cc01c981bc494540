"""Training on uneven inputs, which libraries import and opweave lacks."""

from opweave.core.unsupported import unsupported

Join = unsupported("distributed.algorithms.join.Join")
