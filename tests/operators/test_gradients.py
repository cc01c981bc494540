"""Every operator's gradients against finite differences."""

import numpy as np

import opweave as torch
from tests.operators.harness import (
    DOUBLES,
    entries_where,
    is_differentiable,
    leaves,
    samples,
    values_of,
)

STEP = 1e-6


def direction(array, seed):
    real, imaginary = np.random.default_rng(seed).standard_normal((2, *array.shape))
    return np.asarray(real + 1j * imaginary if array.dtype.kind == "c" else real)


def weighted_gradients(outputs, inputs, create_graph):
    """The gradients of a fixed random combination of `outputs`."""
    seeds = [torch.tensor(direction(values_of(y), i), dtype=y.dtype) for i, y in enumerate(outputs)]
    live = [(y, seed) for y, seed in zip(outputs, seeds, strict=True) if y.requires_grad]
    if not live:
        return [torch.zeros_like(each) for each in inputs]
    return torch.autograd.grad(
        [y for y, _ in live],
        inputs,
        [s for _, s in live],
        None,
        create_graph,
        materialize_grads=True,
    )


def check(function, arrays, sample):
    """Along a random direction for each input, the gradient predicts the change."""

    def loss(values):
        outputs = function([torch.tensor(each, requires_grad=True) for each in values])
        pairs = ((values_of(y), direction(values_of(y), i)) for i, y in enumerate(outputs))
        return sum(np.vdot(weights, values).real for values, weights in pairs)

    inputs = [torch.tensor(each, requires_grad=True) for each in arrays]
    for index, gradient in enumerate(weighted_gradients(function(inputs), inputs, False)):
        step = direction(arrays[index], 100 + index)
        ahead, behind = list(arrays), list(arrays)
        ahead[index], behind[index] = arrays[index] + STEP * step, arrays[index] - STEP * step
        measured = (loss(ahead) - loss(behind)) / (2 * STEP)
        predicted = np.vdot(values_of(gradient), step).real
        tolerance = 1e-5 * sample.entry.slack
        np.testing.assert_allclose(
            predicted, measured, tolerance, tolerance, False, f"{index}: {sample}"
        )


@entries_where(is_differentiable)
def test_gradients_match_finite_differences(entry):
    doubles = [each for each in DOUBLES if each in entry.dtypes]
    chosen = [each for each in samples(entry, doubles) if each.varied]
    assert chosen
    for sample in chosen:
        varied = sample.varied

        def forward(inputs, sample=sample, varied=varied):
            operands = sample.tensors()
            for index, tensor in zip(varied, inputs, strict=True):
                operands[index] = tensor
            results = leaves(sample.run(operands))
            return [y for y in results if isinstance(y, torch.Tensor) and y.dtype in DOUBLES]

        arrays = [sample.arrays[index] for index in varied]
        check(forward, arrays, sample)
        if entry.orders > 1:
            check(lambda xs, f=forward: weighted_gradients(f(xs), xs, True), arrays, sample)
