"""Modules: parameters and argument checks over the functional calls."""

from fastconvlstm.nn.chain_crf import ChainCRF
from fastconvlstm.nn.conv import Conv1d, Conv2d, Conv3d
from fastconvlstm.nn.convgru import ConvGRU, ConvGRU1d, ConvGRU3d
from fastconvlstm.nn.convgru_cell import ConvGRUCell, ConvGRUCell1d, ConvGRUCell3d
from fastconvlstm.nn.convlstm import ConvLSTM, ConvLSTM1d, ConvLSTM3d
from fastconvlstm.nn.convlstm_cell import ConvLSTMCell, ConvLSTMCell1d, ConvLSTMCell3d
from fastconvlstm.nn.optimization import optimize
from fastconvlstm.nn.tagging import tag_constraints
from fastconvlstm.nn.tree_crf import TreeCRF

__all__ = [
    "ChainCRF",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvGRU",
    "ConvGRU1d",
    "ConvGRU3d",
    "ConvGRUCell",
    "ConvGRUCell1d",
    "ConvGRUCell3d",
    "ConvLSTM",
    "ConvLSTM1d",
    "ConvLSTM3d",
    "ConvLSTMCell",
    "ConvLSTMCell1d",
    "ConvLSTMCell3d",
    "TreeCRF",
    "optimize",
    "tag_constraints",
]
