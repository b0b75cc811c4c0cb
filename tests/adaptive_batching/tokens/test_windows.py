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


def test_a_window_slides_right_after_a_prompt_that_ends_within_a_block():
    simulation = Simulation(blocks=400, windows=WINDOWS, step_tokens=96)
    sequence = simulation.add(373, 8)
    while sequence.generated < 2:
        simulation.step()
    assert simulation.pool.count - simulation.pool.free == 24 + 3 * 5


@pytest.mark.parametrize("windows", [WINDOWS, (128,)])
def test_a_system_prompt_keeps_hitting_while_the_cache_is_full(windows):
    simulation = Simulation(blocks=64 * len(windows), windows=windows, step_tokens=48)
    sequences = []
    for index in range(24):
        length = 10 + index % 7
        sequences.append(simulation.add([*range(320), *[1000 + index] * (150 + 9 * index)], length, min_tokens=length))
    simulation.finish()
    assert sum(sequence.cached_tokens < 320 for sequence in sequences) <= 2
    assert simulation.scheduler.totals.preemptions == 0


def test_sequences_that_will_slide_off_a_shared_prompt_are_not_all_admitted():
    simulation = Simulation(blocks=60, windows=(64,), step_tokens=64)
    for index in range(20):
        simulation.add([*range(128), 1000 + index], 100, min_tokens=100)
    simulation.finish()
    assert simulation.scheduler.totals.preemptions == 0


def test_a_pinned_window_makes_way_for_the_sequence_that_pinned_it():
    simulation = Simulation(blocks=8, windows=(64,), step_tokens=32, max_running=4)
    simulation.add([*range(64), 1000], 1)
    simulation.finish()
    second = simulation.add([*range(64), 1001], 200)
    simulation.finish()
    assert (second.cached_tokens, second.generated, simulation.scheduler.totals.preemptions) == (64, 200, 0)
