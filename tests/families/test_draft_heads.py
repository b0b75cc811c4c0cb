"""A model's own draft head (MTP), on every backend, against its layers in transformers."""

import pytest
import torch

from bentobelt import families
from bentobelt.kernels.batch import Span, StateSlots
from bentobelt.kernels.interface import Capacity
from bentobelt.loading.head_decoder import HeadDecoder
from bentobelt.loading.tuned import load_program
from tests import draft_heads, tiny
from tests.draft_heads import WithHead, shifted
from tests.kernels.backends import backend_named

CAPACITY = Capacity(cache_tokens=256, context=64, step_tokens=64, sequences=2, state_slots=8)
ON_BACKENDS = [(kind, "cpu") for kind in draft_heads.FAMILIES] + [
    ("nemotron_h", "reference"),
    pytest.param("qwen3_5_text", "triton", marks=pytest.mark.slow),
    pytest.param("glm4_moe_lite", "triton", marks=pytest.mark.exhaustive),
]


def expected_drafts(whole, text, guesses):
    """The logits after a text, whose last token the model has not read, and after each guess."""
    tokens = torch.tensor([text])
    before = shifted(whole.hidden(tokens))
    rows = [whole.drafted(tokens, before)[:, -1:]]
    for guess in guesses:
        tokens, before = torch.cat([tokens, torch.tensor([[guess]])], 1), torch.cat([before, rows[-1]], 1)
        rows.append(whole.drafted(tokens, before)[:, -1:])
    return whole.model.lm_head(torch.cat(rows, 1))[0]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from the rows that pad a graph
@pytest.mark.parametrize(("kind", "backend_name"), ON_BACKENDS)
def test_it_drafts_as_its_layers_do_in_transformers_after_chunks_and_rejected_drafts(kind, backend_name):
    whole = WithHead(kind)
    backend = backend_named(backend_name)
    weights = whole.model.state_dict() | whole.head_weights()
    programs = families.record_with_head(whole.model.config)
    decoder = HeadDecoder(*(load_program(each, weights, backend) for each in programs), backend, CAPACITY)
    texts = tiny.texts(24, 24)

    def spans(start, tokens_of, logit_count, read=-1, saved=None):
        """For both texts. A state is kept in the slot `saved[1]` of each, at the position `saved[0]`."""
        for each, text in enumerate(texts):
            saves = ((saved[0], 4 * each + saved[1]),) if saved else ()
            states = StateSlots(4 * each + read if read >= 0 else -1, saves)
            yield Span(each, tokens_of(text), start, [[each, 2 + each]], logit_count, states=states)

    def check_drafts(length):
        guesses = [7, 9]
        found = [decoder.draft([*spans(length - 1, lambda text: text[length - 1 : length], 1)]).to("cpu", copy=True)]
        for depth, guess in enumerate(guesses):
            found.append(decoder.draft([*spans(length + depth, lambda _, g=guess: [g], 1)]).to("cpu", copy=True))
        for text, own in zip(texts, torch.stack(found, 1), strict=True):
            torch.testing.assert_close(own, expected_drafts(whole, text[:length], guesses), atol=2e-3, rtol=0)

    decoder.forward([*spans(0, lambda text: text[:11], 0, saved=(11, 0))])
    logits = decoder.forward([*spans(11, lambda text: text[11:18], 1, read=0, saved=(18, 1))]).to("cpu", copy=True)
    torch.testing.assert_close(logits[1], tiny.reference(whole.model, texts[1][:18])[-1], atol=2e-3, rtol=0)
    check_drafts(19)
    decoder.forward([*spans(18, lambda text: [*text[18:20], 5, 5], 4, read=1, saved=(20, 2))])  # two are rejected
    check_drafts(21)
