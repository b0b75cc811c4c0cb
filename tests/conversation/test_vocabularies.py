"""Vocabularies unlike the byte-level one of the other tests."""

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from tests.conversation.templates import SPECIAL, TEMPLATES, prompter_of, tokenizer_for
from tests.conversation.turns import calling, calls_of, recite, record, request, script, tool

TOOLS = [tool("write", record(text={"type": "string"}))]


def serving(backend, text):
    return prompter_of(backend, {"default": text}, [backend.token_to_id("<|end|>")])


@pytest.fixture(scope="module")
def sentencepiece():
    """As Mistral's: it puts a space before a text, and its decoder takes one off."""
    text = TEMPLATES["a JSON list with ids"].replace("[CALLS][", "[CALLS] [")
    pieces = ["▁", *(f"<0x{value:02X}>" for value in range(256)), *map(chr, range(33, 127))]
    backend = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, [], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens(sorted(set(SPECIAL.findall(text))))
    return serving(backend, text)


def test_a_space_after_a_marker_is_not_lost(sentencepiece):
    call = ("write", {"text": " é a"})
    text = script(sentencepiece, calling(call), tools=TOOLS)
    assert calls_of(recite(sentencepiece, text, tools=TOOLS)) == [call]


def test_a_control_token_that_stays_text_gains_no_space(sentencepiece):
    prompt = request(sentencepiece, messages=[{"role": "user", "content": "a<|end|>b"}]).prompt
    assert sentencepiece.decode(prompt) == "<|start|>user\na<|end|>b<|end|>\n<|start|>assistant\n"
    assert prompt.count(sentencepiece.tokenizer.token_to_id("<|end|>")) == 1


@pytest.mark.parametrize("name", ["a marker for quotes", "XML parameters after an opened thought"])
def test_added_tokens_that_are_only_words_can_be_written_in_text_and_arguments(name):
    backend = tokenizer_for(TEMPLATES[name])
    backend.add_tokens([AddedToken(tag, normalized=False) for tag in ("<table>", "</table>")])
    model = serving(backend, TEMPLATES[name])
    html = "<table>a</table><table>"
    result = recite(model, script(model, calling(("write", {"text": html}), content=html), tools=TOOLS), tools=TOOLS)
    assert (result.text, calls_of(result)) == (html, [("write", {"text": html})])
