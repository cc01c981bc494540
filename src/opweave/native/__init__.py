"""A small typed language for CPU kernels, embedded in Python and compiled by LLVM."""

from opweave.native import threads
from opweave.native.arguments import Array, array_arg, scalar_arg
from opweave.native.builder import TraceError
from opweave.native.control import Var, loop, loop_while, otherwise, require, subroutine, vectors, when
from opweave.native.jit import Kernel, Statistics, kernel, statistics
from opweave.native.lanes import first_lanes, iota, reduce_lanes, reduce_max, reduce_min, reduce_sum, shuffle, transpose
from opweave.native.pointers import Pointer, stack
from opweave.native.storage import round_to
from opweave.native.targets import Target, current_target, get_target, host_targets, use_target
from opweave.native.tasks import parallel, parallel_ranges, release_gil, scratch, thread_count
from opweave.native.types import Type, boolean, f32, f64, i8, i16, i32, i64, supports, u8, u16, u32, u64, value_type
from opweave.native.values import Operand, Value, bitcast, broadcast, cast, constant, fma, select

__all__ = ['Array', 'Kernel', 'Operand', 'Pointer', 'Statistics', 'Target', 'TraceError', 'Type', 'Value', 'Var', 'array_arg', 'bitcast', 'boolean', 'broadcast', 'cast', 'constant', 'current_target', 'f32', 'f64', 'first_lanes', 'fma', 'get_target', 'host_targets', 'i16', 'i32', 'i64', 'i8', 'iota', 'kernel', 'loop', 'loop_while', 'otherwise', 'parallel', 'parallel_ranges', 'reduce_lanes', 'reduce_max', 'reduce_min', 'reduce_sum', 'release_gil', 'require', 'round_to', 'scalar_arg', 'scratch', 'select', 'shuffle', 'stack', 'statistics', 'subroutine', 'supports', 'thread_count', 'threads', 'transpose', 'u16', 'u32', 'u64', 'u8', 'use_target', 'value_type', 'vectors', 'when']
