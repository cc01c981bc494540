"""Declared operators, and the families that their variants form."""

from __future__ import annotations

import enum
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from opweave.schema.errors import SchemaError, VariantError
from opweave.schema.model import FunctionSchema, SchemaKind
from opweave.schema.names import OperatorName

GENERATED_TAG = "generated"
_KIND_TAGS = {SchemaKind.inplace: "inplace", SchemaKind.out: "out"}
_FLAGS = (
    "manual_cpp_binding",
    "structured",
    "device_guard",
    "use_const_ref_for_mutable_tensors",
    "manual_kernel_registration",
)
_TEXTS = ("python_module", "category_override", "structured_inherits")
_FIELDS = {
    *("func", "variants", "dispatch", "tags", "autogen", "device_check", "__line__"),
    *("structured_delegate", "cpp_no_default_args", "precomputed", "ufunc_inner_loop"),
    *_FLAGS,
    *_TEXTS,
}
_DENSE_KEYS = ("CPU", "CUDA", "MPS", "XPU", "MTIA")
# These may move their argument's memory, but leave it no view of another.
_RESIZING = ("resize_", "resize_as_")


class DispatchKey(enum.StrEnum):
    """The keys that declarations name. Indices take the name of any key."""

    CPU = "CPU"
    CUDA = "CUDA"
    MPS = "MPS"
    XPU = "XPU"
    MTIA = "MTIA"
    Meta = "Meta"
    QuantizedCPU = "QuantizedCPU"
    QuantizedCUDA = "QuantizedCUDA"
    QuantizedMeta = "QuantizedMeta"
    SparseCPU = "SparseCPU"
    SparseCUDA = "SparseCUDA"
    SparseMPS = "SparseMPS"
    SparseMeta = "SparseMeta"
    SparseCsrCPU = "SparseCsrCPU"
    SparseCsrCUDA = "SparseCsrCUDA"
    SparseCsrMPS = "SparseCsrMPS"
    SparseCsrMeta = "SparseCsrMeta"
    NestedTensorCPU = "NestedTensorCPU"
    NestedTensorCUDA = "NestedTensorCUDA"
    NestedTensorHPU = "NestedTensorHPU"
    NestedTensorMeta = "NestedTensorMeta"
    MkldnnCPU = "MkldnnCPU"
    ZeroTensor = "ZeroTensor"
    CompositeImplicitAutograd = "CompositeImplicitAutograd"
    CompositeImplicitAutogradNestedTensor = "CompositeImplicitAutogradNestedTensor"
    CompositeExplicitAutograd = "CompositeExplicitAutograd"
    CompositeExplicitAutogradNonFunctional = "CompositeExplicitAutogradNonFunctional"


class Variant(enum.Enum):
    """How an operator is offered: as `torch.f(x)` or as `x.f()`."""

    function = enum.auto()
    method = enum.auto()


class DeviceCheckType(enum.Enum):
    """Whether all tensor arguments must be on one device."""

    NoCheck = enum.auto()
    ExactSame = enum.auto()


