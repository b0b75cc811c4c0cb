"""Running a plan on the model. It changes no request, so a plan that fails can be dropped."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from adaptive_batching.tokens.plan import Chunk, Plan
from bentobelt.decoding import sampling
from bentobelt.decoding.sampling import Logprob, SamplingState
from bentobelt.engine.messages import Request
from bentobelt.engine.request_state import RequestState, Sample
from bentobelt.kernels.batch import Span
from bentobelt.models.loading import LoadedModel

if TYPE_CHECKING:
    from bentobelt.decoding.grammar import Guide


@dataclass
class StepResult:
    """Both mappings are by sequence id."""

    forward_seconds: float
    samples: dict[int, list[Sample]] = field(default_factory=dict)  # after its last token, and after each draft token
    prompt_logprobs: dict[int, list[Logprob]] = field(default_factory=dict)  # of the token after each of a chunk's


class Executor:
    def __init__(self, model: LoadedModel, clock: Callable[[], float]) -> None:
        self._model = model
        self._clock = clock

    @torch.inference_mode()
    def execute(self, plan: Plan, states: Mapping[int, RequestState]) -> StepResult:
        started = self._clock()
        logits = self._forward(plan)
        result = StepResult(forward_seconds=self._clock() - started)

        sampling_chunks = []
        sampled_rows: list[int] = []
        end = 0
        for chunk in plan.chunks:
            start = end
            end += chunk.logit_count
            state = states[chunk.sequence_id]
            if state.needs_prompt_logprobs:
                result.prompt_logprobs[chunk.sequence_id] = _prompt_logprobs(state.request, chunk, logits[start:end])
            if chunk.samples:
                sampling_chunks.append(chunk)
                sampled_rows += range(end - 1 - len(chunk.drafts), end)

        if sampled_rows:
            if len(sampled_rows) < len(logits):
                logits = logits[sampled_rows]
            samples = iter(self._sample(sampling_chunks, states, logits))
            for chunk in sampling_chunks:
                result.samples[chunk.sequence_id] = list(itertools.islice(samples, 1 + len(chunk.drafts)))
        return result

    def _forward(self, plan: Plan) -> torch.Tensor:
        logits = self._model.decoder.forward([_span_of(chunk) for chunk in plan.chunks])
        if logits.is_cuda:
            torch.cuda.synchronize()  # or a step that samples nothing would seem to cost only its launches
        return logits

    def _sample(self, chunks: list[Chunk], states: Mapping[int, RequestState], logits: torch.Tensor) -> list[Sample]:
        """`logits` has a row for each chunk's last token, and after it one for each of its drafts."""
        rows: list[SamplingState] = []
        top_counts: dict[int, int] = {}  # by row
        guided = _Guided()
        for chunk in chunks:
            state = states[chunk.sequence_id]
            request = state.request
            own_rows = range(len(rows), len(rows) + 1 + len(chunk.drafts))
            rows += state.sampling_along(chunk.drafts)
            if request.top_logprobs is not None:
                top_counts |= dict.fromkeys(own_rows, request.top_logprobs)
            if request.guide:
                guided.add(request.guide, chunk.drafts, own_rows)

        distributions = None
        if top_counts:  # before sampling, which overwrites the logits with penalties
            distributions = logits[list(top_counts)].log_softmax(1)

        tokens = sampling.sample(self._model.sampler, logits, rows, guided.masks())

        logprobs: dict[int, Logprob] = {}
        if distributions is not None:
            chosen = [max(0, tokens[row]) for row in top_counts]  # NO_TOKEN fails its request later
            found = sampling.logprobs_of(distributions, chosen, list(top_counts.values()))
            logprobs = dict(zip(top_counts, found, strict=True))
        return [Sample(token, logprobs.get(row)) for row, token in enumerate(tokens)]


class _Guided:
    """The rows of a step that grammars hold."""

    def __init__(self) -> None:
        self._guides: list[Guide] = []
        self._drafts: list[Sequence[int]] = []
        self._rows: list[int] = []

    def add(self, guide: "Guide", drafts: Sequence[int], rows: range) -> None:
        self._guides.append(guide)
        self._drafts.append(drafts)
        self._rows += rows

    def masks(self) -> sampling.Masks:
        if not self._guides:
            return sampling.NO_MASKS
        from bentobelt.decoding import grammar  # which needs llguidance

        return sampling.Masks(self._rows, grammar.masks(self._guides, self._drafts))


def _span_of(chunk: Chunk) -> Span:
    return Span(chunk.sequence_id, chunk.tokens + chunk.drafts, chunk.start, chunk.blocks, chunk.logit_count)


def _prompt_logprobs(request: Request, chunk: Chunk, logits: torch.Tensor) -> list[Logprob]:
    following = request.prompt[chunk.start + 1 : chunk.stop + 1]
    if not following:
        return []
    top_counts = [request.top_logprobs or 0] * len(following)
    return sampling.logprobs_of(logits[: len(following)].log_softmax(1), following, top_counts)
