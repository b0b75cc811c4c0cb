import random
import statistics

import pytest

from adaptive_batching.tokens.step import MAX_SCORED, MIN_CHUNK, amounts
from adaptive_batching.tokens.waiting import Hold
from tests.adaptive_batching.tokens.simulation import Simulation, step_seconds


def crowd(seed, kind):
    """256 requests, with cache for a quarter of them."""
    size = random.Random(seed)
    shapes = [(size.randint(32, 224), size.randint(32, 256)) for _ in range(256)]
    if kind == "long tail":
        shapes = [(prompt, min(1500, 1 + int(size.lognormvariate(4.6, 0.8)))) for prompt, _ in shapes]
    simulation = Simulation(sum(-(-sum(shape) // 16) for shape in shapes) // 4, max_running=256, seed=seed)
    for prompt, length in shapes:
        exact, generous = {"least": length}, {"most": 2000, "open_ended": kind != "generous max_tokens"}
        simulation.add(prompt, length, **{"ignore_eos": exact, "max_tokens": {}}.get(kind, generous))
    return simulation


@pytest.mark.parametrize("kind", ["ignore_eos", "max_tokens", "no max_tokens", "generous max_tokens", "long tail"])
@pytest.mark.parametrize("seed", range(2))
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


@pytest.mark.parametrize("seed", range(60))
def test_every_request_ends_and_no_limit_is_passed_whatever_happens(seed):
    chance = random.Random(seed)
    running, size = chance.randint(1, 12), chance.choice([4, 16])
    simulation = Simulation(
        blocks=chance.randint(130, 400) // size + 1,
        block_size=size,
        max_running=running,
        max_waiting=chance.randint(1, 40),
        step_tokens=running + MIN_CHUNK + chance.randint(0, 100),
        target_gap=chance.choice([0.001, 0.05, 10]),
        min_tokens_per_s=chance.choice([0, 0, 60]),
    )
    stems = [[chance.randrange(1000) for _ in range(70)] for _ in range(3)]
    for _ in range(200):
        for _ in range(chance.choice([0, 0, 0, 1, 4])):
            prompt = chance.choice(stems)[: chance.randint(1, 70)] + [
                chance.randrange(3) for _ in range(chance.randint(0, 9))
            ]
            simulation.add(
                prompt,
                chance.randint(1, 30),
                most=30,
                open_ended=chance.random() < 0.5,
                caller=(chance.choice("ab"), chance.choice("xyz")),
                bulk=chance.random() < 0.3,
                salt=chance.choice([b"", b"s"]),
                scoring=chance.random() < 0.1,
            )
        if simulation.lengths and chance.random() < 0.15:
            simulation.cancel(chance.choice(list(simulation.lengths)))
        for sequence in simulation.scheduler.running:
            if (
                sequence.generated
                and (room := simulation.lengths[sequence] - sequence.generated - 1)
                and chance.random() < 0.03
            ):
                sequence.tokens += [7] * chance.randint(1, room)  # as a grammar forces them
        simulation.step(fail=chance.random() < 0.05)
    simulation.finish()
    assert simulation.finished


def test_free_slots_are_filled_in_one_step():
    simulation = Simulation(max_running=8)
    sequences = [simulation.add(10, 5) for _ in range(20)]
    assert [chunk.sequence for chunk in simulation.step()] == sequences[:8]
    assert simulation.scheduler.waiting.reasons() == {Hold.SLOTS: 12}


@pytest.mark.parametrize(
    ("limits", "hold"),
    [
        ({"max_running": 1}, Hold.SLOTS),
        ({"blocks": 10}, Hold.CACHE),
        ({"step_tokens": 100}, Hold.BUDGET),
        ({"fill": 5, "flush_after": 1}, Hold.FILL),
    ],
)
def test_a_waiting_request_knows_which_limit_holds_it(limits, hold):
    simulation = Simulation(**limits)
    simulation.add(100, 20)
    second = simulation.add(100, 20)
    simulation.step()
    assert simulation.scheduler.waiting.why(second) == hold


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


def test_requests_that_arrive_together_compute_their_prefix_once():
    simulation = Simulation()
    sequences = [simulation.add([*range(992), *[1000 + index] * 16], 4) for index in range(16)]
    simulation.finish()
    assert simulation.scheduler.totals.computed == 992 + 16 * (16 + 3)
    assert sum(each.cached for each in sequences) == 15 * 992


def test_a_shared_prefix_is_finished_by_another_when_its_first_reader_leaves():
    simulation = Simulation(step_tokens=100)
    first, second = (simulation.add([*range(320), index], 2) for index in range(2))
    simulation.step()
    simulation.cancel(first)
    simulation.finish()
    assert second.cached == 96


def test_salts_keep_prefixes_apart():
    simulation = Simulation()
    sequences = [simulation.add(range(100), 2, salt=salt) for salt in (b"a", b"b", b"a")]
    simulation.finish()
    assert [each.cached for each in sequences] == [0, 0, 96]


def test_a_preempted_request_reuses_what_is_still_cached():
    simulation = Simulation(max_running=1)
    bulk = simulation.add(200, 20, bulk=True)
    simulation.step()
    live = simulation.add(10, 3)
    simulation.finish()
    assert simulation.finished == [live, bulk]
    assert (simulation.scheduler.totals.preemptions, simulation.scheduler.totals.recomputed) == (1, 200 % 16)


def streaming(count, **limits):
    simulation = Simulation(**limits)
    simulation.add(300, 2)
    simulation.finish()
    for _ in range(count):
        simulation.add(16, 400)
        simulation.step()
    return simulation


def test_a_long_prompt_is_cut_so_that_streams_keep_their_gap():
    simulation = streaming(4, target_gap=0.15)
    long, times = simulation.add(2000, 1), []
    while long not in simulation.finished:
        chunks = simulation.step()
        assert len(chunks) == 5
        times.append(step_seconds(chunks))
    assert max(times) < 0.2
    assert statistics.median(times) > 0.13


def test_a_prompt_gets_a_minimum_chunk_when_decoding_alone_is_too_slow():
    simulation = streaming(8, target_gap=0.001)
    simulation.add(100, 1)
    assert amounts(simulation.step())[0] == 8 + MIN_CHUNK


def test_steps_are_large_when_no_stream_runs():
    simulation = streaming(0, target_gap=0.001)
    simulation.add(2000, 1)
    assert amounts(simulation.step())[0] == 512


def test_a_short_prompt_does_not_wait_out_a_long_one():
    simulation = Simulation()
    long = simulation.add(5000, 1)
    simulation.step()
    short = simulation.add(20, 1)
    simulation.step(), simulation.step()
    assert simulation.finished == [short]
    assert long.pending


def test_scored_tokens_are_limited_in_a_step():
    simulation = Simulation()
    for _ in range(4):
        simulation.add(100, 1, scoring=True)
    assert amounts(simulation.step())[0] == MAX_SCORED


def test_the_speed_floor_stops_admission():
    simulation = streaming(60, min_tokens_per_s=20)
    for _ in range(100):
        chunks = simulation.step()
    assert 0.04 < step_seconds(chunks) < 0.055
    assert set(simulation.scheduler.waiting.reasons()) <= {Hold.FLOOR, Hold.BUDGET}
    assert len(simulation.scheduler.running) < 30


def test_requests_are_held_until_enough_have_come_or_none_comes():
    simulation = Simulation(fill=3, flush_after=1)
    for expected in (0, 0, 3):
        simulation.add(5, 1)
        assert len(simulation.step()) == expected
    simulation.add(5, 1)
    simulation.now += 0.9
    assert not simulation.step()
    simulation.now += 0.2
    assert len(simulation.step()) == 1


@pytest.mark.parametrize("other", [("other key", ""), ("key", "other user")])
def test_another_caller_gets_the_next_free_slot_ahead_of_500_requests(other):
    simulation = Simulation(max_running=8, target_gap=0.15)
    for index in range(500):
        simulation.add(50, 20 + index % 30, caller=("key", "user"))
    for _ in range(100):
        simulation.step()
    newcomer, ended = simulation.add(50, 20, caller=other), len(simulation.finished)
    while len(simulation.finished) == ended and not newcomer.generated:
        simulation.step()
    simulation.step(), simulation.step()
    assert newcomer.generated


def test_tokens_are_shared_among_keys_first_and_then_among_users():
    simulation = Simulation(max_running=4)
    shapes = {("a", "1"): 10, ("a", "2"): 40, ("a", "3"): 20, ("b", ""): 60}
    for caller, length in shapes.items():
        for _ in range(300):
            simulation.add(length, length, caller=caller)
    for _ in range(2000):
        simulation.step()
    used = [sum(len(each.tokens) for each in simulation.finished if each.caller == caller) for caller in shapes]
    assert [each / sum(used) for each in used] == pytest.approx([1 / 6, 1 / 6, 1 / 6, 1 / 2], abs=0.02)


def test_a_full_queue_turns_away_its_heaviest_caller():
    simulation = Simulation(max_running=2, max_waiting=8)
    flood = [simulation.add(5, 1, caller=("key", str(user))) for user in range(11)]
    assert simulation.refused == flood[-1:]
    other = simulation.add(5, 1, caller=("other", ""))
    simulation.finish()
    assert other in simulation.finished
    assert len(simulation.refused) == 2


def test_bulk_work_takes_what_is_left_and_does_not_starve():
    simulation = Simulation(max_running=8, target_gap=0.15)
    for _ in range(400):
        simulation.add(20, 20, bulk=True)
        simulation.add(20, 20)
    for _ in range(600):
        simulation.step()
    share = statistics.mean(each.bulk for each in simulation.finished)
    assert 0.03 < share < 0.1
    assert simulation.scheduler.waiting.reasons()[Hold.LIVE] > 300


def test_bulk_work_does_not_slow_a_live_stream_past_its_gap():
    simulation = streaming(1, target_gap=0.05)
    for _ in range(200):
        simulation.add(30, 100, bulk=True)
    times = [step_seconds(simulation.step()) for _ in range(200)]
    assert 0.04 < statistics.median(times) < 0.055


def test_large_bulk_work_gets_cache_although_small_live_requests_keep_it_full():
    simulation = Simulation(blocks=20)
    bulk = simulation.add(250, 5, bulk=True)
    for index in range(600):
        simulation.add(20, 5 + index % 20)
    while bulk not in simulation.finished:
        simulation.step()
    assert len(simulation.finished) < 100
