"""The slots that hold recurrent states, and the snapshots among them.

A state cannot be rewound, so a step never changes one: it reads a slot and writes others. The commit makes the one
at the sequence's new position its own, which is why a failed step and a rejected draft leave nothing to undo. A slot
that was written at a block's edge may be listed under that block's digest, as a snapshot. It then stays cached after
the sequence has moved on, until it is the least recently used.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from adaptive_batching.tokens.cache.blocks import BlockPool
from adaptive_batching.tokens.plan import StateSlots
from adaptive_batching.tokens.sequence import Sequence

SLOTS_TO_RUN = 2  # one to read, and one to write
SNAPSHOTS_SHARE = 4  # one slot in this many is never needed by running sequences
REWRITTEN_TOKENS = 8  # at a prompt's end, which a template may change once the turn is over, as by dropping "<think>"
MIN_PREFIX = 128  # tokens. A state is as large as the keys and values of thousands, so fewer get one only at a fork
MIN_SPACING = 256  # tokens in each part of a prompt that gets a snapshot
MAX_WITHIN_PROMPT = 8
POOL_SHARE = 8  # those of one prompt take no more than one slot in this many
DRAFTS_SHARE = 4  # and the states after draft tokens, which push snapshots out, one in this many


@dataclass(slots=True)
class _Holding:
    """What a running sequence has."""

    slot: int | None  # its state at the position that it has computed. None at 0
    fork: int  # where it leaves the tokens that others have had
    edges: set[int]  # the positions in its prompt at which to take snapshots
    saves: dict[int, int] = field(default_factory=dict)  # by position, the slots that the planned step writes


class StateManager:
    """`digest` gives that of a sequence's block, by its index."""

    def __init__(self, slots: int, block_size: int, digest: Callable[[Sequence, int], bytes]) -> None:
        self.pool = BlockPool(slots, block_size=1)
        self._block_size = block_size
        self._digest = digest
        self._holdings: dict[Sequence, _Holding] = {}
        self._prompts: Counter[bytes] = Counter()  # how many sequences, running or not, have each block in a prompt
        self._taken: dict[Sequence, list[bytes]] = {}  # each one's snapshots
        self._in_answer: dict[Sequence, bytes] = {}  # the latest of those, if it is past the prompt
        self._for_drafts = 0  # slots, in the planned step

    @property
    def has_room(self) -> bool:
        """For one more running sequence. Some slots are left for snapshots, or a crowd would push them all out."""
        for_running = self.pool.count - self.pool.count // SNAPSHOTS_SHARE
        return SLOTS_TO_RUN * (len(self._holdings) + 1) <= for_running

    def add(self, sequence: Sequence) -> None:
        self._taken[sequence] = []
        self._prompts.update(self._prompt_digests(sequence))

    def forget(self, sequence: Sequence, keep_cached: bool) -> None:
        for digest in self._prompt_digests(sequence):
            self._prompts[digest] -= 1
            if not self._prompts[digest]:
                del self._prompts[digest]
        self._in_answer.pop(sequence, None)
        for digest in self._taken.pop(sequence):
            if not keep_cached:
                self.pool.drop(digest)

    def has_snapshot(self, sequence: Sequence, position: int) -> bool:
        return self._key(sequence, position) in self.pool.listed

    def start(self, sequence: Sequence, position: int, fork: int) -> None:
        """From the snapshot at `position`."""
        slot = self.pool.listed[self._key(sequence, position)] if position else None
        if slot is not None:
            self.pool.share(slot)
        self._holdings[sequence] = _Holding(slot, fork, set(self._edges_in_prompt(sequence)))

    def stop(self, sequence: Sequence) -> None:
        holding = self._holdings.pop(sequence)
        self._release([holding.slot, *holding.saves.values()])

    def drop_saves(self) -> None:
        """Of a plan that was not committed."""
        self._for_drafts = 0
        for holding in self._holdings.values():
            self._release(holding.saves.values())
            holding.saves.clear()

    def plan_saves(self, chunks: list[tuple[Sequence, int, int]]) -> None:
        """A slot for the end of each, from its start to its stop, and as far as there is room, for their snapshots."""
        for sequence, _, stop in chunks:
            self._holdings[sequence].saves[stop] = self.pool.take(1)
        size = self._block_size
        for sequence, start, stop in chunks:
            for edge in reversed(range(start - start % size + size, stop, size)):
                if self.pool.free and self._wants_snapshot(sequence, edge):
                    self._holdings[sequence].saves[edge] = self.pool.take(1)

    def borrow(self, sequence: Sequence, count: int) -> int:
        """A slot for the state after each of up to `count` draft tokens. Returns for how many there is one."""
        saves = self._holdings[sequence].saves
        for drafted in range(count):
            position = len(sequence.tokens) + drafted + 1
            if position not in saves:
                if not self.pool.free or self._for_drafts >= self.pool.count // DRAFTS_SHARE:
                    return drafted
                saves[position] = self.pool.take(1)
                self._for_drafts += 1
        return count

    def slots(self, sequence: Sequence, stop: int) -> StateSlots:
        """For its chunk in the planned step, which with any drafts ends at `stop`."""
        holding = self._holdings[sequence]
        saves = tuple(save for save in holding.saves.items() if save[0] <= stop)
        return StateSlots(saves=saves) if holding.slot is None else StateSlots(holding.slot, saves)

    def settle(self, sequence: Sequence, stop: int) -> None:
        """It has computed its tokens up to `stop`."""
        holding = self._holdings[sequence]
        for position, slot in sorted(holding.saves.items()):
            if position <= stop and position % self._block_size == 0 and self._wants_snapshot(sequence, position):
                self._list(sequence, position, slot)
        before, holding.slot = holding.slot, holding.saves.pop(stop)
        self._release([before, *(slot for _, slot in sorted(holding.saves.items()))])
        holding.saves.clear()

    def _wants_snapshot(self, sequence: Sequence, edge: int) -> bool:
        """Where an answer will end is not known, so each of its edges takes the place of the one before."""
        if edge > sequence.known_length or self.has_snapshot(sequence, edge):
            return False
        next_edge = edge + self._block_size
        holding = self._holdings[sequence]
        may_be_wanted = edge in holding.edges or next_edge > sequence.known_length
        if edge == holding.fork or (may_be_wanted and edge >= MIN_PREFIX):
            return True
        going_on = self._prompts[self._key(sequence, next_edge)] if next_edge < sequence.prompt_length else 0
        return self._prompts[self._key(sequence, edge)] > max(1, going_on)  # another prompt parts from this one here

    def _list(self, sequence: Sequence, position: int, slot: int) -> None:
        digest = self._key(sequence, position)
        taken = self._taken[sequence]
        if position > sequence.prompt_length:
            if earlier := self._in_answer.get(sequence):
                taken.remove(earlier)
                if not self._prompts[earlier]:
                    self.pool.drop(earlier)
            self._in_answer[sequence] = digest
        self.pool.filled[slot] = 1
        self.pool.enlist(slot, digest)
        taken.append(digest)

    def _edges_in_prompt(self, sequence: Sequence) -> list[int]:
        """The last before its end, after its first message and after its last image, and a few spread through it.

        For those it is cut into parts whose length is a power of two, so that a conversation's later turns cut alike.
        Each part has one after its last message, or else at its end.
        """
        size = self._block_size
        end = max(0, sequence.prompt_length - REWRITTEN_TOKENS)
        message_ends = [place for place, token in enumerate(sequence.tokens[:end], 1) if token in sequence.end_tokens]
        parts = min(MAX_WITHIN_PROMPT, self.pool.count // POOL_SHARE)
        part = max(MIN_SPACING, 1 << (end // max(1, parts)).bit_length())
        spread = {start // part: start + part for start in range(0, end - part, part)}
        spread |= {(each - 1) // part: each for each in message_ends if parts}
        last_image = [image.stop for image in sequence.images[-1:]]
        return [position // size * size for position in (end, *message_ends[:1], *last_image, *spread.values())]

    def _prompt_digests(self, sequence: Sequence) -> list[bytes]:
        return [self._digest(sequence, index) for index in range(sequence.prompt_length // self._block_size)]

    def _key(self, sequence: Sequence, position: int) -> bytes:
        return self._digest(sequence, position // self._block_size - 1)

    def _release(self, slots: Iterable[int | None]) -> None:
        for slot in slots:
            if slot is not None:
                self.pool.release(slot)
