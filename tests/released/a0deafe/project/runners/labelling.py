"""Labels for the words of a text, and labels that the caller names, through transformers' pipelines."""

from typing import Annotated, Any

from pydantic import Field
from typing_extensions import TypedDict

import bentobelt
from runners.pretrained import FEW, Encoder, Text, by_length, pipeline

PIPELINE_BATCH = 16
Document = Annotated[str, Field(max_length=2**15)]  # all of it is read
Labels = Annotated[list[Annotated[str, Field(min_length=1, max_length=256)]], Field(min_length=1, max_length=32)]
Template = Annotated[str, Field(max_length=256, pattern=r"^[^{}]*\{\}[^{}]*$")]  # it goes through `str.format`


class Entity(TypedDict):
    label: str
    score: float
    text: str
    start: int
    end: int


class Chosen(TypedDict):
    label: str
    scores: dict[str, float]


def entity_of(found: dict[str, Any], text: str) -> Entity:
    start = int(found["start"])
    end = int(found["end"])
    return Entity(label=found["entity_group"], score=float(found["score"]), text=text[start:end], start=start, end=end)


class Labelling(Encoder):
    def __init__(self, model: bentobelt.Model, kind: str) -> None:
        super().__init__(model, kind)
        self.tokenizer.model_max_length = self.longest
        self.pipeline = pipeline(self, model.task, self.network, tokenizer=self.tokenizer)
        self.batch_size = 1 if self.tokenizer.pad_token is None else PIPELINE_BATCH


class TokenClassification(Labelling):
    def __init__(self, model: bentobelt.Model) -> None:
        super().__init__(model, "AutoModelForTokenClassification")

    @bentobelt.method(batch=bentobelt.Batching(length=lambda text: len(text) + 8, max_padded=2**15))
    def tag(self, texts: Annotated[list[Document], FEW]) -> list[list[Entity]]:
        """The entities of each text. A long one is read in overlapping parts."""
        options = {"aggregation_strategy": "simple", "stride": self.longest // 4, "batch_size": self.batch_size}
        written = [text for text in texts if text]  # the pipeline fails on one with no tokens
        found = dict(zip(written, self.pipeline(written, **options), strict=True)) if written else {}
        return [[entity_of(each, text) for each in found.get(text, ())] for text in texts]


class ZeroShotClassification(Labelling):
    def __init__(self, model: bentobelt.Model) -> None:
        super().__init__(model, "AutoModelForSequenceClassification")
        if self.pipeline.entailment_id == -1:
            raise bentobelt.StartupError(f"{model.name!r} is not a model for {model.task}: it has no label entailment")

    @bentobelt.method(batch=by_length(max_size=4))
    def choose(
        self,
        texts: Annotated[list[Text], FEW],
        labels: Labels,
        template: Template = "This example is {}.",
        multi_label: bool = False,
    ) -> list[Chosen]:
        """Each text's likeliest label, and every label's score. With `multi_label`, each is scored on its own."""
        found = self.pipeline(
            texts,
            candidate_labels=list(dict.fromkeys(labels)),
            hypothesis_template=template,
            multi_label=multi_label,
            batch_size=self.batch_size,
        )
        return [
            Chosen(label=each["labels"][0], scores=dict(zip(each["labels"], each["scores"], strict=True)))
            for each in found
        ]
