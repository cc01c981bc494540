import copy
import pickle

import numpy as np
import pytest

import opweave as torch
from opweave import Tensor, func, library
from opweave.fx.experimental.proxy_tensor import make_fx
from tests.core.dispatch.support import fresh_name


def custom(mutates_args=(), **options):
    return library.custom_op(f"{fresh_name()}::f", mutates_args=mutates_args, **options)


@pytest.fixture
def cube():
    @custom()
    def cube(x: Tensor, *, scale: float = 1.0) -> Tensor:
        return torch.from_numpy(np.asarray(x.numpy() ** 3 * scale))

    def setup(ctx, inputs, keyword_only_inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.scale = keyword_only_inputs["scale"]

    cube.register_autograd(
        lambda ctx, grad: grad * 3 * ctx.scale * ctx.saved_tensors[0] ** 2, setup_context=setup
    )
    return cube


def test_gradients_compose_with_transforms(cube):
    x = torch.tensor([1.0, 2.0], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: cube(x, scale=2.0), (x,))
    assert func.vmap(func.grad(cube))(x).tolist() == [3, 12]
    assert func.grad(lambda x: func.vmap(cube)(x).sum())(x).tolist() == [3, 12]
    assert func.vmap(func.grad(func.grad(cube)))(x).tolist() == [6, 12]
    # The value that a transform gives is still recorded outside it.
    assert torch.autograd.grad(func.vjp(cube, x)[0].sum(), x)[0].tolist() == [3, 12]


def test_vmap_rule_gets_the_whole_batch(cube):
    seen = []

    @cube.register_vmap
    def _(info, in_dims, x, *, scale=1.0):
        seen.append((info.batch_size, in_dims, scale))
        return cube(x, scale=scale), in_dims[0]

    assert func.vmap(lambda x: cube(x, scale=2.0))(torch.tensor([1.0, 2.0])).tolist() == [2, 16]
    assert seen == [(2, (0,), 2.0)]


def test_lists_of_tensors_in_and_out():
    @custom()
    def spread(xs: list[Tensor], factors: list[int], y: Tensor) -> tuple[list[Tensor], int]:
        return [x * k + y for x, k in zip(xs, factors, strict=True)], len(xs)

    def setup(ctx, inputs, output):
        ctx.factors = inputs[1]

    def backward(ctx, grads, count):
        assert ctx.needs_input_grad == ([True, False], False, True) and count is None
        return [g * k for g, k in zip(grads, ctx.factors, strict=True)], None, sum(grads)

    spread.register_autograd(backward, setup_context=setup)
    a, y = torch.ones((), requires_grad=True), torch.ones((), requires_grad=True)
    results, count = spread([a, torch.ones(())], [5, 7], y)
    assert count == 2 and [g.item() for g in torch.autograd.grad(sum(results), (a, y))] == [5, 2]
    spread.register_autograd(lambda ctx, grads, count: (grads[:1], None, None))
    with pytest.raises(RuntimeError, match="list of 2 gradients for 'xs'"):
        spread([a, a], [1, 1], y)[0][0].backward()


def test_no_formula_raises_at_backward_only():
    result = custom(schema="(Tensor x) -> Tensor")(torch.neg)(torch.ones((), requires_grad=True))
    assert result.item() == -1
    with pytest.raises(RuntimeError, match="not implemented"):
        result.backward()


def test_writes_are_versioned_functionalized_and_never_lose_gradients():
    @custom(["x"])
    def accumulate(x: Tensor, y: Tensor) -> None:
        x.numpy()[...] += y.numpy()

    def step(x):
        accumulate(x[1:], torch.ones(1))
        return x * 2

    x = torch.zeros(2)
    assert step(x).tolist() == [0, 2] and x._version == 1
    assert func.functionalize(step)(x).tolist() == [0, 4] and x.tolist() == [0, 2]
    weight = torch.ones(1, requires_grad=True)
    accumulate(x[1:], weight)
    with pytest.raises(RuntimeError, match="not implemented"):
        (x.sum() + weight.sum()).backward()
    with pytest.raises(RuntimeError, match="leaf"):
        accumulate(weight, torch.ones(1))
    with pytest.raises(RuntimeError, match="non-functional"):
        accumulate.register_autograd(lambda ctx: None)


@pytest.mark.parametrize(
    "kernel",
    [
        lambda x: [x],
        lambda x: [x[:1]],
        lambda x: [torch.from_numpy(x.numpy())],
        lambda x: list((x + 1).chunk(2)),
    ],
)
def test_aliasing_results_are_refused(kernel):
    with pytest.raises(RuntimeError, match="may not alias"):
        custom(schema="(Tensor x) -> Tensor[]")(kernel)(torch.ones(2))


def test_out_tag():
    @custom(["out"], tags=torch.Tag.out)
    def square(x: Tensor, *, out: Tensor) -> Tensor:
        return out.copy_(x * x) if x.ndim else x * x

    x, out = torch.tensor([3.0]), torch.zeros(1)
    assert func.functionalize(lambda x, y: square(x, out=y) + 1)(x, out).item() == 10
    assert out.item() == 9 and square(x, out=out) is out
    assert square(x.to("meta"), out=out.to("meta")).is_meta
    with pytest.raises(RuntimeError, match="'out' itself"):
        square(x[0], out=out)


def test_kernels_by_device():
    @custom()
    def which(device: torch.device) -> int:
        return 0

    which.register_kernel("cpu", lambda device: 1)
    with which.set_kernel_enabled("cpu", False):
        assert which("cpu") == 0
    assert which("cpu") == 1
    with pytest.raises(RuntimeError, match="register_fake"):
        which("meta")
    with pytest.raises(NotImplementedError, match="CPU"):
        custom(schema="(Tensor x) -> Tensor", device_types="cuda")(torch.neg)(torch.ones(1))


def test_autocast(cube):
    cube.register_autocast("cpu", torch.float16)
    with torch.autocast("cpu"):
        assert cube(torch.ones(1)).dtype is torch.float16
    assert cube(torch.ones(1)).dtype is torch.float32


def test_defining_again_replaces_unless_it_fails():
    name = fresh_name()
    for kernel in (torch.neg, torch.abs):
        library.custom_op(f"{name}::f", kernel, mutates_args=(), schema="(Tensor x) -> Tensor")
    for schema in ("(Tensor(a) x) -> Tensor(a)", "(Tensor(a!) x) -> ()"):
        with pytest.raises(ValueError):
            library.custom_op(f"{name}::f", torch.neg, mutates_args=(), schema=schema)
    assert getattr(torch.ops, name).f(torch.ones(1)).item() == 1


def test_calls_with_an_effect_stay_in_a_graph():
    log = []

    @custom()
    def note(x: Tensor) -> Tensor:
        log.append(x.item())
        return x.clone()

    def noisy(x):
        note(x + 1)
        note(x)
        return x * 5

    note.register_fake(torch.empty_like)
    for effect, expected in [(None, []), (library.EffectType.ORDERED, [2, 1])]:
        note.register_effect(effect)
        module = make_fx(noisy, tracing_mode="fake")(torch.ones(1))
        module.graph.eliminate_dead_code()
        module.recompile()
        assert module(torch.ones(1)).item() == 5 and log == expected


def test_functionalize_takes_disjoint_views_and_refuses_overlapping_ones():
    @custom(["a"])
    def mix(a: Tensor, b: Tensor) -> None:
        a.mul_(2).add_(b)

    x = torch.ones(2, 2)
    func.functionalize(lambda x: mix(x[:, 0], x[:, 1]))(x)
    assert x.tolist() == [[3, 1], [3, 1]]
    for call in (lambda x: mix(x, x), lambda x: mix(x[1], x[:, 1])):
        with pytest.raises(NotImplementedError, match="overlaps"):
            func.functionalize(call)(x)


def test_a_tuple_of_one_result_has_a_gradient():
    @custom()
    def boxed(x: Tensor) -> tuple[Tensor]:
        return (x * 2,)

    boxed.register_autograd(lambda ctx, grads: grads[0] * 2)
    assert func.grad(lambda x: boxed(x)[0])(torch.ones(())).item() == 2


def test_copies_are_the_operator_itself(cube):
    assert copy.deepcopy(cube) is pickle.loads(pickle.dumps(cube)) is cube
