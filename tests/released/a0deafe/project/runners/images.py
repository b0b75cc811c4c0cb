"""Labels for images, and the objects in them, through transformers' pipelines."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field
from typing_extensions import TypedDict

import bentobelt
from runners.pretrained import load_network, load_part, pipeline, require

FORMATS = ("BMP", "GIF", "JPEG", "PNG", "TIFF", "WEBP")
MAX_PIXELS = 50_000_000
MAX_ASPECT = 50  # a processor scales the short side up, and the long one with it
ORIENTATION = 0x0112  # its tag in EXIF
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


def read_image(file: Path) -> Any:
    import PIL.Image

    claimed = PIL.Image.registered_extensions().get(file.suffix.lower())
    formats = [claimed] if claimed in FORMATS else list(FORMATS)
    try:
        with PIL.Image.open(file, formats=formats) as image:
            if image.width * image.height > MAX_PIXELS:
                raise PIL.Image.DecompressionBombError
            image.load()
    except PIL.Image.DecompressionBombError:
        raise bentobelt.InvalidRequest(f"an image has more than the limit of {MAX_PIXELS} pixels") from None
    except (OSError, SyntaxError, ValueError):
        raise bentobelt.InvalidRequest(f"an upload is damaged, or is no {' or '.join(formats)} image") from None
    if max(image.size) > MAX_ASPECT * min(image.size):
        raise bentobelt.InvalidRequest(f"an image's one side is more than {MAX_ASPECT} times the other")
    return image


class Vision(bentobelt.Runnable):
    def __init__(self, model: bentobelt.Model, kind: str) -> None:
        require("PIL", "images", model)
        processor = load_part(self, model, "AutoImageProcessor")
        network = load_network(self, model, kind)
        self.pipeline = pipeline(self, model.task, network, image_processor=processor)


class ImageClassification(Vision):
    def __init__(self, model: bentobelt.Model) -> None:
        super().__init__(model, "AutoModelForImageClassification")

    @bentobelt.method(batch=bentobelt.Batching(max_size=8))
    def label(self, images: Files, top_k: Annotated[int, Field(ge=1, le=1000)] = 5) -> list[list[Label]]:
        """Each image's likeliest labels."""
        return list(self.pipeline([read_image(file) for file in images], top_k=top_k, batch_size=len(images)))


class ObjectDetection(Vision):
    def __init__(self, model: bentobelt.Model) -> None:
        super().__init__(model, "AutoModelForObjectDetection")

    @bentobelt.method(batch=bentobelt.Batching(max_size=4))
    def detect(self, images: Files, threshold: Annotated[float, Field(ge=0, le=1)] = 0.5) -> list[list[Detection]]:
        """The objects in each image whose score is over the threshold, with their boxes in its pixels."""
        opened = [read_image(file) for file in images]
        # Padding would change the results. The orientation in a photograph's EXIF data can swap its sides.
        are_alike = len({(image.size, image.getexif().get(ORIENTATION)) for image in opened}) == 1
        return list(self.pipeline(opened, threshold=threshold, batch_size=len(images) if are_alike else 1))
