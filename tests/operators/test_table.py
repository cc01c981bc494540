"""Every operator against NumPy, and its variants against itself."""

import numpy as np
import pytest

import opweave as torch
from tests.operators.harness import (
    Sample,
    assert_agree,
    entries_where,
    every_entry,
    leaves,
    samples,
    scattered,
    small,
    takes_tensors,
    values_of,
)


def tensors_of(result):
    return [each for each in leaves(result) if isinstance(each, torch.Tensor)]


def overloads(entry, suffix=""):
    packet = getattr(torch.ops.aten, entry.name.removeprefix("Tensor.") + suffix, None)
    return [getattr(packet, name) for name in packet.overloads()] if packet else []


def has_out(entry):
    generated = any(torch.Tag.out in op.tags for op in overloads(entry))
    return generated and "." not in entry.name and hasattr(entry.function, "_forms")


def has_inplace(entry):
    return overloads(entry, "_") and hasattr(torch.Tensor, overloads(entry, "_")[0]._opname)


@every_entry
def test_matches_numpy_and_leaves_its_arguments_alone(entry):
    for sample in samples(entry):
        operands = sample.tensors()
        result = sample.run(operands)
        if entry.seeded:
            (low, high), drawn = sample.expected(), values_of(leaves(result)[0])
            assert low <= drawn.min() < drawn.max() <= high, sample
        else:
            assert_agree(result, sample.expected(), sample)
        for first in tensors_of(result)[:1]:
            assert first.dtype is (entry.result or (lambda same: same))(sample.dtype), sample
        for operand, array in zip(operands, sample.arrays, strict=True):
            assert operand.numpy().tobytes() == array.tobytes(), sample
            for each in () if entry.aliases else tensors_of(result):
                assert not np.may_share_memory(each.numpy(), operand.numpy()), sample


@entries_where(
    lambda entry: (
        not entry.seeded and entry.name not in ("Tensor.view", "Tensor.view_as", "as_strided")
    )
)
def test_strides_do_not_change_the_result(entry):
    for sample in samples(entry, entry.dtypes[:1]):
        assert_agree(sample.run(sample.tensors(scattered)), sample.run(sample.tensors()), sample)


@entries_where(lambda entry: not entry.needs_data)
def test_meta_gives_the_same_shapes_dtypes_and_strides(entry):
    for sample in samples(entry):
        real = tensors_of(sample.run(sample.tensors()))
        operands = [each.to("meta") for each in sample.tensors()]
        with torch.device("meta"):
            abstract = tensors_of(sample.run(operands))
        described = [(each.shape, each.dtype, each.stride()) for each in real]
        assert [(each.shape, each.dtype, each.stride()) for each in abstract] == described, sample
        assert all(each.is_meta for each in abstract), sample


@entries_where(has_out)
def test_out_variant_resizes_and_fills_its_tensors(entry):
    for sample in samples(entry, entry.dtypes[:1]):
        expected = sample.run(sample.tensors())
        outs = [torch.empty(0, dtype=each.dtype) for each in leaves(expected)]
        result = sample.run(sample.tensors(), out=outs[0] if len(outs) == 1 else tuple(outs))
        assert all(a is b for a, b in zip(leaves(result), outs, strict=True)), sample
        assert_agree(outs, expected, sample)


@entries_where(lambda entry: has_out(entry) and takes_tensors(entry))
def test_out_variant_that_overlaps_an_input_is_right_or_refused(entry):
    for sample in small(entry, 200)[:2]:
        expected = leaves(sample.run(sample.tensors()))
        for index, array in enumerate(sample.arrays):
            operands, outs = sample.tensors(), [torch.empty_like(each) for each in expected]
            memory = torch.zeros(array.nbytes + outs[0].nbytes + 16, dtype=torch.uint8)
            operands[index], outs[0] = (
                memory[: each.nbytes].view(each.dtype).view(each.shape)
                for each in (operands[index], outs[0])
            )
            operands[index].copy_(sample.tensors()[index])
            try:
                sample.run(operands, out=outs[0] if len(outs) == 1 else tuple(outs))
            except RuntimeError as error:
                assert "single memory location" in str(error), sample
            else:
                assert_agree(outs, expected, sample)


@entries_where(has_inplace)
def test_inplace_variant_writes_the_same_result(entry):
    method = getattr(torch.Tensor, overloads(entry, "_")[0]._opname)
    compared = 0
    for sample in samples(entry):
        expected, operands = sample.run(sample.tensors()), sample.tensors()
        target = sample.arguments(operands)[0][0]
        if not isinstance(target, torch.Tensor) or expected.dtype not in (target.dtype, torch.bool):
            continue
        if target.shape == expected.shape or entry.aliases:
            assert sample.run(operands, method) is target, sample
            assert_agree(target, expected.to(target.dtype), sample)
            assert target._version == 1, sample
        else:
            with pytest.raises(RuntimeError):
                sample.run(operands, method)
        compared += 1
    assert compared


@entries_where(lambda entry: entry.errors)
def test_bad_arguments_raise(entry):
    for error, call in entry.errors:
        sample = Sample(entry, call, entry.dtypes[0])
        with pytest.raises(error):
            sample.run(sample.tensors())
