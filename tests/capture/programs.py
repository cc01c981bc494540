"""Seeded random programs of views, writes, broadcasts, reductions and Python control flow.

A program is grown by running each new statement, and keeping it only if it works. Its values are
small integers, halves, infinities and NaN, so no order of summation changes a result or a branch.
"""

import random
from math import inf, nan

import opweave as torch
from opweave.compiler.directives import graph_break

VIEWS = (
    *("{a}.t()", "{a}.transpose(0, -1)", "{a}[{i}]", "{a}[..., {i}:]", "{a}[::2]", "{a}[None]"),
    *("{a}.reshape(-1)", "{a}.flatten()[:{k}]", "{a}.unsqueeze(-1)", "{a}.squeeze()", "{a}"),
    *("{a}.diagonal()", "{a}.chunk(2, -1)[-1]", "{a}.view({a}.shape[0], -1)", "{a}.detach()"),
    *("{a}.contiguous()", "{a}.narrow(0, 0, {a}.size(0) // 2 + 1)", "{a}.unbind(-1)[0]"),
)
VALUES = (
    *("{a} + {b}", "{a} - {b} * {k}", "({a} * {b}).clamp(-9, 9)", "torch.maximum({a}, {b})"),
    *("torch.where({a} > {b}, {a}, -{b})", "{a}.relu() - n", "{a} * scale", "{a}.clone()"),
    *("{a}.sum({d})", "{a}.amax({d}, keepdim=True)", "{a}.sum() % 7", "{a}.cumsum({d})"),
    *("{a}.min({d}).values", "torch.cat([{a}, {b}], {d})", "{a}.expand(2, *{a}.shape) + 0"),
    *("({a}.clamp(-4, 4) @ {b}.clamp(-4, 4).transpose(-1, 0)) % 11", "{a}.flip({d})"),
    *("{a} + torch.randint(3, {a}.shape)", "{a} + len({b}) * state.count", "helper({a}, {b})"),
    *("sum(each for each in ({a}, {b}, {k}))", "kept[-1] + 1", "{a}[{a} > 0].sum() + {b}"),
)
WRITES = (
    *("{a}.add_({k})", "{a} *= -1", "{a} -= {b}.clone()", "{a}.copy_({b} + 0)", "{a}.relu_()"),
    *("{a}[{i}] = {k}", "{a}[..., :1] = {b}.amax()", "{a}.masked_fill_({a} > {k}, n)"),
    *("{a}.zero_()", "{a}.clamp_(-3, 3)", "torch.neg({a}.clone(), out={a})"),
)
EFFECTS = (
    *("kept.append({a})", "state.count += 1", "state.last = {a}", "n = (n + {k}) % 5"),
    *("table['{a}'] = table.get('{b}', n)", "graph_break()", "{a}, {b} = {b}, {a}"),
)
CONDITIONS = (
    *("n % 2", "{a}.ndim > 1", "{a}.shape[-1] > 2", "{a}.sum() > 0", "state.count > {k}"),
    *("{a} is {b}", "scale < 1 and kept", "'{a}' in table", "{a}.max().item() > n"),
)
BLOCKS = (
    *("if {condition}:", "if {condition}:", "for _ in range({k}):", "for n in [n, {k}]:"),
    *("with torch.no_grad():", "for _ in range(n % 3):"),
)


class State:
    def __init__(self):
        self.count, self.last = 0, None


def helper(first, second):
    try:
        return {1: first, 2: first.abs()}[second.ndim] + 1
    except KeyError:
        return -second


def arguments(seed, call):
    """Fresh arguments. Later calls change the numbers, the sizes and what overlaps.

    From the fifth on, some numbers are not finite.
    """
    rng = random.Random(f"{seed} {call}")
    rows, columns = (3, 4) if call in (0, 1, 5) else (rng.randint(1, 5), rng.choice((2, 4, 4)))

    def tensor(*shape):
        count = torch.Size(shape).numel()
        numbers = [*map(float, range(-4, 5)), *[inf, -inf, nan, -0.0] * (call >= 4)]
        return torch.tensor([rng.choice(numbers) for _ in range(count)]).view(shape)

    base = tensor(rows + 1, columns)
    x, y = base[:rows], tensor(rows, columns)
    if call:
        y = rng.choice((y, x, base[1:], tensor(columns, rows).t()))
    z = base[0] if call and rng.random() < 0.3 else tensor(columns)
    numbers = (2, 0.5) if call == 0 else (rng.randint(0, 4), rng.choice((0.5, -1.0, 2.0)))
    if call == 4:
        numbers = numbers[0], rng.choice((inf, nan, 0.0, 0.5))
    return x, y, z, *numbers, [], {}, State()


def define(lines, names):
    head = "def program(x, y, z, n, scale, kept, table, state):"
    text = "\n    ".join([head, *lines, f"return {', '.join(names)}, n"])
    scope = {"torch": torch, "graph_break": graph_break, "helper": helper, "__name__": __name__}
    exec(text, scope)
    return scope["program"], text


def _filled(rng, template, names):
    parts = {"a": rng.choice(names), "b": rng.choice(names), "d": rng.choice((0, -1))}
    parts |= {"i": rng.choice((0, 1, -1)), "k": rng.randint(1, 3)}
    return template.format(**parts, condition=rng.choice(CONDITIONS).format(**parts))


def _statement(rng, names, target, depth=0):
    draw = rng.random()
    if draw < 0.2 and depth < 2:
        head = _filled(rng, rng.choice(BLOCKS), names)
        lines = [head, *_block(rng, names, depth)]
        return lines + (["else:", *_block(rng, names, depth)] if head[:2] == "if" else [])
    if draw < 0.65:
        return [f"{target} = {_filled(rng, rng.choice(rng.choice((VIEWS, VALUES))), names)}"]
    return [_filled(rng, rng.choice(WRITES if draw < 0.88 else EFFECTS), names)]


def _block(rng, names, depth):
    statements = [_statement(rng, names, rng.choice(names), depth + 1) for _ in range(2)]
    return [f"    {line}" for lines in statements for line in lines]


def generate(seed, length=9):
    """A function of `arguments`, and its text."""
    rng, lines, names = random.Random(seed), [], ["x", "y", "z"]
    for _ in range(length):
        added = _statement(rng, names, fresh := f"t{len(names)}")
        defined = names + [fresh] * added[0].startswith(f"{fresh} =")
        try:
            define(lines + added, defined)[0](*arguments(seed, 0))
        except (RuntimeError, IndexError, TypeError):
            continue
        lines, names = lines + added, defined
    return define(lines, names)
