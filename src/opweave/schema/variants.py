"""Derives an operator's out, in-place and functional variants from its schema."""

from __future__ import annotations

import itertools
import string
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from opweave.schema.arguments import Argument, Arguments, Return
from opweave.schema.errors import VariantError
from opweave.schema.functions import (
    GENERATED_TAG,
    BackendMetadata,
    DeviceCheckType,
    DispatchKey,
    KernelIndices,
    NativeFunction,
    implied_tags,
)
from opweave.schema.model import FunctionSchema, SchemaKind
from opweave.schema.names import AUGMENTED_OPERATORS, OperatorName
from opweave.schema.types import TENSOR, Annotation, ListType

Family = dict[SchemaKind, NativeFunction]

# These return only a number or a flag. Operators that return nothing are exempt by rule.
FUNCTIONAL_OPS_THAT_CANNOT_GET_AN_OUT_VARIANT = [
    "_cslt_sparse_mm_search",
    "_dimI",
    "_dimV",
    "_fused_sdp_choice",
    "_has_same_storage_numel",
    "_local_scalar_dense",
    "_nested_get_ragged_idx",
    "_nested_tensor_from_mask_left_aligned",
    "_nnz",
    "_use_cudnn_ctc_loss",
    "_use_cudnn_ctc_loss.Tensor",
    "_use_miopen_ctc_loss",
    "_use_miopen_ctc_loss.Tensor",
    "allclose",
    "dense_dim",
    "equal",
    "is_coalesced",
    "is_pinned",
    "is_same_size",
    "is_set_to",
    "q_per_channel_axis",
    "q_scale",
    "q_zero_point",
    "qscheme",
    "sparse_dim",
]
# Out variants whose schemas differ from those of their functional variants.
OUT_OPS_THAT_DONT_GET_GROUPED_PROPERLY = [
    "adaptive_avg_pool3d_backward.grad_input",
    "_slow_conv2d_backward.grad_input",
]
_INHERITED_TAGS = frozenset({"nondeterministic_seeded", "view_copy"})
_SOURCE_PREFERENCE = (SchemaKind.mutable, SchemaKind.inplace, SchemaKind.out, SchemaKind.functional)


def get_expected_out_variant_overload_name(overload_name: str | None) -> str:
    return f"{overload_name}_out" if overload_name else "out"


def generate_out_args_from_schema(
    func: FunctionSchema, out_names: Sequence[str] | None = None
) -> tuple[list[Return], list[Argument]]:
    """The returns and the out arguments of the out variant of `func`.

    With `out_names`, one for each tensor-like return, the returns keep their own names.
    """
    if any(result.is_write for result in func.returns):
        raise VariantError(f"{func} cannot get an out variant: it returns a written argument")
    tensors = {index: each for index, each in enumerate(func.returns) if each.type.is_tensor_like()}
    if not tensors:
        raise VariantError(f"{func} cannot get an out variant: it returns no tensor")
    numbered = ["out"] if len(func.returns) == 1 else [f"out{index}" for index in tensors]
    names = _choose_out_names(func, out_names, numbered)
    aliases = list(itertools.islice(_unused_aliases(func), len(func.returns)))
    outs = [
        Argument(name, result.type, None, Annotation((aliases[index],), is_write=True))
        for name, (index, result) in zip(names, tensors.items(), strict=True)
    ]
    if any(result.type != TENSOR for result in func.returns):
        return [result for result in func.returns if not result.type.is_tensor_like()], outs
    returns = [
        Return(None if out_names is None else result.name, TENSOR, out.annotation)
        for result, out in zip(func.returns, outs, strict=True)
    ]
    return returns, outs


def self_to_out_signature(
    func: FunctionSchema, out_names: Sequence[str] | None = None
) -> FunctionSchema:
    """The out variant of an in-place schema."""
    _require_kind(func, SchemaKind.inplace)
    target = func.arguments.flat_positional[0]
    (name,) = _choose_out_names(func, out_names, ["out"])
    out = Argument(name, target.type, None, target.annotation)
    return _with_outs(func, _annotate_first(func.arguments, None), func.returns, [out])


def functional_to_out_signature(
    func: FunctionSchema, out_names: Sequence[str] | None = None
) -> FunctionSchema:
    """The out variant of a functional schema."""
    _require_kind(func, SchemaKind.functional)
    return _with_outs(func, func.arguments, *generate_out_args_from_schema(func, out_names))


