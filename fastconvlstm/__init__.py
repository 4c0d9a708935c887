"""Fused ConvLSTM and tree-CRF kernels for PyTorch."""

from fastconvlstm.ops.backends import backend

__all__ = ["backend"]
