import math
import random
from dataclasses import replace

import pytest

from bentobelt.checkpoints.adapters import AdapterFiles
from bentobelt.errors import UnknownModel
from tests import tiny as models
from tests.adapting import adapted
from tests.engine.test_engine import finish, requests


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    found = {}
    for seed, name in enumerate("abc"):
        folder = tmp_path_factory.mktemp(name)
        adapted(models.build("llama"), folder, seed, r=4 + 9 * seed)
        found[name] = AdapterFiles.find(name, str(folder)).read()
    return found


def engine_with(weights, tiny, **options):
    engine = models.engine(tiny, **options)
    for name, own in weights.items():
        engine.set_adapter(name, own)
    return engine


def test_answers_are_bit_equal_in_any_crowd_and_no_block_serves_another_adapter(tiny, weights):
    same_prompts = requests(5, 40, 70, max_tokens=24)
    crowd = [replace(request, adapter=name) for request in same_prompts for name in (None, *weights)]
    random.Random(0).shuffle(crowd)
    alone = engine_with(weights, tiny, cache_tokens=8192)
    expected = [finish(alone, [request])[0] for request in crowd]
    assert alone.scheduler.totals.cached == 0
    assert len({repr(answer) for answer in expected}) == len(crowd)
    assert finish(alone, crowd) == expected
    assert alone.scheduler.totals.cached
    cramped = engine_with(weights, tiny, max_running=8, step_tokens=29)
    assert finish(cramped, crowd) == expected


def test_a_preempted_request_goes_on_with_its_own_adapter(tiny, weights):
    [request] = requests(9, max_tokens=200, open_ended=True, stop=["unsaid"])
    crowd = [replace(request, adapter=name) for name in weights]
    # For blocks of up to 32 tokens, this holds the 137 that each is expected to reach, and not the 208 that it does.
    cramped = engine_with(weights, tiny, cache_tokens=3 * 160)
    assert finish(cramped, crowd) == finish(engine_with(weights, tiny), crowd)
    assert cramped.scheduler.totals.preemptions


def test_a_running_request_ends_on_the_adapter_that_it_began_with(tiny, weights):
    engine = engine_with(weights, tiny)
    (request,) = requests(70, adapter="a")
    (of_a,), (of_b,) = finish(engine, [request]), finish(engine, [replace(request, adapter="b")])
    running = replace(request)
    engine.add(running)
    logprobs = engine.step().outputs[0].logprobs
    engine.set_adapter("a", weights["b"])
    while engine.seconds_until_work() < math.inf:
        logprobs += [each for output in engine.step().outputs for each in output.logprobs]
    assert logprobs == of_a
    assert finish(engine, [replace(request)]) == [of_b]
    engine.set_adapter("a", None)
    assert isinstance(finish(engine, [replace(request)])[0], UnknownModel)
