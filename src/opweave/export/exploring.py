"""Traces every path that the dynamic sizes can take through a model.

For each question that a trace asks about sizes, another is made at sizes that give the other
answer. Sizes are left out only where it is proved that there are none; wherever the model raises
or no sizes are found, the program refuses to run. Paths that provably agree share one graph.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import inf
from typing import NamedTuple

from opweave.core.collector import collector_paused
from opweave.core.symbolic import Expr, Guard, Symbol
from opweave.core.symbolic.algebra import apply
from opweave.core.symbolic.regions import Point, Region
from opweave.export import decisions, joining, later_calls
from opweave.export.conversions import Conversions
from opweave.export.decisions import Tree
from opweave.export.dynamic_shapes import Axis, ConstraintViolationError, Dim, Sizes
from opweave.export.equivalence import Numbering
from opweave.export.joining import Trace
from opweave.export.refusals import Unbounded, advice, is_ours, is_refusal
from opweave.export.tracing import Path, Subject, record

MOST_GRAPHS = 8
MOST_TRACES = 128
# After this many values of a size that is read as a number, one without a bound is given up.
_MOST_READINGS = 12
_TOO_MANY = f"the other sizes need more than {MOST_TRACES} traces"


class _Group(NamedTuple):
    """A path, and the regions where it is proved to do what the model does."""

    path: Path
    members: tuple[tuple[Path, Region], ...]


def _agree(first: Path, second: Path, region: Region, *, values_only: bool = False) -> bool:
    def agree_in(part: Region) -> bool:
        if part.facts is None:
            return True
        numbering = Numbering(part.facts, values_only=values_only)
        return first.numbered(numbering) == second.numbered(numbering)

    return first.out_spec == second.out_spec and all(map(agree_in, region.cases()))


def _serves(path: Path, members: Sequence[tuple[Path, Region]]) -> bool:
    """Whether `path` is sound in each of these regions, and does what their own paths do."""
    assumed = [each.expr for each in path.sizes.env.guards]
    return all(
        all(region.implies(each, own.sizes.point) for each in assumed)
        and _agree(path, own, region.where(*(x for x in assumed if x not in region.conditions)))
        for own, region in members
    )


def _fixed(region: Region) -> set[Symbol]:
    facts = region.facts
    return {x for x in region.ranges if facts is None or not isinstance(facts.simplify(x), Expr)}


def _is_endless(region: Region) -> bool:
    """Whether the last condition is one of many to rule out a value of a size with no bound."""
    *earlier, last = (each for each in region.conditions if isinstance(each, Expr))
    if sum(each.op == "ne" and each.args[0] is last.args[0] for each in earlier) < _MOST_READINGS:
        return False
    facts = region.facts
    return facts is not None and facts.bounds(facts.simplify(last.args[0]))[1] == inf


class _Exploration:
    def __init__(
        self,
        subject: Subject,
        axes: Sequence[Axis],
        given: Sequence[Guard],
        may_narrow: Callable[[Axis], bool],
        conversions: Conversions,
    ) -> None:
        self.subject, self.axes, self.given = subject, axes, given
        self.may_narrow, self.conversions = may_narrow, conversions
        self.example = Sizes(axes)
        self.region = self.example.declared.where(*(each.expr for each in given))
        self.groups: list[_Group] = []
        self.traces = 0
        self.refinements = False, False

    def _record(
        self, point: Point, *, may_steer: bool = True, is_second_call: bool = False
    ) -> tuple[Sizes, Path | Exception]:
        sizes = Sizes(self.axes, point)
        sizes.env.may_steer = may_steer
        sizes.env.decides_branches, sizes.env.copies_exactly = self.refinements
        for each in self.given:
            sizes.env.assume(sizes.env.simplify(each.expr))
        outcome: Path | Exception
        try:
            outcome = record(self.subject, sizes, is_second_call=is_second_call)
        except Exception as error:  # noqa: BLE001  # the caller finds out whose fault it is
            outcome = error
        branches, copies = before = self.refinements
        self.refinements = branches or sizes.env.needs_branches, copies or sizes.env.needs_copies
        if self.refinements != before:
            return self._record(point, may_steer=may_steer, is_second_call=is_second_call)
        return sizes, outcome

    def _trace(self, point: Point) -> tuple[Sizes, Path | Exception]:
        sizes, outcome = self._record(point)
        while self.conversions.extend(sizes.env.sites):
            again = self._record(point)
            if isinstance(outcome, Path) and not isinstance(again[1], Path):
                self.conversions.close()  # the code does need plain numbers
                break
            sizes, outcome = again
        if isinstance(outcome, Exception) and is_ours(outcome):
            # An operator may need to know of a size that the model has found to be 1, say.
            assumed = self.region.where(*(each.expr for each in sizes.env.guards))
            if _fixed(self.region.where(*sizes.env.decisions)) > _fixed(assumed):
                return self._record(point, may_steer=False)
        return sizes, outcome

    def run(self) -> Tree:
        sizes, outcome = self._trace(self.example.point)
        if isinstance(outcome, Exception):
            raise outcome
        # These are required on every path, so that each sees the same axes.
        ties = [each for each in sizes.env.guards if self._ties_axes(each, sizes)]
        self.given = [*self.given, *ties]
        self.region = self.region.where(*(each.expr for each in ties))
        try:
            return self._explore(self.region, sizes, outcome, is_root=True)
        except Unbounded as failure:
            if not failure.guards:
                raise NotImplementedError(str(failure)) from None
            raise advice(failure, sizes, self.region) from failure.__cause__

    def _explore(self, region: Region, sizes: Sizes, path: Path | None, *, is_root: bool) -> Tree:
        """The tree for `region`, given a trace at one of its points. No path means it raised."""
        open_sides = []
        for guard in list(sizes.env.decisions.values()):
            if guard.expr not in region.conditions:
                other = region.where(apply("not", guard.expr))
                found = not self._ties_axes(guard, sizes) and other.search(sizes.point)
                open_sides += [(guard, other, found)] * (found is not True)
                region = region.where(guard.expr)
        if path is not None:
            self._admit(path, region)
        forks: list[tuple[Guard, Tree | None]] = []
        for guard, other, found in open_sides:
            before = list(self.groups), self.traces
            try:
                if found is not False and guard.expr in sizes.env.readings and _is_endless(other):
                    raise Unbounded(_TOO_MANY)
                forks.append(
                    (guard, None if isinstance(found, bool) else self._visit(other, found))
                )
            except Unbounded as failure:
                failure.guards.append(guard)
                axes = (sizes.sources[each] for each in failure.culprit.expr.free_symbols)
                if not (is_root and all(map(self.may_narrow, axes))):
                    raise
                self.groups, self.traces = before
                forks.append((guard, None))
        return Tree(forks, None if path is None else region)

    def _ties_axes(self, guard: Guard, sizes: Sizes) -> bool:
        """Whether an operator needs an axis without a name to follow others, as it then does."""
        env, symbols = sizes.env, guard.expr.free_symbols
        if guard.expr.op != "eq" or all(each.expr is not guard.expr for each in env.guards):
            return False
        requests = [sizes.sources[each].request for each in symbols if each in env.replacements]
        if len(symbols) == 1:
            return requests == [Dim.AUTO] and sizes.point[next(iter(symbols))] > 1
        return bool(requests) and any(
            not isinstance(sizes.sources[x].request, Dim) for x in symbols
        )

    def _visit(self, region: Region, point: Point) -> Tree:
        if self.traces == MOST_TRACES:
            raise Unbounded(_TOO_MANY)
        self.traces += 1
        sizes, outcome = self._trace(point)
        if isinstance(outcome, Path):
            return self._explore(region, sizes, outcome, is_root=False)
        if not is_refusal(outcome):
            raise Unbounded(f"the model can't be traced at {point} ({outcome})") from outcome
        return self._explore(region, sizes, None, is_root=False)

    def _admit(self, path: Path, region: Region) -> None:
        """Put a path with one that serves its region, or let it take over those that it serves."""
        self._check_later_calls(path, region)
        members: tuple[tuple[Path, Region], ...] = ((path, region),)
        for index, group in enumerate(self.groups):
            if _serves(group.path, members):
                self.groups[index] = _Group(group.path, group.members + members)
                return
        if self.groups and not joining.can_join(self.groups[0].path, path):
            raise Unbounded(f"the results at {path.sizes.point} differ in structure, rank or dtype")
        kept = []
        for group in self.groups:
            if _serves(path, group.members):
                members += group.members
            else:
                kept.append(group)
        self.groups = [*kept, _Group(path, members)]
        if len(self.groups) > MOST_GRAPHS:
            raise Unbounded(
                f"the other sizes need more than {MOST_GRAPHS} graphs", is_over_limit=True
            )

    def _check_later_calls(self, path: Path, region: Region) -> None:
        """A change that the graph doesn't make must not matter, as that to a lazy cache doesn't."""
        if path.unrecorded:
            second = self._record(path.sizes.point, is_second_call=True)[1]
            if isinstance(second, Path):
                later = later_calls.any_later_call(self.subject, path, second)
                is_harmless = all(
                    each is not None and _agree(path, each, region, values_only=True)
                    for each in {second, later}
                ) and not later_calls.remembers_sizes(self.subject, path)
            else:
                is_harmless = is_refusal(second)
            if not is_harmless:
                raise Unbounded(
                    f"a call changes {', '.join(path.unrecorded)}, and a later call would compute "
                    "something else. A graph's state must be in tensors that exist before the "
                    "call and keep their sizes: register a buffer, or pass the state in and out"
                )

    def check_dynamic(self, tree: Tree, checks: Sequence[Guard]) -> None:
        """Refuse a model that takes only single sizes of an axis which was to vary."""
        regions = [region for group in self.groups for _, region in group.members]
        refused = {x for each in checks for x in each.expr.free_symbols}
        problems = []
        for symbol, axis in self.example.sources.items():
            is_suspect = symbol in refused and axis.request is not Dim.AUTO
            if is_suspect and all(symbol in _fixed(each) for each in regions):
                asked = (*checks, *(guard for guard, _ in tree.forks))
                guard = [each for each in asked if symbol in each.expr.free_symbols][-1]
                problems.append(
                    f"axis {axis.dim} of {axis.name} can't be dynamic: "
                    f"{guard.filename}:{guard.lineno} fixes {symbol} at {axis.example}"
                )
        if problems:
            raise ConstraintViolationError("\n".join(problems))


def explore(
    subject: Subject,
    axes: Sequence[Axis],
    may_narrow: Callable[[Axis], bool],
    given: Sequence[Guard] = (),
) -> Trace:
    """The program for all the sizes of `axes` that meet `given`.

    Where sizes can't be given a graph, the export fails unless `may_narrow` allows the axes at
    fault to have a smaller range, which the program then checks.
    """
    with collector_paused(), Conversions() as type_tests, Conversions() as conversions:
        type_tests.redirect_type_tests(subject.snapshot.functions if axes else ())
        while True:
            exploration = _Exploration(subject, axes, given, may_narrow, conversions)
            tree = exploration.run()
            paths = [path for group in exploration.groups for path, _ in group.members]
            if not (stale := {key for path in paths for key in path.stale}):
                break
            subject.thawed |= stale
    checks = decisions.checks(tree, exploration.example.declared, exploration.given)
    exploration.check_dynamic(tree, checks)
    owners = {x: i for i, group in enumerate(exploration.groups) for _, x in group.members}
    cases = []
    for index, group in enumerate(exploration.groups):
        # The sizes of earlier cases don't get this far.
        choices = {x: None if owner < index else owner == index for x, owner in owners.items()}
        cases.append((decisions.selector(tree, choices.__getitem__), group.path))
    return joining.join(subject, cases, checks)
