"""Decoding an image and cutting it up, once."""

import hashlib
import threading
import weakref
from collections import OrderedDict, deque
from typing import NamedTuple

from bentobelt.engine.images import Crop
from bentobelt.errors import InvalidRequest, Overloaded, brief
from bentobelt.families.vision.tower import Pixels, Tower
from bentobelt.image_files import read_image
from bentobelt.loading.vision import work_of

MAX_DECODING = 2  # at once. Each may take several copies of 50 million pixels
MAX_KEPT_BYTES = 2**28  # of pixels, for later turns
MAX_HELD_BYTES = 2**30  # of pixels, with those of all requests that wait or run


class Prepared(NamedTuple):
    crops: list[Crop]
    pieces: list[str | int]  # as in `Layout`

    @property
    def nbytes(self) -> int:
        return sum(crop.pixels.nbytes for crop in self.crops)


class ImagePreparer:
    """Any thread may use it."""

    def __init__(self, tower: Tower) -> None:
        self._tower = tower
        self._decoding = threading.Semaphore(MAX_DECODING)
        self._lock = threading.Lock()
        self._kept: OrderedDict[tuple[bytes, int, bytes], Prepared] = OrderedDict()  # least recently used first
        self._kept_bytes = 0
        self._held_bytes = 0
        self._freed: deque[int] = deque()  # by finalizers, which may run while the lock is held

    def prepare(self, data: bytes, max_tokens: int, salt: bytes | None) -> Prepared:
        """Only under the same `salt` is an earlier result used. With None, nothing is kept."""
        key = None if salt is None else (salt, max_tokens, hashlib.sha256(data).digest())
        if key and (found := self._look_up(key)):
            return found
        with self._decoding:
            if key and (found := self._look_up(key)):  # another request has decoded it meanwhile
                return found
            prepared = self._cut_up(data, max_tokens)
        with self._lock:
            self._hold(prepared)
            if key and self._kept.setdefault(key, prepared) is prepared:
                self._kept_bytes += prepared.nbytes
            while self._kept_bytes > MAX_KEPT_BYTES:
                self._drop_oldest()
        return prepared

    def _look_up(self, key: tuple[bytes, int, bytes]) -> Prepared | None:
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
            return self._kept.get(key)

    def _cut_up(self, data: bytes, max_tokens: int) -> Prepared:
        image = read_image(data)
        try:
            crops, pieces = self._tower.layout(image, max_tokens)
        except ValueError as error:
            raise InvalidRequest(f"the model's image processor refuses it: {brief(error)}") from None
        return Prepared([self._crop(pixels) for pixels in crops], pieces)

    def _crop(self, pixels: Pixels) -> Crop:
        digest = hashlib.sha256(repr(pixels.shape).encode())
        digest.update(pixels.tobytes())
        height, width = (each // self._tower.merge for each in self._tower.grid(pixels))
        return Crop(pixels, digest.digest(), work_of(self._tower, pixels), (height, width))

    def _hold(self, prepared: Prepared) -> None:
        """A small file can stand for many pixels, so the limits on bodies do not bound these."""
        while self._count_held() + prepared.nbytes > MAX_HELD_BYTES:
            if not self._kept:
                raise Overloaded(f"the images of the requests in progress fill their {MAX_HELD_BYTES // 2**20} MiB")
            self._drop_oldest()
        self._held_bytes += prepared.nbytes
        for crop in prepared.crops:
            weakref.finalize(crop, self._freed.append, crop.pixels.nbytes)

    def _count_held(self) -> int:
        while self._freed:
            self._held_bytes -= self._freed.popleft()
        return self._held_bytes

    def _drop_oldest(self) -> None:
        self._kept_bytes -= self._kept.popitem(last=False)[1].nbytes
