"""Recurrent layers."""

from __future__ import annotations

import itertools
from typing import Any

from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.nn import init
from opweave.nn.base.layers import describe, new_parameter
from opweave.nn.functional.dropouts import check_probability
from opweave.nn.modules.module import Module

State = tuple[Tensor, Tensor]


class LSTM(Module):
    """Layers of long short-term memory over `(length, [batch,] input_size)`."""

    def __init__(
        self,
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
        if num_layers <= 0 or not 0 <= proj_size < hidden_size:
            raise ValueError(f"need {num_layers=} > 0 and 0 <= {proj_size=} < {hidden_size=}")
        self.input_size, self.hidden_size, self.proj_size = input_size, hidden_size, proj_size
        self.num_layers, self.bias, self.batch_first = num_layers, bias, batch_first
        self.dropout, self.bidirectional = float(dropout), bidirectional
        self._flat_weights_names: list[str] = []
        directions = ("", "_reverse") if bidirectional else ("",)
        gates, width = 4 * hidden_size, proj_size or hidden_size
        for layer, direction in itertools.product(range(num_layers), directions):
            inputs = width * len(directions) if layer else input_size
            shapes = {"weight_ih": [gates, inputs], "weight_hh": [gates, width]}
            shapes |= {"bias_ih": [gates], "bias_hh": [gates]} if bias else {}
            shapes |= {"weight_hr": [proj_size, hidden_size]} if proj_size else {}
            for kind, shape in shapes.items():
                self._flat_weights_names.append(name := f"{kind}_l{layer}{direction}")
                setattr(self, name, new_parameter(*shape, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.hidden_size**-0.5
        for parameter in self.parameters():
            init.uniform_(parameter, -bound, bound)

    def forward(self, input: Tensor, hx: State | None = None) -> tuple[Tensor, State]:
        batch_dim = 0 if self.batch_first else 1
        if input.ndim == 2:
            hx = hx and (hx[0].unsqueeze(1), hx[1].unsqueeze(1))
            output, (hidden, cell) = LSTM.forward(self, input.unsqueeze(batch_dim), hx)
            return output.squeeze(batch_dim), (hidden.squeeze(1), cell.squeeze(1))
        if hx is None:
            shape = (self.num_layers * (1 + self.bidirectional), input.size(batch_dim))
            width = self.proj_size or self.hidden_size
            hx = input.new_zeros(*shape, width), input.new_zeros(*shape, self.hidden_size)
        weights = [getattr(self, name) for name in self._flat_weights_names]
        options = (self.num_layers, self.dropout, self.training, self.bidirectional)
        output, hidden, cell = aten.lstm(input, hx, weights, self.bias, *options, self.batch_first)
        return output, (hidden, cell)

    def extra_repr(self) -> str:
        options = describe(
            self,
            proj_size=0,
            num_layers=1,
            bias=True,
            batch_first=False,
            dropout=0,
            bidirectional=False,
        )
        return f"{self.input_size}, {self.hidden_size}{options and ', '}{options}"
