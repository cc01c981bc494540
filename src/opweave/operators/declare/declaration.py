"""A built-in operator as it is written down: schemas, with their rules beside them.

Declaring only files the text away. It is parsed, and its variants are generated, when the
operator is first used.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypedDict, TypeVar, Unpack

from opweave.core.dispatch import namespaces, public
from opweave.core.dispatch.binding import Style
from opweave.core.dispatch.overload import OpOverload
from opweave.core.dispatch.resolution import Kernel, Layer, fallbacks
from opweave.core.dispatch.tags import Tag
from opweave.core.geometry import Shape
from opweave.core.keys import Key
from opweave.operators.declare import variants
from opweave.operators.declare.batching import BatchingRule

Rule = TypeVar("Rule", bound=Callable[..., Any])
# Whether to generate a variant, or the irregular name of its overload.
Variant = bool | str


class Expose(enum.Enum):
    """Where an operator appears, besides `ops.aten`."""

    NOWHERE = enum.auto()
    FUNCTION = enum.auto()
    METHOD = enum.auto()
    BOTH = enum.auto()


class Options(TypedDict, total=False):
    # By default both a function and a method, or only a function if there is no `Tensor self`.
    expose: Expose
    # Further public names of the same function and method.
    aliases: Sequence[str]
    # Generate the variant that writes to `self`. Its overload is named as that of `out` is.
    inplace: Variant | tuple[Variant, ...]
    # Offer the generated twin of an operator that writes to `self`, as a function and a method.
    functional: bool
    # The name of the `out=` overload if aten's is irregular: "out", or with the names of its
    # arguments, "dim_max(max, max_values)". One for each schema, in a tuple. False for none.
    out: Variant | tuple[Variant, ...]
    # False if an `out=` tensor must have the result's own dtype.
    casts: bool
    # Arguments whose memory an `out=` tensor may not share.
    apart: Sequence[str]
    # Whether an `out=` tensor supplies the `dtype` argument, as for sums.
    computes_in_out: bool
    # Generate no functional twin of an operator that writes: it is declared separately.
    alone: bool
    tags: Sequence[Tag]
    # Tensor arguments of the first schema that may be Python numbers.
    numbers: Sequence[str]


class Derivative(NamedTuple):
    """A rule for the gradients of some arguments. Its parameters name what it needs saved."""

    arguments: tuple[str, ...]
    rule: Callable[..., Any]
    # In place of the names of the rule's own parameters.
    parameters: tuple[str, ...] = ()


declared: dict[str, list[Declaration]] = {}
# The operator of each top-level function.
functions: dict[str, str] = {}


class Declaration:
    """The base of the operator families. A family supplies the kernels in `install`."""

    # Whether a view's result is cut off from its source's autograd graph.
    detaches = False

    def __init__(self, schemas: Sequence[str], **options: Unpack[Options]) -> None:
        self.schemas, self.options = schemas, options
        self.name = schemas[0].partition("(")[0].partition(".")[0]
        self.gradients: list[Derivative] | None = None
        self.decomposed: Kernel | None = None
        self.batched: BatchingRule | None = None
        self._file()

    def _file(self) -> None:
        """Enter this among the built-in operators."""
        base, options = self.name.removesuffix("_"), self.options
        declared.setdefault(base, []).append(self)
        for name in (base, f"{base}_"):
            namespaces.define_later("aten", name, partial(_define_family, base))
        self._publish(self.name, options.get("aliases", ()))
        if options.get("inplace"):
            self._publish(f"{base}_", [f"{alias}_" for alias in options.get("aliases", ())])
        if options.get("functional"):
            functions[base] = base
            public.add_method(base, public.bind(base, base, Style.METHOD))

    def _publish(self, operator: str, aliases: Sequence[str]) -> None:
        has_self = " self," in self.schemas[0] or " self)" in self.schemas[0]
        default = Expose.BOTH if has_self and operator[0] != "_" else Expose.FUNCTION
        expose = self.options.get("expose", default)
        for name in (operator, *aliases):
            if expose is Expose.BOTH or expose is Expose.FUNCTION:
                functions[name] = operator
            if expose is Expose.BOTH or expose is Expose.METHOD:
                public.add_method(name, public.bind(operator, name, Style.METHOD))

    def derivative(self, *arguments: str) -> Callable[[Rule], Rule]:
        """Declare the gradient of one argument, or those of several, returned as a tuple.

        The rule's parameters are chosen from: `grad` (of the first result) or `grads` (of all),
        `given_grads` (the same, with `None` and not zeros for results that were not used),
        `needs` (which of `arguments` are wanted), an argument's name, that name followed by
        `_shape`, `_dtype`, `_strides` or `_offset`, and `result`, `result1` and so on. Only what
        it names is kept alive. Autograd undoes broadcasting and converts the dtype.
        """

        def declare(rule: Rule) -> Rule:
            self.gradients = [*(self.gradients or ()), Derivative(arguments, rule)]
            return rule

        return declare

    def derivatives(self, /, **rules: Callable[..., Any]) -> None:
        """`derivative` for short rules. With none, the results never require grad."""
        single = (Derivative((argument,), rule) for argument, rule in rules.items())
        self.gradients = [*(self.gradients or ()), *single]

    def derivative_by(self, argument: str, operator: str, *saved: str) -> None:
        """The gradient of `argument` is an aten operator's result for `grad` and `saved`."""

        def rule(*args: Any) -> Any:
            return getattr(namespaces.aten, operator).default(*args)

        self.gradients = [*(self.gradients or ()), Derivative((argument,), rule, ("grad", *saved))]

    def decomposition(self, function: Rule) -> Rule:
        """Declare the same operator in terms of others.

        It serves wherever the operator has no rule of its own: for arguments that its kernel
        declines, for autograd if there is no derivative, and for transforms and exporters.
        """
        self.decomposed = function
        return function

    def expanded(self, *args: Any) -> Any:
        """Run the decomposition in the operator's place."""
        assert self.decomposed is not None
        return self.decomposed(*args)

    def batching(self, rule: Rule) -> Rule:
        """Declare how `vmap` runs the operator on a whole batch: see `declare.batching`."""
        self.batched = rule
        return rule

    def batching_for(self, op: OpOverload) -> BatchingRule | None:
        """The batching rule of one of this declaration's operators.

        A generated variant that writes needs none, since it calls the functional one.
        """
        return None if op.written and Tag.generated in op.tags else self.batched

    def result_shapes(self, op: OpOverload, args: Sequence[Any]) -> list[Shape | None]:
        """Check a call and give the shapes of its results, if the family can without running it."""
        return []

    def install(self, op: OpOverload) -> None:
        """Register the kernels of one of the declared schemas."""
        raise NotImplementedError

    def install_variant(self, op: OpOverload, kernel: Kernel) -> None:
        """Register the kernel that was generated for a variant."""
        op.register(Key.CompositeExplicitAutograd, kernel)


