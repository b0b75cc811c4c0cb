"""Sequence classifiers: labels for texts, and scores for pairs of a query and a document."""

from typing import Annotated, Any

from typing_extensions import TypedDict

import bentobelt
from runners.pretrained import FEW, Encoder, Text, by_length
from runners.sentence_files import SentenceFiles


class Classified(TypedDict):
    label: str
    scores: dict[str, float]


class Scored(TypedDict):
    score: float
    tokens: int


class Classifier(Encoder):
    def __init__(self, model: bentobelt.Model) -> None:
        super().__init__(model, "AutoModelForSequenceClassification")

    def logits(self, rows: list[Any]) -> tuple[list[Any], list[int]]:
        """Each row's logits, apart so that nothing made of them depends on the batch, and its count of tokens.

        A row is cut to the model's longest input.
        """
        # A decoder finds a row's end by this token.
        pad_token = getattr(self.network.config.get_text_config(), "pad_token_id", None)
        encoded = self.tokenizer(rows, truncation=True, max_length=self.longest, return_attention_mask=True)
        logits = [row for inputs in self.batches(encoded, pad_token) for row in self.network(**inputs).logits.cpu()]
        return logits, [len(tokens) for tokens in encoded["input_ids"]]


class Classification(Classifier):
    @bentobelt.method(batch=by_length())
    def classify(self, texts: Annotated[list[Text], FEW]) -> list[Classified]:
        """Each text's likeliest label, and the probability of every label."""
        config = self.network.config
        logits, _ = self.logits(texts)
        labels_are_independent = config.problem_type == "multi_label_classification"
        rows = [row.float().sigmoid() if labels_are_independent else row.float().softmax(0) for row in logits]
        scores = [{config.id2label[index]: score for index, score in enumerate(row.tolist())} for row in rows]
        return [Classified(label=max(each, key=each.__getitem__), scores=each) for each in scores]


class Reranking(Classifier):
    def __init__(self, model: bentobelt.Model) -> None:
        files = SentenceFiles(model)
        if files.message_format or files.default_prompt or files.modules[1:]:
            raise files.refusal("a chat template, a prompt or further modules")
        super().__init__(model)

    @bentobelt.method(batch=by_length(lambda pair: sum(map(len, pair))))
    def score(self, pairs: Annotated[list[tuple[Text, Text]], FEW]) -> list[Scored]:
        """How well each document answers its query, from 0 to 1."""
        logits, counts = self.logits([tuple(pair) for pair in pairs])
        rows = [row.double() for row in logits]  # so that a score near 1 still tells its logit
        scores = [float(row.sigmoid() if len(row) == 1 else row.softmax(0)[-1]) for row in rows]
        return [Scored(score=score, tokens=count) for score, count in zip(scores, counts, strict=True)]
