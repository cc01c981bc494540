"""Finds out whether what a trace assumed about sizes matters, by trying sizes that break it.

Code asks many questions about sizes whose answers change nothing, such as `length > 1` before a
short cut, and others that only refuse bad inputs. The rest make a graph wrong at other sizes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from opweave.autograd import no_grad
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.tags import Tag
from opweave.core.generator import default_generator
from opweave.core.symbolic import Expr, Guard, Symbol, Term, evaluate, free_symbols
from opweave.core.tensor import Tensor
from opweave.export.dynamic_shapes import ConstraintViolationError, Dim
from opweave.export.graph_signature import OutputKind
from opweave.export.tracing import Trace, attributes_kept, flat_caller
from opweave.fake import FakeTensorMode

Bindings = dict[Symbol, int]
Run = Callable[[list[Any]], Sequence[Any]]
# Beyond this size the model runs only on fakes, to see whether it refuses.
LARGEST_PROBE = 4096
REFUSALS = (RuntimeError, ValueError, IndexError, AssertionError, ArithmeticError)


def _holds(guard: Guard, bindings: Bindings) -> bool:
    try:
        return bool(evaluate(guard.expr, bindings))
    except (ArithmeticError, ValueError):
        return False


def _literals(term: Term) -> set[int]:
    if isinstance(term, Expr):
        return set().union(*map(_literals, term.args))
    return {abs(int(term))} if np.isfinite(term) else set()


def with_sizes(trace: Trace, changes: Mapping[Symbol, int]) -> Bindings | None:
    """The traced sizes with some changed, and those that follow from them. None if out of range."""
    env = trace.sizes.env
    bindings: Bindings = {symbol: int(env.hints[symbol]) for symbol in trace.sizes.sources}
    bindings |= changes
    for symbol in bindings:
        if symbol not in changes and symbol in env.replacements:
            bindings[symbol] = evaluate(env.simplify(symbol), bindings)
    ranges = env.declared_ranges
    in_range = all(ranges[s][0] <= size <= ranges[s][1] for s, size in bindings.items())
    declared = env.guards[: trace.sizes.declared_guards]
    return bindings if in_range and all(_holds(x, bindings) for x in declared) else None


def _varied(trace: Trace, guard: Guard) -> list[Symbol]:
    """The symbols to change. An axis without a name may follow others, as its label then says."""
    sizes, symbols = trace.sizes, set[Symbol]()
    for symbol in guard.expr.free_symbols:
        is_named = isinstance(sizes.sources[symbol].request, Dim)
        symbols |= {symbol} if is_named else free_symbols(sizes.env.simplify(symbol))
    return sorted(symbols, key=lambda each: each.key)


def _counterexamples(trace: Trace, guard: Guard) -> list[Bindings]:
    """Sizes that break `guard` and no earlier one: those nearest the example, and the smallest.

    The model may refuse one of the two for another reason, or agree there by chance.
    """
    env, literals, symbols = trace.sizes.env, _literals(guard.expr), _varied(trace, guard)
    centres = {*literals, *(int(env.hints[each]) for each in symbols)}
    centres |= {a * b for a in literals for b in literals}
    near = {centre + step for centre in centres for step in range(-2, 3)}
    earlier = [each for each in env.guards[: env.guards.index(guard)] if each not in trace.harmless]
    found = []
    for value in sorted({*range(17), *near, *(2**n for n in range(4, 21))}):
        for changes in [*({each: value} for each in symbols), dict.fromkeys(symbols, value)]:
            bindings = with_sizes(trace, changes)
            if bindings and not _holds(guard, bindings):
                found.append(bindings)
    found = [x for x in found if all(_holds(each, x) for each in earlier)]
    found = [x for x in found if all(x.values())] or found

    def distance(bindings: Bindings) -> float:
        return sum(abs(size - env.hints[symbol]) for symbol, size in bindings.items())

    return [min(found, key=distance), found[0]] if found else []


def _resized(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """The example cut or repeated, so that its values stay valid, such as token numbers."""
    if not tensor.numel():
        return tensor.new_zeros(shape)
    for dim, size in enumerate(shape):
        if size != tensor._shape[dim]:
            tensor = tensor.index_select(dim, aten.arange(size) % tensor._shape[dim])
    return tensor.detach().clone()


def inputs_at(trace: Trace, bindings: Bindings) -> list[Any]:
    return [
        _resized(leaf, trace.sizes.shape_at(i, leaf, bindings))
        if isinstance(leaf, Tensor)
        else leaf
        for i, leaf in enumerate(trace.example.leaves)
    ]


def eager_runner(model: Any, trace: Trace) -> Run:
    """Calls the model on flat inputs, and leaves it, them and the random state as they were."""
    specs = trace.signature.output_specs
    paths = [x.target for x in specs if x.target and x.kind is not OutputKind.USER_INPUT_MUTATION]
    written = [trace.held[path].tensor for path in paths]
    if getattr(model, "training", False):
        written += list(model.buffers())

    def run(leaves: list[Any]) -> Sequence[Any]:
        with no_grad(), attributes_kept(model):
            saved, random_state = [each.clone() for each in written], default_generator.get_state()
            try:
                copies = [each.clone() if isinstance(each, Tensor) else each for each in leaves]
                results = flat_caller(model, trace.example)(copies)[0]
                return [each.clone() if isinstance(each, Tensor) else each for each in results]
            finally:
                default_generator.set_state(random_state)
                for tensor, before in zip(written, saved, strict=True):
                    tensor.copy_(before)

    return run


def is_random(trace: Trace) -> bool:
    def draws(node: Any) -> bool:
        if Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
            return False
        names = [each.name for each in node.target._schema.arguments]
        given = {"dropout_p": 0} if "dropout_p" in names else {}
        given |= dict(zip(names, node.args, strict=False)) | node.kwargs
        return all(given.get(name, True) for name in ("train", "training", "dropout_p"))

    graphs = (each.graph for each in trace.graph_module.modules())
    return any(draws(node) for graph in graphs for node in graph.nodes)


class Difference(NamedTuple):
    largest: float
    is_acceptable: bool


def difference(actual: Any, expected: Any, *, shapes_only: bool = False) -> Difference:
    """How far apart two results are, and whether rounding explains that."""
    if not isinstance(expected, Tensor):
        value = actual.item() if isinstance(actual, Tensor) else actual
        is_same = value == expected or (type(expected) is float and np.isclose(value, expected))
        return Difference(0 if is_same else np.inf, bool(is_same))
    if not isinstance(actual, Tensor) or actual._shape != expected._shape:
        return Difference(np.inf, False)
    if shapes_only or not expected.numel():
        return Difference(0, True)
    wide = np.complex128 if expected.is_complex() else np.float64
    got, want = actual._array.astype(wide), expected._array.astype(wide)
    with np.errstate(all="ignore"):
        errors = np.where((got == want) | (np.isnan(got) & np.isnan(want)), 0, abs(got - want))
    largest = float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max())
    if expected._dtype.kind not in "fc":
        return Difference(largest, largest == 0)
    tolerance = 3e-2 if expected._dtype.itemsize < 4 else 1e-3
    # Masks put huge numbers among ordinary ones, so the scale is the typical size.
    size = np.nan_to_num(np.abs(want), nan=0, posinf=0)
    allowed = tolerance * (size + np.median(size[size > 0] if size.any() else size) + 1e-3)
    return Difference(largest, bool(np.all(errors <= allowed)))


def _refuses_fakes(trace: Trace, model: Any, bindings: Bindings) -> bool:
    with FakeTensorMode(allow_non_fake_inputs=True), attributes_kept(model), no_grad():
        leaves = [
            x.new_empty(trace.sizes.shape_at(i, x, bindings)) if isinstance(x, Tensor) else x
            for i, x in enumerate(trace.example.leaves)
        ]
        try:
            flat_caller(model, trace.example)(leaves)
        except REFUSALS as error:
            return "data" not in str(error)
    return False


def _agrees(trace: Trace, reference: Run, run: Run, bindings: Bindings) -> bool | None:
    """Whether the graph does what the model does at these sizes. None if the model refuses."""
    leaves = inputs_at(trace, bindings)
    try:
        expected = reference(leaves)
    except REFUSALS:
        return None
    try:
        actual = run(leaves)
    except REFUSALS:
        return False
    shapes_only = is_random(trace)
    return len(actual) == len(expected) and all(
        difference(*pair, shapes_only=shapes_only).is_acceptable
        for pair in zip(actual, expected, strict=True)
    )


def violations(trace: Trace, model: Any, run: Run) -> Iterator[tuple[Guard, Bindings]]:
    """The guards at whose other side `run` is wrong, each with sizes that show it.

    Those that change nothing join `trace.harmless`. Empty inputs are tried, but never reported.
    """
    reference, verdicts = eager_runner(model, trace), dict[tuple[int, ...], bool | None]()

    def verdict(bindings: Bindings) -> bool | None:
        if (key := tuple(bindings.values())) not in verdicts:
            if max(key) > LARGEST_PROBE or prod(key) > LARGEST_PROBE**2:
                verdicts[key] = None if _refuses_fakes(trace, model, bindings) else False
            else:
                verdicts[key] = _agrees(trace, reference, run, bindings)
        return verdicts[key]

    for guard in trace.sizes.env.guards[trace.sizes.declared_guards :]:
        if guard in trace.harmless or all(map(trace.sizes.is_fixed, guard.expr.free_symbols)):
            continue
        tried = _counterexamples(trace, guard)
        if (wrong := next((each for each in tried if verdict(each) is False), None)) is None:
            trace.harmless += [guard] * any(map(verdict, tried))
        elif all(wrong.values()):
            yield guard, wrong


def refuse(guard: Guard, bindings: Bindings) -> ConstraintViolationError:
    sizes = ", ".join(f"{s} = {n}" for s, n in bindings.items() if s in guard.expr.free_symbols)
    return ConstraintViolationError(
        f"{guard.filename}:{guard.lineno} assumes that {guard.expr}, so the graph would not hold "
        f"for {sizes}. Give axes that must be equal one name, limit an axis with "
        "Dim(min=, max=), or branch with torch.cond"
    )
