"""Scores for pairs of a query and a document, from a cross-encoder."""

from collections.abc import Iterator
from typing import Annotated, Any, cast

from pydantic import Field
from typing_extensions import TypedDict

import bentobelt
from runners.encoder import FEW, Encoder, Text, by_length
from runners.sentence_files import SentenceFiles
from runners.tokens import Row, encode, shortened, windows

MIN_WINDOW_SHARE = 0.25  # of the model's limit, that a query must leave for a document's windows


class Scored(TypedDict):
    score: float
    tokens: int


class Reranking(Encoder):
    def __init__(self, model: bentobelt.Model) -> None:
        files = SentenceFiles(model)
        if files.message_format or files.default_prompt or files.modules[1:]:
            raise files.refusal("a chat template, a prompt or further modules")
        super().__init__(model, "AutoModelForSequenceClassification")

    def count_pairs(self, pairs: list[tuple[str, str]], *args: Any, **kwargs: Any) -> int:
        return sum(len(row) for rows in self.rows(pairs, *args, **kwargs) if isinstance(rows, list) for row in rows)

    @bentobelt.method(batch=by_length(lambda pair: sum(map(len, pair))), count_tokens=count_pairs)
    def score(
        self,
        pairs: Annotated[list[tuple[Text, Text]], FEW],
        truncate: bool | None = None,
        max_tokens_per_doc: Annotated[int, Field(ge=1)] | None = None,
        instruction: Annotated[str, Field(max_length=4096)] | None = None,
    ) -> list[Scored]:
        """How well each document answers its query, from 0 to 1. A long one gets the score of its best window.

        With `truncate`, a pair that is too long is instead cut if that is true, and refused if it is false.
        An `instruction` tells a model that takes one what to look for.
        """
        each_pairs = self.rows(pairs, truncate, max_tokens_per_doc, instruction)
        scores = self.scores([row for rows in each_pairs if isinstance(rows, list) for row in rows])

        def scored(rows: list[Row]) -> Scored:
            return Scored(score=max(next(scores) for _ in rows), tokens=sum(map(len, rows)))

        return cast(list[Scored], [scored(rows) if isinstance(rows, list) else rows for rows in each_pairs])

    def encoded(self, pairs: list[tuple[str, str]], instruction: str | None) -> list[Row]:
        if instruction:
            raise bentobelt.InvalidRequest("instruction: this model takes none", "instruction")
        return encode(self.tokenizer, [(query, document) for query, document in pairs])

    def scores(self, rows: list[Row]) -> Iterator[float]:
        """In float64, so that a score near 1 still tells its logit."""
        for logits in self.outputs(rows, "logits"):
            yield float(logits.double().sigmoid() if len(logits) == 1 else logits.double().softmax(0)[-1])

    def rows(
        self,
        pairs: list[tuple[str, str]],
        truncate: bool | None = None,
        max_tokens_per_doc: int | None = None,
        instruction: str | None = None,
    ) -> list[list[Row] | bentobelt.InvalidRequest]:
        """What the model is to read for each pair."""
        return [
            [row]
            if len(row) <= min(self.longest, max_tokens_per_doc or self.longest)
            else self.fitted_pair(row, query, truncate, max_tokens_per_doc)
            for row, (query, _) in zip(self.encoded(pairs, instruction), pairs, strict=True)
        ]

    def fitted_pair(
        self, row: Row, query_text: str, truncate: bool | None, max_tokens_per_doc: int | None
    ) -> list[Row] | bentobelt.InvalidRequest:
        count = len(self.encoded([(query_text, "")], None)[0].own)
        own = row.own
        query, document = own[:count], own[count:][:max_tokens_per_doc]
        room = self.longest - row.added
        if count + len(document) <= room:
            return [row.only(query + document)]
        if room < 2:
            return self.too_long(row.added + count + len(document))
        if self.may_cut(truncate):  # the longer of the two gives way first
            kept = min(count, max(room - len(document), (room + (count > len(document))) // 2))
            return [row.only(shortened(self.tokenizer, query, kept) + shortened(self.tokenizer, document, room - kept))]
        if truncate is False:
            return self.too_long(row.added + count + len(document))
        if room - count < MIN_WINDOW_SHARE * self.longest:
            return bentobelt.InvalidRequest(
                f"its query takes {count} tokens, which leaves too few of this model's limit of {self.longest} to "
                "read it in windows: shorten the query, or set truncate to true to have both cut"
            )
        return [row.only(query + window) for window in windows(document, room - count)]
