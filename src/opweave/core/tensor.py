"""`Tensor`: a strided view of a storage, or only sizes and strides."""

from __future__ import annotations

import weakref
from math import prod
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, overload

import numpy as np

from opweave.core import devices, dtypes, geometry, writers
from opweave.core.geometry import Shape, Size, Strides, as_size
from opweave.core.identity import Link
from opweave.core.keys import AUTOGRAD, MAY_REQUIRE_GRAD, META, OVERRIDES_FUNCTIONS, SIGNS, Key
from opweave.core.state import META_KEYS, changed_keys, is_inference_mode_enabled, state
from opweave.core.storage import BYTE, Array, UntypedStorage
from opweave.core.tensor_methods import TensorMethods

AnyTensor = TypeVar("AnyTensor", bound="Tensor")
ByteLayout = tuple[int, Strides | None]
_new, _ndarray = object.__new__, np.ndarray
CLASS_KEYS = OVERRIDES_FUNCTIONS | Key.Python.bit
_OWN_KEYS = CLASS_KEYS | MAY_REQUIRE_GRAD
_DATA_KEYS = ~_OWN_KEYS


def disabled_torch_function(*args: Any, **kwargs: Any) -> Any:
    """Assigned to `__torch_function__`, makes a subclass behave as a plain tensor."""
    return NotImplemented


