"""Custom operators and `allow_in_graph` functions that share state with the code around them."""

import contextvars
import itertools
import types

import pytest

import opweave as torch
from tests.capture.support import compiled, plain
from tests.core.dispatch.support import fresh_name

X = torch.arange(3.0)
FACTOR = 1.0


def custom(function):
    op = torch.library.custom_op(
        f"{fresh_name()}::op", function, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    op.register_fake(torch.empty_like)
    return op


def in_a_dict():
    table = {"factor": 1.0}
    return lambda: table["factor"], lambda new: table.update(factor=new)


def in_a_list():
    items = [1.0]
    return lambda: items[-1], lambda new: items.append(new)


def in_an_attribute():
    holder = types.SimpleNamespace(factor=1.0)

    def write(new):
        holder.factor = new

    return lambda: holder.factor, write


def in_a_cell():
    factor = 1.0

    def write(new):
        nonlocal factor
        factor = new

    return lambda: factor, write


def in_a_global():
    def write(new):
        global FACTOR
        FACTOR = new

    write(1.0)
    return lambda: FACTOR, write


def in_a_tensor():
    factor = torch.ones(1)
    return lambda: factor, lambda new: factor.fill_(new)


PLACES = [in_a_dict, in_a_list, in_an_attribute, in_a_cell, in_a_global, in_a_tensor]
KINDS = [custom, torch.compiler.allow_in_graph]


def writes_first(kind, read, write):
    node = kind(lambda x: x * read())

    def function(x, new):
        write(new)
        y = node(x)
        write(new + 1)
        return y + node(x)

    return function


def reads_afterwards(kind, read, write):
    node = kind(lambda x: (write(read() + 1) if type(read()) is float else write(9.0), x + 1)[1])
    return lambda x, new: node(x * read()) * read()


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("program", [writes_first, reads_afterwards])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("place", PLACES)
def test_shared_state_is_seen_in_order(place, kind, program, fullgraph):
    def results(wrap):
        read, write = place()
        function = wrap(program(kind, read, write))
        return plain([(function(X, new), read() + 0) for new in (5.0, 6.0, 7.0)])

    def wrap(function):
        return torch.compile(function, backend="aot_eager", fullgraph=fullgraph)

    if fullgraph and kind is custom:
        with pytest.raises(torch._dynamo.exc.Unsupported, match=r"\.op\..* state"):
            results(wrap)
    else:
        assert results(wrap) == results(lambda function: function)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("place", PLACES)
def test_a_change_between_calls_is_seen(place, kind):
    read, write = place()
    node = kind(lambda x: x * read())
    fast = torch.compile(lambda x: node(x), backend="aot_eager", fullgraph=True)
    for new in (2.0, 3.0):
        write(new)
        assert plain(fast(X)) == plain(X * new)


def test_a_function_that_reads_a_stream_is_called_each_time():
    counter = itertools.count()
    node = torch.compiler.allow_in_graph(lambda x: x * next(counter))
    fast = torch.compile(lambda x: node(x), backend="aot_eager")
    assert [fast(X)[1].item() for _ in range(3)] == [0, 1, 2]


def test_a_function_that_prints_does_so_once_in_each_call(capsys):
    node = torch.compiler.allow_in_graph(lambda x: print("called") or x + 1)
    fast = torch.compile(lambda x: node(x), backend="aot_eager")
    assert plain(fast(X)) == plain(fast(X)) == plain(X + 1)
    assert capsys.readouterr().out == "called\n" * 2


def test_a_composite_kernel_is_guarded(lib):
    read, write = in_a_dict()
    lib.define("scaled(Tensor x) -> Tensor")
    lib.impl("scaled", lambda x: x * read(), "CompositeImplicitAutograd")
    op = getattr(torch.ops, lib.ns).scaled
    fast = torch.compile(lambda x: op(x), backend="aot_eager", fullgraph=True)
    for new in (2.0, 3.0):
        write(new)
        assert plain(fast(X)) == plain(X * new)


def test_a_context_variable_reaches_an_operator():
    variable = contextvars.ContextVar("factor", default=1)
    node = custom(lambda x: x * variable.get())

    def function(x):
        token = variable.set(4)
        y = node(x)
        variable.reset(token)
        return y

    assert plain(compiled(function)(X)) == plain(X * 4)


def test_separate_state_stays_in_one_graph():
    calls, log, options = [], [], (2,)
    node = custom(lambda x: calls.append(1) or x * options[0])

    def function(x):
        log.append(x + options[0])
        return node(node(x))

    fast = compiled(function, fullgraph=True)
    assert plain(fast(X)) == plain(X * 4) and (len(calls), len(log), len(fast.graphs)) == (2, 1, 1)


def test_a_function_that_fills_a_cache_and_cannot_be_traced_is_a_node():
    sizes = {}

    @torch.compiler.allow_in_graph
    def flat(x):
        torch._dynamo.graph_break()
        return x.view(sizes.setdefault("size", 3), 1)

    fast = compiled(lambda x: flat(x), fullgraph=True)
    assert fast(X).shape == fast(X).shape == (3, 1) and len(fast.graphs) == 1
