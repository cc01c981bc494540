import pytest

from opweave.schema import FunctionSchema, SchemaError
from opweave.schema.functions import Location, NativeFunction, NativeFunctionsGroup, Variant


def read(**fields):
    entry = {"func": "f(Tensor self) -> Tensor", **fields}
    return NativeFunction.from_yaml(entry, Location("ops.yaml", 7), {"core"})


def test_reads_an_entry():
    function, index = read(dispatch={"CPU, Meta": "run"}, variants="method", tags="core")
    assert (function.tags, function.variants) == ({"core"}, {Variant.method})
    assert [index[key][function.func.name].kernel for key in ("CPU", "Meta")] == ["run", "run"]
    assert not function.has_composite_implicit_autograd_kernel
    assert read()[0].has_composite_implicit_autograd_kernel


@pytest.mark.parametrize("field", ["func", "tags", "variants", "dispatch", "structured", "odd"])
def test_refuses_a_bad_field_and_says_where(field):
    with pytest.raises(SchemaError, match=r"(?s)ops\.yaml:7: .*odd"):
        read(**{field: "odd"})


def test_group_refuses_a_stranger():
    stranger = NativeFunction(FunctionSchema.parse("f_(Tensor(a!) self, int n) -> Tensor(a!)"))
    with pytest.raises(AssertionError, match="not a variant"):
        NativeFunctionsGroup(read()[0], inplace=stranger)
