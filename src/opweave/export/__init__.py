"""A model as one functional graph that holds for a range of input sizes."""

from opweave.core.unsupported import unsupported
from opweave.export import dynamic_shapes, graph_signature
from opweave.export.decompositions import default_decompositions
from opweave.export.dynamic_shapes import ConstraintViolationError, Dim, dims
from opweave.export.exporting import export
from opweave.export.graph_signature import ExportGraphSignature
from opweave.export.program import ExportedProgram
from opweave.export.trees import register_dataclass

load, save = unsupported("export.load"), unsupported("export.save")

__all__ = [
    "ConstraintViolationError",
    "Dim",
    "ExportGraphSignature",
    "ExportedProgram",
    "default_decompositions",
    "dims",
    "dynamic_shapes",
    "export",
    "graph_signature",
    "register_dataclass",
]
