"""Operations on the bits of integers, and on the truth of any numbers."""

from __future__ import annotations

from opweave.core.dispatch.resolution import Kernel
from opweave.operators.declare import Promotion, pointwise, unary


def _bitwise(name: str, formula: Kernel, accepts: str, with_number: str) -> None:
    pointwise(
        f"{name}.Tensor(Tensor self, Tensor other) -> Tensor",
        f"{name}.{with_number}(Tensor self, Scalar other) -> Tensor",
        f"{name}.Scalar_Tensor(Scalar self, Tensor other) -> Tensor",
        inplace=True,
        accepts=accepts,
    )(formula).derivatives()


_bitwise("bitwise_and", lambda x, y: x & y, "bui", "Scalar")
_bitwise("bitwise_or", lambda x, y: x | y, "bui", "Scalar")
_bitwise("bitwise_xor", lambda x, y: x ^ y, "bui", "Scalar")
_bitwise("bitwise_left_shift", lambda x, y: x << y, "ui", "Tensor_Scalar")
_bitwise("bitwise_right_shift", lambda x, y: x >> y, "ui", "Tensor_Scalar")
unary("bitwise_not", lambda x: ~x, promote=Promotion.SAME, accepts="bui").derivatives()


def _logical(name: str, formula: Kernel) -> None:
    schema = f"{name}(Tensor self, Tensor other) -> Tensor"
    pointwise(schema, inplace=True, promote=Promotion.BOOL)(formula).derivatives()


_logical("logical_and", lambda x, y: (x != 0) & (y != 0))
_logical("logical_or", lambda x, y: (x != 0) | (y != 0))
_logical("logical_xor", lambda x, y: (x != 0) ^ (y != 0))
unary("logical_not", lambda x: x == 0, promote=Promotion.BOOL).derivatives()
