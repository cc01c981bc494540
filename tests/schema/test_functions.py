import pytest

from opweave.schema import FunctionSchema, SchemaError
from opweave.schema.functions import Location, NativeFunction, NativeFunctionsGroup, Variant
from opweave.schema.variants import add_generated_native_functions


def read(**fields):
    entry = {"func": "f(Tensor self) -> Tensor", **fields}
    return NativeFunction.from_yaml(entry, Location("ops.yaml", 7), {"core", "inplace_view"})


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


def test_reads_what_concerns_bindings_and_structured_kernels():
    function, index = read(
        python_module="nn", structured_delegate="f.out", cpp_no_default_args=["a"]
    )
    assert (function.python_module, str(function.structured_delegate)) == ("nn", "f.out")
    assert (function.cpp_no_default_args, function.is_abstract, index) == ({"a"}, True, {})
    out = "f.a_out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)"
    function, index = read(func=out, structured=True, dispatch={"CPU, SparseCPU": "run"})
    assert [each[function.func.name].structured for each in index.values()] == [True, False]
    function, index = read(func=out)
    assert index["CompositeImplicitAutograd"][function.func.name].kernel == "f_out"
    assert not function.is_abstract


@pytest.mark.parametrize(("name", "added"), [("resize_", ["resize.out", "resize"]), ("t_", [])])
def test_resizing_is_no_view_and_gets_variants(name, added):
    schema = f"{name}(Tensor(a!) self) -> Tensor(a!)"
    functions = [
        read(func=schema, dispatch={"CPU": "run"}, tags="inplace_view", autogen="a.out")[0]
    ]
    add_generated_native_functions(functions, {})
    assert [str(each.func.name) for each in functions[1:]] == added
