from dataclasses import dataclass
from typing import Any

import pytest

from opweave.schema import FunctionSchema, SchemaKind
from opweave.schema.functions import NativeFunction, NativeFunctionsGroup
from opweave.schema.kernels import (
    gen_composite_functional_kernel,
    gen_composite_inplace_kernel,
    gen_composite_out_kernel,
)
from opweave.schema.variants import generate_function, generate_inplace_function


@dataclass
class Cell:
    value: Any = None
    resized: bool = False
    dtype = "half"
    device = "meta"


class Family:
    """A runtime on cells, for one hand-written operator and all its generated variants."""

    def __init__(self, text, implementation, inplace=False):
        source = NativeFunction(FunctionSchema.parse(text))
        members = {source.func.kind(): source}
        for kind in {SchemaKind.out, SchemaKind.functional} - members.keys():
            members[kind] = generate_function(source, kind)[0]
        if inplace:
            members[SchemaKind.inplace] = generate_inplace_function(source)
        group = NativeFunctionsGroup.from_dict(members)
        self.kernels = {str(source.func.name): lambda _, *args: implementation(*args)}
        for member, generate in [
            (group.functional, gen_composite_functional_kernel),
            (group.out, gen_composite_out_kernel),
            (group.inplace, gen_composite_inplace_kernel),
        ]:
            if kernel := generate(group):
                self.kernels[str(member.func.name)] = kernel

    def call(self, name, args):
        return self.kernels[str(name)](self, *args)

    def clone(self, tensor):
        return Cell(tensor.value)

    def write_out(self, out, value):
        out.value, out.resized = value.value, True

    def write_inplace(self, target, value):
        target.value = value.value


def test_out_and_inplace_return_their_targets():
    family = Family("f(Tensor self, *, int n) -> Tensor", lambda x, n: Cell(x.value + n), True)
    x, out = Cell(1), Cell()
    assert family.call("f.out", [x, 2, out]) is out
    assert family.call("f_", [x, 5]) is x
    assert (x, out) == (Cell(6), Cell(3, resized=True))


def test_mutable_family_spares_or_updates_its_arguments():
    def track(x, total, absent):
        total.value += x.value
        return 7, Cell(-x.value)

    family = Family("f(Tensor x, Tensor(a!) total, Tensor(b!)? more) -> (int, Tensor)", track)
    total, out = Cell(10), Cell()
    assert family.call("f_functional", [Cell(1), total, None]) == (7, Cell(-1), Cell(11), None)
    assert total == Cell(10)
    assert family.call("f.out", [Cell(2), total, None, out]) == 7
    assert (total, out) == (Cell(12), Cell(-2, resized=True))


def test_lists():
    def double(cells):
        for cell in cells:
            cell.value *= 2

    family = Family("f_(Tensor(a!)[] self) -> ()", double)
    cells, outs = [Cell(1), Cell(2)], [Cell(), Cell()]
    assert family.call("f", [cells]) == [Cell(2), Cell(4)]
    with pytest.raises(RuntimeError, match="2 results, but got 1"):
        family.call("f.out", [cells, outs[:1]])
    assert outs == [Cell(), Cell()]
    assert family.call("f.out", [cells, outs]) is None
    assert [cell.value for cell in cells + outs] == [1, 2, 2, 4]


def test_only_a_factory_takes_its_dtype_from_out():
    def record(*args):
        return Cell(args)

    options = "ScalarType? dtype=None, Layout? layout=None, Device? device=None"
    factory = Family(f"f(int n, *, {options}, bool? pin_memory=None, int k=0) -> Tensor", record)
    assert factory.call("f.out", [3, 9, Cell()]).value == (3, "half", None, "meta", None, 9)
    other = Family("f(int n, *, ScalarType? dtype=None) -> Tensor", record)
    assert other.call("f.out", [3, None, Cell()]).value == (3, None)