def disabled_torch_dispatch(func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """The `__torch_dispatch__` of plain tensors: runs the operator with no interception."""
    with changed_keys(exclude=Key.Python.bit):
        return func(*args, **(kwargs or {}))


class AutogradState:
    """A tensor's place in the autograd graph. Tensors that have none don't pay for it."""

    __slots__ = ("requires_grad", "grad", "grad_fn", "output_nr", "version", "sink", "hooks")

    def __init__(self) -> None:
        self.requires_grad = False
        self.grad: Tensor | None = None
        self.grad_fn: Any = None
        self.output_nr = 0
        self.version = 0  # of the data when `grad_fn` was set: a view's is remade after a write
        self.sink: Any = None  # weakly, the node that accumulates a leaf's gradient
        self.hooks: Any = None


class Tensor(TensorMethods):
    """A multi-dimensional array of one dtype."""

    # Internal fields are slots: libraries rebuild tensors from `__dict__`.
    __slots__ = (
        *("_array", "_shape", "_strides", "_offset", "_dtype", "_keys"),
        *("_storage", "_base", "_version_cell", "_autograd", "__dict__", "__weakref__"),
    )
    if TYPE_CHECKING:  # `get_type_hints` of a subclass couldn't resolve these
        _array: Array  # None where there is no data, or where its signs are flipped
        _shape: Shape
        _strides: Strides | None
        _offset: int
        _dtype: dtypes.dtype
        _keys: int
        # The next two are made on first need. Until then, the tensor alone owns its array.
        _storage: UntypedStorage | None
        _version_cell: list[int] | None
        _base: Tensor | None
        _autograd: AutogradState | None
        _class_keys: ClassVar[int]
        __torch_dispatch__: ClassVar[Any]

    _class_keys = 0
    __torch_dispatch__ = staticmethod(disabled_torch_dispatch)
    __array_priority__ = 1000
    layout = devices.strided
    is_cuda = is_mps = is_xpu = is_xla = is_mkldnn = is_sparse = is_sparse_csr = is_nested = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._class_keys = 0
        if "__torch_dispatch__" in vars(cls) and "__torch_function__" not in vars(cls):
            # The default would convert results that the class has just chosen itself.
            cls.__torch_function__ = disabled_torch_function
        if cls.__torch_function__ is not disabled_torch_function:
            cls._class_keys |= OVERRIDES_FUNCTIONS
        if cls.__torch_dispatch__ is not disabled_torch_dispatch:
            cls._class_keys |= Key.Python.bit

    __hash__ = object.__hash__

    if TYPE_CHECKING:

        @property
        def dtype(self) -> dtypes.dtype: ...
    else:
        dtype = property(attrgetter("_dtype"), doc="The type of the elements.")

    @property
    def shape(self) -> Size:
        return as_size(self._shape)

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def device(self) -> devices.device:
        return devices.META if self._keys & META else devices.CPU

    @property
    def is_meta(self) -> bool:
        return bool(self._keys & META)

    @property
    def is_cpu(self) -> bool:
        return not self._keys & META

    @property
    def is_quantized(self) -> bool:
        return self._dtype.kind == "q"

    @property
    def itemsize(self) -> int:
        return self._dtype.itemsize

    @property
    def nbytes(self) -> int:
        return prod(self._shape) * self._dtype.itemsize

    @overload
    def size(self, dim: None = None) -> Size: ...
    @overload
    def size(self, dim: int) -> int: ...
    def size(self, dim: int | None = None) -> Size | int:
        return as_size(self._shape) if dim is None else self._shape[self._existing(dim)]

    @overload
    def stride(self, dim: None = None) -> Strides: ...
    @overload
    def stride(self, dim: int) -> int: ...
    def stride(self, dim: int | None = None) -> Strides | int:
        strides = self._strides or geometry.contiguous_strides(self._shape)
        return strides if dim is None else strides[self._existing(dim)]

    def _existing(self, dim: int) -> int:
        if not self._shape:
            raise IndexError(f"Dimension specified as {dim} but tensor has no dimensions")
        return geometry.wrap_dim(dim, len(self._shape))

    def dim(self) -> int:
        return len(self._shape)

    def numel(self) -> int:
        return prod(self._shape)

    def element_size(self) -> int:
        return self._dtype.itemsize

    ndimension, nelement = dim, numel

    def storage_offset(self) -> int:
        return self._offset

    def get_device(self) -> int:
        return -1

    def is_floating_point(self) -> bool:
        return self._dtype.is_floating_point

    def is_complex(self) -> bool:
        return self._dtype.is_complex

    def is_signed(self) -> bool:
        return self._dtype.is_signed

    def is_inference(self) -> bool:
        return not self._keys & AUTOGRAD

    def is_contiguous(
        self, memory_format: devices.memory_format = devices.contiguous_format
    ) -> bool:
        if memory_format in (devices.contiguous_format, devices.preserve_format):
            return self._strides is None or geometry.is_dense_in(self._shape, self._strides)
        if self.ndim != (4 if memory_format is devices.channels_last else 5):
            return False
        order = geometry.format_order(memory_format, self.ndim)
        return geometry.is_dense_in(self._shape, self._strides, order)

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("len() of a 0-d tensor")
        return self._shape[0]

    def untyped_storage(self) -> UntypedStorage:
        if self._storage is None:
            if self._array is None:
                nbytes = geometry.span(self._shape, self._strides) * self._dtype.itemsize
                storage = UntypedStorage._over(None, nbytes)
            else:
                dense = self._array if self._strides is None else self._array.ravel("K")
                data = _ndarray(dense.nbytes, BYTE, dense)
                storage = UntypedStorage._over(data, data.size)
                storage._users.add(Link(self, storage._users.discard))
            if self._storage is None:  # another thread may have been quicker
                self._storage = storage
        return self._storage

    def _follow_storage(self) -> None:
        """Show the same places in the bytes that the storage has now."""
        storage, length = self.untyped_storage(), geometry.span(self._shape, self._strides)
        if length and (self._offset + length) * self._dtype.itemsize > storage._nbytes:
            self._keys |= Key.Stranded.bit
            self._array = None  # type: ignore[assignment]
            return
        if not self._keys & SIGNS:
            layout = byte_layout(self._dtype, self._shape, self._strides, self._offset)
            self._array = np.ndarray(self._shape, self._dtype.numpy, storage._data(), *layout)
        self._keys &= ~Key.Stranded.bit

    def const_data_ptr(self) -> int:
        """The address of the first element, or 0 where there is none. Only read through it."""
        if self._array is not None:
            return self._array.ctypes.data if self._array.size else 0
        if self._storage is None or self._storage._bytes is None or 0 in self._shape:
            return 0
        return self._storage._address(self._offset * self._dtype.itemsize)

    def data_ptr(self) -> int:
        """The same, for writing too. The memory counts as being written while the result lives."""
        address = self.const_data_ptr()
        return address and self.untyped_storage()._exposed(address)

    @property
    def _version(self) -> int:
        """How many in-place writes this tensor and the views that share its data have had."""
        return 0 if self._version_cell is None else self._version_cell[0]

    def _is_view(self) -> bool:
        return self._base is not None

    @property
    def requires_grad(self) -> bool:
        if not self._keys & MAY_REQUIRE_GRAD:
            return False
        # A write to a view's base can bring the view into the graph after it was made.
        own, base = self._autograd, self._base
        return (own is not None and own.requires_grad) or (base is not None and base.requires_grad)

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        if type(value) is not bool:
            raise RuntimeError(f"requires_grad must be a bool, not {type(value).__name__}")
        if not self.is_leaf:
            if not value:
                raise RuntimeError(
                    "you can only change requires_grad flags of leaf variables: use detach()"
                )
        elif value:
            if self._dtype.kind not in "fc":
                raise RuntimeError(
                    "only Tensors of floating point and complex dtype can require gradients, "
                    f"not {self._dtype}"
                )
            if self.is_inference() and not is_inference_mode_enabled():
                raise RuntimeError("an inference tensor can't require grad outside inference mode")
            self._base = None  # a leaf is the root of its own views
            autograd_state(self).requires_grad = True
            self._keys |= MAY_REQUIRE_GRAD
        elif self._autograd is not None:
            self._autograd.requires_grad = False
            self._keys &= ~MAY_REQUIRE_GRAD

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    @property
    def is_leaf(self) -> bool:
        if not self.requires_grad:
            return True
        return self._base is None and autograd_state(self).grad_fn is None


def autograd_state(tensor: Tensor) -> AutogradState:
    if tensor._autograd is None:
        tensor._autograd = AutogradState()
    return tensor._autograd


def version_cell(tensor: Tensor) -> list[int]:
    if tensor._version_cell is None:
        tensor._version_cell = [0]
    return tensor._version_cell


def memory_id(tensor: Tensor) -> int:
    """What real tensors that share memory have in common. It makes no storage."""
    return id(tensor if tensor._storage is None else tensor._storage)


def note_write(tensor: Tensor) -> None:
    """Count a write that did not go through an operator."""
    version_cell(tensor)[0] += 1
    if tensor._storage is not None:
        tensor._storage._note_write()


def lent_array(tensor: Tensor) -> Array:
    """An array on the tensor's memory, for code that may write to it at any time."""
    storage = tensor.untyped_storage()
    return storage._held_by(storage._watched().lend(), lambda: tensor._array)


def adopt(
    array: Array, shape: Shape, dtype: dtypes.dtype, strides: Strides | None = None
) -> Tensor:
    """A CPU tensor that takes over a dense array, to which nothing else refers."""
    if dtype.kind == "q" and array is not None:
        raise NotImplementedError(f"a {dtype} tensor needs a scale: use quantize_per_tensor")
    tensor = _new(Tensor)
    tensor._array = array
    tensor._shape = shape
    tensor._strides = strides
    tensor._offset = 0
    tensor._dtype = dtype
    tensor._keys = state.fresh_keys
    tensor._storage = tensor._base = tensor._version_cell = tensor._autograd = None
    return tensor


def meta_tensor(shape: Shape, dtype: dtypes.dtype, strides: Strides | None = None) -> Tensor:
    tensor = adopt(None, shape, dtype, strides)  # type: ignore[arg-type]
    tensor._keys = META if tensor.is_inference() else META_KEYS
    return tensor


def byte_layout(
    dtype: dtypes.dtype, shape: Shape, strides: Strides | None, offset: int
) -> ByteLayout:
    """Where such a tensor starts, and its strides, as NumPy takes them."""
    width = dtype.itemsize
    steps = None if strides is None else tuple([stride * width for stride in strides])
    return 0 if 0 in shape else offset * width, steps


def on_storage(
    storage: UntypedStorage,
    dtype: dtypes.dtype,
    shape: Shape,
    strides: Strides | None,
    offset: int,
    layout: ByteLayout | None = None,
) -> Tensor:
    """A tensor that shows part of a storage, and follows it when it moves.

    NumPy checks that the part lies inside. A caller that remembers the `byte_layout` may pass it.
    """
    if (data := storage._bytes) is None:
        tensor = meta_tensor(shape, dtype, strides)
        tensor._storage, tensor._offset = storage, offset
        return tensor
    try:
        start, steps = layout or byte_layout(dtype, shape, strides, offset)
        array = _ndarray(shape, dtype.numpy, data, start, steps)
        if not storage._nbytes and array.size:  # the one case that NumPy lets pass
            raise ValueError("the storage is empty")
    except (TypeError, ValueError, OverflowError) as error:
        if len(shape) > geometry.MAX_DIMS:
            raise RuntimeError(f"a tensor has at most {geometry.MAX_DIMS} dimensions") from None
        raise RuntimeError(
            f"sizes {list(shape)}, strides {list(strides) if strides else 'contiguous'} "
            f"and offset {offset} of {dtype} are out of bounds for a storage of "
            f"{data.size} bytes ({error})"
        ) from None
    tensor = adopt(array, shape, dtype, strides)
    tensor._storage, tensor._offset = storage, offset
    users = storage._users
    # No Python runs when it dies: a finalizer would swallow a `KeyboardInterrupt`.
    users.add(Link(tensor, users.discard))
    if storage._bytes is not data:  # another thread has just moved it
        tensor._follow_storage()
    return tensor


def with_signs(tensor: Tensor, signs: int) -> Tensor:
    """Have a new view show its memory conjugated or negated, as these keys say."""
    if signs:
        tensor._keys |= signs
        tensor._array = None  # type: ignore[assignment]
    return tensor


def unlink(tensor: Tensor) -> None:
    """Have a tensor leave its storage."""
    if (old := tensor._storage) is not None and old._bytes is not None:
        old._users.difference_update([x for x in weakref.getweakrefs(tensor) if type(x) is Link])
    tensor._storage = None


def link(tensor: Tensor, storage: UntypedStorage | None) -> None:
    """Have a tensor that has no storage follow this one."""
    tensor._storage = storage
    if storage is not None and storage._bytes is not None:
        users = storage._users
        users.add(Link(tensor, users.discard))


def take_data(tensor: Tensor, source: Tensor) -> None:
    """Make `tensor` show what `source` does, keeping its class and its place in autograd."""
    storage = source.untyped_storage()
    tensor._dtype, tensor._offset = source._dtype, source._offset
    tensor._shape, tensor._strides = source._shape, source._strides
    tensor._keys = tensor._keys & _OWN_KEYS | source._keys & _DATA_KEYS
    tensor._array = source._array
    if storage is not tensor._storage:
        if tensor._storage is not None:
            unlink(tensor)
        link(tensor, storage)
    if tensor._array is not source._array or storage in writers.moving:  # moved by another thread
        tensor._follow_storage()
    if source._dtype.kind == "q":
        vars(tensor)["_quantizer"] = vars(source).get("_quantizer")


def shallow_copy(source: Tensor, cls: type[AnyTensor]) -> AnyTensor:
    """An instance of `cls` on the same data and version counter, outside the autograd graph."""
    tensor = _new(cls)
    tensor._keys = cls._class_keys
    tensor._storage = tensor._base = tensor._autograd = None
    take_data(tensor, source)
    tensor._version_cell = version_cell(source)
    return tensor
