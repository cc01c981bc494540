"""For importing libraries that define TorchScript's symbolic functions, which never run here."""

from opweave.core.unsupported import unsupported

select = unsupported("onnx.symbolic_opset11.select")
squeeze = unsupported("onnx.symbolic_opset11.squeeze")
unsqueeze = unsupported("onnx.symbolic_opset11.unsqueeze")
