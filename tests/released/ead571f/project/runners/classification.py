"""Sequence classifiers: labels for texts, and scores for pairs of a query and a document."""

from typing import Annotated, Any

from typing_extensions import TypedDict

import bentobelt
from runners.pretrained import FEW, Text, by_length, load


class Classified(TypedDict):
    label: str
    scores: dict[str, float]


class Scored(TypedDict):
    score: float
    tokens: int


class Classifier(bentobelt.Runnable):
    def __init__(self, model: bentobelt.Model) -> None:
        self.tokenizer, self.network, self.longest = load(self, model, "AutoModelForSequenceClassification")

    def logits(self, rows: list[Any]) -> tuple[Any, list[int]]:
        """The logits, and each row's count of tokens. A row is cut to the model's longest input."""
        inputs = self.tokenizer(rows, padding=True, truncation=True, max_length=self.longest, return_tensors="pt").to(
            self.device
        )
        return self.network(**inputs).logits, inputs.attention_mask.sum(1).tolist()


class Classification(Classifier):
    @bentobelt.method(batch=by_length())
    def classify(self, texts: Annotated[list[Text], FEW]) -> list[Classified]:
        """Each text's likeliest label, and the probability of every label."""
        config, (logits, _) = self.network.config, self.logits(texts)
        rows = (logits.sigmoid() if config.problem_type == "multi_label_classification" else logits.softmax(1)).tolist()
        scores = [{config.id2label[index]: score for index, score in enumerate(row)} for row in rows]
        return [Classified(label=max(each, key=each.__getitem__), scores=each) for each in scores]


class Reranking(Classifier):
    @bentobelt.method(batch=by_length(lambda pair: sum(map(len, pair))))
    def score(self, pairs: Annotated[list[tuple[Text, Text]], FEW]) -> list[Scored]:
        """How well each document answers its query, from 0 to 1."""
        logits, counts = self.logits([tuple(pair) for pair in pairs])
        scores = logits[:, 0].sigmoid() if logits.shape[1] == 1 else logits.softmax(1)[:, -1]
        return [Scored(score=score, tokens=count) for score, count in zip(scores.tolist(), counts, strict=True)]
