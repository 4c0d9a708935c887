"""The queries that pick labellings: the best, the k best, and random ones."""

import math

import torch
from torch import Tensor

from fastconvlstm.ops.crf.problem import Problem
from fastconvlstm.ops.crf.reference.forest import Forest, largest
from fastconvlstm.ops.crf.reference.sums import log_sum_exp, softmax
from fastconvlstm.ops.crf.reference.viterbi_scan import decode_chain


def _finish(forest: Forest, labels: Tensor, totals: Tensor) -> Tensor:
    """To (batch, draws, nodes), with -1 at absent nodes and where `totals` are not finite."""
    kept = forest.present[:, None] & totals.isfinite()[..., None]
    return labels.transpose(1, 2).masked_fill(~kept, -1).contiguous()


@torch.no_grad()
def decode(problem: Problem) -> Tensor:
    if problem.parents is None and torch.onnx.is_in_onnx_export() and not torch.jit.is_tracing():
        return decode_chain(problem)
    forest = Forest(problem)
    pair_scores, totals, _ = forest.upward(largest, forest.scores)
    return _finish(forest, forest.best_labels(pair_scores), totals[:, None])[:, 0]


@torch.no_grad()
def sample(problem: Problem, noise: Tensor) -> Tensor:
    forest = Forest(problem)
    pair_scores, totals, _ = forest.upward(log_sum_exp, forest.scores)
    noise_by_level = forest.cut(noise.transpose(1, 2))

    def invert_distribution(depth: int, rows: Tensor) -> Tensor:
        probabilities = softmax(rows)
        cumulative = probabilities.cumsum(-1).masked_fill(probabilities == 0, 0)
        # Scaled by the sum as it was rounded, the noise stays below that of the last label.
        threshold = noise_by_level[depth][..., None] * cumulative.amax(-1, keepdim=True)
        return (cumulative > threshold).byte().argmax(-1)

    labels = forest.descend(pair_scores, noise.shape[1], invert_distribution)
    return _finish(forest, labels, totals[:, None])


@torch.no_grad()
def topk(problem: Problem, k: int) -> tuple[Tensor, Tensor]:
    """Lawler's method, on the scores that max-product leaves.

    A detour is a label that is not the best given its parent's, and it costs the difference. A
    labelling is a set of detours, and scores the best total less their costs. So each labelling
    but the best adds one last detour, in top-down order, to a labelling that is no worse.
    """
    forest = Forest(problem)
    pair_scores, totals, offsets = forest.upward(largest, forest.scores)
    batch, nodes, size = forest.scores.shape
    device = totals.device
    scores = totals.new_full((batch, k), -math.inf)
    scores[:, 0] = totals
    detours = torch.full((batch, k, nodes), -1, device=device)  # A label, or -1 for the best one.
    labels = detours.transpose(1, 2).clone()
    position = forest.positions.view(-1, nodes) if nodes else forest.positions[None]
    last_detour = torch.full((batch, 1), -1, device=device)
    sample = torch.arange(batch, device=device)
    # The best candidates so far. Each is named by (rank that it extends, node, label), flattened.
    candidates, names = scores[:, :0], torch.empty(batch, 0, dtype=torch.int64, device=device)
    new_names = torch.arange(nodes * size, device=device).expand(batch, -1)

    for rank in range(k):
        labels[..., rank], gains = _follow(forest, pair_scores, detours[:, rank])
        if rank == k - 1 or nodes == 0:
            break
        is_open = forest.present & (position > last_detour)
        extended = (scores[:, rank, None, None] + gains).masked_fill(~is_open[..., None], -math.inf)
        candidates = torch.cat([candidates, extended.flatten(1)], 1)
        candidates = candidates.masked_fill(~candidates.isfinite(), -math.inf)
        names = torch.cat([names, new_names + rank * nodes * size], 1)
        candidates, kept = candidates.topk(min(k, candidates.shape[1]))
        names = names.gather(1, kept)
        if not candidates[:, 0].isfinite().any():
            break

        source, node, label = torch.unravel_index(names[:, 0], (k, nodes, size))
        scores[:, rank + 1] = candidates[:, 0]
        detours[:, rank + 1] = detours[sample, source]
        detours[sample, rank + 1, node] = label
        last_detour = position.expand(batch, nodes).gather(1, node[:, None])
        candidates, names = candidates[:, 1:], names[:, 1:]

    scores = scores + offsets.sum(1, keepdim=True)
    scores = scores.masked_fill(~(totals < math.inf)[:, None], math.nan)
    return scores.to(problem.emissions.dtype), _finish(forest, labels, scores)


def _follow(forest: Forest, pair_scores: list[Tensor], detours: Tensor) -> tuple[Tensor, Tensor]:
    """The labelling with these detours, and what each further one would add to its score."""
    forced, gains = forest.cut(detours[..., None]), []

    def choose(depth: int, rows: Tensor) -> Tensor:
        best = rows.argmax(-1, keepdim=True)
        gains.append((rows - rows.gather(-1, best)).scatter(-1, best, -math.inf))
        return torch.where(forced[depth] < 0, best[..., 0], forced[depth])

    return forest.descend(pair_scores, 1, choose)[..., 0], forest.join(gains)[:, :, 0]
