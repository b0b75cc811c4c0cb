"""What one step is to compute. It is plain data, and refers to nothing that changes."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive tokens of one sequence, from position `start` on."""

    sequence_id: int
    tokens: tuple[int, ...]
    start: int
    blocks: tuple[int, ...]  # the sequence's block table
    logit_count: int  # how many of its last tokens need logits
    samples: bool  # it reaches the sequence's last token, so the next is sampled

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


class Work(NamedTuple):
    """The amounts that a step's cost is learned from."""

    tokens: float
    attention_pairs: float
    sequences: float


@dataclass(frozen=True, slots=True)
class Plan:
    chunks: tuple[Chunk, ...]
    preempted_ids: tuple[int, ...]  # sequences that have lost their blocks since the last plan

    @property
    def work(self) -> Work:
        return Work(
            tokens=sum(len(chunk.tokens) for chunk in self.chunks),
            attention_pairs=sum(attention_pairs(chunk.start, chunk.stop) for chunk in self.chunks),
            sequences=len(self.chunks),
        )


def attention_pairs(start: int, stop: int) -> float:
    """How many pairs of a query and a key these positions make."""
    return (stop - start) * (start + stop + 1) / 2
