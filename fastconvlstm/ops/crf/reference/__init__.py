"""The CRF in plain PyTorch, a level at a time: the definition that the kernels must match.

It runs on any device, in log space and in float64, and is differentiable any number of times.
"""

from fastconvlstm.ops.crf.reference.labellings import decode, sample, topk
from fastconvlstm.ops.crf.reference.sums import entropy, marginals, pair_marginals, value

__all__ = ["decode", "entropy", "marginals", "pair_marginals", "sample", "topk", "value"]
