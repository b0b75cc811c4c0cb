import itertools
import math
import subprocess
import sys
from collections import defaultdict

import pytest
import torch

from bentobelt.decoding.sampling import SamplingParams
from bentobelt.engine.messages import Request
from bentobelt.errors import BentobeltError, Overloaded
from tests import tiny as models


def requests(*lengths, max_tokens=20, **fields):
    return [
        Request(text, max_tokens, SamplingParams(seed=str(len(text)), top_k=50), top_logprobs=2, **fields)
        for text in models.texts(*lengths)
    ]


def finish(engine, added):
    """For each request its scores, or its error."""
    results = defaultdict(list)
    for request in added:
        engine.add(request)
    while engine.seconds_until_work() < math.inf:
        for output in engine.step().outputs:
            results[output.request] = output.error or results[output.request] + output.prompt_logprobs + output.logprobs
    assert engine.scheduler.cache.pool.free == engine.scheduler.cache.pool.count
    return [results[request] for request in added]


def test_answers_are_bit_equal_alone_in_a_crowd_from_the_cache_and_after_preemption(tiny):
    crowd = requests(*range(5, 100, 6), max_tokens=200, open_ended=True, end_tokens=frozenset([0]))
    crowd += requests(70, 71, wants_prompt_logprobs=True)
    alone = models.engine(tiny, cache_tokens=8192)
    expected = [finish(alone, [request])[0] for request in crowd]
    assert finish(alone, crowd) == expected
    assert alone.scheduler.totals.cached
    cramped = models.engine(tiny, cache_tokens=480, max_running=8, step_tokens=29)
    assert finish(cramped, crowd) == expected
    assert cramped.scheduler.totals.preemptions


WINDOWS = {
    "gemma3_text": {"num_hidden_layers": 4, "layer_types": ["sliding_attention"] * 3 + ["full_attention"]},
    "mistral": {},
}


@pytest.mark.parametrize("kind", WINDOWS)
def test_freed_windows_change_no_bit_and_keep_the_prefix_cache(kind, tmp_path):
    folder = models.save(models.build(kind, sliding_window=40, **WINDOWS[kind]), tmp_path)
    stem, *tails = models.texts(300, 1, 30, 90, 150)
    crowd = [
        Request(stem[:length] + tail, 40, SamplingParams(seed="1"), top_logprobs=2)
        for length in (300, 70)
        for tail in tails
    ]
    unfreed = models.engine(folder, cache_tokens=8192, frees_windows=False)
    expected = [finish(unfreed, [request])[0] for request in crowd]
    roomy = models.engine(folder, cache_tokens=8192, max_running=8, step_tokens=50)
    assert finish(roomy, crowd) == expected
    assert roomy.scheduler.totals.cached >= 3 * 288 + 4 * 64
    small = models.engine(folder, cache_tokens=256, max_running=8, step_tokens=50)
    assert small._model.capacity.context == 512  # twice what would fit if every layer kept every token
    assert finish(small, crowd) == expected


@pytest.mark.slow
def test_the_paged_path_frees_windows_too(tmp_path):
    model = models.build("starcoder2", sliding_window=9)
    engine = models.engine(models.save(model, tmp_path), cache_tokens=128, max_running=1, step_tokens=32)
    (prompt,) = models.texts(400)
    (scores,) = finish(engine, [Request(prompt, 8, SamplingParams(temperature=0), top_logprobs=0)])
    expected = models.reference(model, prompt + [score.token for score in scores])[399:-1].log_softmax(1).max(1)
    assert engine._model.path == "paged"
    assert [score.logprob for score in scores] == pytest.approx(expected.values.tolist(), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "bloom"])
def test_the_other_paths_survive_preemption_too(kind, tmp_path):
    folder = models.save(models.build(kind, head_dim=None, num_key_value_heads=None), tmp_path)
    crowd = [
        Request(text, 200, SamplingParams(temperature=0), open_ended=True, top_logprobs=0, stop=["unsaid"])
        for text in models.texts(9, 10)
    ]
    cramped = models.engine(folder, cache_tokens=320)
    tokens = [
        [[score.token for score in scores] for scores in finish(engine, crowd)]
        for engine in (models.engine(folder), cramped)
    ]
    assert tokens[0] == tokens[1]
    assert cramped.scheduler.totals.preemptions


def test_sequences_join_and_leave_at_any_step(tiny):
    engine, (first, second) = models.engine(tiny), requests(40, 5)
    engine.add(first)
    assert engine.step().sequences == 1
    engine.add(second)
    assert engine.step().sequences == 2
    engine.cancel(first)
    assert engine.scheduler.cache.pool.count - engine.scheduler.cache.pool.free == 1
    assert [output.request for output in engine.step().outputs] == [second]


