import inspect
import pydoc

import pytest

import opweave
from opweave.nn import functional as F


@pytest.mark.parametrize(
    ("function", "start"),
    [
        (opweave.add, "(input: Tensor | Number, other: Tensor | Number, *, alpha: Number = 1"),
        (F.linear, "(input: Tensor, weight: Tensor, bias: Tensor | None = None"),
        (opweave.ones(1).transpose, "(dim0: int, dim1: int) -> Tensor"),
    ],
)
def test_signature(function, start):
    assert str(inspect.signature(function)).startswith(start)


def test_help_lists_every_form():
    text = pydoc.render_doc(opweave.max, renderer=pydoc.plaintext)
    assert "max(input: Tensor, dim: int, keepdim: bool = False" in text
    assert "-> (values, indices)" in text
    assert "max(input: Tensor, other: Tensor" in text
    assert "view(*size: int)" in opweave.Tensor.view.__doc__


def test_a_signature_binds_as_the_function_does():
    x = opweave.tensor([[3.0, 1.0]])
    bound = inspect.signature(opweave.topk).bind(input=x, k=1, largest=False)
    bound.apply_defaults()
    assert opweave.topk(**bound.arguments).values.tolist() == [[1.0]]


def test_every_public_function_has_a_signature():
    for owner in opweave, opweave.Tensor, opweave.linalg, F:
        for name in dir(owner):
            if inspect.isfunction(value := getattr(owner, name)) and hasattr(value, "_forms"):
                assert "args" not in inspect.signature(value).parameters, name
                assert name.startswith("_") or value.__doc__, name
