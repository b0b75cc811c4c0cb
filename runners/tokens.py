"""Texts as rows of tokens, and the ways to fit one that is too long."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

OVERLAP = 4  # a window shares this part of its tokens with the next


@dataclass(frozen=True)
class Row:
    """A text or a pair, with the tokens that the tokenizer adds."""

    inputs: dict[str, list[int]]  # as the network takes them
    is_added: list[int]  # for each token
    offsets: list[tuple[int, int]] = field(default_factory=list)  # of each token in its text, if asked for

    def __len__(self) -> int:
        return len(self.is_added)

    @cached_property
    def own(self) -> list[int]:
        """The positions of the text's tokens, or of both texts'."""
        return [position for position, is_added in enumerate(self.is_added) if not is_added]

    @property
    def added(self) -> int:
        return len(self._added_positions)

    def only(self, own: Sequence[int]) -> "Row":
        """With these of its own tokens."""
        kept = sorted([*own, *self._added_positions])
        inputs = {name: [values[position] for position in kept] for name, values in self.inputs.items()}
        return Row(inputs, [self.is_added[position] for position in kept])

    @cached_property
    def _added_positions(self) -> list[int]:
        return [position for position, is_added in enumerate(self.is_added) if is_added]


def encode(tokenizer: Any, texts: Sequence[str | tuple[str, str]], with_offsets: bool = False) -> list[Row]:
    """Whole. A tokenizer that is never asked to cut keeps no state, so any thread may use it."""
    if not texts:
        return []
    encoded = tokenizer(
        list(texts),
        return_attention_mask=True,
        return_special_tokens_mask=True,
        return_offsets_mapping=with_offsets,
        verbose=False,
    )
    masks = encoded.pop("special_tokens_mask")
    offsets = encoded.pop("offset_mapping", [[]] * len(masks))
    return [
        Row({name: rows[index] for name, rows in encoded.items()}, masks[index], offsets[index])
        for index in range(len(masks))
    ]


def shortened(tokenizer: Any, own: list[int], count: int) -> list[int]:
    """As many as that, from the side that the tokenizer keeps."""
    return own[max(0, len(own) - count) :] if tokenizer.truncation_side == "left" else own[:count]


def windows(own: list[int], size: int) -> Iterator[list[int]]:
    """They overlap, and the last one is full too."""
    for start in range(0, len(own) - size, size - size // OVERLAP):
        yield own[start : start + size]
    yield own[-size:]