@dataclass(frozen=True)
class Location:
    """Where an operator was declared."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True)
class BackendMetadata:
    """The kernel of one operator for one dispatch key."""

    kernel: str
    structured: bool = False


KernelIndices = dict[str, dict[OperatorName, BackendMetadata]]


@dataclass(frozen=True)
class NativeFunction:
    """A schema with the facts declared beside it. `autogen` names the variants it asks for."""

    func: FunctionSchema
    tags: frozenset[str] = frozenset()
    variants: frozenset[Variant] = frozenset({Variant.function})
    autogen: tuple[OperatorName, ...] = ()
    has_composite_implicit_autograd_kernel: bool = False
    has_composite_explicit_autograd_kernel: bool = False
    manual_cpp_binding: bool = False
    structured: bool = False
    device_guard: bool = True
    device_check: DeviceCheckType = DeviceCheckType.ExactSame
    loc: Location | None = None
    has_composite_implicit_autograd_nested_tensor_kernel: bool = False
    has_composite_explicit_autograd_non_functional_kernel: bool = False
    # Whether its kernel depends on the backend, or at least is no implicit composite.
    is_abstract: bool = True
    structured_delegate: OperatorName | None = None
    # The rest concerns bindings and kernels in C++, and is kept as it was written.
    python_module: str | None = None
    category_override: str | None = None
    structured_inherits: str | None = None
    use_const_ref_for_mutable_tensors: bool = False
    manual_kernel_registration: bool = False
    cpp_no_default_args: frozenset[str] = frozenset()
    precomputed: Sequence[str] | None = field(default=None, compare=False)
    ufunc_inner_loop: Mapping[str, str] = field(default_factory=dict, compare=False)

    @property
    def namespace(self) -> str:
        return self.func.namespace or "aten"

    @property
    def root_name(self) -> str:
        return self.func.name.name.base

    @property
    def part_of_structured_group(self) -> bool:
        return self.structured or self.structured_delegate is not None

    @property
    def has_composite_kernel(self) -> bool:
        return (
            self.has_composite_implicit_autograd_kernel
            or self.has_composite_explicit_autograd_kernel
            or self.has_composite_explicit_autograd_non_functional_kernel
        )

    @property
    def is_generated(self) -> bool:
        return GENERATED_TAG in self.tags

    @property
    def is_view_op(self) -> bool:
        rearranges = "inplace_view" in self.tags and str(self.func.name) not in _RESIZING
        return self.func.is_view or rearranges

    @staticmethod
    def from_yaml(
        ei: Mapping[str, Any], loc: Location, valid_tags: Collection[str]
    ) -> tuple[NativeFunction, KernelIndices]:
        """Read one entry in the format of `native_functions.yaml`, and index its kernels."""
        try:
            return _read_entry(ei, loc, valid_tags)
        except SchemaError as error:
            raise SchemaError(f"{loc}: {error}") from None


@dataclass(frozen=True)
class NativeFunctionsGroup:
    """A functional operator with its other variants."""

    functional: NativeFunction
    inplace: NativeFunction | None = None
    mutable: NativeFunction | None = None
    out: NativeFunction | None = None

    def __post_init__(self) -> None:
        signature = self.signature()
        for kind in SchemaKind:
            member = getattr(self, kind.name)
            if member is None:
                continue
            if member.func.kind() is not kind:
                raise VariantError(f"expected a schema of kind {kind.name}, found {member.func}")
            if member.func.signature() != signature:
                raise VariantError(f"{member.func} is not a variant of {self.functional.func}")

    @staticmethod
    def from_dict(d: Mapping[SchemaKind, NativeFunction]) -> NativeFunctionsGroup | None:
        """The group of one family, or None if it has no functional variant."""
        if SchemaKind.functional not in d:
            return None
        return NativeFunctionsGroup(**{kind.name: member for kind, member in d.items()})

    def signature(self) -> FunctionSchema:
        return self.functional.func.signature()

    def functions(self) -> Iterator[NativeFunction]:
        members = (self.functional, self.out, self.inplace, self.mutable)
        return (member for member in members if member is not None)


def implied_tags(schema: FunctionSchema) -> frozenset[str]:
    """The tags that a built-in operator has without declaring them."""
    kind_tag = _KIND_TAGS.get(schema.kind())
    return frozenset({"pt2_compliant_tag", *([kind_tag] if kind_tag else [])})


def _read_entry(
    entry: Mapping[str, Any], loc: Location, valid_tags: Collection[str]
) -> tuple[NativeFunction, KernelIndices]:
    _check_known(entry, _FIELDS, "fields")
    if not isinstance(entry.get("func"), str):
        raise SchemaError("expected a schema in the field 'func'")
    schema = FunctionSchema.parse(entry["func"])
    tags = _words(entry.get("tags", []))
    variants = _words(entry.get("variants", "function"))
    device_check = str(entry.get("device_check", "ExactSame"))
    _check_known(tags, valid_tags, "tags")
    _check_known(variants, Variant.__members__, "variants")
    _check_known([device_check], DeviceCheckType.__members__, "device checks")
    flags = {name: entry[name] for name in _FLAGS if name in entry}
    if not all(isinstance(value, bool) for value in flags.values()):
        raise SchemaError(f"expected True or False for each of {flags}")
    texts = {name: entry[name] for name in (*_TEXTS, "structured_delegate") if name in entry}
    if not all(isinstance(value, str) for value in texts.values()):
        raise SchemaError(f"expected a name for each of {texts}")
    if "structured_delegate" in texts:
        texts["structured_delegate"] = OperatorName.parse(texts["structured_delegate"])
    indices = _read_dispatch(entry, schema)
    function = NativeFunction(
        schema,
        tags=frozenset(tags) | implied_tags(schema).intersection(valid_tags),
        variants=frozenset(Variant[name] for name in variants),
        autogen=tuple(map(OperatorName.parse, _words(entry.get("autogen", [])))),
        has_composite_implicit_autograd_kernel=DispatchKey.CompositeImplicitAutograd in indices,
        has_composite_explicit_autograd_kernel=DispatchKey.CompositeExplicitAutograd in indices,
        device_check=DeviceCheckType[device_check],
        loc=loc,
        has_composite_implicit_autograd_nested_tensor_kernel=(
            DispatchKey.CompositeImplicitAutogradNestedTensor in indices
        ),
        has_composite_explicit_autograd_non_functional_kernel=(
            DispatchKey.CompositeExplicitAutogradNonFunctional in indices
        ),
        is_abstract=not indices or any("CompositeImplicit" not in key for key in indices),
        cpp_no_default_args=frozenset(_words(entry.get("cpp_no_default_args", []))),
        precomputed=entry.get("precomputed"),
        ufunc_inner_loop=entry.get("ufunc_inner_loop", {}),
        **texts,
        **flags,
    )
    return function, indices


def _read_dispatch(entry: Mapping[str, Any], schema: FunctionSchema) -> KernelIndices:
    is_structured = entry.get("structured", False)
    has_kernel_elsewhere = is_structured or "structured_delegate" in entry
    kernel = f"{schema.name.name}{'_out' * schema.is_out_fn()}"
    implicit = {DispatchKey.CompositeImplicitAutograd: kernel}
    table = entry.get("dispatch", {} if has_kernel_elsewhere else implicit)
    if not isinstance(table, Mapping):
        raise SchemaError(f"expected a table of kernels in the field 'dispatch', found {table!r}")
    kernels = {
        key: name for keys, name in table.items() if keys != "__line__" for key in _words(keys)
    }
    if "ufunc_inner_loop" in entry:
        kernels = {key: f"ufunc_{schema.name.name}_{key}" for key in ("CPU", "CUDA")} | kernels
    return {
        key: {schema.name: BackendMetadata(kernel, is_structured and key in _DENSE_KEYS)}
        for key, kernel in kernels.items()
    }


def _words(value: object) -> list[str]:
    """The names in a field, which lists them or separates them with commas."""
    if isinstance(value, str):
        return value.replace(",", " ").split()
    if isinstance(value, list | tuple) and all(isinstance(word, str) for word in value):
        return list(value)
    raise SchemaError(f"expected a name or a list of names, found {value!r}")


def _check_known(names: Collection[str], known: Collection[str], what: str) -> None:
    if unknown := [name for name in names if name not in known]:
        raise SchemaError(f"unsupported {what} {unknown}; expected some of {sorted(known)}")
