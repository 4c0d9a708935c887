"""Fused ConvLSTM and tree-CRF kernels for PyTorch."""

from fastconvlstm import compat, functional
from fastconvlstm.nn import (
    ChainCRF,
    Conv1d,
    Conv2d,
    Conv3d,
    ConvGRU,
    ConvGRU1d,
    ConvGRU3d,
    ConvGRUCell,
    ConvGRUCell1d,
    ConvGRUCell3d,
    ConvLSTM,
    ConvLSTM1d,
    ConvLSTM3d,
    ConvLSTMCell,
    ConvLSTMCell1d,
    ConvLSTMCell3d,
    TreeCRF,
    optimize,
    tag_constraints,
)
from fastconvlstm.ops.backends import backend
from fastconvlstm.ops.routes import Route, SlowPathWarning, explain
from fastconvlstm.ops.weight_cache import cached_weights

__version__ = "0.2.0"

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
    "Route",
    "SlowPathWarning",
    "TreeCRF",
    "backend",
    "cached_weights",
    "compat",
    "explain",
    "functional",
    "optimize",
    "tag_constraints",
]
