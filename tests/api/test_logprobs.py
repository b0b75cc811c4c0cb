"""Logprobs and their offsets describe the text that is returned, and no more."""

import json

import pytest
from tokenizers import processors

import bentobelt
from bentobelt.api.chat import ChatBody, ChatChoices
from bentobelt.api.completions import CompletionBody, TextChoices
from bentobelt.generation.validation import parse
from tests import tiny as models

LETTERS = {"structured_outputs": {"regex": "the name of the user is here"}}


@pytest.fixture(scope="module")
def with_bos(tmp_path_factory):
    folder = models.save(models.build("llama"), tmp_path_factory.mktemp("bos"))
    tokenizer = models.tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<|start|> $A", special_tokens=[("<|start|>", 1)]
    )
    tokenizer.save_pretrained(folder)
    with bentobelt.LLM(folder) as llm:
        yield llm


def complete(llm, **fields):
    """The whole choice, which the streamed one must add up to."""
    body = parse(CompletionBody, json.dumps({"logprobs": 1, "temperature": 0, "max_tokens": 40} | fields).encode())
    whole, streamed = (TextChoices(body, llm._prompter, "m", "") for _ in range(2))
    chunks = []
    for outputs in llm._runner.outputs.stream(whole.requests):
        for index, output in outputs:
            whole.collect(index, output)
            events = streamed.events(index, output)
            chunks += [json.loads(event.removeprefix(b"data: "))["choices"][0] for event in events]
    choice = whole.take_whole(0)
    assert "".join(chunk["text"] for chunk in chunks) == choice["text"]
    for name, values in choice["logprobs"].items():
        assert [value for chunk in chunks for value in chunk["logprobs"][name]] == values
    return choice["text"], choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]


@pytest.mark.parametrize("stop", [" of", " user is", "ame of", "the", "never", "here!"])
def test_logprobs_end_with_the_last_token_that_starts_in_the_text(llm, stop):
    full, tokens, _ = complete(llm, prompt="Go:", **LETTERS)
    assert "".join(tokens) == full
    starts = [len("".join(tokens[:count])) for count in range(len(tokens))]
    text, kept, offsets = complete(llm, prompt="Go:", stop=stop, **LETTERS)
    assert text == full.partition(stop)[0]
    assert offsets == [len("Go:") + start for start in starts if start < len(text)]
    assert kept == tokens[: len(offsets)]


@pytest.mark.parametrize("prompt", ["the name 🦊 is", "<|start|>the name"])
def test_a_bos_that_the_tokenizer_adds_takes_no_room_in_the_text(with_bos, prompt):
    text, tokens, offsets = complete(with_bos, prompt=prompt, echo=True, **LETTERS)
    assert (text, tokens[0], offsets[0]) == (prompt + "the name of the user is here", "<|start|>", 0)
    for token, offset in zip(tokens[1:], offsets[1:], strict=True):
        assert text.startswith("🦊" if token.startswith("bytes:") else token, offset)


def test_the_end_token_has_a_logprob_only_after_an_echoed_prompt(llm):
    ending = {"prompt": "the", "logit_bias": {0: 100}, "max_tokens": 1}
    assert complete(llm, **ending) == ("", [], [])
    assert complete(llm, **ending, echo=True) == ("the", ["the", "<|end|>"], [0, 3])


def test_a_whole_reply_with_no_stated_length_is_shortened_to_the_limit_and_a_stream_is_not(llm):
    asked = {"messages": [{"role": "user", "content": "a"}], "n": 128, "logprobs": True, "top_logprobs": 20}

    def length(**fields):
        return ChatChoices(parse(ChatBody, asked | fields), llm._prompter, "m", "").requests[0].max_tokens

    assert length() == 390 < length(stream=True)
    with pytest.raises(bentobelt.InvalidRequest, match="limit of 1048576"):
        length(max_tokens=391)
