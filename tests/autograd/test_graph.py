"""Hooks, gradient edges and what a backward pass leaves behind."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import opweave as torch
from opweave.autograd import Function, Variable, grad, gradcheck, graph
from opweave.utils.checkpoint import checkpoint


def leaf():
    return torch.tensor([1.0, 2.0], dtype=torch.float64, requires_grad=True)


def test_backward_to_chosen_inputs_runs_their_hooks():
    x, w, seen = leaf(), leaf(), []
    x.register_post_accumulate_grad_hook(lambda x: seen.append(x.grad.tolist()))
    y = x * w
    (y * 3).sum().backward(inputs=[x, y])
    assert (seen, y.grad.tolist(), w.grad) == ([[3, 6]], [3, 3], None)


def test_edges_and_dicts_stand_for_tensors():
    x = leaf()
    y = x * 2
    edges = [graph.get_gradient_edge(each) for each in ((y * y).sum(), y)]
    assert grad(*edges)[0].tolist() == [4, 8]
    assert grad(y.sum(), {"x": x})["x"].tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="not int"):
        grad(x.sum(), [3])


@pytest.mark.parametrize(
    ("returned", "error"),
    [(3, TypeError), (torch.ones(2), RuntimeError), (torch.ones(1).double(), RuntimeError)],
)
def test_a_hook_must_return_a_gradient_that_fits(returned, error):
    x = leaf()
    x.register_hook(lambda grad: returned)
    with pytest.raises(error, match="hook"):
        x.sum().backward()


def test_a_multi_grad_hook_waits_only_for_what_will_come():
    x, w, calls, firsts = leaf(), leaf(), [], []
    handle = graph.register_multi_grad_hook((x, w), calls.append)
    graph.register_multi_grad_hook((x, w), firsts.append, mode="any")
    x.sum().backward()
    (x * w).sum().backward()
    grad((x * w).sum(), w)
    handle.remove()
    x.sum().backward()
    given = [[each is not None for each in call] for call in calls]
    assert given == [[True, False], [True, True], [False, True]] and len(firsts) == 4


def test_a_queued_callback_runs_when_the_pass_is_over():
    x, seen = leaf(), []
    queue = Variable._execution_engine.queue_callback
    x.register_hook(lambda grad: queue(lambda: seen.append(x.grad.tolist())))
    x.sum().backward()
    assert seen == [[1, 1]]
    with pytest.raises(RuntimeError, match="during a backward pass"):
        queue(print)


def test_threads_that_share_a_leaf_lose_no_gradient():
    x, interval = leaf(), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: (x * 2).sum().backward(), range(100)))
    finally:
        sys.setswitchinterval(interval)
    assert x.grad.tolist() == [200, 200]


def test_a_gradient_has_its_leaf_layout_with_create_graph_too():
    x = torch.ones(2, 3, requires_grad=True)
    (x.t() ** 2 * torch.ones(3, 2)).sum().backward(create_graph=True)
    assert x.grad.is_contiguous() and grad(x.grad.sum(), x)[0].unique().tolist() == [2]
    x.grad = None


def test_a_write_to_a_view_that_saves_its_result_makes_no_cycle():
    gc.disable()
    try:
        y = leaf() * 1
        y[:1].exp_()
        reference = weakref.ref(y)
        del y
        assert reference() is None
    finally:
        gc.enable()
    assert torch.autograd.gradgradcheck(lambda x: (y := x * 1, y[:1].exp_())[0] ** 2, leaf())


def test_set_and_resize_keep_gradients_flowing():
    x = leaf()
    assert grad((x * 2).resize_(2).sum(), x)[0].tolist() == [2, 2]
    assert grad(x.detach().clone().set_(x * 3).sum(), x)[0].tolist() == [3, 3]
    with torch.no_grad():
        assert x.set_(torch.ones(5).double()).shape == (5,)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_that_the_graph_would_miss_is_refused(mode):
    y = leaf() * 2
    with mode():
        view = y[:1]
    with pytest.raises(RuntimeError, match="created in no_grad"):
        view.mul_(2)


class Reversal(Function):
    @staticmethod
    def forward(ctx, x, scale=1):
        ctx.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -ctx.scale * grad, None


def test_a_function_result_that_aliases_its_input_cannot_be_written_around():
    x = leaf()
    assert grad(Reversal.apply(x, scale=3).sum(), x)[0].tolist() == [-3, -3]
    with pytest.raises(RuntimeError, match="view of an input"):
        Reversal.apply(x)[0].mul_(2)
    result = Reversal.apply(y := x * 1)
    y.mul_(2)
    with pytest.raises(RuntimeError, match="view of an input"):
        result.sum()
    assert x.tolist() == [1, 2]


def test_gradcheck_options():
    class Drifting(Function):
        drift = 0.0

        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            Drifting.drift += 1e-9
            return grad + Drifting.drift

    assert not gradcheck(Drifting.apply, leaf(), raise_exception=False)
    assert gradcheck(
        Drifting.apply, leaf(), nondet_tol=1e-6, check_batched_grad=True, check_undefined_grad=False
    )
    assert torch.autograd.gradgradcheck(torch.sin, leaf(), gen_non_contig_grad_outputs=True)


def test_a_node_shows_what_it_saved():
    x = leaf()
    y = (x * x).exp()
    assert y.grad_fn._saved_result.tolist() == y.tolist()
    assert y.grad_fn.next_functions[0][0]._saved_self is x


def test_checkpoint_inside_a_transform_gives_the_ordinary_gradient():
    slope = torch.func.grad(lambda x: checkpoint(torch.square, x).sum())
    assert slope(leaf()).tolist() == [2, 4]


def test_a_second_backward_through_a_product_with_a_number_is_refused():
    loss = (leaf() * 2).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()
