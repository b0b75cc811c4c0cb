import pytest

from adaptive_batching.tokens.sequence import Caller, Tier
from tests.adaptive_batching.tokens.simulation import Simulation


@pytest.mark.parametrize("other", [("other key", ""), ("key", "other user")])
def test_another_caller_gets_the_next_free_slot_ahead_of_500_requests(other):
    simulation = Simulation(max_running=8, target_gap=0.15)
    for index in range(500):
        simulation.add(50, 20 + index % 30, caller=Caller("key", "user"))
    for _ in range(100):
        simulation.step()
    newcomer, ended = simulation.add(50, 20, caller=Caller(*other)), len(simulation.finished)
    while len(simulation.finished) == ended and not newcomer.generated:
        simulation.step()
    simulation.step(), simulation.step()
    assert newcomer.generated


def test_tokens_are_shared_among_keys_first_and_then_among_users():
    simulation = Simulation(max_running=4)
    shapes = {("a", "1"): 10, ("a", "2"): 40, ("a", "3"): 20, ("b", ""): 60}
    for caller, length in shapes.items():
        for _ in range(300):
            simulation.add(length, length, caller=Caller(*caller))
    for _ in range(2000):
        simulation.step()
    used = [sum(len(each.tokens) for each in simulation.finished if each.caller == caller) for caller in shapes]
    assert [each / sum(used) for each in used] == pytest.approx([1 / 6, 1 / 6, 1 / 6, 1 / 2], abs=0.02)


def test_a_full_queue_turns_away_its_heaviest_caller():
    simulation = Simulation(max_running=2, max_waiting=8)
    flood = [simulation.add(5, 1, caller=Caller("key", str(user))) for user in range(11)]
    assert simulation.refused == flood[-1:]
    other = simulation.add(5, 1, caller=Caller("other", ""))
    simulation.finish()
    assert other in simulation.finished
    assert len(simulation.refused) == 2


@pytest.mark.parametrize(
    ("key", "tier", "is_stream_ended"),
    [("other", Tier.BULK, False), ("own", Tier.BULK, False), ("other", Tier.LIVE, False), ("own", Tier.LIVE, True)],
)
def test_a_paused_stream_gives_its_place_only_to_its_own_callers_live_requests(key, tier, is_stream_ended):
    simulation = Simulation(max_running=2, max_waiting=32)
    stream = simulation.add(5, 50, caller=Caller("own"))
    simulation.step()
    simulation.scheduler.pause(stream)
    for _ in range(40):
        simulation.add(5, 1, caller=Caller(key), tier=tier)
    assert (len(simulation.refused), stream in simulation.refused) == (7, is_stream_ended)
