"""The ops as functions of tensors."""

from fastconvlstm.functional.conv import conv1d, conv2d, conv3d
from fastconvlstm.functional.convgru import conv_gru, conv_gru_cell
from fastconvlstm.functional.convlstm import conv_lstm, conv_lstm_cell
from fastconvlstm.functional.tree_crf import (
    tree_crf_decode,
    tree_crf_entropy,
    tree_crf_log_partition,
    tree_crf_loss,
    tree_crf_marginals,
    tree_crf_pair_marginals,
    tree_crf_sample,
    tree_crf_score,
    tree_crf_topk,
)

__all__ = [
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_gru",
    "conv_gru_cell",
    "conv_lstm",
    "conv_lstm_cell",
    "tree_crf_decode",
    "tree_crf_entropy",
    "tree_crf_log_partition",
    "tree_crf_loss",
    "tree_crf_marginals",
    "tree_crf_pair_marginals",
    "tree_crf_sample",
    "tree_crf_score",
    "tree_crf_topk",
]
