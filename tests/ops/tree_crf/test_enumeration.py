import random

import pytest

from tests.ops.tree_crf.cases import all_results, assert_results_close, random_problem
from tests.ops.tree_crf.enumeration import enumerated_results


@pytest.mark.parametrize("seed", range(60))
def test_matches_enumeration(seed):
    rng = random.Random(seed)
    problem = random_problem(seed, rng.randint(1, 4), rng.randint(1, 6), rng.randint(1, 4))
    assert_results_close(all_results(problem), enumerated_results(problem), 1e-11)
