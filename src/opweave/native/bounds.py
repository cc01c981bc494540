"""The mode in which kernels check every load and store: `OPWEAVE_CHECK_BOUNDS=1`.

In it, a pointer carries the address of a record that describes the memory it was derived from,
so an access that runs into a neighbouring array is caught too. Out of it, nothing is emitted.
"""

from __future__ import annotations

from opweave.native.builder import Function, current, error_record, tracing
from opweave.native.lanes import iota, reduce_max
from opweave.native.targets import current_target
from opweave.native.types import address, boolean, i64
from opweave.native.values import Operand, Value, as_value, emit

# The words of a record: where the memory starts and ends, and the error for each fault.
_START, _END, _OUTSIDE, _READ_ONLY, _WORDS = range(5)
# Memory of unknown extent, such as the fields of a Python object.
UNKNOWN = Value(address, "null")


def are_checked() -> bool:
    return current_target().checks_bounds


def _word(record: Value, position: int) -> str:
    return emit(address, f"getelementptr i64, {record.typed}, i64 {position}").typed


def describe(name: str, start: Value, end: Value, *, writable: bool = True) -> Value:
    """A record for the bytes from `start` up to `end`, which lasts as long as the function."""
    function = current()
    record = Value(address, function.allocate(8 * _WORDS, 8), function.scopes[0])
    prefix = f"{function.module.title}: "
    outside = error_record(f"{prefix}a load or store is outside of {name}", SystemError)
    refusal = "null"
    if not writable:
        refusal = error_record(f"{prefix}{name} is stored to but is not writable", SystemError)
    words = (start, end, Value(address, outside), Value(address, refusal))
    for position, word in enumerate(words):
        function.emit(f"store {word.typed}, {_word(record, position)}")
    return record


def _define_check(name: str, lanes: int, addresses: int, is_store: bool) -> None:
    with tracing(Function(current().module, name)) as function:
        record, size = Value(address, "%record"), Value(i64, "%size")
        place = Value(address.vector(addresses), "%place")
        mask = Value(boolean.vector(lanes), "%mask")
        function.fail_if(function.assign("icmp eq ptr %record, null"), "null")
        start, end = (emit(i64, f"load i64, {_word(record, word)}") for word in (_START, _END))
        integers = i64.vector(addresses)
        first = emit(integers, f"ptrtoint {place.typed} to {integers.llvm}")
        if addresses < lanes:
            first += iota(lanes, i64) * size
        outside = reduce_max(mask & ((first < start) | (first > end - size)))
        function.fail_if(outside.ref, function.assign(f"load ptr, {_word(record, _OUTSIDE)}"))
        if is_store:
            function.propagate(function.assign(f"load ptr, {_word(record, _READ_ONLY)}"))
        function.finish(", ".join(each.typed for each in (record, place, size, mask)))


def check(record: Value, place: Value, size: int, mask: Operand, *, is_store: bool) -> None:
    """Fail unless each lane that is on in `mask` has its `size` bytes inside the memory.

    `place` has an address for each lane, or that of the first of consecutive lanes.
    """
    function, active = current(), as_value(mask)
    name = f"@check.{'store' if is_store else 'load'}.{active.lanes}.{place.lanes}"
    if name not in function.module.globals:
        _define_check(name, active.lanes, place.lanes, is_store)
    passed = f"{record.typed}, {place.typed}, i64 {size}, {active.typed}"
    function.propagate(function.assign(f"call ptr {name}({passed})"))
