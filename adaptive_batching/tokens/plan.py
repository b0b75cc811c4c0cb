"""What one step is to compute. It is plain data, and refers to nothing that changes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

NO_SLOT = -1


class StateSlots(NamedTuple):
    """Where a chunk finds and leaves its recurrent state. It never writes what it reads, so it may run again."""

    read: int = NO_SLOT  # the state at its start. At position 0 there is none
    saves: tuple[tuple[int, int], ...] = ()  # a position, and the slot for the state of all tokens before it

    @classmethod
    def in_turn(cls, sequence: int, chunk: int, stop: int) -> "StateSlots":
        """For tokens that no scheduler has planned. The chunks of sequence n take turns with slots 2n and 2n + 1."""
        return cls(2 * sequence + chunk % 2, ((stop, 2 * sequence + 1 - chunk % 2),))


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence, from position `start` on."""

    sequence_id: int
    tokens: tuple[int, ...]
    start: int
    tables: tuple[tuple[int, ...], ...]  # as `CacheManager.page_tables` gives them
    logit_count: int  # how many of its last tokens need logits, drafts included
    samples: bool  # it reaches the sequence's last token, so the next is sampled
    drafts: tuple[int, ...] = ()  # guesses at the tokens that follow. They are computed too, but are not the sequence's
    states: StateSlots = StateSlots()

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    def with_drafts(self, drafts: Sequence[int], tables: tuple[tuple[int, ...], ...]) -> "Chunk":
        return self._replace(tables=tables, logit_count=self.logit_count + len(drafts), drafts=tuple(drafts))

    def confirmed(self, new_tokens: Sequence[int]) -> "Chunk":
        """With the drafts that came true as its own tokens. The newest token is always left for the next step."""
        count = 0
        while count < min(len(self.drafts), len(new_tokens) - 1) and self.drafts[count] == new_tokens[count]:
            count += 1
        return self._replace(tokens=self.tokens + self.drafts[:count], drafts=())


ImageKey = tuple[bytes, bytes]  # a sequence's salt, and an image's digest


class Encoding(NamedTuple):
    """More work on one of a sequence's images. It comes before the step's chunks, which may count on it."""

    sequence_id: int
    image: int  # its index
    key: ImageKey
    work: int
    share: float  # of all its work, that is done after this


class Work(NamedTuple):
    """The amounts that a step's cost is learned from."""

    tokens: float
    attention_pairs: float
    logit_rows: float  # taken to be one for each chunk, and one for each draft token


@dataclass(frozen=True)
class Plan:
    chunks: tuple[Chunk, ...]
    preempted_ids: tuple[int, ...]  # sequences that have lost their blocks since the last plan
    encodings: tuple[Encoding, ...] = ()
    dropped_images: tuple[ImageKey, ...] = ()  # whose features, or unfinished passes, are no longer to be kept

    @cached_property
    def work(self) -> Work:
        tokens = 0
        drafts = 0
        pairs = 0.0
        for chunk in self.chunks:
            count = len(chunk.tokens) + len(chunk.drafts)
            tokens += count
            drafts += len(chunk.drafts)
            pairs += attention_pairs(chunk.start, chunk.start + count)
        return Work(tokens, pairs, logit_rows=len(self.chunks) + drafts)


def attention_pairs(start: int, stop: int) -> float:
    """How many pairs of a query and a key these positions make."""
    return (stop - start) * (start + stop + 1) / 2
