"""`torch._VF`: the operators that custom recurrent layers call."""

from opweave import gru, gru_cell, lstm, lstm_cell, rnn_relu, rnn_relu_cell, rnn_tanh, rnn_tanh_cell
