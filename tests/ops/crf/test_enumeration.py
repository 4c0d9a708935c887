import random

import pytest
import torch

from tests.ops.crf.cases import assert_matches, random_problem
from tests.ops.crf.enumeration import enumerated_results


@pytest.mark.parametrize("seed", range(12))
def test_matches_enumeration(seed, backend, device):
    interpreted = backend == "triton" and device.type == "cpu"
    for case in range(seed, 24 if interpreted else 120, 12):
        rng = random.Random(case)
        batch = rng.randint(1, 2 if interpreted else 5)
        problem = random_problem(case, batch, rng.randint(1, 6), rng.randint(1, 4))
        dtype = rng.choice([torch.float32, torch.float64])
        assert_matches(problem, enumerated_results(problem), dtype, device)
