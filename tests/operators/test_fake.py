"""Every operator on fake tensors with symbolic sizes, against eager calls."""

import pytest

import opweave as torch
from opweave.core.symbolic import GuardOnDataDependentSymNode, ShapeEnv, Symbolic
from opweave.fake import FakeTensor, FakeTensorMode
from tests.operators.harness import every_entry, leaves, samples


def agrees(size, expected):
    """Whether a size is `expected` in the example, or depends on data."""
    return (size.node.hint if isinstance(size, Symbolic) else size) in (expected, None)


def run_on_fakes(sample):
    mode = FakeTensorMode(shape_env=ShapeEnv())
    operands = [mode.from_tensor(each) for each in sample.tensors()]
    with mode:
        return leaves(sample.run(operands))


@every_entry
def test_fakes_get_the_shapes_and_dtypes_of_eager_calls(entry):
    for sample in samples(entry, entry.dtypes[:1]):
        expected = leaves(sample.run(sample.tensors()))
        if entry.name == "tensor_split" and any(not each.ndim for each in sample.arrays):
            with pytest.raises(GuardOnDataDependentSymNode):  # for the number of results
                run_on_fakes(sample)
            continue
        for fake, real in zip(run_on_fakes(sample), expected, strict=True):
            if isinstance(real, torch.Tensor):
                assert isinstance(fake, FakeTensor), sample
                assert (fake.dtype, fake.device) == (real.dtype, real.device), sample
                assert fake.ndim == real.ndim and all(map(agrees, fake.shape, real.shape)), sample
            else:
                assert agrees(fake, real), sample
