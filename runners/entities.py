"""The entities in a text, from a token classifier."""

import unicodedata
from collections.abc import Iterable, Iterator
from statistics import fmean
from typing import Annotated, Any, NamedTuple

import regex
from pydantic import Field
from typing_extensions import TypedDict

import bentobelt
from runners.encoder import FEW, Encoder
from runners.tokens import encode, windows

Document = Annotated[str, Field(max_length=2**15)]  # all of it is read
OUTSIDE = "O"
BEGINNING, ENDING = "BSU", "ELSU"  # prefixes of labels, in the schemes BIO, BIOES and BILOU
# Scripts in which a name may end anywhere, since words have no spaces between them, or take particles.
UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}ー]")


class Entity(TypedDict):
    label: str
    score: float
    text: str
    start: int
    end: int


class Tagged(NamedTuple):
    """A token or a word, from its first character to the one after its last."""

    label: str
    score: float
    start: int
    end: int


def words(text: str, tokens: Iterable[Tagged]) -> Iterator[Tagged]:
    """Each has the label of its first token, the only one that such models are trained on."""
    word = None
    for token in tokens:
        start = token.end - len(text[token.start : token.end].lstrip())  # some tokens take in the space before them
        if start == token.end:
            continue
        if word and (start < word.end or _is_within_a_word(text[word.end - 1 : start + 1])):
            word = word._replace(end=max(word.end, token.end))
            continue
        if word:
            yield word
        word = token._replace(start=start)
    if word:
        yield word


def _is_within_a_word(characters: str) -> bool:
    """Those on both sides of the edge between two tokens, with any that the tokenizer has dropped."""
    kinds = [unicodedata.category(each) for each in characters]
    return all(kind[0] in "LMN" or kind == "Cf" for kind in kinds) and not UNSPACED.search(characters)


def entities(text: str, tagged_words: Iterable[Tagged]) -> list[Entity]:
    groups: list[tuple[str, list[Tagged]]] = []
    open_kind = None
    for word in tagged_words:
        scheme = regex.fullmatch(r"([BIELSU])-(.+)", word.label)
        prefix, kind = scheme.groups() if scheme else ("I", word.label)
        if kind != open_kind or prefix in BEGINNING:
            groups.append((kind, []))
        groups[-1][1].append(word)
        open_kind = None if prefix in ENDING else kind
    found = []
    for kind, group in groups:
        start, end = group[0].start, group[-1].end
        if kind != OUTSIDE:
            score = fmean(word.score for word in group)
            found.append(Entity(label=kind, score=score, text=text[start:end], start=start, end=end))
    return found


class TokenClassification(Encoder):
    def __init__(self, model: bentobelt.Model) -> None:
        super().__init__(model, "AutoModelForTokenClassification")
        if not self.tokenizer.is_fast:
            raise bentobelt.StartupError(f"cannot serve {model.name!r}: its tokenizer cannot tell where a token is")

    def count_tokens(self, texts: list[str], *_: Any, **__: Any) -> int:
        return sum(map(len, encode(self.tokenizer, texts)))

    @bentobelt.method(
        batch=bentobelt.Batching(length=lambda text: len(text) + 8, max_padded=2**15), count_tokens=count_tokens
    )
    def tag(self, texts: Annotated[list[Document], FEW]) -> list[list[Entity]]:
        """The entities of each text, as whole words. A long one is read in overlapping windows."""
        rows = encode(self.tokenizer, texts, with_offsets=True)
        each_texts = [list(filter(None, windows(row.own, self.longest - row.added))) for row in rows]
        parts = [row.only(window) for row, own in zip(rows, each_texts, strict=True) for window in own]
        logits = (own[part.own] for part, own in zip(parts, self.outputs(parts, "logits"), strict=True))
        return [
            entities(text, words(text, self.tagged_tokens(row.offsets, own, logits)))
            for text, row, own in zip(texts, rows, each_texts, strict=True)
        ]

    def tagged_tokens(
        self, offsets: list[tuple[int, int]], own_windows: list[list[int]], logits: Iterator[Any]
    ) -> list[Tagged]:
        """Each is as the window has it in which it is furthest from an edge. It takes `logits` for each window."""
        labels = self.network.config.id2label
        best: dict[int, tuple[int, Tagged]] = {}
        for window in own_windows:
            scores, indices = (each.tolist() for each in next(logits).softmax(1).max(1))
            for place, position in enumerate(window):
                margin = min(place, len(window) - 1 - place)
                if position not in best or margin > best[position][0]:
                    best[position] = margin, Tagged(labels[indices[place]], scores[place], *offsets[position])
        return [best[position][1] for position in sorted(best)]
