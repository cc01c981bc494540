"""`PathEnv`: notes each question about sizes that decides which way a trace goes."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType

from opweave._interrupts import scope
from opweave.core.symbolic import Expr, Guard, ShapeEnv, Term
from opweave.core.symbolic.env import user_location
from opweave.export.conversions import Site, site_of


class PathEnv(ShapeEnv):
    """Keeps apart what an operator assumed and what merely steered the model's Python.

    Only the former joins `guards` and simplifies sizes. So the recorded graph, with all that it
    says about shapes, is a sound program wherever `guards` hold, and it is the model's program
    wherever all of `decisions` do. That is what lets one graph serve another path.
    """

    def __init__(self) -> None:
        super().__init__()
        self.decisions: dict[Expr, Guard] = {}
        # Of those, the ones that gave a plain number, for which each value is another answer.
        self.readings: set[Term] = set()
        # Where a built-in such as `len` forced a question.
        self.sites: set[Site] = set()
        # Whether the trace needs to be made again with `decides_branches`, or `copies_exactly`.
        self.needs_branches = self.needs_copies = False
        # Whether `reshape` and the like copy just where eager calls do, which takes questions.
        self.copies_exactly = False
        # Without this, the graph may rely on every answer.
        self.may_steer = True
        self._is_steering = False

    @scope
    def steering(self, is_steering: bool) -> Iterator[None]:
        """Inside, whether the answers to questions are kept out of the graph's facts."""
        before = self._is_steering, self.exact_layouts
        try:
            self._is_steering, self.exact_layouts = is_steering, is_steering and self.copies_exactly
            yield
        finally:
            self._is_steering, self.exact_layouts = before

    def note_reading(self, condition: Term) -> None:
        self.readings.add(condition)

    def answered(self, condition: Term) -> None:
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_globals.get("__package__") == "opweave.core.symbolic":
            frame = frame.f_back
        if site := frame and site_of(frame):
            self.sites.add(site)
        if self._is_steering and self.may_steer:
            self._decide(condition)
        else:
            self.assume(condition)

    def assume(self, condition: Term) -> None:
        self._decide(condition)
        super().assume(condition)

    def _decide(self, condition: Term) -> None:
        is_new = isinstance(condition, Expr) and condition not in self.decisions
        if is_new and self._is_backed(condition):
            assert isinstance(condition, Expr)
            self.decisions[condition] = Guard(condition, *(self.location or user_location()))
