import pytest

from opweave.schema import FunctionSchema, SchemaKind
from opweave.schema.functions import NativeFunction
from opweave.schema.variants import (
    add_generated_native_functions,
    generate_function,
    generate_inplace_function,
)


def declare(text):
    return NativeFunction(FunctionSchema.parse(text))


def test_irregular_names():
    source = declare("max.dim(Tensor self, int dim) -> (Tensor values, Tensor indices)")
    names = {"overload_name": "dim_max", "out_names": ["max", "max_values"]}
    assert str(generate_function(source, SchemaKind.out, **names)[0].func) == (
        "max.dim_max(Tensor self, int dim, *, Tensor(a!) max, Tensor(b!) max_values)"
        " -> (Tensor(a!) values, Tensor(b!) indices)"
    )
    with pytest.raises(AssertionError, match="2 out names"):
        generate_function(source, SchemaKind.out, out_names=["max"])


@pytest.mark.parametrize(
    ("functional", "inplace"),
    [
        ("f.x(Tensor self, *, int n) -> Tensor", "f_.x(Tensor(a!) self, *, int n) -> Tensor(a!)"),
        ("__and__(Tensor self) -> Tensor", "__iand__(Tensor(a!) self) -> Tensor(a!)"),
        ("f(Tensor[] self) -> Tensor[]", "f_(Tensor(a!)[] self) -> ()"),
    ],
)
def test_inplace_variant(functional, inplace):
    source = declare(functional)
    variant = generate_inplace_function(source)
    assert str(variant.func) == inplace
    assert variant.func.signature() == source.func.signature()
    assert {"generated", "inplace"} <= variant.tags


@pytest.mark.parametrize(
    "text",
    [
        "f() -> ()",
        "f(int n) -> Tensor",
        "f(Tensor self) -> (Tensor, Tensor)",
        "f(Tensor(a) self) -> Tensor(a)[]",
        "__invert__(Tensor self) -> Tensor",
    ],
)
def test_no_inplace_variant(text):
    with pytest.raises(AssertionError, match="cannot get an in-place variant"):
        generate_inplace_function(declare(text))


def test_operators_without_results_need_no_out_variant():
    functions = [declare("check(Tensor self) -> ()"), declare("equal(Tensor a, Tensor b) -> bool")]
    indices = {}
    add_generated_native_functions(functions, indices)
    assert (len(functions), indices) == (2, {})
