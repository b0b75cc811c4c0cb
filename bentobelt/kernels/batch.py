"""A step's tokens, packed one sequence after another."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from adaptive_batching.tokens.cache.windows import first_block
from adaptive_batching.tokens.plan import NO_SLOT as NO_SLOT
from adaptive_batching.tokens.plan import StateSlots as StateSlots
from bentobelt.kernels.cache_layout import CacheLayout

KEPT, GIVEN = range(2)  # along the second axis of `Backend.hidden_states`


@dataclass(frozen=True, eq=False)
class EncoderInput:
    """The source of an encoder-decoder's sequence."""

    rows: NDArray[Any]  # int32 tokens, or for a program with an Input, float32 [positions, width]
    digest: bytes

    @classmethod
    def of(cls, rows: NDArray[Any]) -> "EncoderInput":
        return cls(rows, hashlib.sha256(rows.data).digest())

    def __len__(self) -> int:
        return len(self.rows)

    def blocks(self, block_size: int) -> int:
        return (len(self.rows) + block_size - 1) // block_size

    def positions(self, block_size: int) -> int:
        """That it takes at the start of its sequence, up to a block's edge."""
        return self.blocks(block_size) * block_size


class ImageRows(NamedTuple):
    """Those of a span's tokens, or of a step's, that stand for parts of images."""

    rows: NDArray[np.int32]
    features: Sequence[Any]  # tensors on the device, which together have a row for each
    image_ends: NDArray[np.int32]  # the position after the last token of each one's image


class Span(NamedTuple):
    """Consecutive tokens of one sequence.

    It has a block table for each of the decoder's `windows`. Each starts at the first block that the span's first token
    sees, and reaches at least to the span's end. The blocks of any `source` come before those.
    """

    sequence: int
    tokens: Sequence[int]
    start: int
    tables: Sequence[Sequence[int]]
    logit_count: int  # logits are computed for this many of the span's last tokens
    adapter: Any = None  # from the decoder's `adapter`
    states: StateSlots = StateSlots()
    source: EncoderInput | None = None
    images: ImageRows | None = None
    rope_positions: NDArray[np.int32] | None = None  # [tokens, 3] for M-RoPE, if an image has made them differ


def block_tables(decoder: Any, blocks: Sequence[int], start: int = 0) -> list[list[int]]:
    """For a span that no scheduler has planned. `blocks` are its sequence's in every layer, from position 0 on."""
    count = len(decoder.windows)
    firsts = [first_block(start, window, decoder.block_size) for window in decoder.windows]
    return [[block * count + table for block in blocks[first:]] for table, first in enumerate(firsts)]


def fed_token(row: int) -> int:
    """Stands in a span for the token at this row of what the kernels have been fed."""
    return -1 - row


class Shape(NamedTuple):
    """How large a step is."""

    rows: int
    logit_rows: int
    runs: int
    longest_run: int

    def holds(self, other: "Shape") -> bool:
        return all(own >= needed for own, needed in zip(self, other, strict=True))


class Run(NamedTuple):
    """Consecutive rows of one span, which attend together."""

    first_row: int
    rows: int
    position: int  # of its first row. In cross attention, the source's last, which every row sees
    table_start: int  # where its sequence's block 0 is in `PackedStep.tables`, or would be if it had not been freed


class SpanRows(NamedTuple):
    """A span, as a recurrent layer goes through it."""

    first_row: int
    rows: int
    slot: int  # of the state that it starts from, or NO_SLOT for zeros


RUN_FIELDS = len(Run._fields)
SPAN_FIELDS = len(SpanRows._fields)


class StepImages(NamedTuple):
    """With M-RoPE, the table of RoPE has spare rows after the context. Each of `rows` gets one of those in turn."""

    rows: NDArray[np.int32]  # as in `ImageRows`
    features: Sequence[Any]
    rope_positions: NDArray[np.int32] | None  # [rows, 3]
    sees_until: NDArray[np.int32]  # for all of the step's rows: the position after its own, or after its image

    @classmethod
    def of(cls, spans: Sequence[Span]) -> "StepImages | None":
        if not any(span.images for span in spans):
            return None
        rows, rope_positions, sees_until = [], [], []
        features: list[Any] = []
        first_row = 0
        for span in spans:
            sees_until.append(span.start + 1 + np.arange(len(span.tokens), dtype=np.int32))
            if span.images:
                rows.append(first_row + span.images.rows)
                features += span.images.features
                # Where an image is cut, no layer sees it whole. The kernels must still not read past the span.
                sees_until[-1][span.images.rows] = span.images.image_ends.clip(max=span.start + len(span.tokens))
                if span.rope_positions is not None:
                    rope_positions.append(span.rope_positions[span.images.rows])
            first_row += len(span.tokens)
        joined = np.concatenate(rope_positions) if rope_positions else None
        return cls(np.concatenate(rows, dtype=np.int32), features, joined, np.concatenate(sees_until))


