"""Recurrent layers and cells."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable
from typing import Any

from opweave.core.dispatch.namespaces import aten
from opweave.core.portable import defaults
from opweave.core.tensor import Tensor
from opweave.nn import init
from opweave.nn.base.layers import add_optional, describe, new_parameter
from opweave.nn.functional.dropouts import check_probability
from opweave.nn.modules.module import Module
from opweave.nn.utils.rnn import PackedSequence, sequence_count

_GATES = {"RNN_TANH": 1, "RNN_RELU": 1, "GRU": 3, "LSTM": 4}


def _each_state(change: Callable[[Tensor], Tensor], state: Any) -> Any:
    return change(state) if isinstance(state, Tensor) else tuple(map(change, state))


def _reordered(state: Any, order: Tensor | None) -> Any:
    return state if order is None else _each_state(lambda x: x.index_select(1, order), state)


def _simple_mode(nonlinearity: str) -> str:
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f"the nonlinearity must be 'tanh' or 'relu', not {nonlinearity!r}")
    return f"RNN_{nonlinearity.upper()}"


class _Recurrent(Module):
    def reset_parameters(self) -> None:
        bound = self.hidden_size**-0.5 if self.hidden_size else 0
        for parameter in self.parameters():
            init.uniform_(parameter, -bound, bound)

    def _describe(self, **defaults: Any) -> str:
        options = describe(self, **defaults)
        return f"{self.input_size}, {self.hidden_size}{options and ', '}{options}"


class RNNBase(_Recurrent):
    """Recurrent layers over `(length, [batch,] input_size)` or a `PackedSequence`."""

    _later_fields = defaults(proj_size=0)

    def __init__(
        self,
        mode: str,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        check_probability(dropout)
        for name, flag in (("bias", bias), ("batch_first", batch_first)):
            if not isinstance(flag, bool):
                raise TypeError(f"{name} must be a bool, not {type(flag).__name__}")
        if isinstance(dropout, bool):
            raise ValueError("dropout is a probability, not a bool")
        if mode not in _GATES or (proj_size and mode != "LSTM"):
            raise ValueError(f"there is no {mode!r} layer with {proj_size=}")
        if num_layers <= 0 or not 0 <= proj_size < hidden_size:
            raise ValueError(f"need {num_layers=} > 0 and 0 <= {proj_size=} < {hidden_size=}")
        if dropout and num_layers == 1:
            warnings.warn("dropout acts between layers, and there is only one", stacklevel=3)
        self.mode, self.input_size, self.hidden_size = mode, input_size, hidden_size
        self.num_layers, self.bias, self.batch_first = num_layers, bias, batch_first
        self.dropout, self.bidirectional, self.proj_size = float(dropout), bidirectional, proj_size
        self._all_weights: list[list[str]] = []
        directions = ("", "_reverse") if bidirectional else ("",)
        gates, width = _GATES[mode] * hidden_size, proj_size or hidden_size
        for layer, direction in itertools.product(range(num_layers), directions):
            inputs = width * len(directions) if layer else input_size
            shapes = {"weight_ih": [gates, inputs], "weight_hh": [gates, width]}
            shapes |= {"bias_ih": [gates], "bias_hh": [gates]} if bias else {}
            shapes |= {"weight_hr": [proj_size, hidden_size]} if proj_size else {}
            self._all_weights.append([f"{kind}_l{layer}{direction}" for kind in shapes])
            for name, shape in zip(self._all_weights[-1], shapes.values(), strict=True):
                setattr(self, name, new_parameter(*shape, device=device, dtype=dtype))
        self._flat_weights_names = [name for names in self._all_weights for name in names]
        self.reset_parameters()

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        tensors = state | self._parameters
        return state | {"_flat_weights": [tensors.get(name) for name in self._flat_weights_names]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        names = [name for group in state["_all_weights"] for name in group]
        super().__setstate__({"_flat_weights_names": names} | state)
        vars(self).pop("_flat_weights", None)

    @property
    def all_weights(self) -> list[list[Tensor]]:
        """The parameters of each layer and direction."""
        return [[getattr(self, name) for name in names] for names in self._all_weights]

    def flatten_parameters(self) -> None:
        """Only GPUs need the weights in one block, so there is nothing to do."""

    def _start(self, input: Tensor, samples: int) -> Any:
        shape = (len(self._all_weights), samples)
        hidden = input.new_zeros(*shape, self.proj_size or self.hidden_size)
        return (
            (hidden, input.new_zeros(*shape, self.hidden_size)) if self.mode == "LSTM" else hidden
        )

    def _run(self, sequence: tuple[Tensor, ...], state: Any, *layout: bool) -> tuple[Tensor, Any]:
        weights = [getattr(self, name) for name in self._flat_weights_names]
        options = (self.bias, self.num_layers, self.dropout, self.training, self.bidirectional)
        packet = getattr(aten, self.mode.lower())
        operator = packet.input if layout else packet.data
        output, *final = operator(*sequence, state, weights, *options, *layout)
        return output, tuple(final) if self.mode == "LSTM" else final[0]

    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        if isinstance(input, PackedSequence):
            data, batch_sizes, order, inverse = input
            state = (
                self._start(data, sequence_count(batch_sizes))
                if hx is None
                else _reordered(hx, order)
            )
            data, state = self._run((data, batch_sizes), state)
            return PackedSequence(data, batch_sizes, order, inverse), _reordered(state, inverse)
        if input.ndim not in (2, 3):
            raise ValueError(f"expected a 2D or 3D input, but got {input.ndim}D")
        batch_dim, is_batch = 0 if self.batch_first else 1, input.ndim == 3
        if not is_batch:
            input = input.unsqueeze(batch_dim)
            hx = None if hx is None else _each_state(lambda x: x.unsqueeze(1), hx)
        state = self._start(input, input.size(batch_dim)) if hx is None else hx
        output, state = self._run((input,), state, self.batch_first)
        if is_batch:
            return output, state
        return output.squeeze(batch_dim), _each_state(lambda x: x.squeeze(1), state)

    def extra_repr(self) -> str:
        return self._describe(
            proj_size=0, num_layers=1, bias=True, batch_first=False, dropout=0, bidirectional=False
        )


class RNN(RNNBase):
    """Layers in which the state is a nonlinearity of the input and the state before."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        sizes = (input_size, hidden_size, num_layers)
        super().__init__(_simple_mode(nonlinearity), *sizes, *args, **kwargs)
        self.nonlinearity = nonlinearity


