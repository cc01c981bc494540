"""Uses of a size that Python makes without asking a question: as text, as a key, or by `is`."""

from __future__ import annotations

import dis
import functools
import itertools
import sys
from collections.abc import Sequence
from types import CodeType, FrameType

from opweave.core.symbolic import Term
from opweave.core.symbolic.env import user_location
from opweave.core.tensor import Tensor
from opweave.export.questions import PathEnv
from opweave.export.snapshots import is_library

_TO_TEXT = ("__repr__", "__str__", "__format__")
_DISCARDS = ("POP_TOP", "RAISE_VARARGS")
_USES = ("STORE_", "POP_JUMP", "YIELD", "FOR_ITER")


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in ("opweave", "torch")


def _caller() -> FrameType | None:
    """The model's frame that uses a size, or None if opweave does."""
    frame: FrameType | None = sys._getframe(2)
    while frame and (
        frame.f_globals.get("__package__") == "opweave.core.symbolic"
        or (_is_ours(frame) and frame.f_code.co_name in _TO_TEXT)
        or (not _is_ours(frame) and is_library(frame.f_globals.get("__name__")))
    ):
        frame = frame.f_back
    return None if frame is None or _is_ours(frame) else frame


@functools.lru_cache(256)
def _steps(code: CodeType) -> Sequence[dis.Instruction]:
    return list(dis.get_instructions(code))


def _fates(code: CodeType, offset: int, followed: set[str]) -> set[str]:
    """How the statements end that a value made at `offset` reaches, through local variables."""
    steps = _steps(code)
    above = 0  # how many other values lie over it on the stack
    for step in steps:
        if step.offset <= offset:
            continue
        is_on_top = above == 0
        above = max(above + dis.stack_effect(step.opcode, step.arg, jump=False), 0)
        if step.opname == "JUMP_FORWARD":
            offset = step.argval - 1
        if step.opname.startswith("POP_JUMP") and not is_on_top:  # a choice among other words
            continue
        if step.opname == "STORE_FAST":
            if step.argval in followed:
                return set()
            followed.add(step.argval)
            loads = (x for x in steps if "LOAD_FAST" in x.opname and step.argval in _names(x))
            return set().union(*(_fates(code, each.offset, followed) for each in loads))
        if step.opname in _DISCARDS:
            return set()
        if step.opname == "RETURN_VALUE":
            return {"returned"}
        if step.opname.startswith(_USES):
            break
    return {"used"}


def _names(load: dis.Instruction) -> tuple[str, ...]:
    return load.argval if isinstance(load.argval, tuple) else (load.argval,)


def _is_message(frame: FrameType | None) -> bool:
    """Whether text made now goes only to an error, or to a call without a result, as in a log."""
    if frame is None:
        return True
    if _is_ours(frame):  # which has called the model, unless it asked for a message or a `repr`
        return frame.f_code.co_name.startswith(("_check", *_TO_TEXT))
    if is_library(frame.f_globals.get("__name__")):
        return _is_message(frame.f_back)
    if frame.f_code.co_name in ("<genexpr>", "<listcomp>"):
        return _is_message(frame.f_back)
    fates = _fates(frame.f_code, frame.f_lasti, set())
    return "used" not in fates and (not fates or _is_message(frame.f_back))


@functools.lru_cache(256)
def _tests_identity(code: CodeType) -> bool:
    """Whether the code has `is True` or the like, which no symbolic truth value passes."""
    return any(
        after.opname == "IS_OP" and type(step.argval) is bool
        for step, after in itertools.pairwise(_steps(code))
    )


class ModelEnv(PathEnv):
    """Turns these uses into questions, where the model's own code makes them."""

    def __init__(self) -> None:
        super().__init__()
        self._hashes: dict[Term, int] = {}
        # The terms whose text the model may have read, and where.
        self._spelt: dict[Term, tuple[str, int]] = {}

    def for_text(self, term: Term) -> Term:
        if not self._is_steering or _is_message(_caller()):
            return term
        self._spelt.setdefault(term, user_location())
        return term if (value := self.hint(term)) is None else value

    def ask_about_text(self) -> None:
        """Once the model has returned. Had it raised, the text would have been for the error."""
        for term, location in self._spelt.items():
            self.location = location
            self.specialize(term)
        self.location = None

    def hash_of(self, term: Term) -> int:
        if term not in self._hashes:
            frame = _caller() if self._is_steering else None
            # Code that is ready for symbols, as einops is, has another way for unhashable ones.
            if frame is None or "TypeError" in frame.f_code.co_names:
                return super().hash_of(term)
            self._hashes[term] = hash(self.specialize(term))
        return self._hashes[term]

    def needs_plain_truth(self, frame: FrameType) -> bool:
        return self._is_steering and not _is_ours(frame) and _tests_identity(frame.f_code)

    def needs_exact_layout(self) -> bool:
        if self._is_steering and not self.exact_layouts:
            frame = sys._getframe(2)
            for _ in range(3):
                assert frame.f_back is not None
                if (frame := frame.f_back).f_code is Tensor.is_contiguous.__code__:
                    return frame.f_back is not None and not _is_ours(frame.f_back)
        return self.exact_layouts
