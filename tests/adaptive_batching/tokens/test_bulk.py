import statistics

from adaptive_batching.tokens.sequence import Tier
from adaptive_batching.tokens.waiting import WaitReason
from tests.adaptive_batching.tokens.simulation import Simulation, streaming


def test_bulk_work_takes_what_is_left_and_does_not_starve():
    simulation = Simulation(max_running=8, target_gap=0.15)
    for _ in range(400):
        simulation.add(20, 20, tier=Tier.BULK)
        simulation.add(20, 20)
    for _ in range(600):
        simulation.step()
    share = statistics.mean(each.tier is Tier.BULK for each in simulation.finished)
    assert 0.03 < share < 0.1
    assert simulation.scheduler.waiting.reasons()[WaitReason.LIVE] > 300


def test_bulk_work_does_not_slow_a_live_stream_past_its_gap():
    simulation = streaming(1, target_gap=0.05)
    for _ in range(200):
        simulation.add(30, 100, tier=Tier.BULK)
    for _ in range(200):
        simulation.step()
    assert 0.04 < statistics.median(simulation.step_times[-200:]) < 0.055


def test_large_bulk_work_gets_cache_although_small_live_requests_keep_it_full():
    simulation = Simulation(blocks=20)
    bulk = simulation.add(250, 5, tier=Tier.BULK)
    for index in range(600):
        simulation.add(20, 5 + index % 20)
    while bulk not in simulation.finished:
        simulation.step()
    assert len(simulation.finished) < 100
