"""Turns built nodes into an `onnx_ir.Model`, and writes that."""

from __future__ import annotations

import glob
import os
import stat
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from opweave import version
from opweave.core import dtypes
from opweave.core.symbolic import Symbolic
from opweave.onnx import extra
from opweave.onnx.builder import Node, Scope
from opweave.onnx.errors import OnnxExporterError
from opweave.onnx.values import Value
from opweave.serialization.files import Sink, replacing

# Protobuf's limit, less some room for the graph.
LARGEST_INLINE = 2**31 - 2**26
_SMALLEST_EXTERNAL = 1024
_PAGE = 2**16
_IR_VERSIONS = {14: 7, 15: 8, 16: 8, 17: 8, 18: 8, 19: 9, 20: 9, 21: 10, 22: 10, 23: 11}


def _used(scope: Scope, wanted: set[Value]) -> list[Node]:
    """The nodes that the outputs need. What they read joins `wanted`."""
    wanted.update(scope.outputs)
    nodes = []
    for node in reversed(scope.nodes):
        if not wanted.isdisjoint(node.outputs):
            nodes.append(node)
            wanted.update(each for each in node.inputs if each is not None)
            for attribute in node.attributes.values():
                if isinstance(attribute, Scope):
                    _used(attribute, wanted)
    return nodes[::-1]


def is_needed(value: Value, scope: Scope) -> bool:
    _used(scope, wanted := set[Value]())
    return value in wanted


class _Assembly:
    def __init__(self, reserved: Sequence[str]) -> None:
        self.ir = extra.load("onnx_ir")
        self.values: dict[Value, Any] = {}
        self.initializers: list[Any] = []
        self.domains: set[str] = set()
        self._taken, self._counts = set(reserved), Counter[str]()

    def name(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name

    def _type(self, dtype: dtypes.dtype) -> Any:
        return self.ir.DataType.from_numpy(dtype.numpy)

    def new(self, value: Value, name: str) -> Any:
        shape = None
        if value.shape is not None:
            terms = (x.node.expr if isinstance(x, Symbolic) else x for x in value.shape)
            shape = self.ir.Shape([x if isinstance(x, int) else str(x) for x in terms])
        return self.ir.Value(
            name=name, shape=shape, type=self.ir.TensorType(self._type(value.dtype))
        )

    def read(self, value: Value | None) -> Any:
        if value is not None and value not in self.values:
            made = self.values[value] = self.new(value, self.name(value.name or "constant"))
            made.const_value = self.ir.Tensor(value.stored, name=made.name)
            self.initializers.append(made)
        return None if value is None else self.values[value]

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, Scope):
            return self.graph(value, self.name("body"))
        if isinstance(value, np.ndarray):
            return self.ir.Tensor(value)
        return int(self._type(value)) if isinstance(value, dtypes.dtype) else value

    def graph(
        self, scope: Scope, name: str, inputs: Sequence[str] = (), outputs: Sequence[str] = ()
    ) -> Any:
        for index, value in enumerate(scope.inputs):
            self.values[value] = self.new(value, inputs[index] if inputs else self.name("carried"))
        nodes, own = [], set()
        for node in _used(scope, set()):
            label = self.name(f"{node.owner}/{node.label or node.op_type}".lstrip("/"))
            operands = [self.read(each) for each in node.inputs]
            attributes = {key: self._attribute(each) for key, each in node.attributes.items()}
            for index, value in enumerate(node.outputs):
                self.values[value] = self.new(value, self.name(f"{label}:{index}"))
            own.update(node.outputs)
            self.domains.add(node.domain)
            converted = self.ir.convenience.convert_attributes(attributes)
            results = [self.values[each] for each in node.outputs]
            nodes.append(
                self.ir.Node(
                    node.domain, node.op_type, operands, converted, outputs=results, name=label
                )
            )
        results = []
        for index, value in enumerate(scope.outputs):
            result = self.read(value)
            if value not in own:  # an output must be made here, and be no other output
                source, result = result, self.new(value, label := self.name("Identity"))
                nodes.append(self.ir.Node("", "Identity", [source], outputs=[result], name=label))
            own.discard(value)
            result.name = outputs[index] if outputs else result.name
            results.append(result)
        return self.ir.Graph(
            [self.values[x] for x in scope.inputs], results, nodes=nodes, name=name
        )


