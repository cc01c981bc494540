"""Each operator against the same code in plain Python, eagerly and traced, under each transform."""

import pickle

import pytest

import opweave as torch
from opweave.control_flow import cond, scan, while_loop
from opweave.fake import FakeTensorMode
from opweave.fx.experimental.proxy_tensor import make_fx

WEIGHT = torch.tensor(1.5)


def python_cond(pred, true_fn, false_fn, operands):
    return (true_fn if pred else false_fn)(*operands)


def python_while(cond_fn, body_fn, carried):
    while cond_fn(*carried):
        carried = body_fn(*carried)
    return carried


def python_scan(combine_fn, carry, xs, reverse):
    ys = {}
    for index in sorted(range(len(xs)), reverse=reverse):
        carry, ys[index] = combine_fn(carry, xs[index])
    return carry, torch.stack([ys[index] for index in sorted(ys)])


def branch(x, cond=cond):
    captured, count = x.cos(), x.shape[0]

    def inner(pair):
        return cond(pair[0].max() > 1, lambda: captured * count, lambda: pair[1], ())

    return cond(x.sum() > 0, inner, lambda pair: pair[0].clone().mul_(WEIGHT), ([x, x * x],))


def loop(x, while_loop=while_loop):
    step = x.abs() + 0.5
    start = (torch.tensor(0), x)
    count, y = while_loop(lambda i, y: y.sum() < 9, lambda i, y: (i + 1, y + step), start)
    return y * count


def fold(x, scan=scan):
    gain = x.mean()
    last, ys = scan(lambda c, v: ((c * gain + v).tanh(), c * v), x[0], x, reverse=True)
    return ys + last


CASES = [(branch, python_cond), (loop, python_while), (fold, python_scan)]
INPUTS = [torch.tensor(each) for each in ([2.0, 1.0, -1.0], [0.5, 0.2, 0.1], [-1.0, -2.0, 1.0])]
every_case = pytest.mark.parametrize(("f", "plain"), CASES)
TRACERS = {
    "eager": lambda f, x: f,
    "real": lambda f, x: make_fx(f)(x),
    "symbolic": lambda f, x: make_fx(f, tracing_mode="symbolic")(x[..., :2].clone()),
    "pre_dispatch": lambda f, x: make_fx(f, tracing_mode="fake", pre_dispatch=True)(x),
}
every_tracer = pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS.keys())


def gradient(f, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(f(x).square().sum(), x)[0]


def close(a, b):
    return a.shape == b.shape and torch.allclose(a, b, atol=1e-5)


@every_case
@every_tracer
def test_values_and_gradients(f, plain, trace):
    for traced in (trace(f, INPUTS[0]), trace(torch.func.functionalize(f), INPUTS[0])):
        for x in INPUTS:
            assert close(traced(x), f(x, plain))
            assert close(gradient(traced, x), gradient(lambda x: f(x, plain), x))


@every_case
@every_tracer
def test_vmap(f, plain, trace):
    batch = torch.stack(INPUTS)
    expected = torch.stack([f(x, plain) for x in INPUTS])
    assert close(trace(torch.vmap(f), batch.flip(0))(batch), expected)


@pytest.mark.parametrize(("f", "plain"), [CASES[0], CASES[2]])
@every_tracer
def test_traced_derivatives(f, plain, trace):
    derivatives = [torch.func.grad(lambda x: f(x).square().sum())]
    derivatives += [lambda x: gradient(f, x)] * (trace is not TRACERS["pre_dispatch"])
    for derivative in derivatives:
        traced = trace(derivative, INPUTS[0])
        for x in INPUTS:
            assert close(traced(x), gradient(lambda x: f(x, plain), x))


def test_the_derivative_of_a_loop_is_not_traced():
    with pytest.raises(NotImplementedError, match="while_loop"):
        make_fx(lambda x: gradient(loop, x))(INPUTS[0])


def test_a_graph_holds_functional_branches_and_can_be_pickled():
    traced = make_fx(torch.func.functionalize(branch))(INPUTS[0])
    assert traced.graph.find_nodes(op="call_function", target=torch.ops.higher_order.cond)
    assert "mul_." not in traced.print_readable(print_output=False)
    assert close(pickle.loads(pickle.dumps(traced))(INPUTS[2]), INPUTS[2] * WEIGHT)


def test_branches_on_a_size_may_differ_in_size():
    def f(x):
        y = torch.cond(x.shape[0] > 2, lambda x: x[1:], lambda x: torch.cat([x, x]), (x,))
        return y + y.shape[0]

    traced = make_fx(f, tracing_mode="symbolic")(torch.zeros(3))
    assert [traced(torch.zeros(n)).tolist() for n in (1, 4)] == [[2, 2], [3, 3, 3]]


def test_unmapped_predicates_and_empty_scans():
    def f(flag, x):
        return torch.vmap(lambda row: cond(flag, torch.sin, torch.neg, (row,)))(x)

    traced = make_fx(f)(torch.tensor(True), x := torch.ones(2, 2))
    assert close(traced(torch.tensor(False), x), -x)
    last, ys = scan(lambda c, v: (c + v, c), torch.ones(2), torch.ones(2, 0), dim=1)
    assert last.tolist() == [1, 1] and ys.shape == (0, 2)


@every_case
def test_fakes(f, plain):
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert f(mode.from_tensor(INPUTS[0])).shape == (3,)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: cond(x[0] > 0, torch.neg, torch.Tensor.long, (x,)), "float32.*int64"),
        (lambda x: cond(x[0] > 0, torch.neg, lambda x: (x, x), (x,)), "one structure"),
        (lambda x: cond(x[0] > 0, torch.neg, torch.Tensor.neg_, (x,)), "writes to a tensor"),
        (lambda x: cond(x > 0, torch.neg, torch.neg, (x,)), "one element"),
        (lambda x: while_loop(lambda x: x[0] > 0, lambda x: (x[1:],), (x,)), r"\[3\].*\[2\]"),
        (lambda x: scan(lambda c, v: (c + v, v), x[0].long(), x), "int64.*float32"),
    ],
)
def test_bad_functions_are_refused(f, message):
    with pytest.raises(RuntimeError, match=message):
        make_fx(f)(INPUTS[0])
