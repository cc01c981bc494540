"""Puts a gap after each row that passes between packed products, if rows are whole pages long.

Otherwise the rows of a tile would all fall into one set of L1, which costs 5 to 9%.
"""

from __future__ import annotations

from typing import Any

from opweave.compiler.ir import Buffer, Function, Launch, Ref, buffer_of, values_in
from opweave.kernels.matmul.tile import LINE_BYTES

_PAGE_BYTES = 4096


def _is_packed_product(item: Any) -> bool:
    return type(item) is Launch and item.name.startswith("packed matmul")


def _shows_rows(ref: Ref, length: int) -> bool:
    is_row = ref.shape[-1:] == (length,) and ref.strides[-1] == 1 and not ref.offset
    return is_row and all(stride % length == 0 for stride in ref.strides[:-1])


def _spread(value: Any, lengths: dict[Buffer, int]) -> Any:
    if type(value) is Launch:
        value.arguments = [_spread(each, lengths) for each in value.arguments]
    elif type(value) is Ref and (length := lengths.get(value.buffer)):
        pitch = length + LINE_BYTES // value.dtype.itemsize
        strides = [stride // length * pitch for stride in value.strides[:-1]]
        return value._replace(strides=(*strides, 1))
    return value


def spread_rows(function: Function) -> None:
    products = list(filter(_is_packed_product, function.body))
    lengths = {
        out.buffer: out.shape[1]
        for out in (item.arguments[0] for item in products)
        if out.shape[1] * out.dtype.itemsize % _PAGE_BYTES == 0 and out.fills_buffer
    }
    if not lengths:
        return
    others = values_in(function.outputs)
    for item in function.body:
        if _is_packed_product(item):
            refs = (ref for ref in item.refs() if ref.buffer in lengths)
            others += [ref for ref in refs if not _shows_rows(ref, lengths[ref.buffer])]
        else:
            others += *item.reads, *item.writes
    for each in others:
        lengths.pop(buffer_of(each), None)
    for item in products:
        out = item.arguments[0]
        if out.buffer in lengths:
            out.buffer.nbytes += out.shape[0] * LINE_BYTES
        _spread(item, lengths)
