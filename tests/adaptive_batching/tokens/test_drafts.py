"""How the scheduler sizes drafts, on the pretend machine."""

import math

import pytest

from adaptive_batching.tokens.drafts import DraftPrices, Offer
from adaptive_batching.tokens.plan import Chunk, Plan, Work
from adaptive_batching.tokens.roofline import Roofline, Sparsity
from adaptive_batching.tokens.sequence import Tier
from tests.adaptive_batching.tokens.simulation import streaming


def counts(simulation, chance, **fields):
    """For a step in which every sequence offers tokens that each have this chance."""
    plan = simulation.scheduler.schedule(simulation.now)
    offer = Offer([chance**depth for depth in range(1, 33)], **fields)
    found = simulation.scheduler.draft_counts(plan, {chunk.sequence_id: offer for chunk in plan.chunks})
    return [found.get(chunk.sequence_id, 0) for chunk in plan.chunks]


def settled(count, **limits):
    simulation = streaming(count, **limits)
    for _ in range(10):
        simulation.step()
    return simulation


def test_a_likelier_draft_is_longer_and_one_that_is_slow_to_make_is_shorter():
    lengths = [counts(settled(1), chance)[0] for chance in (0.02, 0.5, 0.8, 0.99)]
    assert 0 == lengths[0] < lengths[1] < lengths[2] < lengths[3]
    assert counts(settled(1), 0.8, seconds_each=0.005)[0] < lengths[2]


def test_the_roofline_is_found_where_the_machine_has_it():
    simulation = streaming(0)
    for count in (1, 2, 3, 5, 9, 17, 40):
        for _ in range(count):
            simulation.add(20, 6)
        simulation.finish()
    roofline = Roofline.fitted(simulation.scheduler.cost)
    one, four, many = (roofline.seconds(Work(rows, 30 * rows, rows)) for rows in (1, 4, 48))
    assert four / one < 1.2
    assert many / one == pytest.approx(6.3, rel=0.25)


def test_under_load_drafts_fall_to_none():
    assert sum(counts(settled(2), 0.6)) > 0
    assert sum(counts(settled(48), 0.6)) == 0


def test_no_draft_takes_time_from_a_prompt():
    simulation = settled(1)
    simulation.add(200, 5)
    assert simulation.scheduler.break_even(simulation.scheduler.schedule(simulation.now)) == math.inf


def test_a_draft_keeps_to_the_limit_of_its_sequence_and_to_the_speed_floor():
    simulation = streaming(0)
    simulation.add(16, 4)
    simulation.step()
    assert counts(simulation, 0.99) == [2]
    assert 0 < counts(settled(1, min_tokens_per_s=50), 0.99)[0] < counts(settled(1), 0.99)[0]


def test_bulk_work_drafts_only_while_nothing_is_live():
    for live, drafts in ((0, True), (1, False)):
        simulation = settled(live)
        simulation.add(16, 99, tier=Tier.BULK)
        for _ in range(5):
            simulation.step()
        assert bool(counts(simulation, 0.99)[-1]) == drafts


def test_a_draft_is_shorter_where_each_token_brings_experts_of_its_own():
    plan = Plan((Chunk(0, (5,), 100, (), 1, True),), ())
    offers = {0: Offer([0.6**depth for depth in range(1, 9)])}
    dense, sparse = (
        DraftPrices(plan, Roofline(16, 0.001, 0, sparsity)).counts(offers, 8)[0]
        for sparsity in (None, Sparsity(dense=3 * 10**9, routed=3 * 10**10, share=1 / 16))
    )
    assert 0 < sparse <= 2 < dense
