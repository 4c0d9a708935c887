"""The packages that are made for chains, as peers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.tree_crf.case import Tensors


class PytorchCRF:
    def __init__(self, tensors: Tensors) -> None:
        import torchcrf

        self.tensors = tensors
        self.crf = torchcrf.CRF(len(tensors.start), batch_first=True)
        del self.crf.transitions, self.crf.start_transitions, self.crf.end_transitions
        self.crf.transitions, self.crf.start_transitions = tensors.transitions, tensors.start
        self.crf.end_transitions = torch.zeros_like(tensors.start)

    def loss(self) -> Tensor:
        return -self.crf(self.tensors.emissions, self.tensors.labels, reduction="mean")

    def decode(self) -> Tensor:
        return torch.tensor(
            self.crf.decode(self.tensors.emissions), device=self.tensors.start.device
        )


class TorchStruct:
    def __init__(self, tensors: Tensors) -> None:
        from torch_struct import LinearChainCRF

        self.tensors, self.distribution = tensors, LinearChainCRF

    def _distribution(self) -> Any:
        emissions, transitions, start = self.tensors.scores
        edges = emissions[:, 1:, :, None] + transitions.T  # It indexes [next label, label].
        first = edges[:, :1] + (emissions[:, 0] + start)[:, None, None]
        return self.distribution(torch.cat([first, edges[:, 1:]], 1))

    def loss(self) -> Tensor:
        chain, labels = self._distribution(), self.tensors.labels
        pairs = labels[:, 1:] * len(self.tensors.start) + labels[:, :-1]
        gold = chain.log_potentials.flatten(2).gather(2, pairs[..., None]).sum((1, 2))
        return (chain.partition - gold).mean()

    def decode(self) -> Tensor:
        edges = self._distribution().argmax
        return torch.cat([edges[:, :1].sum(2), edges.sum(3)], 1).argmax(2)


class Hmmlearn:
    """Calls its C++ routines directly, since its models refuse tables that are not normalised.

    They take one sample at a time in float64, into which the scores are converted beforehand.
    """

    def __init__(self, tensors: Tensors) -> None:
        from hmmlearn import _hmmc

        self.routines, self.labels = _hmmc, tensors.labels.numpy()
        self.scores = [score.detach().double().numpy() for score in tensors.scores]

    def loss_and_gradients(self) -> Sequence[Tensor]:
        (emissions, table, start), labels = self.scores, self.labels
        likelihoods, weights, first = (np.exp(score) for score in self.scores)
        loss, errors, pairs = 0.0, np.empty_like(emissions), np.zeros_like(table)
        for sample, likelihood in enumerate(likelihoods):
            log_partition, alphas, scales = self.routines.forward_scaling(
                first, weights, likelihood
            )
            betas = self.routines.backward_scaling(first, weights, likelihood, scales)
            pairs += self.routines.compute_scaling_xi_sum(alphas, weights, betas, likelihood)
            errors[sample] = alphas * betas / scales[:, None]
            loss += log_partition

        gold_pairs = (labels[:, :-1] * len(start) + labels[:, 1:]).ravel()
        gold_nodes = np.arange(labels.size) * len(start) + labels.ravel()
        loss -= emissions.take(gold_nodes).sum() + table.take(gold_pairs).sum()
        loss -= start[labels[:, 0]].sum()
        errors.ravel()[gold_nodes] -= 1
        pairs -= np.bincount(gold_pairs, minlength=table.size).reshape(table.shape)
        results = (loss, errors, pairs, errors[:, 0].sum(0))
        return [torch.as_tensor(result / len(labels)) for result in results]

    def decode(self) -> Tensor:
        emissions, table, start = self.scores
        first, weights = np.exp(start), np.exp(table)
        paths = [self.routines.viterbi(first, weights, scores)[1] for scores in emissions]
        return torch.from_numpy(np.stack(paths))
