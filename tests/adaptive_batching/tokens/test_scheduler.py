import copy
import random

import pytest

from adaptive_batching.tokens.limits import MIN_CHUNK
from adaptive_batching.tokens.sequence import Caller, Tier
from tests.adaptive_batching.tokens.simulation import Simulation
from tests.cases import sampled


@pytest.mark.parametrize("seed", sampled(range(300), 20))
def test_every_request_ends_and_no_limit_is_passed_whatever_happens(seed):
    chance = random.Random(seed)
    running, size = chance.randint(1, 12), chance.choice([4, 16])
    windows = chance.choice([(0,), (0,), (0, 9, 9), (20,), (0, 0, 33, 1), (40, 8)])
    simulation = Simulation(
        blocks=(chance.randint(130, 400) // size + 1) * len(windows),
        windows=windows,
        seed=seed,
        block_size=size,
        max_running=running,
        max_waiting=chance.randint(1, 40),
        step_tokens=running + MIN_CHUNK + chance.randint(0, 100),
        target_gap=chance.choice([0.001, 0.05, 10]),
        min_tokens_per_s=chance.choice([0, 0, 60]),
    )
    simulation.forced_share = 0.03
    simulation.draft_share = chance.choice([0, 0.5])
    simulation.overlap_share = chance.choice([0, 0.5, 1])
    paused = []
    stems = [[chance.randrange(1000) for _ in range(70)] for _ in range(3)]
    for _ in range(200):
        for _ in range(chance.choice([0, 0, 0, 1, 4])):
            prompt = chance.choice(stems)[: chance.randint(1, 70)] + [
                chance.randrange(3) for _ in range(chance.randint(0, 9))
            ]
            simulation.add(
                prompt,
                chance.randint(1, 30),
                max_tokens=30,
                open_ended=chance.random() < 0.5,
                caller=Caller(chance.choice("ab"), chance.choice("xyz")),
                tier=Tier.BULK if chance.random() < 0.3 else Tier.LIVE,
                salt=chance.choice([b"", b"s"]),
                wants_prompt_logits=chance.random() < 0.1,
            )
        if simulation.lengths and chance.random() < 0.15:
            simulation.cancel(chance.choice(list(simulation.lengths)))
        if chance.random() < 0.1:
            paused.append(chance.choice([None, *simulation.scheduler.running]))
            if paused[-1]:
                simulation.scheduler.pause(paused[-1])
        if len(paused) > 2 and (resumed := paused.pop(0)):
            simulation.scheduler.resume(resumed)
        if chance.random() < 0.05:
            simulation.failed_step()
        else:
            simulation.step()
    for sequence in filter(None, paused):
        simulation.scheduler.resume(sequence)
    simulation.finish()
    assert simulation.finished


def test_a_plan_that_is_dropped_is_made_again_and_a_later_one_leaves_it_as_it_was():
    simulation = Simulation()
    for index in range(3):
        simulation.add([*range(40), index], 20)
    dropped = simulation.scheduler.schedule(0)
    copied = copy.deepcopy(dropped)
    assert [chunk.start for chunk in dropped.chunks] == [0, 32, 32]
    assert simulation.step() == dropped
    simulation.finish()
    assert dropped == copied
