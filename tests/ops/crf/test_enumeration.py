import functools
import random

import pytest
import torch

from fastconvlstm.ops.crf import op
from tests.ops.crf.cases import (
    ALL_QUERIES,
    as_problem,
    assert_matches,
    convert,
    random_extended_problem,
    without_labels,
)
from tests.ops.crf.enumeration import enumerate_sample, enumerated_results


@functools.cache
def small_case(case):
    """A problem and what enumeration gives for it, found once for all back ends."""
    rng = random.Random(case)
    batch = rng.randint(1, 2 if case < 6 else 4)
    problem = random_extended_problem(case, batch, rng.randint(1, 6), rng.randint(1, 4))
    return problem, enumerated_results(problem), rng.choice([torch.float32, torch.float64])


@pytest.mark.parametrize("seed", range(6))
def test_matches_enumeration(seed, backend, device):
    interpreted = backend == "triton" and device.type == "cpu"
    for case in range(seed, 6 if interpreted else 96, 6):
        assert_matches(*small_case(case), device, ALL_QUERIES)


@pytest.mark.too_slow_to_interpret
@pytest.mark.parametrize("chain", [False, True])
def test_samples_come_as_often_as_their_probability(chain, device):
    features = {"scale": 1, "forbidden": 0.1, "masked": True, "counts": False, "chain": chain}
    problem = without_labels(random_extended_problem(5, 3, 5, 3, **features))
    draws, generator = 20_000, torch.Generator(device).manual_seed(0)
    samples = op.sample(as_problem(convert(problem, torch.float32, device)), draws, generator)
    for sample, drawn in enumerate(samples.cpu()):
        labellings, scores, _ = enumerate_sample(problem, sample)
        counts = (drawn[:, None] == labellings).all(2).sum(0)
        assert counts.sum() == draws  # None is forbidden.
        expected = draws * scores.softmax(0)
        assert ((counts - expected).abs() <= 4.5 * expected.sqrt() + 2).all()
