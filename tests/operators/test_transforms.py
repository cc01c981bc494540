"""Every operator under `vmap`, `functionalize` and `vjp`, against eager calls."""

import numpy as np

import opweave as torch
from opweave.utils._python_dispatch import TorchDispatchMode
from tests.operators.harness import (
    DOUBLES,
    Sample,
    assert_agree,
    entries_where,
    every_entry,
    is_differentiable,
    leaves,
    samples,
    small,
    takes_tensors,
)

BATCH = 3
LIMIT = 1000


class NoWrites(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert not func._schema.is_mutable, func
        return func(*args, **kwargs)


@entries_where(lambda entry: takes_tensors(entry) and not (entry.needs_data or entry.seeded))
def test_vmap_matches_a_loop(entry):
    chosen = [each for each in small(entry, LIMIT) if each.arrays]
    assert chosen
    for sample in chosen:
        draws = [Sample(entry, sample.call, sample.dtype, seed).tensors() for seed in range(BATCH)]
        count = len(sample.arrays)
        for mapped in {tuple(range(count)), (0,), (count - 1,)}:
            rows = [
                [draw[i] if i in mapped else draws[0][i] for i in range(count)] for draw in draws
            ]
            results = [leaves(sample.run(row)) for row in rows]
            operands = [
                torch.stack(xs) if i in mapped else xs[0]
                for i, xs in enumerate(zip(*rows, strict=True))
            ]
            in_dims = tuple(0 if i in mapped else None for i in range(count))

            def run(*xs, sample=sample, first=results[0]):
                found = leaves(sample.run(xs))
                if isinstance(found[0], torch.Tensor):
                    return found
                assert found == first, sample  # a fact about one example, such as its size
                return [torch.tensor(each) for each in found]

            expected = [
                torch.stack([*map(torch.as_tensor, ys)]) for ys in zip(*results, strict=True)
            ]
            assert_agree(torch.vmap(run, in_dims, 0, "different")(*operands), expected, sample)


@every_entry
def test_functionalize_gives_the_same_results_without_writes(entry):
    for sample in small(entry, LIMIT):
        operands = sample.tensors()
        with NoWrites():
            found = torch.func.functionalize(sample.run)(operands)
        assert_agree(found, sample.run(sample.tensors()), sample)


@entries_where(lambda entry: entry.aliases and not entry.needs_data)
def test_functionalize_follows_writes_through_views(entry):
    for sample in small(entry, LIMIT):

        def write_through(operands, sample=sample):
            base = operands[0].clone()
            view = leaves(sample.run([base, *operands[1:]]))[0]
            if 0 not in view.stride():
                view.add_(view.new_ones(()))
            return base, view

        operands = sample.tensors()
        with NoWrites():
            found = torch.func.functionalize(write_through)(operands)
        assert_agree(found, write_through(sample.tensors()), sample)


@entries_where(lambda entry: entry.orders > 1 and is_differentiable(entry))
def test_jvp_matches_finite_differences(entry):
    doubles = [each for each in DOUBLES if each in entry.dtypes]
    chosen = [each for each in samples(entry, doubles[:1]) if each.varied][:2]
    assert chosen
    for sample in chosen:
        varied = sample.varied

        def forward(*inputs, sample=sample, varied=varied):
            given = dict(zip(varied, inputs, strict=True))
            result = sample.run([given.get(i, each) for i, each in enumerate(sample.tensors())])
            return [y for y in leaves(result) if getattr(y, "dtype", None) in DOUBLES]

        primals = tuple(sample.tensors()[i] for i in varied)
        assert forward(*primals), sample
        rng = np.random.default_rng(1)
        tangents = tuple(torch.tensor(rng.standard_normal(x.shape), dtype=x.dtype) for x in primals)
        ahead, behind = (
            forward(*(x + step * t for x, t in zip(primals, tangents, strict=True)))
            for step in (1e-6, -1e-6)
        )
        for found, a, b in zip(
            torch.func.jvp(forward, primals, tangents)[1], ahead, behind, strict=True
        ):
            tolerance = 1e-5 * entry.slack
            np.testing.assert_allclose(
                found, (a - b) / 2e-6, tolerance, tolerance, err_msg=f"{sample}"
            )
