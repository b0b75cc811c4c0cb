import pytest

from adaptive_batching.cost import CostModel


def test_the_cost_model_remembers_other_sizes_and_follows_the_machine():
    cost = CostModel(1)
    for size in [64, 16, *[1] * 500]:
        cost.observe(0.02 + 0.001 * size, size)
    assert cost.predict(32) == pytest.approx(0.052, rel=0.01)
    for _ in range(50):
        cost.observe(2 * (0.02 + 0.001 * 64), 64)
    assert cost.predict(64) == pytest.approx(0.168, rel=0.05)
