"""The byte and FLOP formulas, against counting."""

import itertools

import pytest

from tileattn_bench import costs


@pytest.mark.parametrize("causal", [False, True])
def test_visible_pairs(causal):
    for q_len, k_len, left, right in itertools.product([1, 3, 8], [1, 5, 8], [-1, 0, 2, 20], [-1, 0, 3]):
        reach = 0 if causal else right
        distances = [key - (query + k_len - q_len) for query in range(q_len) for key in range(k_len)]
        seen = sum((left < 0 or d >= -left) and (reach < 0 or d <= reach) for d in distances)
        assert costs.visible_pairs(q_len, k_len, causal=causal, window=(left, right)) == seen


def test_the_floor_is_the_slower_of_the_two_roofs():
    assert costs.floor_seconds(costs.Cost(bytes=10**9, flops=10**9), 1e12, 100) == 1e-3
    assert costs.floor_seconds(costs.Cost(bytes=10**9, flops=10**12), 1e12, 100) == 1e-2
