"""Which images have been encoded, and how far."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

from adaptive_batching.cost import CostModel
from adaptive_batching.tokens.plan import Encoding, ImageKey
from adaptive_batching.tokens.sequence import Image, Sequence

MAX_UNFINISHED = 2  # each holds a whole image's activations. The second lets a small image pass a large one


@dataclass(slots=True)
class _Entry:
    tokens: int
    work: int
    done: int = 0


class EncodedImages:
    """An image's features are kept while a running sequence needs them, and then while `capacity` tokens hold them.

    A prefix hit can end inside an image, or before it, so the prefix cache alone would not save its encoding.
    """

    def __init__(self, capacity: int) -> None:
        self.cost = CostModel(1)
        self._capacity = capacity
        self._entries: OrderedDict[ImageKey, _Entry] = OrderedDict()  # least recently used first
        self._may_drop = False

    def done(self, key: ImageKey) -> int:
        return self._entries[key].done if key in self._entries else 0

    @property
    def unfinished(self) -> set[ImageKey]:
        return {key for key, entry in self._entries.items() if entry.done < entry.work}

    def advance(self, encoding: Encoding, image: Image, seconds: float) -> None:
        self._entries.setdefault(encoding.key, _Entry(image.stop - image.start, image.work)).done += encoding.work
        self._may_drop = True
        self.cost.observe(seconds, encoding.work)

    def forget(self, key: ImageKey) -> None:
        self._entries.pop(key, None)

    def drop_unneeded(self, computed: Iterable[tuple[Sequence, int]]) -> tuple[ImageKey, ...]:
        """From each running sequence that has images, and how far it has been computed."""
        needed = set()
        for sequence, stop in computed:
            is_next = True  # only that one's unfinished pass is sure to be finished
            for image in sequence.images:
                key = (sequence.salt, image.digest)
                is_encoded = self.done(key) == image.work
                if image.stop > stop and (is_encoded or is_next):
                    needed.add(key)
                    is_next = is_next and is_encoded
        for key in needed & self._entries.keys():
            self._entries.move_to_end(key)
        if not self._may_drop:
            return ()
        dropped = []
        excess = sum(entry.tokens for entry in self._entries.values()) - self._capacity
        for key, entry in list(self._entries.items()):
            if key not in needed and (excess > 0 or entry.done < entry.work):
                excess -= self._entries.pop(key).tokens
                dropped.append(key)
        self._may_drop = excess > 0 or bool(self.unfinished)
        return tuple(dropped)
