"""How a pointwise formula runs on given arguments, worked out once and remembered."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from opweave import native
from opweave.core import dtypes, geometry
from opweave.core.dispatch.resolution import Kernel
from opweave.core.tensor import Tensor, adopt
from opweave.kernels import elementwise
from opweave.native.locks import cached_property
from opweave.operators.declare.spec import Spec, quiet_context
from opweave.schema import Parameter

# Below this many elements NumPy is about as fast, and needs neither LLVM nor a compile.
NATIVE_FROM = 1024
_REMEMBERED_CALLS = 512

# These run for the commonest of calls. Spelled out for each argument, they take half the time.
_ENTRY = """
def entry({names}):
    if {all_tensors}:
        key = (dtypes._default, {flat_key})
    else:
        key = (dtypes._default, {mixed_key})
    return (calls.get(key) or learn(key, ({names})))({names})
"""
_NATIVELY = """
def bind(spec, shape, dtype, strides):
    def run({names}):
        out = {out}
        loop(out, {operands})
        return {result}
    return run
"""
_BY_UFUNC = """
def bind(spec, shape, dtype, strides):
    def run({names}):
        return adopt(quiet_context().run(ufunc, {operands}), shape, dtype)
    return run
"""
_BY_FORMULA = """
def evaluate({names}):
    return formula({operands})

def bind(spec, shape, dtype, strides):
    def run({names}):
        result = quiet_context().run(evaluate, {names})
        if strides is None and is_whole(result, shape, dtype) {is_no_operand}:
            return adopt(result, shape, dtype)
        return copied(spec, result)
    return run
