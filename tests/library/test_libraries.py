import gc

import pytest

import opweave as torch
from opweave import library
from opweave.core.dispatch.modes import TorchDispatchMode
from opweave.core.keys import Key
from opweave.core.state import changed_keys
from opweave.library import Library, _scoped_library
from tests.core.dispatch.support import fresh_name


def defined(lib, schema, kernel=None, key="CPU"):
    name = lib.define(schema)
    if kernel is not None:
        lib.impl(name, kernel, key)
    return getattr(getattr(torch.ops, lib.ns), name).default


def test_destroying_removes_operators_and_frees_the_namespace():
    name = fresh_name()
    for result in (1, 2):
        with _scoped_library(name, "DEF") as lib:
            assert (
                defined(lib, "f(Tensor x) -> int", lambda x, n=result: n)(torch.ones(1)) == result
            )
            with pytest.raises(RuntimeError, match="FRAGMENT"):
                Library(name, "DEF")
        assert not hasattr(getattr(torch.ops, name), "f")
        with pytest.raises(RuntimeError, match="destroyed"):
            lib.define("g() -> ()")


def test_destroying_a_fragment_leaves_other_overloads(lib):
    packet = defined(lib, "f(Tensor x) -> Tensor", torch.neg).overloadpacket
    with _scoped_library(lib.ns, "FRAGMENT") as extra:
        extra.define("f.by(Tensor x, int n) -> Tensor")
        extra.impl(packet.by, torch.mul, "CPU")
        assert packet(torch.ones(1), 3).item() == 3
    assert packet.overloads() == ["default"] and not hasattr(packet, "by")
    with pytest.raises(RuntimeError):
        packet(torch.ones(1), 3)


@pytest.mark.parametrize(("gone", "left"), [(0, 20), (1, 10)])
def test_overrides_of_a_built_in_kernel_are_withdrawn_in_any_order(gone, left):
    x, libs = torch.ones(1), [Library("aten", "IMPL", "CPU") for _ in range(2)]
    assert (-x).item() == -1
    libs[0].impl("neg", lambda x: x * 10)
    with pytest.raises(RuntimeError, match="allow_override"):
        libs[1].impl("neg", lambda x: x * 20)
    libs[1].impl("neg", lambda x: x * 20, allow_override=True)
    libs.pop(gone)._destroy()
    assert (-x).item() == left
    del libs
    gc.collect()
    assert (-x).item() == -1


def test_with_keyset_redispatches_also_inside_a_transform(lib):
    op, seen = defined(lib, "f(Tensor x) -> Tensor", torch.neg), []

    def spy(keys, x):
        seen.append(keys.highestPriorityTypeId())
        return op.redispatch(keys.remove(Key.Autograd), x)

    lib.impl(op, spy, "Autograd", with_keyset=True)
    assert op(torch.ones(1)).item() == -1
    assert torch.func.vjp(op, torch.ones(1))[0].item() == -1
    assert seen[0] is Key.AutogradCPU


def test_fallthrough_and_fallback(lib):
    op, seen = defined(lib, "f(Tensor x) -> Tensor", lambda x: x + 1), []

    def note(op, *args, **kwargs):
        seen.append(op)
        with changed_keys(exclude=Key.Negative.bit):
            return op(*args, **kwargs)

    x = torch.ones(1)
    with changed_keys(include=Key.Negative.bit):
        with _scoped_library("_", "IMPL") as everything:
            everything.fallback(note, "Negative")
            op(x)
            lib.impl(op, library.fallthrough_kernel, "Negative")
            op(x)
        op(x)
    assert seen == [op, torch.ops.aten.add.Tensor]


@pytest.mark.parametrize(
    ("returns", "result"),
    [
        ("Tensor", 3),
        ("()", 1),
        ("(int, int)", (1,)),
        ("Tensor[]", [1]),
        ("int", "a"),
        ("int", None),
    ],
)
def test_results_that_break_the_schema_are_refused(lib, returns, result):
    op = defined(lib, f"f(Tensor x) -> {returns}", lambda x: result)
    with pytest.raises(RuntimeError, match="does not fit the schema"):
        op(torch.ones(1))