def mutable_to_out_signature(
    func: FunctionSchema, out_names: Sequence[str] | None = None
) -> FunctionSchema:
    """The out variant of a mutable schema, which goes on writing to the same arguments."""
    _require_kind(func, SchemaKind.mutable)
    return _with_outs(func, func.arguments, *generate_out_args_from_schema(func, out_names))


def functional_to_inplace_signature(func: FunctionSchema) -> FunctionSchema:
    """The variant of a functional schema that stores its result in its first argument."""
    _require_kind(func, SchemaKind.functional)
    name = func.name.name
    if name.dunder_method and name.base not in AUGMENTED_OPERATORS:
        raise VariantError(f"{func} cannot get an in-place variant: Python has no such operator")
    first_types = [argument.type for argument in func.arguments.flat_positional[:1]]
    return_types = [result.type for result in func.returns]
    if first_types != return_types or first_types not in _INPLACE_TARGETS:
        raise VariantError(
            f"{func} cannot get an in-place variant: its first argument and its only result "
            "must both be Tensor or Tensor[]"
        )
    viewed = func.returns[0].annotation
    annotation = Annotation(viewed.alias_set if viewed else (next(_unused_aliases(func)),), True)
    return FunctionSchema(
        replace(func.name, name=replace(name, inplace=True, functional_overload=False)),
        _annotate_first(func.arguments.without_tensor_options(), annotation),
        (Return(None, TENSOR, annotation),) if return_types == [TENSOR] else (),
        func.namespace,
    )


def writing_to_functional_signature(func: FunctionSchema) -> FunctionSchema:
    """The variant of an in-place, mutable or out schema that returns what `func` writes."""
    _require_kind(func, SchemaKind.inplace, SchemaKind.mutable, SchemaKind.out)
    is_mutable = func.kind() is SchemaKind.mutable
    name = replace(func.name.name, inplace=False, functional_overload=is_mutable)
    overload_name = func.name.overload_name
    if func.is_out_fn():
        overload_name = "" if overload_name == "out" else overload_name.removesuffix("_out")
    returns = [Return(result.name, result.type) for result in func.returns]
    returns += [Return(f"{each.name}_out", each.type) for each in func.unreturned_writes()]
    return FunctionSchema(
        OperatorName(name, overload_name),
        func.arguments.functional(),
        tuple(returns),
        func.namespace,
    )


_INPLACE_TARGETS = ([TENSOR], [ListType(TENSOR)])
_OUT_RULES = {
    SchemaKind.functional: functional_to_out_signature,
    SchemaKind.inplace: self_to_out_signature,
    SchemaKind.mutable: mutable_to_out_signature,
}


def generate_function(
    f: NativeFunction,
    k: SchemaKind,
    *,
    overload_name: str | None = None,
    out_names: Sequence[str] | None = None,
) -> tuple[NativeFunction, KernelIndices]:
    """The out or functional variant of `f`, and the index entry of its kernel.

    `overload_name` and `out_names` replace the regular names, as `max.dim_max` needs.
    """
    if k is SchemaKind.out:
        _require_kind(f.func, *_OUT_RULES)
        schema = _OUT_RULES[f.func.kind()](f.func, out_names)
    elif k is not SchemaKind.functional:
        raise VariantError(f"expected SchemaKind.out or SchemaKind.functional, found {k}")
    elif out_names is not None:
        raise VariantError(f"a functional variant has no outs to name {list(out_names)}")
    else:
        schema = writing_to_functional_signature(f.func)
    function = _generated(f, schema, overload_name)
    name = function.func.name
    kernel = name.unambiguous_name() if k is SchemaKind.out else str(name.name)
    kernel += "_symint" * f.func.has_symint()
    entry = {name: BackendMetadata(kernel)}
    return function, {DispatchKey.CompositeExplicitAutograd: entry}


def generate_inplace_function(
    f: NativeFunction, *, overload_name: str | None = None
) -> NativeFunction:
    """The in-place variant of the functional `f`."""
    return _generated(f, functional_to_inplace_signature(f.func), overload_name)


def pre_group_native_functions(
    native_functions: Iterable[NativeFunction],
) -> dict[FunctionSchema, Family]:
    """Sort functions into families, keyed by the signature that their members share."""
    families: dict[FunctionSchema, Family] = {}
    for function in native_functions:
        family = families.setdefault(function.func.signature(), {})
        kind = function.func.kind()
        if kind in family:
            raise VariantError(f"{function.func} is the same variant as {family[kind].func}")
        family[kind] = function
    return families