@pytest.mark.parametrize(
    "fault", [RuntimeError("broken"), MemoryError(), torch.OutOfMemoryError("out of memory"), "NaN"]
)
def test_a_fault_in_a_step_fails_only_the_request_concerned(tiny, fault):
    stem = models.texts(40)[0]
    crowd = [Request([*stem, last], 5, SamplingParams(temperature=0), top_logprobs=0) for last in (2, 10, 11, 12)]
    expected, engine = finish(models.engine(tiny), crowd[1:]), models.engine(tiny)
    decoder = engine._model.decoder
    healthy = decoder.forward

    def forward(spans):
        rows = [
            row
            for row, span in enumerate(each for each in spans if each.logit_count)
            if span.start <= 40 and span.tokens[-1] == 2
        ]
        if rows and fault != "NaN":
            raise fault
        logits = healthy(spans)
        logits[rows, 3] = torch.nan
        return logits

    decoder.forward = forward
    failed, *others = finish(engine, crowd)
    if fault == "NaN":
        assert isinstance(failed, BentobeltError)
        assert "no usable logits" in str(failed)
    else:
        assert failed is fault
    assert not isinstance(expected[0], Exception)
    assert others == expected
    assert finish(engine, crowd[1:2]) == expected[:1]


def test_out_of_memory_makes_steps_smaller_and_fails_nobody(tiny, caplog):
    crowd, engine = requests(300, 200), models.engine(tiny, max_running=4)
    healthy = engine._model.decoder.forward

    def forward(spans):
        if sum(len(span.tokens) for span in spans) > 100:
            raise torch.OutOfMemoryError("out of memory")
        return healthy(spans)

    engine._model.decoder.forward = forward
    assert finish(engine, crowd) == finish(models.engine(tiny), crowd)
    assert caplog.text.count("ran out of memory") == 3


def test_a_full_queue_refuses_only_what_does_not_fit(tiny):
    *served, refused = finish(models.engine(tiny, max_running=2, max_waiting=3), requests(3, 4, 5, 6, 7, 8))
    assert [len(scores) for scores in served] == [20] * 5
    assert isinstance(refused, Overloaded)


def test_held_requests_run_when_none_has_come_for_a_while(tiny):
    now = [0.0]
    engine = models.engine(tiny, clock=lambda: now[0], fill=4, flush_after=2)
    engine.warm_up()
    engine.add(*requests(5))
    assert (engine.step().sequences, engine.seconds_until_work()) == (0, 2)
    now[0] = 2
    assert engine.step().sequences == 1


def test_penalties_and_bias_shift_logits_as_openai_and_transformers_define_them(tiny):
    model, (prompt,) = models.build("llama"), models.texts(12)
    settings = SamplingParams(
        0, presence_penalty=-0.7, frequency_penalty=0.3, repetition_penalty=1.3, logit_bias={9: 2.0, 17: 1.5}
    )
    (scores,) = finish(models.engine(tiny), [Request(prompt, 30, settings, top_logprobs=0)])
    tokens = [score.token for score in scores]
    assert len(set(tokens)) < 30
    for count, logits in zip(itertools.count(), models.reference(model, prompt + tokens)[11:-1]):
        assert scores[count].logprob == pytest.approx(logits.log_softmax(0)[tokens[count]].item(), abs=1e-4)
        seen, counts = (
            list({*prompt, *tokens[:count]}),
            torch.bincount(torch.tensor(tokens[:count], dtype=int), minlength=len(logits)),
        )
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / 1.3, logits[seen] * 1.3)
        logits[[9, 17]] += torch.tensor([2.0, 1.5])
        assert (logits + 0.7 * (counts > 0) - 0.3 * counts).argmax() == tokens[count]


@pytest.mark.slow
def test_the_engine_and_the_gpu_benchmark_need_no_bentoml_pydantic_or_llguidance():
    blocked = "import sys; sys.modules.update(dict.fromkeys(['bentoml', 'pydantic', 'llguidance', 'psutil']))"
    as_on_a_gpu = "from bentobelt import machine; machine.free_memory = lambda: 2**33"  # only a CPU needs psutil
    work = "import tests.kernels.test_cuda; from benchmarks import gpu; gpu.main('cpu', tiny=True)"
    script = f"{blocked}; {as_on_a_gpu}; {work}"
    assert "tokens/s" in subprocess.check_output([sys.executable, "-c", script], text=True)
