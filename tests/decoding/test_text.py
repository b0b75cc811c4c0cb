import random

import pytest
from tokenizers import Tokenizer, decoders, models

from bentobelt.decoding.text import Detokenizer, StopFilter
from tests import tiny


def streamed(tokenizer, tokens, context=()):
    detokenizer = Detokenizer(tokenizer, context, keep_special=False)
    return [*map(detokenizer.add, tokens), detokenizer.flush()]


def test_characters_come_out_whole():
    text = "🦊 안녕 𝄞 é"
    assert list(filter(None, streamed(tiny.backend(), tiny.backend().encode(text).ids))) == list(text)


@pytest.mark.parametrize("seed", range(20))
def test_any_tokens_stream_to_the_text_that_they_decode_to(seed):
    tokens = random.Random(seed).choices(range(tiny.VOCABULARY), k=60)
    assert "".join(streamed(tiny.backend(), tokens)) == tiny.backend().decode(tokens)


def test_a_leading_space_is_kept_only_where_a_prompt_is_continued():
    tokenizer = Tokenizer(models.WordLevel({"▁one": 0, "▁two": 1}, "▁one"))
    tokenizer.decoder = decoders.Metaspace()
    assert ("".join(streamed(tokenizer, [1], [0])), "".join(streamed(tokenizer, [1]))) == (" two", "two")


@pytest.mark.parametrize("seed", range(200))
def test_no_part_of_a_stop_string_gets_out_however_the_text_is_cut(seed):
    chance = random.Random(seed)
    stops = ["".join(chance.choices("abc", k=4)) for _ in range(2)]
    pieces = ["".join(chance.choices("abc", k=chance.randint(0, 4))) for _ in range(12)]
    text, stop_filter = "".join(pieces), StopFilter(stops)
    passed = "".join(stop_filter.add(piece) for piece in pieces if not stop_filter.found) + stop_filter.flush()
    assert passed == text[: min((text.find(stop) for stop in stops if stop in text), default=len(text))]