def test_results_take_the_schemas_form(lib):
    op = defined(lib, "f(Tensor x) -> (Tensor[], int[], float)", lambda x: [(x,), x.shape, 1])
    x = torch.ones(2)
    assert op(x) == ([x], [2], 1.0) and type(op(x)[2]) is float


def test_bad_registrations(lib):
    for arguments in [("a", "def"), ("prim", "DEF"), ("a b", "DEF"), ("load_library", "DEF")]:
        with pytest.raises(ValueError):
            Library(*arguments)
    with pytest.raises(RuntimeError, match="IMPL"):
        Library(lib.ns, "IMPL").define("f() -> ()")
    with pytest.raises(RuntimeError, match="already defined"):
        Library("aten", "FRAGMENT").define("sin(Tensor self) -> Tensor")
    with pytest.raises(RuntimeError, match="CompositeImplicitAutograd"):
        library.register_fake(defined(lib, "f(Tensor x) -> Tensor", torch.neg, ""), torch.neg)


def test_module_level_forms(lib):
    name = f"{lib.ns}::f"
    library.define(name, "(Tensor x) -> Tensor", lib=lib, tags=torch.Tag.pointwise)
    library.impl(name, "default", lambda x: x + 1, lib=lib)
    op, x = getattr(torch.ops, lib.ns).f.default, torch.ones(1)
    assert op(x).item() == 2 and op.tags == [torch.Tag.pointwise]
    library.register_kernel(op, "cpu", lambda x: x + 2, lib=lib)
    library.register_fake(name, lambda x: x.new_empty(5), lib=lib)
    assert op(x).item() == 3 and op(x.to("meta")).shape == (5,)


def test_rules_for_modes_and_subclasses(lib):
    class Mode(TorchDispatchMode):
        pass

    class Marked(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            raise AssertionError("the rule comes first")

    op, x, seen = defined(lib, "f(Tensor x) -> Tensor", torch.neg), torch.ones(1), []
    for kind in (Mode, Marked):
        library.register_torch_dispatch(op, kind, lambda *a: seen.append(a[:3]) or x, lib=lib)
    with Mode() as mode:
        assert op(x) is x
    assert op(torch.Tensor._make_subclass(Marked, x)) is x
    assert seen == [(mode, op, ()), (Marked, op, (Marked,))]


def test_script_objects_as_arguments(lib):
    class Queue(torch.ScriptObject, name=f"{lib.ns}::Queue"):
        def __init__(self):
            self.items = []

    kind = f"__torch__.torch.classes.{lib.ns}.Queue"
    push = defined(lib, f"push({kind} q, Tensor x) -> ()", lambda q, x: q.items.append(x.item()))
    queue = getattr(torch.classes, lib.ns).Queue()
    push(queue, torch.tensor(4))
    assert queue.items == [4] and push.effect is library.EffectType.ORDERED
    with pytest.raises(RuntimeError):
        push(object(), torch.tensor(4))
    assert not hasattr(torch.classes, fresh_name())


def test_a_kernel_waits_for_its_definition_unless_its_library_is_gone(lib):
    with _scoped_library(lib.ns, "IMPL") as gone:
        gone.impl("late", torch.abs, "CPU")
    lib.impl("late", torch.neg, "CPU")
    assert defined(lib, "late(Tensor x) -> Tensor")(torch.ones(1)).item() == -1


def test_get_kernel_gives_what_a_replacement_can_fall_back_on():
    original = library.get_kernel("aten::sin", "CPU")
    with _scoped_library("aten", "IMPL") as lib:
        lib.impl("sin", lambda keys, x: original.call_boxed(keys, x) + 1, "CPU", with_keyset=True)
        assert torch.zeros(1).sin().item() == 1


@pytest.mark.parametrize("key", ["CPU", "Autograd"])
def test_compiled_code_calls_a_kernel_that_replaces_a_built_in_one(key):
    compiled, x = torch.compile(lambda x: x.sin() + 1), torch.zeros(2)
    assert compiled(x).tolist() == [1, 1]
    with _scoped_library("aten", "IMPL") as lib:
        lib.impl("sin", lambda x: x + 7, key)
        assert compiled(x).tolist() == [8, 8]
    assert compiled(x).tolist() == [1, 1]
