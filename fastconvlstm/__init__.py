"""Fused ConvLSTM and tree-CRF kernels for PyTorch."""

from fastconvlstm import compat, functional
from fastconvlstm.nn import (
    ConvLSTM,
    ConvLSTM1d,
    ConvLSTM3d,
    ConvLSTMCell,
    ConvLSTMCell1d,
    ConvLSTMCell3d,
    TreeCRF,
)
from fastconvlstm.ops.backends import backend

__all__ = [
    "ConvLSTM",
    "ConvLSTM1d",
    "ConvLSTM3d",
    "ConvLSTMCell",
    "ConvLSTMCell1d",
    "ConvLSTMCell3d",
    "TreeCRF",
    "backend",
    "compat",
    "functional",
]
