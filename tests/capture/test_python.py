"""Python's features give the same results in a graph, and with graph breaks among them."""

import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import itertools
import math
import sys
import types

import pytest

import opweave as torch
from opweave.compiler.directives import graph_break
from tests.capture.support import compiled, outcome

WHOLE, BROKEN = [], []
Pair = collections.namedtuple("Pair", "first second")


def whole(function):
    WHOLE.append(function)
    return function


def broken(function):
    BROKEN.append(function)
    return function


class Kind(enum.Enum):
    SMALL = 1
    LARGE = 2


@dataclasses.dataclass
class Box:
    value: object
    tags: list = dataclasses.field(default_factory=list)

    @property
    def doubled(self):
        return self.value * 2

    def __add__(self, other):
        return Box(self.value + other)

    def __radd__(self, other):
        return Box(other - self.value)


class Crate(Box):
    __slots__ = ("extra",)

    def __init__(self, value, *, extra=3):
        super().__init__(value + 1)
        self.extra = extra

    @classmethod
    def of(cls, value):
        return cls(value, extra=cls.unit())

    @staticmethod
    def unit():
        return 1

    def __getattr__(self, name):
        if name.startswith("the_"):
            return getattr(self, name[4:])
        raise AttributeError(name)


class Record(collections.OrderedDict):
    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        self.last = key


class Countdown:
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return self

    def __next__(self):
        if not self.count:
            raise StopIteration
        self.count -= 1
        return self.count


@contextlib.contextmanager
def noting(log, swallows=()):
    log.append("in")
    try:
        yield len(log)
    except swallows:
        log.append("swallowed")
    finally:
        log.append("out")


# Each program gets a tensor, and a function that is a graph break in one of the two runs.
@whole
def loops(x, stop):
    for index, (a, b) in enumerate(zip(range(4), "abcd", strict=True)):
        if a == 1:
            continue
        x = x * 2 + index + ord(b)
        stop()
        if a > 1:
            break
    else:
        x = -x
    count = 0
    while count < 3 and x is not None:
        count += 1
        stop()
        x = x - count
    return x, count, 0 < count <= 3 or None, count and not index


@whole
def comprehensions(x, stop):
    rows = [(stop(), x + i * j)[1] for i in range(3) for j in (1, 2) if i != j]
    named = {f"row{i:02d}{'!'!r}": row for i, row in enumerate(rows)}
    return named, sorted({len(k) for k in named}), sum(r for r in rows), [lambda: x][0]()


@whole
def unpacking(x, stop):
    first, *middle, last = [x, x + 1, x + 2, x + 3]
    (a, b), c = x[:2], middle[-1:]
    stop()
    merged = {**{"a": a, "b": b}, "a": last}
    return (*middle, first), [*c, *"xy"], merged, dict(merged, z=1), {*(1, 2)} == {2, 1}


@whole
def arguments(x, stop):
    def inner(a, /, b=2, *rest, c, d=4, **more):
        stop()
        return a * b + c + d, rest, more

    bound = functools.partial(inner, x, c=1)
    return inner(x, c=1), inner(x, 3, 4, 5, c=0, a=1), bound(*[5], **{"d": 0}), bound.keywords


@whole
def closures(x, stop):
    total = x

    def add(amount):
        nonlocal total
        stop()
        total = total + amount
        return add

    def power(n):
        return x if n == 1 else x * power(n - 1)

    add(1)(2)
    return total, power(3)


@whole
def generators(x, stop):
    def running(total):
        while (more := (yield total)) is not None:
            total = total + more
        return total * 10

    def outer():
        result = yield from running(x)
        yield from [result, result + 1]

    steps = outer()
    seen = [next(steps), steps.send(2)]
    stop()
    return seen, list(steps), next(steps, "done"), list(Countdown(3))


@whole
def managers(x, stop):
    log = []
    with noting(log) as depth, torch.no_grad():
        x = x + depth
        stop()
        log.append(torch.is_grad_enabled())
    with noting(log, KeyError):
        stop()
        x = x * 2
        log.append({}["absent"])
    with contextlib.suppress(ZeroDivisionError), contextlib.nullcontext(0) as zero:
        x = x + 1 // zero
    return x, log, torch.is_grad_enabled()


@whole
def errors(x, stop):
    log = []
    for kind in (KeyError, ValueError, None):
        try:
            try:
                stop()
                if kind:
                    raise kind("bad")
            except KeyError as error:
                stop()
                raise IndexError(*error.args) from error
            finally:
                x = x + 1
        except (IndexError, ValueError) as error:
            log.append((type(error).__name__, str(error), type(error.__cause__).__name__))
        else:
            log.append("fine")
    return x, log


@whole
def objects(x, stop):
    crate = Crate.of(x)
    crate.tags.append(crate.the_extra)
    stop()
    crate.value = crate.doubled
    other = dataclasses.replace(Box(x), value=(1 + (crate + 1)).value)
    space = types.SimpleNamespace(a=x)
    space.b = hasattr(crate, "absent"), getattr(crate, "absent", 7), isinstance(crate, Box | int)
    del space.a
    return (
        crate,
        crate.extra,
        other,
        space,
        Kind(2) is Kind.LARGE,
        Kind.SMALL.value,
        Box(1) == Box(1),
    )


