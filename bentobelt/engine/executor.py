"""Running a plan on the model. It changes no request, so a plan that fails can be dropped."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from adaptive_batching.tokens.plan import Chunk, Plan
from bentobelt.decoding import sampling
from bentobelt.decoding.sampling import Logprob
from bentobelt.engine.messages import Request
from bentobelt.engine.request_state import RequestState
from bentobelt.kernels.batch import Span
from bentobelt.models.loading import LoadedModel


class Sample(NamedTuple):
    token: int  # or NO_TOKEN
    logprob: Logprob | None


@dataclass
class StepResult:
    """Both mappings are by sequence id."""

    forward_seconds: float
    samples: dict[int, Sample] = field(default_factory=dict)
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

        sampled_rows: dict[int, int] = {}  # by sequence id
        end = 0
        for chunk in plan.chunks:
            start = end
            end += chunk.logit_count
            state = states[chunk.sequence_id]
            if state.needs_prompt_logprobs:
                result.prompt_logprobs[chunk.sequence_id] = _prompt_logprobs(state.request, chunk, logits[start:end])
            if chunk.samples:
                sampled_rows[chunk.sequence_id] = end - 1

        if sampled_rows:
            if len(sampled_rows) < len(logits):
                logits = logits[list(sampled_rows.values())]
            samples = self._sample([states[sequence_id] for sequence_id in sampled_rows], logits)
            result.samples = dict(zip(sampled_rows, samples, strict=True))
        return result

    def _forward(self, plan: Plan) -> torch.Tensor:
        spans = [Span(each.sequence_id, each.tokens, each.start, each.blocks, each.logit_count) for each in plan.chunks]
        logits = self._model.decoder.forward(spans)
        if logits.is_cuda:
            torch.cuda.synchronize()  # or a step that samples nothing would seem to cost only its launches
        return logits

    def _sample(self, states: list[RequestState], logits: torch.Tensor) -> list[Sample]:
        """`logits` has a row for each state."""
        requests = [state.request for state in states]
        top_counts = {row: each.top_logprobs for row, each in enumerate(requests) if each.top_logprobs is not None}
        distributions = None
        if top_counts:  # before sampling, which overwrites the logits with penalties
            distributions = logits[list(top_counts)].log_softmax(1)

        tokens = sampling.sample(self._model.sampler, logits, [state.sampling for state in states], _masks(requests))

        logprobs: dict[int, Logprob] = {}
        if distributions is not None:
            chosen = [max(0, tokens[row]) for row in top_counts]  # NO_TOKEN fails its request later
            found = sampling.logprobs_of(distributions, chosen, list(top_counts.values()))
            logprobs = dict(zip(top_counts, found, strict=True))
        return [Sample(token, logprobs.get(row)) for row, token in enumerate(tokens)]


def _masks(requests: list[Request]) -> sampling.Masks:
    guides = {row: request.guide for row, request in enumerate(requests) if request.guide}
    if not guides:
        return sampling.NO_MASKS
    from bentobelt.decoding import grammar  # which needs llguidance

    return sampling.Masks(rows=list(guides), bitsets=grammar.masks(list(guides.values())))


def _prompt_logprobs(request: Request, chunk: Chunk, logits: torch.Tensor) -> list[Logprob]:
    following = request.prompt[chunk.start + 1 : chunk.stop + 1]
    if not following:
        return []
    top_counts = [request.top_logprobs or 0] * len(following)
    return sampling.logprobs_of(logits[: len(following)].log_softmax(1), following, top_counts)
