"""Images under all that the engine does to a sequence, and in the prefix cache."""

import functools
import math
import random
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from adaptive_batching.tokens.limits import Limits
from bentobelt.checkpoints.checkpoint import Checkpoint
from bentobelt.conversation.messages import Image
from bentobelt.decoding.sampling import SamplingParams
from bentobelt.engine.loop import Engine
from bentobelt.engine.messages import Request
from bentobelt.engine.speculation.speculator import Speculator
from bentobelt.generation.images.prompts import ImagePrompter
from bentobelt.kernels.reference.backend import ReferenceBackend
from bentobelt.kernels.reference.sampling import TorchSampler
from bentobelt.loading import backends
from bentobelt.loading.loader import Loader, LoadOptions
from tests import tiny, vision
from tests.cases import interpreted
from tests.engine.test_hybrids import collected, run
from tests.kernels.backends import DEVICE, recorder
from tests.vision import picture

OPTIONS = LoadOptions(dtype="float32", threads=2, cache_tokens=4096, state_slots=32, image_tokens=128, sequences=4)


class Seer:
    """A loaded model that counts the images which it encodes."""

    def __init__(self, folder, dtype):
        self.folder = folder
        loader = Loader(Checkpoint(str(folder)), replace(OPTIONS, dtype=dtype))
        self.model = loader.load()
        self.encode = lambda text: loader.tokenizer.backend.encode(text).ids
        self.prompter = ImagePrompter(self.model.images.tower, 128, 128, hosts=())
        self.encoded = []
        advance = self.model.images.advance

        def counting(key, pixels, share):
            advance(key, pixels, share)
            self.encoded += [key] * (share == 1)

        self.model.images.advance = counting

    def engine(self, cache_tokens=4096, kept_tokens=9999, speculator=None, clock=None, **limits):
        images = self.model.images
        images.drop([*images.features, *images._passes])
        images.kept_tokens = kept_tokens
        self.encoded.clear()
        model = replace(self.model, capacity=replace(self.model.capacity, cache_tokens=cache_tokens))
        options = {"speculator": speculator} | ({"clock": clock} if clock else {})
        return Engine(model, tiny.backend(), Limits(**{"max_running": 4} | limits), **options)

    def request(self, *parts, max_tokens=6, **fields):
        token, before, after = self.prompter.placeholder
        text = "".join(part if isinstance(part, str) else before + token + after for part in parts)
        images = [Image(vision.data_url(part)) for part in parts if not isinstance(part, str)]
        tokens, placed = (
            self.prompter.encode(text, images, self.encode, 2048, b"") if images else (self.encode(text), None)
        )
        return Request(tokens, max_tokens, SamplingParams(temperature=0), top_logprobs=2, images=placed, **fields)


@pytest.fixture(scope="module")
def seer_of(tmp_path_factory):
    @functools.cache
    def loaded(kind, dtype="float32"):
        folder = tmp_path_factory.mktemp("seer")
        vision.save(kind, folder)
        return Seer(folder, dtype)

    return loaded


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("idefics3", "int8"), ("qwen3_vl", "auto"), ("qwen3_5", "int16"), ("gemma3", "auto"), ("gemma4", "float32")],
)
def test_an_answer_is_bit_equal_under_any_load(seer_of, kind, dtype, seed):
    seer = seer_of(kind, dtype)
    chance = random.Random(seed)
    pictures = [picture(chance.randint(20, 70), chance.randint(20, 70), number) for number in range(3)]
    texts = ["the name", " of the user is" * 9, " then", " there" * 3]
    prompts = [[chance.choice(texts[:2]), *chance.choices(pictures + texts, k=3), " says"] for _ in range(8)]
    lengths = [chance.randint(1, 20) for _ in prompts]
    requests = [seer.request(*parts, max_tokens=length) for parts, length in zip(prompts, lengths, strict=True)]
    alone = [run(seer.engine(), [request])[0][:2] for request in requests]

    step_tokens = chance.choice([80, 200] if "gemma" in kind else [20, 37, 200])
    speculator = Speculator() if seed % 2 else None
    engine = seer.engine(chance.choice([768, 4096]), chance.choice([0, 150]), speculator, step_tokens=step_tokens)
    waiting, outputs, paused = requests[:], defaultdict(list), []
    leaving = seer.request(texts[0], *pictures, " says")
    engine.add(leaving)
    while waiting or paused or engine.seconds_until_work() < math.inf:
        if waiting and chance.random() < 0.4:
            engine.add(waiting.pop())
        if chance.random() < 0.1:
            engine.cancel(leaving)
        if chance.random() < 0.05:
            paused.append(chance.choice(requests))
            engine.pause(paused[-1])
        elif paused:
            engine.resume(paused.pop())
        for output in engine.step().outputs:
            outputs[output.request].append(output.checked())
    assert [collected(outputs[request])[:2] for request in requests] == alone
    engine.step()
    assert sum(map(len, seer.model.images.features.values())) <= seer.model.images.kept_tokens
    assert not seer.model.images._passes


