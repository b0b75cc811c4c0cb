"""Labels for images, and the objects in them."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field
from typing_extensions import TypedDict

import bentobelt
from runners.pretrained import follow_dtype, load_network, load_part
from runners.timm_resnets import without_timm

Size = tuple[int, int]  # an image's own height and width
Files = Annotated[list[Path], Field(max_length=64, json_schema_extra={"uploads_only": True})]


class Label(TypedDict):
    label: str
    score: float


class Box(TypedDict):
    xmin: int
    ymin: int
    xmax: int
    ymax: int


class Detection(Label):
    box: Box


class Prepared(NamedTuple):
    inputs: Any  # for the network
    size: Size


class Vision(bentobelt.Runnable):
    def __init__(self, model: bentobelt.Model, kind: str) -> None:
        import torch

        self.processor = load_part(self, model, "AutoImageProcessor")
        network = load_network(self, model, kind, **without_timm(load_part(self, model, "AutoConfig")))
        self.network, _ = follow_dtype(self, network.to(memory_format=torch.channels_last))  # for its convolutions

    def prepared(self, file: Path) -> Prepared | bentobelt.InvalidRequest:
        """At the model's size, so that only one image is ever held at its own."""
        try:
            image = bentobelt.read_image(file)
        except bentobelt.InvalidRequest as refusal:
            return refusal
        return Prepared(self.processor(images=image, return_tensors="pt"), (image.height, image.width))

    def results(self, files: list[Path], read: Callable[[Any, list[Size]], list[Any]]) -> list[Any]:
        """`read` takes the network's outputs and the images' sizes. Only those of one shape run together, unpadded."""
        import torch

        found: list[Any] = [self.prepared(file) for file in files]
        by_shape = defaultdict(list)
        for index, each in enumerate(found):
            if isinstance(each, Prepared):
                by_shape[each.inputs["pixel_values"].shape].append(index)
        for indices in by_shape.values():
            group = [found[index] for index in indices]
            inputs = {
                name: torch.cat([each.inputs[name] for each in group]).to(self.device) for name in group[0].inputs
            }
            for index, result in zip(indices, read(self.network(**inputs), [each.size for each in group]), strict=True):
                found[index] = result
        return found


class ImageClassification(Vision):
    def __init__(self, model: bentobelt.Model) -> None:
        super().__init__(model, "AutoModelForImageClassification")

    @bentobelt.method(batch=bentobelt.Batching(max_size=8))
    def label(self, images: Files, top_k: Annotated[int, Field(ge=1, le=1000)] = 5) -> list[list[Label]]:
        """Each image's likeliest labels."""
        config = self.network.config
        are_independent = config.problem_type == "multi_label_classification" or config.num_labels == 1

        def read(outputs: Any, _: list[Size]) -> list[list[Label]]:
            scores = outputs.logits.sigmoid() if are_independent else outputs.logits.softmax(1)
            best = scores.topk(min(top_k, config.num_labels))
            return [
                [Label(label=config.id2label[index], score=score) for index, score in zip(*own, strict=True)]
                for own in zip(best.indices.tolist(), best.values.tolist(), strict=True)
            ]

        return self.results(images, read)


class ObjectDetection(Vision):
    def __init__(self, model: bentobelt.Model) -> None:
        super().__init__(model, "AutoModelForObjectDetection")

    @bentobelt.method(batch=bentobelt.Batching(max_size=4))
    def detect(self, images: Files, threshold: Annotated[float, Field(ge=0, le=1)] = 0.5) -> list[list[Detection]]:
        """The objects in each image whose score is over the threshold, with their boxes in its pixels."""

        def detection(score: float, label: int, corners: list[float]) -> Detection:
            xmin, ymin, xmax, ymax = map(int, corners)
            box = Box(xmin=xmin, ymin=ymin, xmax=xmax, ymax=ymax)
            return Detection(label=self.network.config.id2label[label], score=score, box=box)

        def read(outputs: Any, sizes: list[Size]) -> list[list[Detection]]:
            found = self.processor.post_process_object_detection(outputs, threshold, sizes)
            return [
                list(map(detection, *(each[name].tolist() for name in ("scores", "labels", "boxes")))) for each in found
            ]

        return self.results(images, read)
