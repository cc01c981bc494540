from collections.abc import Sequence

import pytest

import opweave as torch
from opweave import Tensor
from opweave.library import infer_schema
from opweave.schema import FunctionSchema


def everything(
    x: Tensor,
    sizes: "list[int] | None",
    others: Sequence["Tensor | None"],
    number: int | float | bool = 2,
    dtype: torch.dtype = torch.float32,
    text: str = 'a"\\b',
    *,
    scale: float = 1e-5,
) -> tuple[Tensor, list[Tensor], int]: ...


def test_types_defaults_and_writes():
    text = infer_schema(everything, mutates_args=["others"], op_name="f")
    assert text == (
        "f(Tensor x, SymInt[]? sizes, Tensor(a2!)?[] others, Scalar number=2, ScalarType "
        'dtype=float32, str text="a\\"\\\\b", *, float scale=1e-05) -> (Tensor, Tensor[], SymInt)'
    )
    assert FunctionSchema.parse(text).arguments.flat_all[5].default_value == 'a"\\b'
    assert infer_schema(everything, mutates_args="unknown").count("!") == 2


def unannotated(x) -> None: ...
def no_result(x: Tensor): ...
def variadic(*x: Tensor) -> None: ...
def mapping(x: dict[str, int]) -> None: ...
def unknown(x: "Missing") -> None: ...  # noqa: F821


@pytest.mark.parametrize("function", [unannotated, no_result, variadic, mapping, unknown])
def test_bad_functions(function):
    with pytest.raises(ValueError, match=function.__name__):
        infer_schema(function, mutates_args=())


@pytest.mark.parametrize("written", ["x", ["y"], ["sizes"]])
def test_bad_writes(written):
    with pytest.raises(ValueError, match="mutates_args"):
        infer_schema(everything, mutates_args=written)
