import json

import pytest
from tokenizers import Tokenizer, models, normalizers, trainers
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


@pytest.mark.parametrize(
    ("tokens", "named", "ends"),
    [
        (["<|return|>", "<|end|>", "<|call|>", "<|start|>"], {}, {"<|return|>", "<|call|>"}),
        (["<|endoftext|>", "<|end|>"], {}, {"<|endoftext|>", "<|end|>"}),
        (["<eos>", "<turn|>", "<|tool_response>", "<|turn>", "</s>"], {}, {"<eos>", "<turn|>", "<|tool_response>"}),
        (
            ["<|endoftext|>", "<|user|>", "<|observation|>", "<|assistant|>"],
            {"eot_token_id": 1, "eom_token_id": 2},
            {"<|endoftext|>", "<|user|>", "<|observation|>"},
        ),
    ],
    ids=["gpt-oss", "phi3", "gemma4", "glm"],
)
def test_a_family_has_its_own_ends_of_a_turn(tokens, named, ends):
    made = vocabulary(model="gpt2", pre="glm4", tokens=tokens, eos_token_id=0, **named)
    assert {tokens[token] for token in made.end_tokens()} == ends


def test_gemma4_follows_its_merges_across_spaces_and_falls_back_on_bytes():
    learner = Tokenizer(models.BPE())
    learner.normalizer = normalizers.Replace(" ", "▁")
    learner.train_from_iterator(TEXTS[:2], trainers.BpeTrainer(vocab_size=60, show_progress=False))
    learned = json.loads(learner.to_str())["model"]
    tokens = ["<bos>", *(f"<0x{byte:02X}>" for byte in range(256)), *sorted(learned["vocab"])]
    ids = {text: token for token, text in enumerate(tokens)}
    learner.model = models.BPE(ids, [tuple(merge) for merge in learned["merges"]], byte_fallback=True)
    ours = vocabulary(
        model="gemma4",
        tokens=tokens,
        token_type=[3] + [6] * 256 + [1] * len(learned["vocab"]),
        scores=[-1000.0] * len(tokens),
        merges=[" ".join(merge) for merge in learned["merges"]],
        bos_token_id=0,
        add_bos_token=False,
    ).tokenizer()
    for text in TEXTS:
        assert ours.encode(text).ids == [0, *learner.encode(text).ids]
        assert ours.decode(ours.encode(text).ids) == text
