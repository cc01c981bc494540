"""The `_foreach_` operators, each against the entry of the operator that it repeats."""

import numpy as np

from opweave.operators.index import OPERATORS
from tests.operators.table import (
    Entry,
    T,
    activations,
    arithmetic,
    call,
    exponentials,
    rounding,
    selection,
    special_functions,
    trigonometry,
)

FAMILIES = (
    activations,
    arithmetic,
    exponentials,
    rounding,
    selection,
    special_functions,
    trigonometry,
)


def repeated(single):
    def reference(*lists):
        return [single.reference(*row) for row in zip(*lists, strict=True)]

    args = single.calls[0].args
    lists = call(*([each, each] for each in args))
    return Entry(
        f"ops.aten._foreach_{single.name}", reference, [lists], single.dtypes[:1], orders=0
    )


SINGLES = {each.name: each for family in reversed(FAMILIES) for each in reversed(family.ENTRIES)}
PAIR = [T(3), T(2, 2)]
SPECIAL = {
    "norm": (lambda xs: [np.linalg.norm(x) for x in xs], call(PAIR)),
    "max": (lambda xs: [x.max() for x in xs], call(PAIR)),
    "zero": (lambda xs: [x * 0 for x in xs], call(PAIR)),
    "copy": (lambda xs, ys: ys, call(PAIR, PAIR)),
}
ENTRIES = [
    *(repeated(each) for name, each in SINGLES.items() if f"aten::_foreach_{name}" in OPERATORS),
    *(
        Entry(f"ops.aten._foreach_{name}", f, [args], orders=0)
        for name, (f, args) in SPECIAL.items()
    ),
]