class GRU(RNNBase):
    """Layers of gated recurrent units. The arguments are those of `RNNBase` after `mode`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("GRU", *args, **kwargs)


class LSTM(RNNBase):
    """Layers of long short-term memory. The arguments are those of `RNNBase` after `mode`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("LSTM", *args, **kwargs)


class RNNCellBase(_Recurrent):
    """One step of a recurrent layer, on `([batch,] input_size)`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool,
        num_chunks: int,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias
        gates, placement = num_chunks * hidden_size, {"device": device, "dtype": dtype}
        self.weight_ih = new_parameter(gates, input_size, **placement)
        self.weight_hh = new_parameter(gates, hidden_size, **placement)
        add_optional(self, "bias_ih", bias, gates, **placement)
        add_optional(self, "bias_hh", bias, gates, **placement)
        self.reset_parameters()

    def _step(self, mode: str, input: Tensor, hx: Any) -> Any:
        if input.ndim not in (1, 2):
            raise ValueError(f"expected a 1D or 2D input, but got {input.ndim}D")
        if hx is None:
            zeros = input.new_zeros(*input.shape[:-1], self.hidden_size)
            hx = (zeros, zeros) if mode == "LSTM" else zeros
        if input.ndim == 1:
            state = self._step(mode, input.unsqueeze(0), _each_state(lambda x: x.unsqueeze(0), hx))
            return _each_state(lambda x: x.squeeze(0), state)
        weights = (self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh)
        return getattr(aten, f"{mode.lower()}_cell")(input, hx, *weights)

    def extra_repr(self) -> str:
        return self._describe(bias=True)


class RNNCell(RNNCellBase):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, 1, device, dtype)
        self.nonlinearity = nonlinearity

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Any:
        return self._step(_simple_mode(self.nonlinearity), input, hx)

    def extra_repr(self) -> str:
        return self._describe(bias=True, nonlinearity="tanh")


class _GatedCell(RNNCellBase):
    _mode: str

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, _GATES[self._mode], device, dtype)

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        return self._step(self._mode, input, hx)


class GRUCell(_GatedCell):
    _mode = "GRU"


class LSTMCell(_GatedCell):
    _mode = "LSTM"
