"""`Site`: a position that capture starts from, and how many graphs it may have."""

from __future__ import annotations

import logging
from typing import Any

from opweave.capture.config import config
from opweave.capture.dynamism import History
from opweave.capture.errors import FailOnRecompileLimitHit, RecompileError
from opweave.capture.segments import Segment, Settings

log = logging.getLogger("opweave.compile")


class Site:
    def __init__(self, settings: Settings, is_entry: bool) -> None:
        self._settings = settings
        self.is_entry = is_entry  # Its values are then a function, arguments and keywords.
        self.segments: list[Segment] = []
        self.by_use: list[Segment] = []  # the same, with the one that fitted last in front
        self.history = History(settings.dynamic)
        # Calls with other keywords are other uses of a function, and each has its own allowance.
        self._by_keywords: dict[tuple[str, ...], list[Segment]] = {}
        self._spent: set[tuple[str, ...]] = set()
        # Once it has given up: how many instructions Python runs from here. None for all.
        self.is_closed = False
        self.steps: int | None = None
        self.is_rehearsed = False  # whether a stance has had a first call show its sizes

    def _keywords(self, values: list[Any]) -> tuple[str, ...]:
        return tuple(values[2]) if self.is_entry else ()

    def add(self, segment: Segment, values: list[Any]) -> None:
        self.segments.append(segment)
        self.by_use = [segment, *self.segments[:-1]]
        self._by_keywords.setdefault(self._keywords(values), []).append(segment)

    def leaves_to_python(self, values: list[Any]) -> bool:
        """Whether values that fit no segment are known to get none."""
        stance = config.stance.name
        if stance == "fail_on_recompile" and self.is_entry:
            return False
        is_spent = self.is_closed or self._keywords(values) in self._spent
        return is_spent or stance == "eager_on_recompile"

    def may_capture(self, values: list[Any], place: str) -> bool:
        """Whether these values get a segment. If not, the user has been told."""
        segments, limit = self.segments, self._settings.recompile_limit
        limit = config.recompile_limit if limit is None else limit
        if segments and not self.is_entry and all(each.graph is None for each in segments):
            is_idle = len(segments) > 1 and all(each.is_idle for each in segments)
            if is_idle or len(segments) >= limit:  # Values keep changing, with nothing to compile.
                self.steps = min(filter(None, (each.steps for each in segments)), default=0) + 1
                self.is_closed = True
                return False
        self._check_permission(values, place)
        alike = self._by_keywords.get(self._keywords(values), [])
        if len(alike) < limit and len(segments) < config.accumulated_recompile_limit:
            if segments and config.log_recompiles:
                log.warning("recompiling %s%s", place, self._failures(values))
            return True
        limit = limit if len(alike) >= limit else config.accumulated_recompile_limit
        problem = f"{place} has reached the recompile limit of {limit}"
        if segments:
            problem += f". This no longer holds: {(alike or segments)[-1].check.failure(values)}"
        if self._settings.fullgraph or config.fail_on_recompile_limit_hit:
            raise FailOnRecompileLimitHit(problem)
        self._spent.add(self._keywords(values))
        self.is_closed = len(segments) >= config.accumulated_recompile_limit
        log.warning("%s. Calls that fit no graph now run eagerly.", problem)
        return False

    def _check_permission(self, values: list[Any], place: str) -> None:
        if config.stance.name == "fail_on_recompile":
            cause = "the stance is 'fail_on_recompile'"
        elif self.segments and config.error_on_recompile:
            cause = "error_on_recompile is set"
        else:
            return
        raise RecompileError(f"Detected recompile of {place} while {cause}{self._failures(values)}")

    def _failures(self, values: list[Any]) -> str:
        lines = "".join(f"\n  {each.check.failure(values)}" for each in self.segments)
        return lines and f", as these no longer hold:{lines}"
