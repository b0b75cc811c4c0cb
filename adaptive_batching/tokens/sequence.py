"""One generation, as the scheduler sees it."""

import itertools
from dataclasses import dataclass, field

Caller = tuple[str, str]  # an API key's name, and a user within it

_numbers = itertools.count()


@dataclass(eq=False, slots=True)
class Sequence:
    """There is no prefill or decode phase: only tokens that are computed, and tokens that are still to be."""

    tokens: list[int]  # the prompt, and then the output as it is appended
    most: int  # output tokens
    least: int = 0
    open_ended: bool = False  # `most` is only what the context allows, not what was asked for
    caller: Caller = ("", "")
    bulk: bool = False
    salt: bytes = b""  # sequences share blocks only under the same salt
    scoring: bool = False  # logits are wanted for every prompt token, so none can come from the cache

    number: int = field(init=False, default_factory=lambda: next(_numbers))
    prompt_length: int = field(init=False)
    computed: int = field(init=False, default=0)
    cached: int = field(init=False, default=0)  # prompt tokens that it never had to compute
    reached: int = field(init=False, default=0)  # the most that was ever computed, which preemption leaves
    overtaken: int = field(init=False, default=0)
    blocks: list[int] = field(init=False, default_factory=list)
    digests: list[bytes] = field(init=False, default_factory=list)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed
