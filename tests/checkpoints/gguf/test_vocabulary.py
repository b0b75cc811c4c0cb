import json

import pytest
from transformers import AutoTokenizer

from bentobelt.checkpoints.gguf.vocabulary import Vocabulary
from tests import names

TEXTS = [
    "It's 2025, and\t they've  paid $1,234.50!\n\n",
    "  if x:\r\n    y += 1 ",
    "Grüße, 你好 🦙",
    "<|im_start|>user\nhi",
]


def vocabulary(**values):
    return Vocabulary({f"tokenizer.ggml.{key}": value for key, value in values.items()})


@pytest.mark.slow
@pytest.mark.parametrize(("model", "pre"), [(names.SMOLLM, "smollm"), ("distilbert/distilgpt2", "gpt-2")])
def test_a_real_vocabulary_gives_the_ids_of_its_own_tokenizer(model, pre):
    theirs = AutoTokenizer.from_pretrained(model)
    saved = json.loads(theirs.backend_tokenizer.to_str())
    tokens = theirs.convert_ids_to_tokens(range(len(theirs)))
    types = [3 if token in theirs.added_tokens_encoder else 1 for token in tokens]
    merges = [" ".join(merge) for merge in saved["model"]["merges"]]
    ours = vocabulary(model="gpt2", pre=pre, tokens=tokens, token_type=types, merges=merges).tokenizer()
    for text in TEXTS:
        assert ours.encode(text).ids == theirs.encode(text)
        assert ours.decode(theirs.encode(text), skip_special_tokens=False) == text


def test_sentencepiece_joins_the_best_pair_first_and_falls_back_on_bytes():
    tokens = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "c", "ab", "bc", "▁a"]
    scores = [0.0] * 9 + [-2.0, -1.0, -3.0]
    made = vocabulary(model="llama", tokens=tokens, scores=scores, token_type=[2, 3, 3, 6, 6] + [1] * 7)
    encoded = made.tokenizer().encode("abc abé</s>")
    assert encoded.tokens == ["<s>", "▁a", "bc", "▁", "ab", "<0xC3>", "<0xA9>", "</s>"]
    assert made.tokenizer().decode(encoded.ids) == "abc abé"


def test_a_turns_end_is_known_by_its_text_even_if_the_file_names_another_end():
    made = vocabulary(model="gpt2", pre="qwen2", tokens=["a", "<|im_end|>", "</s>", "stop"], eos_token_id=3)
    assert made.end_tokens() == [3, 1]
