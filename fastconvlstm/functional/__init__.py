"""The ops as functions of tensors."""

from fastconvlstm.functional.convlstm import conv_lstm, conv_lstm_cell
from fastconvlstm.functional.tree_crf import (
    tree_crf_decode,
    tree_crf_log_partition,
    tree_crf_loss,
    tree_crf_marginals,
)

__all__ = [
    "conv_lstm",
    "conv_lstm_cell",
    "tree_crf_decode",
    "tree_crf_log_partition",
    "tree_crf_loss",
    "tree_crf_marginals",
]
