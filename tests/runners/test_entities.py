import pytest
import transformers

import bentobelt
from runners.entities import Tagged, TokenClassification, entities, words
from tests.names import TAGGER

FILLER = "It was a long day, and nothing much happened. "  # 11 tokens, so that a window ends in the 47th


def found(*tokens):
    """From pairs of a token's text and its label."""
    text, tagged = "", []
    for piece, label in tokens:
        tagged.append(Tagged(label, 1, len(text), len(text + piece)))
        text += piece
    return [(each["label"], each["text"]) for each in entities(text, words(text, tagged))]


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([(" O", "B-LOC"), ("uaga", "B-LOC"), ("dougou", "O"), (".", "O")], [("LOC", "Ouagadougou")]),
        ([("Ann", "B-PER"), (" ", "O"), (" Lee", "I-PER"), (" Bo", "B-PER")], [("PER", "Ann  Lee"), ("PER", "Bo")]),
        ([("re", "O"), ("Paris", "B-LOC"), (" Jose", "I-PER"), ("\u0301", "O")], [("PER", "Jose\u0301")]),
        ([("我", "O"), ("在", "O"), ("北", "B-LOC"), ("京", "I-LOC"), ("住", "O")], [("LOC", "北京")]),
        ([("서울", "B-LC"), ("에서", "O")], [("LC", "서울")]),
        ([("a", "B-X"), (" b", "E-X"), (" c", "S-X"), (" d", "NOUN")], [("X", "a b"), ("X", "c"), ("NOUN", "d")]),
    ],
)
def test_an_entity_is_whole_words_with_no_punctuation_or_space_around_it(tokens, expected):
    assert found(*tokens) == expected


@pytest.mark.slow
def test_a_real_tagger_finds_transformers_whole_words_in_every_window():
    text = "Marisol Quintanilla flew from Ouagadougou to Trondheim. "
    theirs = transformers.pipeline("ner", TAGGER, aggregation_strategy="first", device="cpu")(text)
    model = bentobelt.Model("m", TAGGER, "token-classification")
    with bentobelt.Runner(TokenClassification, init={"model": model}) as runner:
        ours, *longer = runner.tag.run([text, *(FILLER * count + text + FILLER * 20 for count in (34, 45, 46, 70))])
    assert [each["text"] for each in ours] == ["Marisol Quintanilla", "Ouagadougou", "Trondheim"]
    assert [(each["label"], each["score"]) for each in ours] == [
        (each["entity_group"], pytest.approx(each["score"], abs=5e-3)) for each in theirs
    ]
    assert {tuple(each["text"] for each in found) for found in longer} == {tuple(each["text"] for each in ours)}
