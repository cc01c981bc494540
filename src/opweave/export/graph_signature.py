"""What each input and output of an exported graph stands for."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any


class InputKind(enum.Enum):
    USER_INPUT = enum.auto()
    PARAMETER = enum.auto()
    BUFFER = enum.auto()
    CONSTANT_TENSOR = enum.auto()


class OutputKind(enum.Enum):
    USER_OUTPUT = enum.auto()
    BUFFER_MUTATION = enum.auto()
    PARAMETER_MUTATION = enum.auto()
    USER_INPUT_MUTATION = enum.auto()


@dataclass
class TensorArgument:
    name: str


@dataclass
class SymIntArgument:
    name: str


@dataclass
class ConstantArgument:
    name: str
    value: Any


Argument = TensorArgument | SymIntArgument | ConstantArgument


@dataclass
class InputSpec:
    """`target` is the tensor's path in the model, for all but the user's inputs."""

    kind: InputKind
    arg: Argument
    target: str | None
    persistent: bool | None = None


@dataclass
class OutputSpec:
    """`target` names what a mutation's result is written to."""

    kind: OutputKind
    arg: Argument
    target: str | None


def _name_or_value(arg: Argument) -> Any:
    return arg.value if isinstance(arg, ConstantArgument) else arg.name


@dataclass
class ExportGraphSignature:
    """Parameters, buffers and constants precede the user's inputs, and mutations the outputs."""

    input_specs: list[InputSpec]
    output_specs: list[OutputSpec]

    def _targets(self, kind: InputKind | OutputKind) -> dict[str, Any]:
        specs: list[Any] = [*self.input_specs, *self.output_specs]
        return {each.arg.name: each.target for each in specs if each.kind is kind}

    @property
    def inputs_to_parameters(self) -> dict[str, str]:
        return self._targets(InputKind.PARAMETER)

    @property
    def inputs_to_buffers(self) -> dict[str, str]:
        return self._targets(InputKind.BUFFER)

    @property
    def inputs_to_lifted_tensor_constants(self) -> dict[str, str]:
        return self._targets(InputKind.CONSTANT_TENSOR)

    @property
    def buffers_to_mutate(self) -> dict[str, str]:
        return self._targets(OutputKind.BUFFER_MUTATION)

    @property
    def user_inputs_to_mutate(self) -> dict[str, str]:
        return self._targets(OutputKind.USER_INPUT_MUTATION)

    @property
    def parameters(self) -> tuple[str, ...]:
        return tuple(self.inputs_to_parameters.values())

    @property
    def buffers(self) -> tuple[str, ...]:
        return tuple(self.inputs_to_buffers.values())

    @property
    def lifted_tensor_constants(self) -> tuple[str, ...]:
        return tuple(self.inputs_to_lifted_tensor_constants.values())

    @property
    def user_inputs(self) -> tuple[Any, ...]:
        specs = self.input_specs
        return tuple(_name_or_value(x.arg) for x in specs if x.kind is InputKind.USER_INPUT)

    @property
    def user_outputs(self) -> tuple[Any, ...]:
        specs = self.output_specs
        return tuple(_name_or_value(x.arg) for x in specs if x.kind is OutputKind.USER_OUTPUT)

    def __str__(self) -> str:
        def line(spec: InputSpec | OutputSpec) -> str:
            return f"{spec.arg.name}: {spec.kind.name}" + f" {spec.target!r}" * bool(spec.target)

        inputs, outputs = map(line, self.input_specs), map(line, self.output_specs)
        return "\n".join(["# inputs", *inputs, "", "# outputs", *outputs])
