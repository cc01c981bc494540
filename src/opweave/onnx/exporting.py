"""`export`: a model and example inputs to an ONNX file."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from opweave._interrupts import scope
from opweave.autograd import no_grad
from opweave.core.tensor import Tensor
from opweave.export import dynamic_shapes as shapes
from opweave.export import trees
from opweave.export.dynamic_shapes import Axis, Dim, for_leaves
from opweave.export.exploring import explore
from opweave.export.graph_signature import OutputKind, TensorArgument
from opweave.export.program import ExportedProgram, retrace
from opweave.export.tracing import Example, Subject
from opweave.nn.modules.module import Module
from opweave.onnx import extra, files, verification
from opweave.onnx.errors import OnnxExporterError
from opweave.onnx.functions import FunctionExpansion
from opweave.onnx.program import ONNXProgram
from opweave.onnx.registry import OPSETS
from opweave.onnx.translation import Translation

DEFAULT_OPSET = 20
_is_exporting = ContextVar("is_exporting", default=False)
# PyTorch's other arguments, with the values that ask for nothing.
_REFUSED: dict[str, Any] = {
    "custom_translation_table": None,
    "report": False,
    "profile": False,
    "dump_exported_program": False,
    "export_modules_as_functions": False,
    "autograd_inlining": True,
}


class TrainingMode(enum.Enum):
    EVAL = 0
    PRESERVE = 1
    TRAINING = 2


class OperatorExportTypes(enum.Enum):
    ONNX = 0


def is_in_onnx_export() -> bool:
    """Whether this thread is tracing a model for ONNX."""
    return _is_exporting.get()


def _has_own_switch(model: Any, training: TrainingMode) -> bool:
    """Whether a `train` of the model's own will run, which may change weights on the way back."""
    is_switched = isinstance(model, Module) and training is not TrainingMode.PRESERVE
    return is_switched and any(
        type(each).train is not Module.train
        and each.training != (training is TrainingMode.TRAINING)
        for each in model.modules()
    )


@scope
def _in_mode(model: Any, training: TrainingMode) -> Iterator[None]:
    modules = model.modules() if isinstance(model, Module) else ()
    before = [(each, each.training) for each in modules]
    try:
        if before and training is not TrainingMode.PRESERVE:
            model.train(training is TrainingMode.TRAINING)
        yield
    finally:
        # Parents first. A `train` of the model's own may have more to undo than the flag.
        for module, was_training in before:
            if module.training != was_training:
                module.train(was_training)
        for module, was_training in before:
            module.training = was_training


def _names(given: Sequence[str] | None, defaults: Sequence[str], role: str) -> list[str]:
    if isinstance(given, str) or len(given or ()) > len(defaults):
        raise ValueError(f"{role} must be a list of at most {len(defaults)} names, not {given!r}")
    names = list(given or ())
    for name in defaults[len(names) :]:
        while name in names:
            name += "_"
        names.append(name)
    return names


def _input_names(example: Example, given: Sequence[str] | None) -> list[str]:
    pairs = zip(example.names, example.leaves, strict=True)
    return _names(given, [name for name, leaf in pairs if isinstance(leaf, Tensor)], "input_names")


def _output_names(
    translation: Translation, given: Sequence[str] | None, inputs: list[str]
) -> list[str]:
    spec = translation.trace.out_spec
    leaves = trees.leaf_names("" if isinstance(spec.context, list) else "output", spec)
    kept = [name for name, x in zip(leaves, translation.results, strict=True) if x is not None]
    trace = translation.trace
    tensors = (
        x.arg.name
        for x in trace.signature.input_specs[len(trace.state()) :]
        if isinstance(x.arg, TensorArgument)
    )
    renamed = dict(zip(tensors, inputs, strict=True))
    for each in trace.signature.output_specs:
        if each.target is not None:
            is_input = each.kind is OutputKind.USER_INPUT_MUTATION
            kept.append(f"{renamed[each.target] if is_input else each.target}_out")
    names = _names(given, [f"{x}_out" if x in inputs else x for x in kept], "output_names")
    if not names:
        raise OnnxExporterError("the model returns no tensor")
    if len({*inputs, *names}) < len(inputs) + len(names) or not all((*inputs, *names)):
        raise ValueError(f"each input and output needs a name of its own: {inputs}, {names}")
    return names


def _labels(axes: Any) -> dict[int, str | None]:
    return dict(axes) if isinstance(axes, Mapping) else dict.fromkeys(axes)


def _entries(example: Example, names: Sequence[str], dynamic_axes: Mapping[str, Any]) -> list[Any]:
    entries = (
        {dim: label or Dim.DYNAMIC for dim, label in _labels(dynamic_axes.get(name, ())).items()}
        for name in names
    )
    return [next(entries) if isinstance(leaf, Tensor) else None for leaf in example.leaves]


