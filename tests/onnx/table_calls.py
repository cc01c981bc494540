"""The operator table's calls as functions to export. `docs/onnx-coverage.md` is made from them."""

import warnings

import numpy as np
import onnx

import opweave as torch
from opweave.core import pytree
from opweave.core.symbolic import GuardOnDataDependentSymNode
from opweave.onnx.errors import OnnxExporterError, UnsupportedOperatorError
from tests.operators.table import T

REFUSALS = (UnsupportedOperatorError, GuardOnDataDependentSymNode)
_LARGEST = 5000


def sizes(call):
    return [np.prod(each.shape) for each in slots(call)]


def small_calls(entry):
    return [each for each in entry.calls if sum(sizes(each)) <= _LARGEST]


def slots(call):
    return [x for x in pytree.tree_leaves((call.args, call.kwargs)) if isinstance(x, T)]


def as_function(entry, call):
    leaves, spec = pytree.tree_flatten((call.args, call.kwargs))

    def function(*given):
        rest = iter(given)
        args, kwargs = spec.unflatten(next(rest) if isinstance(x, T) else x for x in leaves)
        return entry.function(*args, **kwargs)

    return function


def usual_dtype(entry):
    return torch.float32 if torch.float32 in entry.dtypes else entry.dtypes[0]


def export_call(entry, call, opset, dtype=None, verify=True):
    dtype, function = dtype or usual_dtype(entry), as_function(entry, call)
    rng = np.random.default_rng(0)
    tensors = tuple(torch.from_numpy(each.array(dtype, rng)) for each in slots(call))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            program = torch.onnx.export(function, tensors, opset_version=opset, verify=verify)
        except OnnxExporterError as error:
            if opset < 22 or "implementation for Random" not in str(error):
                raise
            return export_call(entry, call, 21, dtype)  # the last at which ONNX Runtime draws
    onnx.checker.check_model(program.model_proto, full_check=True)
    return program
