"""The names of `torch._subclasses.schema_check_mode`."""

from opweave.library.schema_check import Aliasing, Mutation, SchemaCheckMode
