"""Every operator on fake tensors with symbolic sizes, against eager calls."""

import opweave as torch
from opweave.core.symbolic import ShapeEnv, Symbolic
from opweave.fake import FakeTensor, FakeTensorMode
from opweave.fx.experimental.proxy_tensor import make_fx
from tests.operators.harness import assert_agree, every_entry, leaves, small


def agrees(size, expected):
    """Whether a size is `expected` in the example, or depends on data."""
    return (size.node.hint if isinstance(size, Symbolic) else size) in (expected, None)


def traceable(entry):
    """Samples that compile few kernels, and whose number of results does not depend on data."""
    chosen = [
        sample
        for sample in small(entry, 200)
        if entry.name != "tensor_split" or all(x.ndim for x in sample.arrays)
    ]
    assert chosen
    return chosen


def run_on_fakes(sample):
    mode = FakeTensorMode(shape_env=ShapeEnv())
    operands = [mode.from_tensor(each) for each in sample.tensors()]
    with mode:
        return leaves(sample.run(operands))


@every_entry
def test_fakes_get_the_shapes_and_dtypes_of_eager_calls(entry):
    for sample in traceable(entry):
        expected = leaves(sample.run(sample.tensors()))
        for fake, real in zip(run_on_fakes(sample), expected, strict=True):
            if isinstance(real, torch.Tensor):
                assert isinstance(fake, FakeTensor), sample
                assert (fake.dtype, fake.device) == (real.dtype, real.device), sample
                assert fake.ndim == real.ndim and all(map(agrees, fake.shape, real.shape)), sample
            else:
                assert agrees(fake, real), sample


def doubled(tensor):
    """Twice as long wherever it is not 1 long, with the same range of values."""
    return (
        tensor.repeat([1 if size == 1 else 2 for size in tensor.shape]) if tensor.ndim else tensor
    )


@every_entry
def test_a_symbolic_trace_holds_wherever_its_guards_do(entry):
    for sample in traceable(entry)[:2]:
        traced = make_fx(lambda xs, s=sample: leaves(s.run(xs)), tracing_mode="symbolic")
        module = traced(sample.tensors())
        for resize in (lambda same: same, doubled):
            sizes = [size for each in sample.tensors() for size in resize(each).shape]
            holds = module.shape_env.check_guards({f"s{i}": size for i, size in enumerate(sizes)})
            assert holds or resize is doubled, sample
            if holds:
                try:
                    torch.manual_seed(0)
                    expected = sample.run([*map(resize, sample.tensors())])
                except (RuntimeError, IndexError, ValueError):
                    assert resize is doubled, sample  # repeated values need not be valid
                    continue
                torch.manual_seed(0)
                assert_agree(module([*map(resize, sample.tensors())]), expected, sample)