def assemble(
    scope: Scope,
    opset: int,
    inputs: Sequence[str],
    outputs: Sequence[str],
    custom_opsets: Mapping[str, int] | None = None,
) -> Any:
    assembly = _Assembly([*inputs, *outputs])
    graph = assembly.graph(scope, "main_graph", inputs, outputs)
    for each in assembly.initializers:
        graph.register_initializer(each)
    graph.opset_imports.update(
        {x: (custom_opsets or {}).get(x, 1) for x in sorted(assembly.domains)}
    )
    graph.opset_imports[""] = opset
    return assembly.ir.Model(
        graph,
        ir_version=_IR_VERSIONS[opset],
        producer_name="opweave",
        producer_version=version.opweave,
    )


def stored_bytes(model: Any) -> int:
    return sum(each.const_value.nbytes for each in model.graph.initializers.values())


def serialized(model: Any) -> bytes:
    return extra.load("onnx_ir").to_proto(model).SerializeToString()


def _in_row_order(array: np.ndarray) -> np.ndarray:
    if array.ndim != 2 or array.flags.c_contiguous:
        return np.ascontiguousarray(array)
    # A transposed weight is copied in strips that stay in the cache.
    ordered = np.empty(array.shape, array.dtype)
    for start in range(0, array.shape[1], 64):
        ordered[:, start : start + 64] = array[:, start : start + 64]
    return ordered


def _stream_weights(model: Any, file: IO[bytes], location: str) -> bytes:
    """Write the large weights one at a time, and return the model that refers to them."""
    ir, sink = extra.load("onnx_ir"), Sink(file)
    values = model.graph.initializers.values()
    large = {x: x.const_value for x in values if x.const_value.nbytes >= _SMALLEST_EXTERNAL}
    try:
        for value, tensor in large.items():
            # Aligned, so that a runtime can map them into memory.
            sink.write(bytes(-sink.tell() % (_PAGE if tensor.nbytes >= 16 * _PAGE else 64)))
            value.const_value = ir.ExternalTensor(
                location,
                sink.tell(),
                tensor.nbytes,
                tensor.dtype,
                shape=tensor.shape,
                name=value.name,
            )
            sink.write(_in_row_order(tensor.numpy()).reshape(-1).view(np.uint8))
        return serialized(model)
    finally:
        for value, tensor in large.items():
            value.const_value = tensor


def _keep_as_private(path: str, other: str) -> None:
    """Take from the group and others what `other`, which may hold the old weights, denies them."""
    if os.path.isfile(path) and os.path.isfile(other):
        mode = stat.S_IMODE(os.stat(path).st_mode)
        if excess := mode & ~os.stat(other).st_mode & 0o044:
            os.chmod(path, mode & ~(excess | excess >> 1))


@contextmanager
def _pair(model: Any, path: str, data: str, like: str) -> Iterator[None]:
    """Drafts of a graph and its weights. After the block the weights land, and then the graph."""
    with (
        replacing(path, is_precious=False) as graph,
        replacing(data, is_precious=os.path.exists(path), like=like) as weights,
    ):
        graph.write(_stream_weights(model, weights, os.path.basename(data)))
        graph.flush()
        yield


def _write_with_weights(model: Any, path: str, data: str) -> None:
    """Two files can't be replaced in one step, so the graph first moves to interim weights."""
    _keep_as_private(data, path)
    with _pair(model, path, data, like=path):
        if os.path.isfile(path) and os.path.isfile(data):
            with _pair(model, path, f"{data}.{os.urandom(4).hex()}.interim", like=data):
                pass


def write(model: Any, destination: Any, external_data: bool) -> None:
    """Weights go beside a path, to `path.data`, if asked or if they are too large for one file."""
    is_large = stored_bytes(model) > LARGEST_INLINE
    if not isinstance(destination, str | os.PathLike):
        if is_large:
            raise OnnxExporterError("weights of more than 2 GB need a path, not a file object")
        Sink(destination).write(serialized(model))
        return
    path, weights = os.fsdecode(destination), model.graph.initializers.values()
    has_weights = any(each.const_value.nbytes >= _SMALLEST_EXTERNAL for each in weights)
    data = f"{path}.data"
    if is_large or (external_data and has_weights):
        _write_with_weights(model, path, data)
    else:
        _keep_as_private(path, data)
        with replacing(path, is_precious=False) as file:
            file.write(serialized(model))
    # Also those of an export that was killed.
    for interim in glob.glob(f"{glob.escape(data)}.{'[0-9a-f]' * 8}.interim"):
        os.unlink(interim)