@whole
def containers(x, stop):
    items, record = [3, 1, 2], Record(a=x)
    items.sort(key=lambda each: -each)
    items[1:2] = [7, 8]
    items += [items.pop(0), items.index(8)]
    del items[0]
    record.update(b=x + 1)
    record.move_to_end("a")
    groups = collections.defaultdict(list)
    groups["k"].append(record.pop("b"))
    stop()
    groups["new"].extend(reversed(items))
    pair = Pair(x, second=items * 2)._replace(first=-x)
    facts = 8 in items, record.setdefault("c", 1), (1, 2) < (1, 3), {1, 2} - {2}, {1: 2} | {3: 4}
    return items, record, record.last, groups, pair, pair.second[::-1], facts


@whole
def builtins(x, stop):
    sizes = x.shape + (2,)  # noqa: RUF005
    numbers = max(3, len(x)), min([4, 2], key=abs), divmod(7, 2), round(2.5), math.sqrt(4), -(+2)
    stop()
    chained = list(itertools.chain(map(abs, [-x]), filter(None, [0, 1])))
    text = "-".join(map(str, sizes)).upper(), f"{sizes} {1.5:.2f}", "%d" % 3  # noqa: UP031
    tests = all(n > 0 for n in sizes), any([]), callable(len), type(x) is torch.Tensor
    return numbers, chained, text, tests, sizes.numel(), functools.reduce(torch.add, [x, x, x])


SETTINGS = Box({"sizes": [1, 2]}, tags=[{3}, (Kind.SMALL, [4])])


@whole
def copies(x, stop):
    deep, shallow = copy.deepcopy([SETTINGS, SETTINGS]), copy.copy(SETTINGS)
    deep[0].value["sizes"].append(x + 1)
    stop()
    shallow.value = 0
    return deep, shallow, SETTINGS, shallow.tags is SETTINGS.tags


@whole
def imports(x, stop):
    import os.path
    from math import tau

    stop()
    return x * tau, os.sep


@whole
def tensors(x, stop):
    y = x.clone()
    row = y[1:]
    stop()
    row += 1
    y[0] = 5
    top = y.max(0)
    scale = torch.finfo(y.dtype).eps if y.device.type == "cpu" and y.ndim else 0
    return y, top.values, top.indices, [each * scale for each in y], y.data.mul_(2) is y, y != None  # noqa: E711


@broken
def branches_on_data(x, stop):
    while x.sum() < 40:
        x = x * 2 if x[0] > 2 else x + 1
    return x, x.tolist(), f"{x.sum().item():.1f}", x[x > 12]


@broken
def catches_an_operator(x, stop):
    try:
        x = x @ torch.ones(7)
    except RuntimeError:
        x = x + 1
    try:
        return x[x.long() + 5]
    except IndexError:
        return x, sys.exception().__class__.__name__


@broken
def raises(x, stop):
    try:
        return x + {}["absent"]
    except KeyError:
        stop()
        return x.absent


@broken
def reads_an_unbound_local(x, stop):
    if x.ndim > 5:
        y = x
    stop()
    return y


@broken
def uses_its_frame(x, stop):
    y = x + 1
    return locals()["y"], y


@broken
def defines_a_class_and_matches(x, stop):
    class Local:
        value = x + 1

    def pick(value):
        match value:
            case [first, _]:
                return first

    return pick([Local.value * 2, 0]) + 1


@broken
def returns_a_generator(x, stop):
    return list((lambda: (stop() or x + i for i in range(3)))())


@broken
def abandons_a_generator(x, stop):
    log = []

    def steps():
        try:
            yield x + 1
        finally:
            log.append("closed")

    return next(steps()), log


@broken
def changes_what_it_iterates(x, stop):
    items, table = [1], {"a": 1, "b": 2}
    for item in items:
        stop()
        items += [item + 1] * (item < 3)
    for value in table.values():
        stop()
        table["b"] = x = x + value
    return x, items


def nothing():
    return None


@pytest.mark.parametrize("program", WHOLE, ids=lambda each: each.__name__)
def test_one_graph(program):
    fast = compiled(program, fullgraph=True)
    for x in (torch.arange(3.0), torch.ones(3)):
        fast(x, nothing)
        assert outcome(fast, x, nothing) == outcome(program, x, nothing)
    assert len(fast.graphs) == 1


@pytest.mark.parametrize("program", WHOLE + BROKEN, ids=lambda each: each.__name__)
@pytest.mark.parametrize("stop", [graph_break, nothing], ids=["breaks", "plain"])
def test_with_breaks(program, stop):
    fast = compiled(program)
    for x in (torch.arange(3.0), torch.ones(3), torch.ones(4)):
        assert outcome(fast, x, stop) == outcome(program, x, stop)
    assert torch.is_grad_enabled()
