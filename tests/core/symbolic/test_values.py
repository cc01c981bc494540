import itertools
import math
import operator
import pickle
import random

import pytest

from opweave.core.symbolic import (
    OPERATIONS,
    GuardOnDataDependentSymNode,
    ShapeEnv,
    SymFloat,
    SymInt,
    expect_true,
    guard_or_false,
    statically_known_true,
    sym_float,
    sym_int,
    sym_ite,
    sym_max,
    sym_min,
    sym_not,
)

ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
ARITHMETIC += [sym_max, sym_min, lambda a, b: abs(a) - b, lambda a, b: sym_ite(a < b, a, b + 1)]
ARITHMETIC += [lambda a, b: math.ceil(a / 3) + sym_int(b / 2), lambda a, b: (a // 2) * 2 + b]
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


def random_formula(rng, depth):
    if depth == 0 or rng.random() < 0.15:
        constant = rng.randint(-3, 6)
        return operator.itemgetter(rng.randrange(3)) if rng.random() < 0.7 else lambda _: constant
    op = rng.choice(ARITHMETIC)
    left, right = random_formula(rng, depth - 1), random_formula(rng, depth - 1)
    return lambda sizes: op(left(sizes), right(sizes))


def random_program(rng):
    tests = [
        (rng.choice(COMPARISONS), random_formula(rng, rng.randrange(3)), random_formula(rng, 1))
        for _ in range(rng.randrange(5))
    ]
    results = [random_formula(rng, 3) for _ in range(3)]

    def program(sizes):
        branches = [bool(compare(left(sizes), right(sizes))) for compare, left, right in tests]
        return branches + [result(sizes) for result in results]

    return program


@pytest.mark.parametrize("seed", range(8))
def test_a_trace_agrees_with_plain_ints_wherever_its_guards_hold(seed):
    rng = random.Random(seed)
    for _ in range(60):
        program, env = random_program(rng), ShapeEnv()
        hints = [rng.randrange(5) for _ in range(3)]
        sizes = [env.create_size(hint, max=rng.choice([None, 4])) for hint in hints]
        try:
            program(hints)
        except ZeroDivisionError:
            with pytest.raises(ZeroDivisionError):
                program(sizes)
            continue
        traced = program(sizes)
        assert env.check_guards(env.hints)
        for text, result in zip(map(str, traced), program(hints), strict=True):
            if "..." not in text:
                assert eval(text, OPERATIONS | dict(zip(env.symbols, hints, strict=True))) == result
        for values in itertools.product(range(5), repeat=3):
            bindings = dict(zip(env.symbols, values, strict=True))
            if env.check_guards(bindings):
                for result, expected in zip(traced, program(values), strict=True):
                    assert env.evaluate(result, bindings) == expected
                    low, high = env.bounds(result)
                    assert low <= expected <= high


def test_normal_form():
    env = ShapeEnv()
    a, b = env.create_size(4, min=1), env.create_size(6, min=1)
    assert str(a + 1 + a) == "2*s0 + 1"
    assert str(3 - a * b - b) == "-s0*s1 - s1 + 3"
    assert str((6 * a * b) // (2 * a)) == "3*s1"
    assert str((a * a + 2 * a * b + b * b) // (a + b)) == "s0 + s1"
    assert str(((a - 1) // 2 + 1 - 1) // 2 + 1) == "(s0 + 3)//4"
    assert str(2 * (a // 3)) == "2*(s0//3)"
    assert type(a - a) is int
    assert (a * b) % a == 0
    assert (a * b >= a) is True
    assert (a // 2 <= a) is True
    assert (sym_min(a, b) <= a) is True
    assert env.guards == []


@pytest.mark.parametrize("hint", [0, 1, 5])
def test_no_size_is_special(hint):
    env = ShapeEnv()
    size = env.create_size(hint, "batch")
    assert isinstance(size * 2, SymInt)
    assert not isinstance(size, int)
    assert not statically_known_true(size == hint)
    assert env.check_guards({"batch": 7})
    assert not env.check_guards({"batch": -1})
    with pytest.raises(TypeError, match="unhashable"):
        hash(size)


def test_guards_name_the_line_and_substitute():
    env = ShapeEnv()
    a, b = env.create_size(4), env.create_size(4)
    assert a == b
    assert a == b
    (guard,) = env.guards
    assert (str(guard.expr), guard.filename) == ("s0 == s1", __file__)
    assert str(a + b) == "2*s0"
    assert env.failed_guard({"s0": 2, "s1": 3}) is guard
    assert list(range(b)) == [0, 1, 2, 3]
    assert a.node.expr == 4


def test_divisibility_is_used():
    env = ShapeEnv()
    size = env.create_size(12)
    assert size % 4 == 0
    assert (size // 4 * 8 == 2 * size) is True


def test_unbacked_sizes():
    env = ShapeEnv()
    count, size = env.create_unbacked_size(), env.create_size(3)
    assert count.node.hint is None
    assert count >= 0
    with pytest.raises(GuardOnDataDependentSymNode, match="u0 >= 3"):
        bool(count > 2)
    assert not guard_or_false(count > 2)
    assert expect_true(count > 2)
    assert count != 0
    assert not expect_true(count < 1)
    assert expect_true(count == size + 1)
    assert count.node.hint == 4
    assert (len(env.runtime_asserts), len(env.guards)) == (2, 0)


def test_floats_and_conditions():
    env = ShapeEnv()
    size, scale = env.create_size(9), env.create_float(0.5)
    assert isinstance(size**-0.5, SymFloat)
    assert env.evaluate(sym_int(sym_float(size) * scale), {"s0": 7, "f0": 1.5}) == 10
    assert env.evaluate(sym_not((size > 2) & (scale < 1)), {"s0": 7, "f0": math.nan}) is True
    assert (size**-1).node.hint == 1 / 9
    assert ((size << 2) | 1).node.hint == 37
    assert env.guards == []
    assert float(scale) == 0.5
    assert not env.check_guards({"s0": 9, "f0": 0.25})


def test_plain_values():
    assert (sym_max(1, 2), sym_min(1, 2), sym_int(-2.5), sym_ite(False, 1, 2)) == (2, 1, -2, 2)
    assert type(sym_max(3, 2.0)) is float
    assert statically_known_true(True) and not guard_or_false(False) and not expect_true(False)


def test_bad_declarations():
    env = ShapeEnv()
    size = env.create_size(2, "n")
    with pytest.raises(ValueError, match="already a symbol named 'n'"):
        env.create_size(2, "n")
    with pytest.raises(ValueError, match=r"size 9 is outside the range \[0, 4\]"):
        env.create_size(9, max=4)
    with pytest.raises(RuntimeError, match="different traces"):
        size + ShapeEnv().create_size(2)


def test_trees_that_reuse_their_subtrees_stay_small():
    def trim(size):
        for _ in range(40):
            size = sym_max(size - 1 - sym_min(1, size), 0)
        return size

    env = ShapeEnv()
    size = env.create_size(500)
    trimmed = trim(size)
    assert (trimmed == trim(size)) is True
    assert env.evaluate(trimmed, {"s0": 90}) == trim(90)
    assert len(str(trimmed)) < 10_000
    assert pickle.loads(pickle.dumps(trimmed.node.expr)) is trimmed.node.expr
