"""The sets that a distribution's parameters and samples belong to."""

from opweave.core.unsupported import unsupported

Constraint = unsupported("distributions.constraints.Constraint")
