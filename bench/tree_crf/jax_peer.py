"""A chain CRF in JAX, with `lax.scan`: scaled forward-backward with gradients by hand.

Its arrays stay JAX's own, so it pays for no copy and no PyTorch autograd.
"""

import functools
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.extend.backend
import jax.numpy as jnp
import torch
from jax import Array, lax
from torch import Tensor

from bench.tree_crf.case import Tensors

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_cpu_enable_async_dispatch", False)


@functools.lru_cache(maxsize=1)
def _restart_with_threads(threads: int) -> None:
    """XLA sizes its thread pools when it starts."""
    os.environ["PJRT_NPROC"] = str(threads)
    jax.extend.backend.clear_backends()


class Jax:
    def __init__(self, tensors: Tensors) -> None:
        _restart_with_threads(torch.get_num_threads())
        self.scores = [jnp.asarray(score.detach().numpy()) for score in tensors.scores]
        self.labels = jnp.asarray(tensors.labels.numpy())

    def loss_and_gradients(self) -> Sequence[Tensor]:
        return [torch.from_dlpack(each) for each in _loss_and_gradients(*self.scores, self.labels)]

    def decode(self) -> Tensor:
        return torch.from_dlpack(_decode(*self.scores))


def _by_step(emissions: Array, start: Array) -> Array:
    """(steps, batch, labels), with `start` added to the first step."""
    return emissions.swapaxes(0, 1).at[0].add(start)


@jax.jit
def _loss_and_gradients(emissions: Array, table: Array, start: Array, labels: Array) -> Any:
    scores = _by_step(emissions, start)
    tops = scores.max(2, keepdims=True)
    likelihoods, weights = jnp.exp(scores - tops), jnp.exp(table)

    def forward(predicted: Array, likelihood: Array) -> Any:
        joint = predicted * likelihood
        total = joint.sum(1, keepdims=True)
        return (joint / total) @ weights, (joint / total, total)

    def backward(beta: Array, scaled_likelihood: Array) -> Any:
        return (beta * scaled_likelihood) @ weights.T, beta

    ones = jnp.ones_like(likelihoods[0])
    _, (alphas, totals) = lax.scan(forward, ones, likelihoods)
    scaled = likelihoods / totals
    _, betas = lax.scan(backward, ones, scaled, reverse=True)
    pairs = weights * jnp.einsum("tbi,tbj->ij", alphas[:-1], (betas * scaled)[1:])

    size, batch = len(start), len(labels)
    gold_pairs = jnp.zeros_like(table).at[labels[:, :-1], labels[:, 1:]].add(1)
    gold = jnp.take_along_axis(emissions, labels[..., None], 2).sum()
    gold += (gold_pairs * table).sum() + start[labels[:, 0]].sum()
    errors = ((alphas * betas).swapaxes(0, 1) - jax.nn.one_hot(labels, size)) / batch
    loss = (jnp.log(totals).sum() + tops.sum() - gold) / batch
    return loss, errors, (pairs - gold_pairs) / batch, errors[:, 0].sum(0)


@jax.jit
def _decode(emissions: Array, table: Array, start: Array) -> Array:
    def forward(message: Array, scores: Array) -> Any:
        belief = message + scores
        return (table[:, :, None] + (belief - belief.max(0))[:, None]).max(0), belief

    # Searching one column of the table again is quicker than keeping back-pointers.
    def backward(into_next: Array, belief: Array) -> Any:
        labels = (belief + into_next).argmax(0)
        return table[:, labels], labels

    scores = _by_step(emissions, start).swapaxes(1, 2)  # The maxima vectorise over the batch.
    zeros = jnp.zeros_like(scores[0])
    _, beliefs = lax.scan(forward, zeros, scores)
    return lax.scan(backward, zeros, beliefs, reverse=True)[1].T
