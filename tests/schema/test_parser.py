import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opweave.schema import ClassType, FunctionSchema, SchemaError, SchemaKind, Signature
from opweave.schema.parser import MAX_LENGTH

CANONICAL = [
    "f() -> ()",
    "ns::f.x(Tensor(a -> *) self, SymInt[2] k=[1,2], *, str mode='a, b)') -> Tensor(a)[]",
    "f(Tensor! x, Tensor(b!)? y, Tensor?[] z, int[](c!) w, float from=1e-05) -> ()",
    "f(__torch__.torch.classes.ns.Queue q, Dict(str, Tensor) d) -> ((Tensor, int))",
    "__iand__.Tensor(Tensor(a!) self, Tensor other) -> Tensor(a!)",
    "f.out(Tensor(a|b) x, *, Tensor(c!) out) -> (Tensor(c!) values, int count)",
]


@pytest.mark.parametrize("text", CANONICAL)
def test_prints_back(text):
    assert str(FunctionSchema.parse(text)) == text


def test_accepts_any_spacing():
    schema = FunctionSchema.parse(" ns :: f(Tensor !x,\n Tensor (a!) ? y,int k = 1 )->( Tensor ) ")
    assert str(schema) == "ns::f(Tensor! x, Tensor(a!)? y, int k=1) -> Tensor"


def test_reads_a_class():
    argument = FunctionSchema.parse(CANONICAL[3]).arguments.flat_all[0]
    assert argument.type == ClassType("ns.Queue")
    assert not argument.type.is_tensor_like()


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("int[2] k=1", [1, 1]),
        ("int[2] k=[]", []),
        ("int[1]? k=None", None),
        ("bool[2] k=[True,False]", [True, False]),
        ("int k=Mean", 1),
        ("float k=1", 1.0),
        ("Scalar k=1", 1),
        ("Scalar k=-.5", -0.5),
        ("complex k=2j", 2j),
        ("ScalarType? k=long", "long"),
        (r'str k="\"\n\\"', '"\n\\'),
        ("str[] k=['a, b', ']']", ["a, b", "]"]),
    ],
)
def test_default_values(argument, value):
    (parsed,) = FunctionSchema.parse(f"f({argument}) -> ()").arguments.flat_all
    assert repr(parsed.default_value) == repr(value)


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("f_(Tensor x) -> Tensor", SchemaKind.functional),
        ("f(Tensor(a!) self) -> ()", SchemaKind.mutable),
        ("f(*, Tensor(a!) x, int n) -> ()", SchemaKind.mutable),
        ("__ior__(Tensor(a!) self) -> Tensor(a!)", SchemaKind.inplace),
        ("__invert__(Tensor(a!) self) -> ()", SchemaKind.mutable),
    ],
)
def test_kind_follows_the_writes(text, kind):
    assert FunctionSchema.parse(text).kind() is kind


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "position 0: expected the operator's name, found the end"),
        ("f(Tensor x)", "position 11: expected '->'"),
        ("f(Tensr x) -> ()", "position 2: expected a type .* 'Tensr'"),
        ("f(int x,) -> ()", "position 8: expected a type"),
        ("f(int x, int x) -> ()", "'x' twice"),
        ("f(int \u00e9) -> ()", "position 6: expected an argument's name"),
        ("f(int x=1, int y) -> ()", "a default for 'y'"),
        ("f(int x=os.sep) -> ()", "position 7: expected a default of type int"),
        ("f(int[] x=[1 2]) -> ()", "separated by commas"),
        ("f(int x=9223372036854775808) -> ()", "64 bits"),
        ("f(float x=1e999) -> ()", "finite"),
        ("f(int[99999999] x=1) -> ()", "list size"),
        ("f.default() -> ()", "reserved"),
        ("f(*, int x, *, int y) -> ()", "position 12"),
        pytest.param("f(int" + "[]" * 999 + " x) -> ()", "nested", id="deep lists"),
        pytest.param("f(" + "(" * 9999, "nested", id="deep tuples"),
        pytest.param("f" * (MAX_LENGTH + 1), "characters", id="long"),
    ],
)
def test_refuses(text, message):
    with pytest.raises(SchemaError, match=message) as caught:
        FunctionSchema.parse(text)
    assert isinstance(caught.value, RuntimeError)
    assert isinstance(caught.value, ValueError)


@st.composite
def edited_schemas(draw):
    text = draw(st.sampled_from(CANONICAL))
    start = draw(st.integers(0, len(text)))
    pieces = st.sampled_from([*"()[]?!*,.=|_ '\"\\1a", "->", "::", "[]", "(a)", "=None", "int"])
    inserted = "".join(draw(st.lists(pieces, max_size=2)))
    return text[:start] + inserted + text[start + draw(st.integers(0, 3)) :]


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(edited_schemas() | st.text(st.characters(max_codepoint=0x2FF)))
def test_any_text_round_trips_or_is_refused(text):
    try:
        schema = FunctionSchema.parse(text)
    except SchemaError as error:
        assert "position" in str(error)
    else:
        assert FunctionSchema.parse(str(schema)) == schema
        assert str(schema.name) in str(Signature(schema.namespace or "ns", schema))
