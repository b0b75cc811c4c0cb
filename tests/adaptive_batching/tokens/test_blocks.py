from adaptive_batching.tokens.sequence import Tier
from tests.adaptive_batching.tokens.simulation import Simulation


def test_requests_that_arrive_together_compute_their_prefix_once():
    simulation = Simulation()
    sequences = [simulation.add([*range(992), *[1000 + index] * 16], 4) for index in range(16)]
    simulation.finish()
    assert simulation.scheduler.totals.computed == 992 + 16 * (16 + 3)
    assert sum(each.cached_tokens for each in sequences) == 15 * 992


def test_a_shared_prefix_is_finished_by_another_when_its_first_reader_leaves():
    simulation = Simulation(step_tokens=100)
    first, second = (simulation.add([*range(320), index], 2) for index in range(2))
    simulation.step()
    simulation.cancel(first)
    simulation.finish()
    assert second.cached_tokens == 96


def test_salts_keep_prefixes_apart():
    simulation = Simulation()
    sequences = [simulation.add(range(100), 2, salt=salt) for salt in (b"a", b"b", b"a")]
    simulation.finish()
    assert [each.cached_tokens for each in sequences] == [0, 0, 96]


def test_a_preempted_request_reuses_what_is_still_cached():
    simulation = Simulation(max_running=1)
    bulk = simulation.add(200, 20, tier=Tier.BULK)
    simulation.step()
    live = simulation.add(10, 3)
    simulation.finish()
    assert simulation.finished == [live, bulk]
    assert (simulation.scheduler.totals.preemptions, simulation.scheduler.totals.recomputed) == (1, 200 % 16)