@pytest.mark.parametrize("kind", ["idefics3", "qwen3_5", "gemma3"])
def test_a_later_question_encodes_nothing_and_another_image_or_salt_shares_nothing(seer_of, kind):
    seer = seer_of(kind)
    engine = seer.engine()
    start = "the name of the user is" * 25
    first = seer.request(start, picture(60, 60), " then there" * 20)
    image_start, *_, image_end = [place for each in first.images.placed for place in each.positions]
    ((_, logprobs, _),) = run(engine, [first])
    seer.encoded.clear()

    ((_, _, cached),) = run(engine, [seer.request(start, picture(60, 60), " and the assistant")])
    assert (seer.encoded, cached > image_end - 32) == ([], True)

    other = seer.request(start, picture(60, 60, seed=1), " then there" * 20)
    assert other.prompt == first.prompt
    ((_, others, cached),) = run(engine, [other])
    assert (others != logprobs, cached <= image_start) == (True, True)

    seer.encoded.clear()
    assert run(engine, [replace(first, salt=b"another")])[0][1:] == (logprobs, 0)
    assert len(seer.encoded) == len(first.images.placed)


def test_requests_that_arrive_together_encode_their_image_once(seer_of):
    seer = seer_of("qwen3_vl")
    run(seer.engine(step_tokens=24), [seer.request(text, picture(70, 70)) for text in ("the", "the", "name")])
    assert len(seer.encoded) == 1


def test_an_image_that_fails_harms_no_request_that_shares_its_prefix(seer_of, monkeypatch):
    seer = seer_of("qwen3_vl")
    start = "the name of the user is" * 9
    bad, good = seer.request(start, picture(40, 40), " a"), seer.request(start, picture(50, 50), " a")
    expected = run(seer.engine(), [good])[0][:2]
    advance = seer.model.images.advance

    def failing(key, pixels, share):
        if key[1] == bad.images.placed[0].crop.digest:
            raise MemoryError
        advance(key, pixels, share)

    monkeypatch.setattr(seer.model.images, "advance", failing)
    engine = seer.engine()
    engine.add(bad)
    engine.add(good)
    (failure,) = engine.step().outputs
    assert (failure.request, type(failure.error)) == (bad, MemoryError)
    outputs = [output for _ in range(9) for output in engine.step().outputs]
    assert collected(outputs)[:2] == expected


def test_a_stream_keeps_its_gap_while_a_large_image_is_encoded(seer_of, monkeypatch):
    """By the injected clock, the image takes 3 s, and nothing else takes any time."""
    seer = seer_of("qwen3_vl")
    time = {"now": 0.0, "share": 0.0}
    advance = seer.model.images.advance

    def slow(key, pixels, share):
        time.update(now=time["now"] + 3 * (share - time["share"]), share=share)
        advance(key, pixels, share)

    monkeypatch.setattr(seer.model.images, "advance", slow)
    engine = seer.engine(clock=lambda: time["now"], target_gap=0.15)
    engine.add(seer.request("the name", max_tokens=99))
    engine.step()
    engine.add(seer.request("then", picture(200, 200)))
    reports = [engine.step() for _ in range(40)]
    assert time["share"] == 1
    assert max(gap for report in reports for gap in report.gaps) < 0.2


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("kind", "with_triton"),
    [
        case
        for kind in ("qwen3_vl", "gemma3", "gemma4/small")
        for case in ((kind, False), interpreted(kind, True, usual=kind == "gemma3"))
    ],
)
def test_the_other_backends_agree_with_the_cpus(seer_of, kind, with_triton, monkeypatch):
    seer = seer_of(kind)
    requests = [seer.request("the", picture(30, 60), " name", max_tokens=2), seer.request("then", max_tokens=2)]
    expected = run(seer.engine(), requests)
    backend = ReferenceBackend(torch.float32, DEVICE)
    if with_triton:
        backend = pytest.importorskip("bentobelt.kernels.cuda.backend").TritonBackend(torch.float32, DEVICE, recorder())
    monkeypatch.setattr(backends, "checked_backend", lambda *_: backend)
    monkeypatch.setattr("bentobelt.loading.building.Job._packed_matrices", lambda *_: nullcontext({}))
    built = Loader(Checkpoint(str(seer.folder)), OPTIONS)._build(offload=None)
    model = replace(seer.model, decoder=built.decoder(seer.model.capacity), images=built.images, sampler=TorchSampler())
    found = run(Engine(replace(model, device=DEVICE), tiny.backend(), Limits(max_running=4)), requests)
    for (tokens, logprobs, _), (due_tokens, due, _) in zip(found, expected, strict=True):
        assert tokens == due_tokens
        assert [each.logprob for each in logprobs] == pytest.approx([each.logprob for each in due], abs=1e-3)
