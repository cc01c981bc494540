import pytest

from opweave.compat.torchgen import native_function_generation as generation
from opweave.compat.torchgen.model import (
    FunctionSchema,
    Location,
    NativeFunction,
    NativeFunctionsGroup,
    SchemaKind,
)

BUMP = "bump_.Scalar(Tensor(a!) self, Scalar by=1) -> Tensor(a!)"
TRACK = "track(Tensor self, Tensor(a!) total) -> Tensor y"
TAGS = {"core", "pointwise", "nondeterministic_seeded", "pt2_compliant_tag"}


def native(schema, composite=False, **fields):
    entry = {"func": schema, **fields}
    if not composite:
        entry["dispatch"] = {"CPU": "kernel"}
    tags = TAGS | {"inplace", "out"}
    return NativeFunction.from_yaml(entry, Location("ops.yaml", 1), tags)[0]


def generated_from(*functions):
    """Return the schemas added for the given declarations."""
    everything = list(functions)
    explicit = generation.DispatchKey.CompositeExplicitAutograd
    generation.add_generated_native_functions(everything, {explicit: {}})
    return [str(f.func) for f in everything[len(functions) :]]


def rewrite(rule, schema):
    return str(rule(FunctionSchema.parse(schema)))


def test_round_trips_and_knows_its_kind():
    kinds = {
        "f(Tensor?[] x, int[2] k=1, *, float? p=None) -> Tensor": SchemaKind.functional,
        "f.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)": SchemaKind.out,
        BUMP: SchemaKind.inplace,
        TRACK: SchemaKind.mutable,
    }
    for text, kind in kinds.items():
        schema = FunctionSchema.parse(text)
        assert (str(schema), schema.kind()) == (text, kind)


def test_inplace_to_out():
    assert generation.get_expected_out_variant_overload_name("") == "out"
    assert rewrite(generation.self_to_out_signature, BUMP) == (
        "bump.Scalar_out(Tensor self, Scalar by=1, *, Tensor(a!) out) -> Tensor(a!)"
    )


def test_functional_to_out_numbers_results_and_drops_tensor_options():
    rule = generation.functional_to_out_signature
    assert rewrite(rule, "f.dim(Tensor self, int dim=0) -> (Tensor a, Tensor b)") == (
        "f.dim_out(Tensor self, int dim=0, *, Tensor(a!) out0, Tensor(b!) out1)"
        " -> (Tensor(a!), Tensor(b!))"
    )
    factory = (
        "f(int n, *, ScalarType? dtype=None, Layout? layout=None,"
        " Device? device=None, bool? pin_memory=None) -> Tensor"
    )
    assert rewrite(rule, factory) == "f.out(int n, *, Tensor(a!) out) -> Tensor(a!)"


def test_out_variant_of_a_tensor_list_returns_nothing():
    text = rewrite(generation.functional_to_out_signature, "f(Tensor x) -> Tensor[]")
    assert text == "f.out(Tensor x, *, Tensor(a!)[] out) -> ()"


def test_mutable_to_out_takes_an_unused_alias_letter():
    assert rewrite(generation.mutable_to_out_signature, TRACK) == (
        "track.out(Tensor self, Tensor(a!) total, *, Tensor(b!) out) -> Tensor(b!)"
    )


def test_rules_reject_the_wrong_kind_and_tensorless_results():
    for rule, text in [
        (generation.self_to_out_signature, TRACK),
        (generation.mutable_to_out_signature, BUMP),
        (generation.functional_to_out_signature, BUMP),
        (generation.functional_to_out_signature, "f(Tensor self) -> int"),
    ]:
        schema = FunctionSchema.parse(text)
        with pytest.raises(AssertionError):
            rule(schema)


def test_variants_group_by_signature():
    inplace = native(BUMP)
    functional = native("bump.Scalar(Tensor self, Scalar by=1) -> Tensor")
    groups = generation.pre_group_native_functions([inplace, functional, native(TRACK)])
    assert len(groups) == 2
    assert groups[inplace.func.signature()] == {
        SchemaKind.inplace: inplace,
        SchemaKind.functional: functional,
    }


def test_generated_function_filters_tags_and_names_its_kernel():
    base = native(
        "f.dim(Tensor self, SymInt n) -> Tensor",
        tags=["pointwise", "nondeterministic_seeded"],
    )
    out, index = generation.generate_function(base, SchemaKind.out)
    assert {"generated", "nondeterministic_seeded"} <= out.tags
    assert "pointwise" not in out.tags
    kernels = index[generation.DispatchKey.CompositeExplicitAutograd]
    assert kernels[out.func.name].kernel == "f_dim_out_symint"


def test_autogen_completes_a_family():
    assert generated_from(native(BUMP)) == []
    assert generated_from(native(BUMP, autogen="bump.Scalar, bump.Scalar_out")) == [
        "bump.Scalar_out(Tensor self, Scalar by=1, *, Tensor(a!) out) -> Tensor(a!)",
        "bump.Scalar(Tensor self, Scalar by=1) -> Tensor",
    ]
    assert generated_from(native(TRACK, autogen="track_functional, track.out"))[1] == (
        "track_functional(Tensor self, Tensor total) -> (Tensor y, Tensor total_out)"
    )


def test_autogen_skips_views_and_composites_and_rejects_orphans():
    view = native("f(Tensor(a) self) -> Tensor(a)", autogen="f.out")
    composite = native("g(Tensor self) -> Tensor", autogen="g.out", composite=True)
    assert generated_from(view, composite) == []
    lone_out = native("f.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)")
    for orphan in (lone_out, native("f(Tensor self) -> int")):
        with pytest.raises(AssertionError):
            generated_from(orphan)


def test_composite_kernels_exist_only_for_generated_variants():
    base = native(BUMP, autogen="bump.Scalar, bump.Scalar_out")
    family = {SchemaKind.inplace: base}
    for kind in (SchemaKind.out, SchemaKind.functional):
        family[kind] = generation.generate_function(base, kind)[0]
    group = NativeFunctionsGroup.from_dict(family)
    assert generation.gen_composite_functional_kernel(group) is not None
    assert generation.gen_composite_out_kernel(group) is not None
    family[SchemaKind.inplace] = native(BUMP, autogen="bump.Scalar_out")
    family[SchemaKind.functional] = native(str(group.functional.func))
    handwritten = NativeFunctionsGroup.from_dict(family)
    assert generation.gen_composite_functional_kernel(handwritten) is None