"""


def _generated(source: str, name: str, scope: dict[str, Any]) -> Kernel:
    scope |= {"__name__": __name__, "adopt": adopt, "quiet_context": quiet_context}
    exec(compile(source, f"<pointwise {name}>", "exec"), scope)
    return scope[name]


def _names(count: int) -> str:
    return "".join(f"a{index}, " for index in range(count))


def _number_loader(element: dtypes.dtype, compared: bool) -> Callable[[Any], Any]:
    if element.kind not in "iu":
        return element.numpy.type
    if compared:
        return int  # NumPy compares with a Python integer exactly, whatever its size

    def wrapped(number: Any) -> Any:
        if not -(1 << 63) <= number < 1 << 64:
            raise RuntimeError(f"{number} can't be converted to {element} without overflow")
        return np.array(number).astype(element.numpy)[()]

    return wrapped


def _with_constants(formula: Kernel, constants: tuple[tuple[int, Any], ...]) -> Kernel:
    def specialized(*operands: Any) -> Any:
        values = list(operands)
        for position, constant in constants:
            values.insert(position, constant)
        return formula(*values)

    return specialized if constants else formula


def _copied(spec: Spec, result: Any) -> Tensor:
    out = spec.allocate()
    elementwise.copy(out, np.asarray(result))
    return adopt(out, spec.shape, spec.dtype, spec.strides)


def _is_whole(result: Any, shape: geometry.Shape, dtype: dtypes.dtype) -> bool:
    if type(result) is not np.ndarray or result.dtype is not dtype.numpy:
        return False
    return result.base is None and result.shape == shape and result.flags.c_contiguous


def _lone_ufunc(formula: Kernel, probes: Sequence[Any], result: np.dtype[Any]) -> np.ufunc | None:
    """The ufunc that `formula` amounts to, if all it does is apply one to its arrays in order."""
    calls = []

    class Spy(np.ndarray):
        def __array_ufunc__(
            self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any
        ) -> Any:
            plain = [np.asarray(each) if isinstance(each, Spy) else each for each in inputs]
            output = getattr(ufunc, method)(*plain, **options)
            calls.append((ufunc, method == "__call__" and not options, inputs, output))
            return output

    spies = [each.view(Spy) if isinstance(each, np.ndarray) else each for each in probes]
    returned = quiet_context().run(formula, *spies)
    if len(calls) != 1:
        return None
    ufunc, is_plain, inputs, output = calls[0]
    in_order = [*map(id, inputs)] == [id(each) for each in spies if isinstance(each, Spy)]
    return (
        ufunc if is_plain and in_order and returned is output and output.dtype == result else None
    )


class Plan:
    """All that follows from the types of a call's arguments.

    `operands` has the dtype to compute in for each argument that is not a constant.
    """

    def __init__(
        self,
        formula: Kernel,
        args: Sequence[Any],
        operands: Mapping[int, dtypes.dtype],
        dtype: dtypes.dtype,
        compared: bool,
        compiles: bool,
    ) -> None:
        self.formula, self.operands, self.dtype, self.compared = formula, operands, dtype, compared
        self.constants = tuple((i, value) for i, value in enumerate(args) if i not in operands)
        self.tensors = {i: each._dtype for i, each in enumerate(args) if isinstance(each, Tensor)}
        self.names = _names(len(args))
        self.compiles = compiles and all(native.supports(t.numpy) for t in self.tensors.values())

    def spec(self, args: Sequence[Any]) -> Spec:
        """The result, with its dimensions in the order that the operands have in memory."""
        tensors = [args[index] for index in self.tensors]
        shape = geometry.broadcast_shapes(*[each._shape for each in tensors])
        if all(each._strides is None for each in tensors):
            return Spec(shape, self.dtype)
        order = geometry.memory_order(len(shape), *[(t._shape, t.stride()) for t in tensors])
        return Spec(shape, self.dtype, geometry.ordered_strides(shape, order))

    def is_native(self, spec: Spec) -> bool:
        return self.compiles and prod(spec.shape) >= NATIVE_FROM

    def runner(self, spec: Spec, args: Sequence[Any], *, in_place: bool = False) -> Kernel:
        """A function of arguments laid out like `args` that gives the result.

        With `in_place`, a compiled loop writes it into the first argument.
        """
        if self.is_native(spec):
            bind = self._into_first if in_place else self._natively
        elif spec.shape and all(args[i]._strides is None for i in self.tensors) and self._by_ufunc:
            bind = self._by_ufunc
        else:
            bind = self._by_formula
        return bind(spec, spec.shape, spec.dtype, spec.strides)

    def _compiled(self, out: str, result: str) -> Kernel:
        loop = elementwise.map_kernel(
            _with_constants(self.formula, self.constants),
            tuple(self.tensors[i].numpy if i in self.tensors else float for i in self.operands),
            tuple(each.numpy for each in self.operands.values()),
            self.dtype.numpy,
        )
        values = [f"a{i}._array" if i in self.tensors else f"float(a{i})" for i in self.operands]
        source = _NATIVELY.format(
            names=self.names, out=out, operands=", ".join(values), result=result
        )
        return _generated(source, "bind", {"loop": loop})

    @cached_property
    def _natively(self) -> Kernel:
        return self._compiled("spec.allocate()", "adopt(out, shape, dtype, strides)")

    @cached_property
    def _into_first(self) -> Kernel:
        return self._compiled("a0._array", "a0")

    @cached_property
    def _by_ufunc(self) -> Kernel | None:
        if self.tensors != self.operands:
            return None
        probes = dict(self.constants) | {i: np.ones(1, t.numpy) for i, t in self.tensors.items()}
        ufunc = _lone_ufunc(self.formula, [probes[i] for i in sorted(probes)], self.dtype.numpy)
        operands = ", ".join(f"a{index}._array" for index in self.tensors)
        source = _BY_UFUNC.format(names=self.names, operands=operands)
        return None if ufunc is None else _generated(source, "bind", {"ufunc": ufunc})

    @cached_property
    def _by_formula(self) -> Kernel:
        scope: dict[str, Any] = {"formula": self.formula, "is_whole": _is_whole, "copied": _copied}
        values = {index: f"a{index}" for index, _ in self.constants}
        for index, element in self.operands.items():
            if index not in self.tensors:
                scope[f"load{index}"] = _number_loader(element, self.compared)
                values[index] = f"load{index}(a{index})"
            elif self.tensors[index] is element:
                values[index] = f"a{index}._array"
            else:
                scope[f"type{index}"] = element.numpy
                values[index] = f"a{index}._array.astype(type{index})"
        source = _BY_FORMULA.format(
            names=self.names,
            operands=", ".join(values[index] for index in sorted(values)),
            is_no_operand=" ".join(f"and result is not a{index}._array" for index in self.tensors),
        )
        return _generated(source, "bind", scope)


class Planner:
    """The plans of one operator.

    `by_value` has the positions whose values matter and not only their types: all values for
    `None`, else the listed ones.
    """

    def __init__(
        self,
        schema: Sequence[Parameter],
        by_value: Mapping[int, Sequence[float] | None],
        make_plan: Callable[[Sequence[Any]], Plan],
    ) -> None:
        self.schema, self.by_value, self.make_plan = schema, by_value, make_plan
        self.plans: dict[tuple[Any, ...], Plan] = {}

    def plan(self, args: Sequence[Any]) -> Plan:
        key: list[Any] = [dtypes.get_default_dtype()]
        for index, value in enumerate(args):
            if isinstance(value, Tensor):
                key.append((value._dtype, not value._shape))
            elif (listed := self.by_value.get(index, ())) is None or (
                type(value) in (int, float) and value in listed
            ):
                key.append((type(value), value))
            else:
                key.append(type(value))
        if (plan := self.plans.get(tuple(key))) is None:
            plan = self.plans[tuple(key)] = self.make_plan(args)
        return plan

    def kernel(self, prepare: Callable[[Plan, Sequence[Any]], Kernel]) -> Kernel:
        """A CPU kernel that runs what `prepare` gave for arguments of the same types and layout."""
        calls: dict[tuple[Any, ...], Kernel] = {}

        def learn(key: tuple[Any, ...], args: Sequence[Any]) -> Kernel:
            if len(calls) >= _REMEMBERED_CALLS:
                calls.clear()
            run = calls[key] = prepare(self.plan(args), args)
            return run

        scope = {"dtypes": dtypes, "Tensor": Tensor, "calls": calls, "learn": learn}
        tests, flat, mixed = [], [], []
        for index, parameter in enumerate(self.schema):
            name = f"a{index}"
            value = f"type({name})"
            if (listed := self.by_value.get(index, ())) is None:
                value = name
            elif listed:
                value += f", {name} if {name} in {tuple(listed)!r} else None"
            if parameter.type.is_tensor_like():
                layout = f"{name}._shape, {name}._strides, {name}._dtype"
                tests.append(f"isinstance({name}, Tensor)")
                mixed.append(f"({layout}) if {tests[-1]} else ({value})")
                flat.append(layout)
            else:
                mixed.append(value)
                flat.append(value)
        source = _ENTRY.format(
            names=_names(len(self.schema)),
            all_tensors=" and ".join(tests),
            flat_key=", ".join(flat),
            mixed_key=", ".join(mixed),
        )
        return _generated(source, "entry", scope)
