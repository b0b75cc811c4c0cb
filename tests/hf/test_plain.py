"""The plain path, whose caches cannot be wound back, when a step fails."""

import pytest
import torch

from bentobelt.decoding.sampling import SamplingParams
from bentobelt.engine.messages import Request
from tests import tiny as models
from tests.engine.test_engine import finish


@pytest.mark.parametrize("failing_pass", [2, 3, 4, 12])
def test_a_failed_step_is_made_again_in_passes_that_are_no_larger_and_no_other_sequence_starts_anew(
    tmp_path, failing_pass
):
    folder = models.save(models.build("bloom", head_dim=None, num_key_value_heads=None), tmp_path)
    crowd = [Request(text, 9, SamplingParams(temperature=0), top_logprobs=0) for text in models.texts(30, 200)]

    def run(failing_pass):
        passes = []

        def note(_, __, inputs):
            passes.append(inputs["input_ids"].shape[1])

        def fail(*_):  # after a layer has written to its cache
            if len(passes) == failing_pass:
                raise torch.OutOfMemoryError("out of memory")

        engine = models.engine(folder, max_running=2, step_tokens=64)
        network = engine._model.decoder._decoder._model
        network.register_forward_pre_hook(note, with_kwargs=True)
        network.transformer.h[0].register_forward_hook(fail)
        return [[score.token for score in scores] for scores in finish(engine, crowd)], passes

    expected, usual = run(None)
    tokens, passes = run(failing_pass)
    assert tokens == expected
    assert max(passes[failing_pass:]) <= 64
    assert sum(passes) - sum(usual) <= 209
    if failing_pass == 2:  # the second sequence's first, after the first sequence's whole prompt
        assert sum(passes) - sum(usual) == passes[1]
