"""Symbolic sizes: numbers that stand for every value an axis may take."""

from opweave.core.symbolic.env import Guard, GuardOnDataDependentSymNode, ShapeEnv
from opweave.core.symbolic.expr import OPERATIONS, Expr, Symbol, Term, evaluate, fold, free_symbols
from opweave.core.symbolic.values import (
    Symbolic,
    SymBool,
    SymFloat,
    SymInt,
    SymNode,
    expect_true,
    guard_or_false,
    statically_known_true,
    sym_float,
    sym_int,
    sym_ite,
    sym_max,
    sym_min,
    sym_not,
    sym_sqrt,
)

__all__ = [
    "OPERATIONS",
    "Expr",
    "Guard",
    "GuardOnDataDependentSymNode",
    "ShapeEnv",
    "SymBool",
    "SymFloat",
    "SymInt",
    "SymNode",
    "Symbol",
    "Symbolic",
    "Term",
    "evaluate",
    "expect_true",
    "fold",
    "free_symbols",
    "guard_or_false",
    "statically_known_true",
    "sym_float",
    "sym_int",
    "sym_ite",
    "sym_max",
    "sym_min",
    "sym_not",
    "sym_sqrt",
]