@dataclass(frozen=True, slots=True)
class PackedStep:
    """The spans as index arrays, with a row for each token."""

    tokens: NDArray[np.int32]
    positions: NDArray[np.int32]  # its row in the tables of RoPE, or of absolute positions
    slots: NDArray[np.int32]  # [tables, rows], where each token's key and value go: block * block_size + offset
    logit_rows: NDArray[np.int32]  # the rows that need logits
    previous_rows: NDArray[np.int32]  # for each row, where `Backend.hidden_states` has the token before it
    runs: NDArray[np.int32]  # [tables, runs, RUN_FIELDS]. Cross attention has one more table, the last
    spans: NDArray[np.int32]  # [spans, SPAN_FIELDS]
    saves: NDArray[np.int32]  # the slot for the state after each row, or NO_SLOT
    tables: NDArray[np.int32]  # every span's blocks, then one spare entry for prefetching
    images: "StepImages | None" = None

    @property
    def shape(self) -> Shape:
        return Shape(len(self.tokens), len(self.logit_rows), self.runs.shape[1], int(self.runs[..., 1].max(initial=0)))

    @property
    def highest_state_slot(self) -> int:
        return int(max(self.saves.max(), self.spans[:, SpanRows._fields.index("slot")].max()))

    def padded(self, shape: Shape, spare_slot: int) -> "PackedStep":
        """The further rows are in no run, and write to the spare slot. The further runs are empty."""
        return PackedStep(
            tokens=_padded(self.tokens, shape.rows),
            positions=_padded(self.positions, shape.rows),
            slots=_padded(self.slots, shape.rows, axis=1, filling=spare_slot),
            logit_rows=_padded(self.logit_rows, shape.logit_rows),
            previous_rows=_padded(self.previous_rows, shape.rows),
            runs=_padded(self.runs, shape.runs, axis=1),
            spans=_padded(self.spans, shape.runs),
            saves=_padded(self.saves, shape.rows, filling=NO_SLOT),
            tables=self.tables,
        )

    @classmethod
    def pack(
        cls, spans: Sequence[Span], layout: CacheLayout, block_size: int, run_length: int, context: int = 0
    ) -> "PackedStep":
        """A span that has no source where it should, as in a warm-up, takes its own first token for one."""
        windows = layout.windows
        cross_runs: list[int] = []
        tokens: list[int] = []
        positions: list[int] = []
        logit_rows: list[int] = []
        previous_rows: list[int] = []
        slots: list[list[int]] = [[] for _ in windows]
        runs: list[list[int]] = [[] for _ in windows]  # flat, since NumPy is slow to read named tuples
        span_rows: list[int] = []
        saves: list[int] = []
        tables: list[int] = []
        for number, span in enumerate(spans):
            first_row = len(tokens)
            count = len(span.tokens)
            places = range(span.start, span.start + count)
            tokens += span.tokens
            positions += places if span.rope_positions is None else span.rope_positions[:, 0].tolist()
            logit_rows += range(len(tokens) - span.logit_count, len(tokens))
            previous_rows += (2 * number + GIVEN, *range(2 * first_row + KEPT, 2 * len(tokens) - 2, 2))
            span_rows += (first_row, count, span.states.read if span.start else NO_SLOT)
            saves += [NO_SLOT] * count
            for position, slot in span.states.saves:
                saves[first_row + position - 1 - span.start] = slot
            for window, blocks, own_slots, own_runs in zip(windows, span.tables, slots, runs, strict=True):
                first = -span.source.blocks(block_size) if span.source else first_block(span.start, window, block_size)
                own_slots += [blocks[place // block_size - first] * block_size + place % block_size for place in places]
                for offset in range(0, count, run_length):
                    rows = min(run_length, count - offset)
                    own_runs += Run(first_row + offset, rows, span.start + offset, len(tables) - first)
                    if layout.holds_source:
                        cross_runs += Run(first_row + offset, rows, len(span.source or [0]) - 1, len(tables))
                tables += blocks
        tables.append(0)
        if layout.holds_source:
            runs.append(cross_runs)
        rope_rows = np.array(positions, np.int32)
        images = StepImages.of(spans)
        if images and images.rope_positions is not None:
            rope_rows[images.rows] = context + np.arange(len(images.rows))
        return cls(
            tokens=np.array(tokens, np.int32),
            positions=rope_rows,
            slots=np.array(slots, np.int32),
            logit_rows=np.array(logit_rows, np.int32),
            previous_rows=np.array(previous_rows, np.int32),
            runs=np.array(runs, np.int32).reshape(len(runs), -1, RUN_FIELDS),
            spans=np.array(span_rows, np.int32).reshape(-1, SPAN_FIELDS),
            saves=np.array(saves, np.int32),
            tables=np.array(tables, np.int32),
            images=images,
        )


class Texts(NamedTuple):
    """An encoder's texts, one after another with no padding."""

    rows: Any  # as in `EncoderInput`. On a GPU, a tensor there will do too
    lengths: Sequence[int]
    positions: NDArray[np.int32]  # of each row in its text
    seen: Sequence[int] | None = None  # if not all, how many of each text's first rows are attended to
    slots: NDArray[np.int32] | None = None  # where each Store keeps each row, as in `PackedStep`
    bias: Any = None  # a tensor that is added to all scores, as in `ops.attend`

    @classmethod
    def of(cls, texts: Sequence[NDArray[Any]], slots: NDArray[np.int32] | None = None) -> "Texts":
        positions = np.concatenate([np.arange(len(text), dtype=np.int32) for text in texts])
        rows = np.concatenate(texts) if len(texts) > 1 else texts[0]
        return cls(rows, [len(text) for text in texts], positions, slots=slots)

    @classmethod
    def of_rows(cls, rows: Any) -> "Texts":
        """From a tensor, for a program that has no attention."""
        return cls.of([rows.float().contiguous().numpy() if rows.is_cpu else rows])


def _padded(array: NDArray[np.int32], length: int, axis: int = 0, filling: int = 0) -> NDArray[np.int32]:
    padded = np.full((*array.shape[:axis], length, *array.shape[axis + 1 :]), filling, np.int32)
    padded[tuple(map(slice, array.shape))] = array
    return padded
