"""One generation, as the scheduler sees it."""

import itertools
from collections.abc import Container
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

PENDING = -1  # stands for a sequence's newest token while the step that samples it still runs
_ids = itertools.count()


class Tier(Enum):
    LIVE = auto()
    BULK = auto()  # it gets what live sequences leave


class Caller(NamedTuple):
    key: str = ""  # the name of an API key
    user: str = ""


class Image(NamedTuple):
    """An image in a prompt, or one crop of it. It is encoded before any of its positions is computed."""

    start: int
    stop: int
    digest: bytes
    work: int  # of encoding it, in patches of a small image
    is_indivisible: bool = False  # its tokens see each other both ways, so no chunk may end among them


@dataclass(eq=False, slots=True)
class Sequence:
    """Only the scheduler's `commit` and `run_ahead` write to it. Its blocks are in the `CacheManager`."""

    tokens: list[int]  # the prompt, and then the output
    prompt_length: int
    max_tokens: int
    min_tokens: int = 0  # it cannot end before this many
    open_ended: bool = False  # `max_tokens` is only what the context allows, not what was asked for
    caller: Caller = field(default_factory=Caller)
    tier: Tier = Tier.LIVE
    salt: bytes = b""  # sequences share blocks only under the same salt
    wants_prompt_logits: bool = False
    end_tokens: Container[int] = ()  # they end messages, after which other prompts are likely to differ
    source_length: int = 0  # whole blocks at the start of its prompt, which an encoder fills only when it has read all
    images: tuple[Image, ...] = ()  # in order
    slots: int = 1  # that it counts for among `max_running`, since it may fork into so many

    id: int = field(init=False, default_factory=lambda: next(_ids))
    cached_tokens: int = field(init=False, default=0)  # of its prompt, which it never had to compute
    furthest_computed: int = field(init=False, default=0)  # preemption leaves this as it is

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def known_length(self) -> int:
        return len(self.tokens) - (self.tokens[-1] == PENDING)

    @property
    def awaits_last_token(self) -> bool:
        return self.tokens[-1] == PENDING and self.generated >= self.max_tokens

    @property
    def needs_prompt_logits(self) -> bool:
        """It must then compute every token itself, since the cache holds no logits."""
        return self.wants_prompt_logits and not self.generated