def add_generated_native_functions(rs: list[NativeFunction], indices: KernelIndices) -> None:
    """Add the variants that the families in `rs` lack. After an error, nothing has been added."""
    families = pre_group_native_functions(rs).values()
    additions = [addition for family in families for addition in _missing_variants(family)]
    for function, index in additions:
        rs.append(function)
        for key, entry in index.items():
            indices.setdefault(key, {}).update(entry)


def _missing_variants(family: Family) -> Iterator[tuple[NativeFunction, KernelIndices]]:
    if _needs_no_variants(list(family.values())):
        return
    source = next(family[kind] for kind in _SOURCE_PREFERENCE if kind in family)
    if family.keys() == {SchemaKind.out}:
        if str(source.func.name) in OUT_OPS_THAT_DONT_GET_GROUPED_PROPERLY:
            return
        raise VariantError(f"{source.func} is an out variant of no declared operator")
    if SchemaKind.out not in family:
        if not _wants_out_variant(source):
            return
        yield generate_function(source, SchemaKind.out)
    if SchemaKind.functional not in family:
        yield generate_function(source, SchemaKind.functional)


def _needs_no_variants(members: list[NativeFunction]) -> bool:
    if all(member.manual_cpp_binding for member in members):
        return True
    # `set_` changes what its argument views, yet functionalization needs its variants.
    if any(member.is_view_op and str(member.func.name.name) != "set_" for member in members):
        return True
    return all(
        member.has_composite_implicit_autograd_kernel and "core" not in member.tags
        for member in members
    )


def _wants_out_variant(source: NativeFunction) -> bool:
    schema = source.func
    returns_tensor = any(result.type.is_tensor_like() for result in schema.returns)
    if returns_tensor or schema.kind() is SchemaKind.inplace:
        return any("out" in name.overload_name.split("_") for name in source.autogen)
    if schema.returns and str(schema.name) not in FUNCTIONAL_OPS_THAT_CANNOT_GET_AN_OUT_VARIANT:
        raise VariantError(
            f"{schema} returns no tensor, so it cannot get an out variant; if that is intended, "
            "add it to FUNCTIONAL_OPS_THAT_CANNOT_GET_AN_OUT_VARIANT"
        )
    return False


def _generated(
    source: NativeFunction, schema: FunctionSchema, overload_name: str | None
) -> NativeFunction:
    if overload_name is not None:
        schema = replace(schema, name=OperatorName(schema.name.name, overload_name))
    return NativeFunction(
        schema,
        tags=implied_tags(schema) | {GENERATED_TAG} | (_INHERITED_TAGS & source.tags),
        has_composite_explicit_autograd_kernel=True,
        device_guard=False,
        device_check=DeviceCheckType.NoCheck,
        loc=source.loc,
        is_abstract=source.is_abstract,
        use_const_ref_for_mutable_tensors=source.use_const_ref_for_mutable_tensors,
    )


def _require_kind(schema: FunctionSchema, *kinds: SchemaKind) -> None:
    if schema.kind() not in kinds:
        expected = " or ".join(kind.name for kind in kinds)
        raise VariantError(f"expected a schema of kind {expected}, found {schema}")


def _choose_out_names(
    schema: FunctionSchema, chosen: Sequence[str] | None, regular: list[str]
) -> Sequence[str]:
    if chosen is None:
        return regular
    if isinstance(chosen, str) or len(chosen) != len(regular):
        raise VariantError(f"{schema} needs a list of {len(regular)} out names, found {chosen!r}")
    return chosen


def _unused_aliases(schema: FunctionSchema) -> Iterator[str]:
    annotations = [each.annotation for each in schema.arguments.flat_all if each.annotation]
    used = {alias for annotation in annotations for alias in annotation.alias_set}
    numbered = map("a{}".format, itertools.count())
    return (each for each in itertools.chain(string.ascii_lowercase, numbered) if each not in used)


def _annotate_first(arguments: Arguments, annotation: Annotation | None) -> Arguments:
    first, *rest = arguments.flat_positional
    return replace(arguments, flat_positional=(replace(first, annotation=annotation), *rest))


def _with_outs(
    source: FunctionSchema, inputs: Arguments, returns: Sequence[Return], outs: Sequence[Argument]
) -> FunctionSchema:
    name = OperatorName(
        replace(source.name.name, inplace=False, functional_overload=False),
        get_expected_out_variant_overload_name(source.name.overload_name),
    )
    arguments = replace(inputs.without_tensor_options(), out=tuple(outs))
    return FunctionSchema(name, arguments, tuple(returns), source.namespace)