def _label_outputs(model: Any, dynamic_axes: Mapping[str, Any]) -> None:
    graph = model.graph
    if unknown := dynamic_axes.keys() - {each.name for each in (*graph.inputs, *graph.outputs)}:
        raise ValueError(f"dynamic_axes names {sorted(unknown)}, which are no inputs or outputs")
    # A runtime takes axes with one label to be equal, so only new labels are safe to give.
    taken = {str(size) for each in graph.inputs for size in each.shape}
    for output in graph.outputs:
        for dim, label in _labels(dynamic_axes.get(output.name, ())).items():
            if label and label not in taken and not isinstance(output.shape[dim], int):
                output.shape[dim] = label


def _may_narrow(axis: Axis) -> bool:
    return axis.request is Dim.AUTO


def _expose_weights(model: Any, names: set[str], keeps_values: bool) -> None:
    for name, value in list(model.graph.initializers.items()):
        if name in names:
            model.graph.inputs.append(value)
            if not keeps_values:
                del model.graph.initializers[name]


def _check_options(opset: Any, export_type: Any, options: Mapping[str, Any]) -> None:
    if opset not in OPSETS:
        raise ValueError(f"opset_version must be from {OPSETS[0]} to {OPSETS[-1]}, not {opset!r}")
    if export_type is not OperatorExportTypes.ONNX:
        raise NotImplementedError("operator_export_type must be OperatorExportTypes.ONNX")
    for name, value in options.items():
        if name not in _REFUSED:
            raise TypeError(f"export() got an unexpected keyword argument {name!r}")
        if value != _REFUSED[name]:
            raise NotImplementedError(f"opweave does not support onnx.export's {name}={value!r}")


def export(
    model: Any,
    args: Any = (),
    f: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    verbose: bool | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    opset_version: int | None = None,
    dynamo: bool = True,
    external_data: bool | None = None,
    dynamic_shapes: Any = None,
    dynamic_axes: Mapping[str, Any] | None = None,
    verify: bool = False,
    optimize: bool = True,
    export_params: bool = True,
    keep_initializers_as_inputs: bool | None = False,
    training: TrainingMode = TrainingMode.EVAL,
    do_constant_folding: bool = True,
    operator_export_type: OperatorExportTypes = OperatorExportTypes.ONNX,
    custom_opsets: Mapping[str, int] | None = None,
    **options: Any,
) -> ONNXProgram:
    """Export a module, a function or an `ExportedProgram`, and write it to `f` if that is given.

    Axes named in `dynamic_shapes` or `dynamic_axes` work at every size that the model takes, or
    the export fails. What the model writes to its inputs and tensors follows its outputs.
    `verify` compares ONNX Runtime's results with the model's before anything is written.
    `dynamo=False` takes a dict at the end of `args` as keywords, and keeps weights in one file.
    """
    opset = DEFAULT_OPSET if opset_version is None else opset_version
    _check_options(opset, operator_export_type, options)
    extra.load("onnx_ir")
    args = tuple(args) if isinstance(args, tuple | list) and dynamo else args
    args = args if isinstance(args, tuple) else (args,)
    if not dynamo and kwargs is None and args and isinstance(args[-1], dict):
        args, kwargs = args[:-1], args[-1]
    kwargs, dynamic_axes = kwargs or {}, dynamic_axes or {}
    expansion = FunctionExpansion(opset, requires_symbolic=not dynamo)
    copies = _has_own_switch(model, TrainingMode(training))
    with no_grad(), _in_mode(model, TrainingMode(training)):
        is_traced = isinstance(model, ExportedProgram)
        example = model._trace.example if is_traced else Example.of(model, args, kwargs)
        inputs, token = _input_names(example, input_names), _is_exporting.set(True)
        try:
            if is_traced:
                trace = retrace(model._trace, expansion, _may_narrow)
            else:
                if dynamic_shapes is None:
                    entries = _entries(example, inputs, dynamic_axes)
                else:
                    entries = for_leaves(model, args, kwargs, dynamic_shapes)
                axes = shapes.dynamic_axes(example.leaves, example.names, entries)
                trace = explore(Subject.of(model, example, expansion), axes, _may_narrow)
            folds = do_constant_folding and optimize and export_params
            translation = Translation(
                trace,
                opset,
                folds_weights=folds and not keep_initializers_as_inputs,
                copies_weights=copies,
            )
            outputs = _output_names(translation, output_names, inputs)
            if shared := {*translation.state} & {*inputs, *outputs}:
                raise ValueError(f"{sorted(shared)} are the model's state: choose other names")
            built = files.assemble(translation.graph.scope, opset, inputs, outputs, custom_opsets)
            _label_outputs(built, dynamic_axes)
        finally:
            _is_exporting.reset(token)
        _expose_weights(built, set(translation.state), keeps_values=True)
        program = ONNXProgram(built, trace)
        if verify:
            verification.verify(program, translation, model.module() if is_traced else model)
    if keep_initializers_as_inputs or not export_params:
        _expose_weights(
            built, {each.name for each in translation.weights if each.name}, export_params
        )
        program.release()
    if verbose:
        print(built)
    if f is not None:
        program.save(f, external_data=dynamo if external_data is None else external_data)
    return program
