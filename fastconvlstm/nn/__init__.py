"""Modules: parameters and argument checks over the functional calls."""

from fastconvlstm.nn.convlstm import ConvLSTM, ConvLSTM1d, ConvLSTM3d
from fastconvlstm.nn.convlstm_cell import ConvLSTMCell, ConvLSTMCell1d, ConvLSTMCell3d
from fastconvlstm.nn.tree_crf import TreeCRF

__all__ = [
    "ConvLSTM",
    "ConvLSTM1d",
    "ConvLSTM3d",
    "ConvLSTMCell",
    "ConvLSTMCell1d",
    "ConvLSTMCell3d",
    "TreeCRF",
]