# Autograd's fallback reads the declared derivatives, which `resolve_key` should see as a kernel.
_RECORDED = Layer(lambda op, keys: fallbacks[Key.AutogradCPU].build(op, keys))  # type: ignore[union-attr]


def _for_schema(choice: Variant | tuple[Variant, ...], index: int) -> Variant:
    """A lone name is meant for the first schema, and the others get regular names."""
    if isinstance(choice, tuple):
        return choice[index]
    return choice if index == 0 else bool(choice)


def _define_family(base: str) -> None:
    for name in (base, f"{base}_"):
        namespaces.cancel_pending("aten", name)
    # Calls try overloads in order, and `normal(x, 2.0)` is not the functional form of `normal_`.
    for declaration in sorted(declared[base], key=lambda each: each.name != base):
        for index, text in enumerate(declaration.schemas):
            numbers = frozenset(declaration.options.get("numbers", ()) if index == 0 else ())
            for op, kernel in variants.define_with_variants(
                text,
                declaration.options.get("tags", ()),
                inplace=_for_schema(declaration.options.get("inplace", False), index),
                out=_for_schema(declaration.options.get("out", True), index),
                casts=declaration.options.get("casts", True),
                apart=declaration.options.get("apart", ()),
                computes_in_out=declaration.options.get("computes_in_out", False),
                alone=declaration.options.get("alone", False),
            ):
                op.declaration = declaration
                op.number_arguments = numbers - {op._schema.arguments[i].name for i in op.written}
                if declaration.gradients:
                    op.register(Key.Autograd, _RECORDED)
                if kernel is None:
                    declaration.install(op)
                else:
                    declaration.install_variant(op, kernel)
