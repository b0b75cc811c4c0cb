import statistics

import pytest

from adaptive_batching.tokens.limits import MAX_PROMPT_LOGITS, MIN_CHUNK
from tests.adaptive_batching.tokens.simulation import Simulation, streaming


def test_a_long_prompt_is_cut_so_that_streams_keep_their_gap():
    simulation = streaming(4, target_gap=0.15)
    long = simulation.add(2000, 1)
    simulation.step_times = times = []
    while long not in simulation.finished:
        assert len(simulation.step().chunks) == 5
    assert max(times) < 0.2
    assert statistics.median(times) > 0.13


def test_a_prompt_gets_a_minimum_chunk_when_decoding_alone_is_too_slow():
    simulation = streaming(8, target_gap=0.001)
    simulation.add(100, 1)
    assert simulation.step().work.tokens == 8 + MIN_CHUNK


def test_steps_are_large_when_no_stream_runs():
    simulation = streaming(0, target_gap=0.001)
    simulation.add(2000, 1)
    assert simulation.step().work.tokens == 512


def test_a_short_prompt_does_not_wait_out_a_long_one():
    simulation = Simulation()
    long = simulation.add(5000, 1)
    simulation.step()
    short = simulation.add(20, 1)
    simulation.step(), simulation.step()
    assert simulation.finished == [short]
    assert not long.generated


def test_scored_tokens_are_limited_in_a_step():
    simulation = Simulation()
    for _ in range(4):
        simulation.add(100, 1, wants_prompt_logits=True)
    assert simulation.step().work.tokens == MAX_PROMPT_LOGITS


def test_steps_come_back_to_the_gap_when_the_machine_slows_down():
    simulation = streaming(4, target_gap=0.15)
    simulation.add(6000, 1)
    for simulation.machine.slowdown in [1] * 10 + [2] * 30:
        simulation.step()
    assert simulation.step_times[-30] > 0.25
    assert 0.12 < statistics.median(simulation.step_times[-15:]) < 0.17


@pytest.mark.parametrize(("shared_seconds", "seconds"), [(0, 0.2), (0.05, 0.15), (9, 0.1)])
def test_a_step_is_shorter_by_the_time_that_batches_took_but_keeps_half(shared_seconds, seconds):
    simulation = streaming(1, target_gap=0.2)
    simulation.add(2000, 1)
    for _ in range(10):
        simulation.step(shared_seconds)
    assert statistics.median(simulation.step_times[-7:]) == pytest.approx(seconds, rel=0.1)
