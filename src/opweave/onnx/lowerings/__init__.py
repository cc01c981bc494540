"""The built-in lowerings and rewrites, one module for each family."""

from opweave.onnx.lowerings import (  # noqa: F401
    attention,
    creation,
    fourier,
    indexing,
    layers,
    pointwise,
    pooling,
    quantized,
    recurrent,
    reductions,
    resizing,
    shapes,
    sums,
)
