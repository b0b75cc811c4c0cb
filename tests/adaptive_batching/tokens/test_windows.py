import pytest

from tests.adaptive_batching.tokens.simulation import Simulation

WINDOWS = (0, 64, 64, 64)  # a quarter of the layers see everything


def test_a_sequence_holds_only_its_windows_and_its_next_chunk():
    simulation = Simulation(blocks=160, windows=WINDOWS, step_tokens=96)  # all its layers would take 504 pages
    simulation.add(2000, 16)
    held = []
    while simulation.lengths:
        simulation.step()
        held.append(simulation.pool.count - simulation.pool.free)
    assert max(held) == 2000 // 16 + 3 * (64 + 96) // 16
    assert held[-2] == 2016 // 16 + 3 * (64 // 16 + 1)
    assert simulation.scheduler.totals.recomputed == 0


def test_one_that_would_not_fit_even_so_is_refused():
    with pytest.raises(ValueError, match="never fit"):
        Simulation(blocks=150, windows=WINDOWS, step_tokens=96).add(2000, 16)


@pytest.mark.parametrize("windows", [WINDOWS, (64,)])
def test_requests_that_arrive_together_compute_a_long_prefix_once(windows):
    simulation = Simulation(blocks=200, windows=windows, step_tokens=96)
    for index in range(4):
        simulation.add([*range(992), *[1000 + index] * 16], 4)
    simulation.finish()
    assert simulation.scheduler.totals.computed == 992 + 4 * (16 + 3)


def test_the_next_turn_hits_although_the_cache_is_too_small_for_every_layers_tokens():
    simulation = Simulation(blocks=170, windows=WINDOWS, step_tokens=96)
    first = simulation.add(2000, 16)
    simulation.finish()
    second = simulation.add([*first.tokens, 1, 2, 3], 2)
    simulation.finish()
    assert second.cached_tokens == 2000


@pytest.mark.parametrize(("blocks", "cached"), [(600, 496), (170, 0)])
def test_a_fork_hits_only_while_the_window_before_it_is_still_cached(blocks, cached):
    simulation = Simulation(blocks=blocks, windows=WINDOWS, step_tokens=96)
    first = simulation.add(2000, 2)
    simulation.finish()
    fork = simulation.add([*first.tokens[:500], 1001], 2)
    simulation.finish()
    assert fork.cached_tokens == cached
