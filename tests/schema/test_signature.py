import pytest

from opweave.schema import FunctionSchema, SchemaError, Signature


def signature(text):
    return Signature("aten", FunctionSchema.parse(text))


@pytest.mark.parametrize(
    ("declared", "printed"),
    [
        ("int[2] k=[1,1]", "int[2] k=1"),
        ("SymInt[2] k=1", "SymInt[2] k=[1, 1]"),
        ("int[1] k=0", "int[1] k=[0]"),
        ("float k=1e-5", "float k=1.0000000000000001e-05"),
        ("Scalar k=1.0", "Scalar k=1."),
        ("str k='a\"b'", 'str k="a\\"b"'),
        ("*, ScalarType? k=long", "*, ScalarType? k=4"),
        ("MemoryFormat k=contiguous_format", "MemoryFormat k=0"),
        ("int k=Mean", "int k=1"),
        ("Tensor! k", "Tensor($0! -> ) k"),
    ],
)
def test_prints_as_pytorch_does(declared, printed):
    assert str(signature(f"f.x({declared}) -> ()")) == f"aten::f.x({printed}) -> ()"


def test_describes_arguments():
    view = signature("f.out(Tensor(b -> *) x, int[2] k=3, *, Tensor(a!) out) -> Tensor(a!)")
    x, k, out = view.arguments
    assert (view.name, view.overload_name, view.is_mutable) == ("aten::f", "out", True)
    assert (x.alias_info.before_set, x.alias_info.after_set) == ({"b"}, {"*"})
    assert (k.N, k.default_value, k.alias_info, k.kwarg_only) == (2, [3, 3], None, False)
    assert [each.has_default_value() for each in view.arguments] == [False, True, False]
    assert out.kwarg_only and out.is_out and out.alias_info.is_write
    assert (view.returns[0].name, view.returns[0].alias_info.after_set) == ("", {"a"})


def test_namespace_must_agree():
    assert signature("aten::f() -> ()") == signature("f() -> ()")
    with pytest.raises(SchemaError, match="other::f"):
        signature("other::f() -> ()")
