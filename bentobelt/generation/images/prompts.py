"""Putting a conversation's images in the places that its template has left for them."""

import itertools
import time
from collections.abc import Callable, Collection, Sequence

import numpy as np

from bentobelt.conversation.images import Placeholder
from bentobelt.conversation.messages import Image
from bentobelt.engine.images import PlacedCrop, PromptImages
from bentobelt.errors import InvalidRequest, PromptTooLong
from bentobelt.families.vision.tower import Tower
from bentobelt.generation.images.preparing import ImagePreparer, Prepared
from bentobelt.generation.images.sources import ImageSources

MAX_IMAGES = 128  # in a conversation
MAX_REQUEST_BYTES = 3 * 250_000_000  # of their pixels, once they are scaled


class ImagePrompter:
    """`max_tokens` is for one image, and `step_room` for one that cannot be cut up. Any thread may use it."""

    def __init__(self, tower: Tower, max_tokens: int, step_room: int, hosts: Collection[str]) -> None:
        self.placeholder = Placeholder(tower.PLACEHOLDER, *tower.FRAME)
        self._tower = tower
        self._are_indivisible = tower.sees_whole_images(window=1)
        self._step_room = step_room
        self._max_tokens = min(max_tokens, step_room) if self._are_indivisible else max_tokens
        self._sources = ImageSources(hosts)
        self._preparer = ImagePreparer(tower)

    def encode(
        self, text: str, images: Sequence[Image], encode: Callable[[str], list[int]], context: int, salt: bytes | None
    ) -> tuple[list[int], PromptImages]:
        """`text` has a placeholder for each image. A special token stands next to each run, so it can be cut there."""
        prepared = self._prepare_all(images, context, salt)
        first, *later = text.split(self.placeholder.token)
        pieces: list[str | int] = [first]
        for image, after in zip(prepared, later, strict=True):
            pieces += [*image.pieces, after]
        tokens: list[int] = []
        positions: list[int] = []
        for is_text, run in itertools.groupby(pieces, lambda piece: isinstance(piece, str)):
            if is_text:
                tokens += encode("".join(map(str, run)))
            else:
                count = sum(map(int, run))
                positions += range(len(tokens), len(tokens) + count)
                tokens += [self._tower.stand_in] * count
        crops = [crop for image in prepared for crop in image.crops]
        ends = np.cumsum([height * width for height, width in (crop.grid for crop in crops)])
        placed = list(map(PlacedCrop, crops, np.split(np.array(positions, np.int32), ends[:-1])))
        return tokens, PromptImages.of(placed, self._are_indivisible, self._tower.has_mrope)

    def _prepare_all(self, images: Sequence[Image], context: int, salt: bytes | None) -> list[Prepared]:
        if len(images) > MAX_IMAGES:
            raise InvalidRequest(f"messages have {len(images)} images, over the limit of {MAX_IMAGES}", "messages")
        started = time.monotonic()
        prepared = []
        tokens = 0
        for number, image in enumerate(images, 1):
            most = min(self._max_tokens, self._tower.LOW_DETAIL_TOKENS) if image.is_low_detail else self._max_tokens
            try:
                prepared.append(self._preparer.prepare(self._sources.read(image.source, started), most, salt))
            except InvalidRequest as error:
                raise InvalidRequest(f"image {number}: {error}", "messages") from None
            own = sum(piece for piece in prepared[-1].pieces if isinstance(piece, int))
            if self._are_indivisible and own > self._step_room:
                message = f"image {number}: its {own} tokens need a step_tokens of that much more than max_running"
                raise InvalidRequest(message, "messages")
            if sum(each.nbytes for each in prepared) > MAX_REQUEST_BYTES:
                raise InvalidRequest(
                    f"its images are over the limit of {MAX_REQUEST_BYTES // 3} pixels in all", "messages"
                )
            tokens += own
            if tokens > context:  # before the rest are decoded
                message = f"the first {number} images have {tokens} tokens, but the context is {context} tokens in all"
                raise PromptTooLong(message, "messages", tokens, context)
        return prepared
