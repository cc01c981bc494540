"""Export to ONNX. Writing or running a file needs the `onnx` extra."""

from opweave.onnx import errors, lowerings  # noqa: F401
from opweave.onnx.errors import OnnxExporterError
from opweave.onnx.exporting import OperatorExportTypes, TrainingMode, export, is_in_onnx_export
from opweave.onnx.program import ONNXProgram
from opweave.onnx.registry import register_lowering
from opweave.onnx.symbolic import register_custom_op_symbolic

__all__ = [
    "ONNXProgram",
    "OnnxExporterError",
    "OperatorExportTypes",
    "TrainingMode",
    "errors",
    "export",
    "is_in_onnx_export",
    "register_custom_op_symbolic",
    "register_lowering",
]
