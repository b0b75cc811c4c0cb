import random
import statistics

import pytest

from adaptive_batching.tokens.waiting import WaitReason
from tests.adaptive_batching.tokens.simulation import Simulation, streaming
from tests.cases import sampled


def crowd(seed, kind):
    """256 requests, with cache for a quarter of them."""
    size = random.Random(seed)
    shapes = [(size.randint(32, 224), size.randint(32, 256)) for _ in range(256)]
    if kind == "long tail":
        shapes = [(prompt, min(1500, 1 + int(size.lognormvariate(4.6, 0.8)))) for prompt, _ in shapes]
    simulation = Simulation(sum(-(-sum(shape) // 16) for shape in shapes) // 4, max_running=256, seed=seed)
    for prompt, length in shapes:
        exact, generous = {"min_tokens": length}, {"max_tokens": 2000, "open_ended": kind != "generous max_tokens"}
        simulation.add(prompt, length, **{"ignore_eos": exact, "max_tokens": {}}.get(kind, generous))
    return simulation


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", sampled(["no max_tokens", "generous max_tokens", "ignore_eos", "max_tokens", "long tail"])
)
@pytest.mark.parametrize("seed", sampled(range(2)))
def test_a_small_cache_stays_full_without_thrashing(seed, kind):
    simulation, held = crowd(seed, kind), []
    while simulation.lengths:
        simulation.step()
        if simulation.scheduler.waiting:
            held.append(1 - simulation.pool.free / simulation.pool.count)
    totals = simulation.scheduler.totals
    assert totals.recomputed < 0.02 * totals.computed
    # A stated max_tokens is believed until some outputs have been seen to end, so the cache starts emptier.
    assert statistics.mean(held) > (0.75 if kind == "generous max_tokens" else 0.85)


def test_free_slots_are_filled_in_one_step():
    simulation = Simulation(max_running=8)
    sequences = [simulation.add(10, 5) for _ in range(20)]
    assert [chunk.sequence_id for chunk in simulation.step().chunks] == [each.id for each in sequences[:8]]
    assert simulation.scheduler.waiting.reasons() == {WaitReason.SLOTS: 12}


@pytest.mark.parametrize(
    ("limits", "hold"),
    [
        ({"max_running": 1}, WaitReason.SLOTS),
        ({"blocks": 10}, WaitReason.CACHE),
        ({"step_tokens": 100}, WaitReason.BUDGET),
        ({"fill": 5, "flush_after": 1}, WaitReason.FILL),
    ],
)
def test_a_waiting_request_knows_which_limit_holds_it(limits, hold):
    simulation = Simulation(**limits)
    simulation.add(100, 20)
    simulation.add(100, 20)
    simulation.step()
    assert list(simulation.scheduler.waiting.reasons()) == [hold]


def test_small_requests_pass_one_that_waits_for_cache_but_not_for_ever():
    simulation = Simulation(blocks=20)
    simulation.add(100, 30)
    large = simulation.add(290, 10)
    small = simulation.add(20, 30)
    simulation.step()
    assert small in simulation.scheduler.running
    for _ in range(300):
        simulation.add(20, 30)
        simulation.step()
    assert large in simulation.finished


def test_a_request_that_could_never_fit_is_refused():
    with pytest.raises(ValueError, match="never fit"):
        Simulation(blocks=4).add(60, 6)


def test_the_speed_floor_stops_admission():
    simulation = streaming(60, min_tokens_per_s=20)
    for _ in range(100):
        simulation.step()
    # The floor is a step of 0.05 s. The cost model knows nothing of tiles, so it may admit one tile too many.
    assert 0.04 < statistics.median(simulation.step_times[-20:]) < 0.06
    assert set(simulation.scheduler.waiting.reasons()) <= {WaitReason.FLOOR, WaitReason.BUDGET}
    assert len(simulation.scheduler.running) <= 36


def test_requests_are_held_until_enough_have_come_or_none_comes():
    simulation = Simulation(fill=3, flush_after=1)
    for expected in (0, 0, 3):
        simulation.add(5, 1)
        assert len(simulation.step().chunks) == expected
    simulation.add(5, 1)
    simulation.now += 0.9
    assert not simulation.step().chunks
    simulation.now += 0.2
    assert len(simulation.step().chunks) == 1
