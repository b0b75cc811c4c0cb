"""Running a plan on the model. It changes no request, so a plan that fails can be dropped.

Nothing here waits for the device but `Execution.result` and the encoding of an image.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import torch

from adaptive_batching.tokens.plan import Chunk, Encoding, Plan
from adaptive_batching.tokens.sequence import PENDING
from bentobelt.decoding import sampling
from bentobelt.decoding.beams import BeamParams
from bentobelt.decoding.logprobs import Logprob, Scoring
from bentobelt.decoding.rules import Rules
from bentobelt.decoding.sampling import SamplingState
from bentobelt.engine.messages import Request
from bentobelt.engine.request_state import RequestState, Sample
from bentobelt.kernels import transfers
from bentobelt.kernels.batch import Span, fed_token
from bentobelt.kernels.transfers import Fence
from bentobelt.loading.encoder_decoder import EncoderDecoder
from bentobelt.loading.loader import LoadedModel

if TYPE_CHECKING:
    from bentobelt.decoding.grammar import Guide


@dataclass(frozen=True)
class StepResult:
    """The mappings are by sequence id."""

    seconds: float  # of the device's time
    forward_seconds: float
    samples: dict[int, list[Sample]]  # after a chunk's last token, and after each of its drafts
    prompt_logprobs: dict[int, list[Logprob]]  # of the token after each of a chunk's
    cross_scores: dict[int, torch.Tensor]


@dataclass(frozen=True)
class ForwardPass:
    logits: torch.Tensor
    rows: dict[int, range]  # of the logits, by sequence id
    start: Fence
    end: Fence


@dataclass
class Execution:
    """A step that the device has been given in full. Its rows are those that are sampled."""

    forward: ForwardPass
    rows: dict[int, range] = field(default_factory=dict)  # by sequence id
    tokens: torch.Tensor | None = None  # on the device
    tokens_on_host: torch.Tensor | None = None
    scored_rows: list[int] = field(default_factory=list)
    scoring: Scoring | None = None
    prompt_scorings: dict[int, Scoring] = field(default_factory=dict)  # by sequence id
    cross_scores: dict[int, torch.Tensor] = field(default_factory=dict)  # the same
    end: Fence = field(init=False)

    def result(self) -> StepResult:
        self.end.wait()
        tokens = [] if self.tokens_on_host is None else self.tokens_on_host.tolist()
        logprobs = dict(zip(self.scored_rows, self.scoring.read(), strict=True)) if self.scoring else {}
        return StepResult(
            self.end.seconds_since(self.forward.start),
            self.forward.end.seconds_since(self.forward.start),
            {each: [Sample(tokens[row], logprobs.get(row)) for row in rows] for each, rows in self.rows.items()},
            {sequence_id: scoring.read() for sequence_id, scoring in self.prompt_scorings.items()},
            self.cross_scores,
        )


class Executor:
    def __init__(self, model: LoadedModel, clock: Callable[[], float]) -> None:
        self._model = model
        self._clock = clock

    def encode(self, encoding: Encoding, state: RequestState) -> float:
        """It waits for the device, and returns the seconds that that took."""
        assert self._model.images
        assert state.request.images
        start = self._fence()
        self._model.images.advance(
            encoding.key, state.request.images.placed[encoding.image].crop.pixels, encoding.share
        )
        end = self._fence()
        end.wait()
        return end.seconds_since(start)

    @torch.inference_mode()
    def forward(self, plan: Plan, before: Execution | None, states: Mapping[int, RequestState]) -> ForwardPass:
        """A token that is pending goes from the step `before` into this one, without leaving the device."""
        spans = []
        rows = {}
        row = 0
        for chunk in plan.chunks:
            tokens = chunk.tokens + chunk.drafts
            if before and tokens[-1] == PENDING:
                tokens = (*tokens[:-1], fed_token(before.rows[chunk.sequence_id].start))
            state = states[chunk.sequence_id]
            spans.append(self._with_images(_span(chunk, tokens, chunk.start, state), state))
            rows[chunk.sequence_id] = range(row, row + chunk.logit_count)
            row += chunk.logit_count
        if before and before.tokens is not None and self._model.feed:
            self._model.feed(before.tokens)
        start = self._fence()
        logits = self._model.decoder.forward(spans)
        return ForwardPass(logits, rows, start, self._fence())

    @torch.inference_mode()
    def sample(self, plan: Plan, forward: ForwardPass, states: Mapping[int, RequestState]) -> Execution:
        """The plan may have lost chunks since its forward pass."""
        execution = Execution(forward)
        draws = _Draws()
        logit_rows: list[int] = []
        for chunk in plan.chunks:
            state = states[chunk.sequence_id]
            own = forward.rows[chunk.sequence_id]
            if state.sequence.needs_prompt_logits:
                logits = forward.logits[own.start : own.stop]
                execution.prompt_scorings[chunk.sequence_id] = self._score_prompt(state.request, chunk, logits)
            if chunk.samples:
                logit_rows += own[-1 - len(chunk.drafts) :]
                execution.rows[chunk.sequence_id] = draws.add(state, chunk.drafts)
        if logit_rows:
            self._draw(execution, draws, transfers.rows_of(forward.logits, logit_rows))
        for chunk in plan.chunks:
            state = states[chunk.sequence_id]
            if chunk.samples and state.request.alignment_heads:  # last, since its pass overwrites the logits
                assert isinstance(self._model.decoder, EncoderDecoder)
                whole = _span(chunk, state.sequence.tokens[: state.sequence.prompt_length], 0, state)
                scores = self._model.decoder.cross_scores(whole, state.request.alignment_heads)
                execution.cross_scores[chunk.sequence_id] = transfers.to_host(scores)
        execution.end = self._fence()
        return execution

    def _with_images(self, span: Span, state: RequestState) -> Span:
        encoder = self._model.images
        if state.request.images is None or encoder is None:
            return span
        return state.request.images.add_to(span, lambda digest: encoder.features[state.sequence.salt, digest])

    def _draw(self, execution: Execution, draws: "_Draws", logits: torch.Tensor) -> None:
        execution.scored_rows = list(draws.top_counts)
        for row in draws.beams:  # whose rules and penalties apply to logprobs
            logits[row] = logits[row].log_softmax(0)
        for row, (rules, prompt, output) in draws.rules.items():
            rules.apply(logits[row], prompt, output)
        scored = execution.scored_rows
        raw = logits
        if any(draws.states[row].changes_logits for row in scored if row not in draws.beams):
            raw = logits.clone()
        tokens = sampling.sample(self._model.sampler, logits, draws.states, draws.masks())
        execution.tokens = tokens
        execution.tokens_on_host = transfers.to_host(tokens)
        if scored:
            for row in draws.beams if raw is not logits else ():
                raw[row] = logits[row]
            as_they_are = [scored.index(row) for row, beams in draws.beams.items() if not beams.renormalizes]
            own_logits, own_tokens = (transfers.rows_of(each, scored) for each in (raw, tokens))
            counts = list(draws.top_counts.values())
            execution.scoring = Scoring(self._model.sampler, own_logits, own_tokens, counts, as_they_are)

    def _score_prompt(self, request: Request, chunk: Chunk, logits: torch.Tensor) -> Scoring:
        following = request.prompt[chunk.start + 1 : chunk.stop + 1]
        tokens = transfers.to_device(np.array(following, np.int64), logits.device)
        counts = [request.top_logprobs or 0] * len(following)
        return Scoring(self._model.sampler, logits[: len(following)], tokens, counts)

    def _fence(self) -> Fence:
        return transfers.Fence(self._model.device, self._clock)


class _Draws:
    """How each sampled row of a step is to be drawn from."""

    def __init__(self) -> None:
        self.states: list[SamplingState] = []
        self.top_counts: dict[int, int] = {}  # by row, of those that get logprobs
        self.beams: dict[int, BeamParams] = {}  # by row
        self.rules: dict[int, tuple[Rules, Sequence[int], list[int]]] = {}  # by row, with the prompt and the output
        self._guides: list[Guide] = []
        self._guided_drafts: list[Sequence[int]] = []
        self._guided_rows: list[int] = []

    def add(self, state: RequestState, drafts: Sequence[int]) -> range:
        """Returns its rows: one for its last token, and one for each of its drafts."""
        request = state.request
        rows = range(len(self.states), len(self.states) + 1 + len(drafts))
        self.states += state.sampling_along(drafts)
        if request.top_logprobs is not None:
            self.top_counts |= dict.fromkeys(rows, request.top_logprobs)
        if request.beams:
            self.beams[rows.start] = request.beams
            self.top_counts[rows.start] = max(request.top_logprobs or 0, request.beams.candidates(request.end_tokens))
        if request.rules:
            output = state.sequence.tokens[state.sequence.prompt_length :]
            for count, row in enumerate(rows):
                self.rules[row] = (request.rules, request.prompt, [*output, *drafts[:count]])
        if request.guide:
            self._guides.append(request.guide)
            self._guided_drafts.append(drafts)
            self._guided_rows += rows
        return rows

    def masks(self) -> sampling.Masks:
        if not self._guides:
            return sampling.NO_MASKS
        from bentobelt.decoding import grammar  # which needs llguidance

        return sampling.Masks(self._guided_rows, grammar.masks(self._guides, self._guided_drafts))


def _span(chunk: Chunk, tokens: Sequence[int], start: int, state: RequestState) -> Span:
    adapter, source = state.adapter.on_device, state.request.source
    return Span(chunk.sequence_id, tokens, start, chunk.tables, chunk.logit_count, adapter, chunk.states, source)
