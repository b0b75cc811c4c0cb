"""What goes into the engine, and what comes out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal

from adaptive_batching.tokens.stats import SchedulerStats
from bentobelt.conversation.events import Event, Text

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from bentobelt.conversation.reading.turn import TurnReader
    from bentobelt.decoding.beams import BeamParams
    from bentobelt.decoding.grammar import Guide
    from bentobelt.decoding.logprobs import Logprob
    from bentobelt.decoding.rules import Rules
    from bentobelt.decoding.sampling import SamplingParams
    from bentobelt.engine.images import PromptImages
    from bentobelt.kernels.batch import EncoderInput


@dataclass(frozen=True)
class ReasoningLimit:
    """After `budget` tokens of reasoning, the `closing` ones are put in the model's mouth."""

    budget: int
    closing: Sequence[int]


@dataclass(frozen=True, eq=False)
class Request:
    """One sequence to generate. It has been validated, and its prompt and `max_tokens` fit the context."""

    prompt: Sequence[int]
    max_tokens: int
    sampling: "SamplingParams"
    open_ended: bool = False  # `max_tokens` is only what the context leaves
    min_tokens: int = 0
    end_tokens: frozenset[int] = frozenset()
    stop: Sequence[str] = ()
    stop_specials: Mapping[int, str] = field(default_factory=dict)  # the special tokens that `stop` spells out
    banned_tokens: frozenset[int] = frozenset()
    top_logprobs: int | None = None  # how many alternatives go with each token's logprob; None for no logprobs
    wants_prompt_logprobs: bool = False
    guide: "Guide | None" = None
    continues_prompt: bool = True  # if not, a space that only marks the start of a word is dropped
    reader: "TurnReader | None" = None  # with none, all is text
    reasoning_limit: ReasoningLimit | None = None
    prediction: Sequence[int] = ()  # what the caller expects much of the output to be
    caller: tuple[str, str] = ("", "")  # the name of an API key, and a user within it
    bulk: bool = False
    salt: bytes = b""
    adapter: str | None = None  # its name
    source: "EncoderInput | None" = None  # of an encoder-decoder. The prompt is then its decoder's
    images: "PromptImages | None" = None
    rules: "Rules | None" = None
    forces_end: bool = False  # by its rules, at `max_tokens`
    beams: "BeamParams | None" = None
    alignment_heads: tuple[tuple[int, int], ...] = ()  # of cross attention, whose scores for the prompt are wanted

    @property
    def read(self) -> "Sequence[int] | EncoderInput":
        """What its usage counts as the prompt. The choices of one prompt share it."""
        return self.source or self.prompt


def with_adapter(requests: list[Request], adapter: str | None) -> list[Request]:
    return [replace(request, adapter=adapter) for request in requests] if adapter else requests


@dataclass(slots=True)
class Output:
    """What one request gained in a step. Its last output has a `finish` or an `error`."""

    request: Request
    events: list[Event] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)  # where each logprob's token starts, in decoded characters
    logprobs: list["Logprob"] = field(default_factory=list)
    answer_span: range = range(0)  # of the whole answer so far, in the same
    prompt_logprobs: list["Logprob"] = field(default_factory=list)  # in the first output, from the second token on
    queue_seconds: float = 0.0  # until its first step
    cached_tokens: int = 0
    reasoning_tokens: int = 0  # so far
    accepted_predictions: int = 0  # of the draft tokens that came from the request's `prediction`
    rejected_predictions: int = 0
    finish: Literal["stop", "length"] | None = None
    stop: str | None = None  # the stop string that ended it
    error: Exception | None = None
    cross_scores: "NDArray[np.float32] | None" = None  # [alignment heads, prompt, source]

    @property
    def text(self) -> str:
        """Of the answer, and so with neither reasoning nor calls."""
        return "".join([event.text for event in self.events if type(event) is Text])

    def checked(self) -> "Output":
        if self.error:
            raise self.error
        return self


@dataclass
class Report:
    """What a step did. The lists of times are in seconds."""

    outputs: list[Output] = field(default_factory=list)
    sequences: int = 0
    forward_seconds: float = 0.0
    queue_times: list[float] = field(default_factory=list)
    first_token_times: list[float] = field(default_factory=list)
    gaps: list[float] = field(default_factory=list)
    stats: SchedulerStats = field(default_factory=SchedulerStats)  # after it
