"""What can go wrong in an export to ONNX."""


class OnnxExporterError(RuntimeError):
    """The model could not be exported."""


class UnsupportedOperatorError(OnnxExporterError):
    """The model calls operators that have no lowering at the opset."""


class VerificationError(OnnxExporterError):
    """ONNX Runtime's results differ from the model's."""
