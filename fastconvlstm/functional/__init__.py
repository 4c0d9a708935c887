"""The ops as functions of tensors."""

from fastconvlstm.functional.convlstm import conv_lstm, conv_lstm_cell

__all__ = [
    "conv_lstm",
    "conv_lstm_cell",
]
