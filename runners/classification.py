"""Sequence classifiers: labels for texts, from the model's own or from those that the caller names."""

from typing import Annotated, Any, cast

from pydantic import Field
from typing_extensions import TypedDict

import bentobelt
from runners.encoder import FEW, Encoder, Text, by_length
from runners.tokens import Row, encode, shortened

KIND = "AutoModelForSequenceClassification"
Labels = Annotated[list[Annotated[str, Field(min_length=1, max_length=256)]], Field(min_length=1, max_length=32)]
Template = Annotated[str, Field(max_length=256, pattern=r"^[^{}]*\{\}[^{}]*$")]  # it goes through `str.format`


class Classified(TypedDict):
    label: str
    scores: dict[str, float]


def classified(labels: list[str], scores: list[float]) -> Classified:
    by_label = dict(zip(labels, scores, strict=True))
    return Classified(label=max(by_label, key=by_label.__getitem__), scores=by_label)


class Classification(Encoder):
    def __init__(self, model: bentobelt.Model) -> None:
        super().__init__(model, KIND)

    @bentobelt.method(batch=by_length(), count_tokens=Encoder.count_tokens)
    def classify(self, texts: Annotated[list[Text], FEW], truncate: bool | None = None) -> list[Classified]:
        """Each text's likeliest label, and the probability of every label. One too long is refused, or truncated."""
        config = self.network.config
        labels = [config.id2label[index] for index in range(config.num_labels)]
        are_independent = config.problem_type == "multi_label_classification"
        rows = [self.fitted(row, truncate) for row in encode(self.tokenizer, texts)]
        logits = self.outputs([row for row in rows if isinstance(row, Row)], "logits")
        results = (
            classified(labels, (own.sigmoid() if are_independent else own.softmax(0)).tolist()) for own in logits
        )
        return cast(list[Classified], [next(results) if isinstance(row, Row) else row for row in rows])


class ZeroShotClassification(Encoder):
    """A model of entailment is asked, for each label, whether the text implies the template with that label."""

    def __init__(self, model: bentobelt.Model) -> None:
        super().__init__(model, KIND)
        found = [index for label, index in self.network.config.label2id.items() if label.lower().startswith("entail")]
        if not found:
            raise bentobelt.StartupError(f"{model.name!r} is not a model for {model.task}: it has no label entailment")
        self.entailment = found[0]
        self.contradiction = -1 if self.entailment == 0 else 0

    def count_pairs(self, texts: list[str], labels: list[str], *_: Any, **__: Any) -> int:
        return self.count_tokens(texts) * len(set(labels))

    @bentobelt.method(batch=by_length(max_size=4), count_tokens=count_pairs)
    def choose(
        self,
        texts: Annotated[list[Text], FEW],
        labels: Labels,
        template: Template = "This example is {}.",
        multi_label: bool = False,
        truncate: bool | None = None,
    ) -> list[Classified]:
        """Each text's likeliest label, and every label's score. With `multi_label`, each is scored on its own."""
        import torch

        labels = list(dict.fromkeys(labels))
        pairs = [self.pairs(text, [template.format(label) for label in labels], truncate) for text in texts]
        logits = self.outputs([row for rows in pairs if isinstance(rows, list) for row in rows], "logits")

        def chosen() -> Classified:
            own = torch.stack([next(logits) for _ in labels])
            if multi_label or len(labels) == 1:
                scores = (own[:, self.entailment] - own[:, self.contradiction]).sigmoid()
            else:
                scores = own[:, self.entailment].softmax(0)
            best_first = scores.argsort(descending=True, stable=True).tolist()
            return classified([labels[index] for index in best_first], scores[best_first].tolist())

        return cast(list[Classified], [chosen() if isinstance(rows, list) else rows for rows in pairs])

    def pairs(self, text: str, claims: list[str], truncate: bool | None) -> list[Row] | bentobelt.InvalidRequest:
        """Only the text is ever cut."""
        rows = encode(self.tokenizer, [(text, claim) for claim in claims])
        most = max(map(len, rows))
        if most <= self.longest:
            return rows
        count = len(encode(self.tokenizer, [text])[0].own)
        if not self.may_cut(truncate) or most - count >= self.longest:
            return self.too_long(most)
        return [
            row.only(shortened(self.tokenizer, row.own[:count], self.longest - len(row) + count) + row.own[count:])
            for row in rows
        ]
