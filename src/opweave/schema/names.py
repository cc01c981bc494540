"""The names of operators."""

from __future__ import annotations

from dataclasses import dataclass

from opweave.schema.errors import SchemaError, check_identifier

# Python's operators that have an in-place form: `__and__` has `__iand__`.
AUGMENTED_OPERATORS = frozenset(
    {"add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "matmul"}
    | {"lshift", "rshift", "and", "or", "xor"}
)
_FUNCTIONAL_SUFFIX = "_functional"


@dataclass(frozen=True)
class BaseOperatorName:
    """A name without its overload. `add`, `add_`, `__add__` and `__iadd__` share a `base`."""

    base: str
    inplace: bool = False
    dunder_method: bool = False
    functional_overload: bool = False

    def __post_init__(self) -> None:
        check_identifier(str(self), "the operator's name")
        if self.dunder_method and self.inplace and self.base not in AUGMENTED_OPERATORS:
            raise SchemaError(f"__{self.base}__ has no in-place form")

    @staticmethod
    def parse(text: str) -> BaseOperatorName:
        if len(text) > 4 and text.startswith("__") and text.endswith("__"):
            base = text[2:-2]
            inplace = base.startswith("i") and base[1:] in AUGMENTED_OPERATORS
            return BaseOperatorName(base[1:] if inplace else base, inplace, dunder_method=True)
        if text.endswith(_FUNCTIONAL_SUFFIX):
            return BaseOperatorName(text.removesuffix(_FUNCTIONAL_SUFFIX), functional_overload=True)
        return BaseOperatorName(text.removesuffix("_"), inplace=text.endswith("_"))

    def __str__(self) -> str:
        if self.dunder_method:
            return f"__{'i' * self.inplace}{self.base}__"
        return self.base + _FUNCTIONAL_SUFFIX * self.functional_overload + "_" * self.inplace


@dataclass(frozen=True)
class OperatorName:
    """A name such as `add.Tensor`. The unnamed overload has an empty `overload_name`."""

    name: BaseOperatorName
    overload_name: str = ""

    def __post_init__(self) -> None:
        overload = self.overload_name
        if overload:
            check_identifier(overload, "the overload's name")
        # Overloads are attributes of their packet, where these names mean something else.
        if overload == "default" or overload.startswith("__"):
            raise SchemaError(f"expected another overload name: {overload!r} is reserved")

    @staticmethod
    def parse(text: str) -> OperatorName:
        name, _, overload_name = text.partition(".")
        return OperatorName(BaseOperatorName.parse(name), overload_name)

    def unambiguous_name(self) -> str:
        """The name as one identifier: `add_Tensor`."""
        return str(self).replace(".", "_")

    def __str__(self) -> str:
        return f"{self.name}.{self.overload_name}" if self.overload_name else str(self.name)
