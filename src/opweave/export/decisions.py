"""The tree of a model's questions about sizes, and the conditions that sum it up."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from opweave.core.symbolic import Expr, Guard, Term, fold
from opweave.core.symbolic.algebra import apply
from opweave.core.symbolic.regions import Region


class Tree(NamedTuple):
    """One trace: the answers that it got, each with the tree for the other answer, and its sizes.

    Sizes are refused where a tree is None, or its region is.
    """

    forks: Sequence[tuple[Guard, Tree | None]]
    region: Region | None


def _either(condition: Term, then: Term | None, otherwise: Term | None) -> Term | None:
    """A condition that is `then` or `otherwise`. None stands for one that may be anything."""
    if then is None or otherwise is None or then is otherwise:
        return otherwise if then is None else then
    if then is True or otherwise is True:
        return apply(
            "or", *((condition, otherwise) if then is True else (apply("not", condition), then))
        )
    return apply(
        "or", apply("and", condition, then), apply("and", apply("not", condition), otherwise)
    )


def _total(term: Term) -> Term:
    """`term` without divisions by zero. Its parts rely on each other, but all are computed."""

    def rebuild(node: Expr, args: list[Term]) -> Term:
        if node.op in ("floordiv", "mod", "truediv") and isinstance(divisor := args[1], Expr):
            args[1] = apply("ite", apply("eq", divisor, 0), divisor.kind(1), divisor)
        return apply(node.op, *args)

    return fold(term, lambda symbol: symbol, rebuild)


def selector(tree: Tree, is_chosen: Callable[[Region], bool | None]) -> Term:
    """A condition that holds in the regions that `is_chosen` takes, and not where it declines."""

    def select(tree: Tree | None) -> Term | None:
        if tree is None:
            return None
        result: Term | None = None if tree.region is None else is_chosen(tree.region)
        for guard, other in reversed(tree.forks):
            result = _either(guard.expr, result, select(other))
        return result

    return _total(select(tree) or False)


def _requirements(tree: Tree | None) -> dict[Term, Guard] | None:
    """Conditions that all hold exactly where the sizes are accepted. None if that is nowhere."""
    if tree is None:
        return None
    here: dict[Term, Guard] | None = None if tree.region is None else {}
    for guard, other in reversed(tree.forks):
        there, opposite = _requirements(other), apply("not", guard.expr)
        if here is None and there is not None:
            here = {opposite: guard} | there
        elif here is not None and there is None:
            here = {guard.expr: guard} | here
        elif here is not None and there is not None:
            apart = {apply("or", guard.expr, x): at for x, at in there.items() if x not in here}
            here = {
                x if x in there else apply("or", opposite, x): at for x, at in here.items()
            } | apart
    return here


def checks(tree: Tree, declared: Region, given: Sequence[Guard]) -> list[Guard]:
    """What a program must check of its sizes, each with the line that requires it."""
    found = _requirements(tree) or {}
    for term in list(found):
        others = [*(each.expr for each in given), *(each for each in found if each is not term)]
        if not declared.where(*map(_total, others), apply("not", _total(term))).cases():
            del found[term]
    totals = ((_total(term), at) for term, at in found.items())
    needed = [Guard(x, at.filename, at.lineno) for x, at in totals if isinstance(x, Expr)]
    return [*(Guard(_total(x.expr), x.filename, x.lineno) for x in given), *needed]  # type: ignore[arg-type]
