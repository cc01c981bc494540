"""The types of arguments and returns, and their alias annotations."""

from __future__ import annotations

from dataclasses import dataclass

from opweave.schema.errors import SchemaError, check_identifier

BASE_TYPE_NAMES = frozenset(
    {
        *("Tensor", "Scalar", "int", "float", "bool", "complex", "str"),
        *("SymInt", "SymFloat", "SymBool", "DeviceIndex", "Dimname", "DimVector"),
        *("ScalarType", "Layout", "Device", "MemoryFormat", "QScheme"),
        *("Generator", "Storage", "Stream", "Any", "PyObject", "NoneType"),
    }
)
CLASS_PREFIX = "__torch__.torch.classes."
MAX_LIST_SIZE = 1024
_PARAMETER_COUNTS = {"Dict": 2, "Future": 1, "RRef": 1, "Await": 1}


class Type:
    """The type of an argument or a return."""

    __slots__ = ()

    def innermost(self) -> Type:
        """This type without its list and optional wrappers."""
        return self

    def is_tensor_like(self) -> bool:
        """Whether this is `Tensor`, possibly inside lists and optionals."""
        return self.innermost() == TENSOR

    def is_symint_like(self) -> bool:
        """Whether this is `SymInt`, possibly inside lists and optionals."""
        return self.innermost() == BaseType("SymInt")

    def is_nullable(self) -> bool:
        return isinstance(self, OptionalType)

    def is_list_like(self) -> ListType | None:
        """The list that this type is, looking through an optional."""
        required = self.elem if isinstance(self, OptionalType) else self
        return required if isinstance(required, ListType) else None


@dataclass(frozen=True)
class BaseType(Type):
    """A built-in type such as `Tensor` or `SymInt`."""

    name: str

    def __post_init__(self) -> None:
        if self.name not in BASE_TYPE_NAMES:
            raise SchemaError(f"expected a type such as Tensor or int, found {self.name!r}")

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class OptionalType(Type):
    """`elem?`: a value of `elem`, or None."""

    elem: Type

    def innermost(self) -> Type:
        return self.elem.innermost()

    def __str__(self) -> str:
        return f"{self.elem}?"


@dataclass(frozen=True)
class ListType(Type):
    """`elem[]`, or `elem[size]`, where one value may stand for `size` copies of itself."""

    elem: Type
    size: int | None = None

    def __post_init__(self) -> None:
        if self.size is not None and not 0 <= self.size <= MAX_LIST_SIZE:
            raise SchemaError(f"expected a list size from 0 to {MAX_LIST_SIZE}, found {self.size}")

    def innermost(self) -> Type:
        return self.elem.innermost()

    def __str__(self) -> str:
        return f"{self.elem}[{'' if self.size is None else self.size}]"


@dataclass(frozen=True)
class ClassType(Type):
    """A script class. `name` is the `ns.Name` of `__torch__.torch.classes.ns.Name`."""

    name: str

    def __post_init__(self) -> None:
        for part in self.name.split("."):
            check_identifier(part, "part of a class name")

    def __str__(self) -> str:
        return CLASS_PREFIX + self.name


@dataclass(frozen=True)
class GenericType(Type):
    """A type with parameters, such as `Dict(str, Tensor)`. A tuple has the empty name."""

    name: str
    parameters: tuple[Type, ...]

    def __post_init__(self) -> None:
        if self.name and _PARAMETER_COUNTS.get(self.name) != len(self.parameters):
            raise SchemaError(f"expected Dict(K, V), Future(T), RRef(T) or Await(T), found {self}")

    @staticmethod
    def is_known(name: str) -> bool:
        return name in _PARAMETER_COUNTS

    def __str__(self) -> str:
        return f"{self.name}({', '.join(map(str, self.parameters))})"


@dataclass(frozen=True)
class Annotation:
    """Which memory a value shares, and whether the operator writes to it.

    Values that name the same alias set may share memory; `*` may share with anything.
    `Tensor(a -> *)` joins `alias_set_after` during the call, and `Tensor!` is written but
    names no set. In `Tensor(a)[]` the annotation describes the elements; in `Tensor[](a)`,
    which sets `on_container`, the list itself.
    """

    alias_set: tuple[str, ...]
    is_write: bool = False
    alias_set_after: tuple[str, ...] = ()
    on_container: bool = False

    def __post_init__(self) -> None:
        if not self.alias_set and (self.alias_set_after or not self.is_write):
            raise SchemaError("expected an alias set in the annotation")
        for alias in self.alias_set + self.alias_set_after:
            if alias != "*":
                check_identifier(alias, "an alias set")

    def __str__(self) -> str:
        text = "|".join(self.alias_set) + "!" * self.is_write
        return f"{text} -> {'|'.join(self.alias_set_after)}" if self.alias_set_after else text


def annotated(type_: Type, annotation: Annotation | None, mark: str | None = None) -> str:
    """The text of a type with its annotation, or `mark` in the annotation's place."""
    text = str(type_)
    if annotation is None:
        return text
    if mark is None:
        mark = f"({annotation})" if annotation.alias_set else "!"
    position = len(text if annotation.on_container else str(type_.innermost()))
    return text[:position] + mark + text[position:]


TENSOR = BaseType("Tensor")
