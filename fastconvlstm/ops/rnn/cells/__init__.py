"""The recurrent cells: each is a short description, with its step in plain PyTorch."""

from fastconvlstm.ops.rnn.cells.cell import Cell, States
from fastconvlstm.ops.rnn.cells.gru import GRU
from fastconvlstm.ops.rnn.cells.gru_reset_after import GRU_RESET_AFTER
from fastconvlstm.ops.rnn.cells.lstm import LSTM

CELLS = {cell.name: cell for cell in (LSTM, GRU, GRU_RESET_AFTER)}

__all__ = ["CELLS", "GRU", "GRU_RESET_AFTER", "LSTM", "Cell", "States"]
