"""One request on its way through the engine: what it has said so far, and whether it is done."""

import copy
import math
from collections import abc
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from adaptive_batching.tokens.sequence import Caller, Sequence, Tier
from bentobelt.decoding.logprobs import Logprob
from bentobelt.decoding.sampling import SamplingState
from bentobelt.engine.messages import Output, Request
from bentobelt.engine.reply import Reply
from bentobelt.errors import BentobeltError
from bentobelt.kernels.interface import NO_TOKEN, Adapter

MARKER_GRACE = 16  # tokens of reasoning over the budget
NO_LOGITS = "the model gave no usable logits: they hold NaN or infinity, or all are ruled out"


class Sample(NamedTuple):
    token: int  # or NO_TOKEN
    logprob: Logprob | None


class LoadedAdapter(NamedTuple):
    on_device: Adapter | None
    digest: bytes


BASE = LoadedAdapter(on_device=None, digest=b"")


class RequestState:
    """It turns sampled tokens into output. It only reads its sequence: the scheduler's `commit` writes that."""

    def __init__(
        self, request: Request, tokenizer: Tokenizer, now: float, adapter: LoadedAdapter = BASE, block_size: int = 1
    ) -> None:
        self.request = request
        self.adapter = adapter  # which it keeps to its end, even if its name is given to another
        self.arrived = now
        self.queue_seconds = 0.0
        self.last_token_time: float | None = None
        self.sampling = SamplingState(request.sampling, request.prompt)
        self._generated = 0
        self._output = Output(request)  # not yet handed out
        self._reply = Reply(request, tokenizer)
        self.sampling.banned = self._banned_after(0)
        # A grammar may force the output's first tokens, or all of them.
        forced = [] if request.wants_prompt_logprobs else self._advance([])
        self.sequence = _sequence_for(request, forced, adapter, block_size)

    @property
    def is_finished(self) -> bool:
        return self._output.finish is not None

    def fork(self, token: int, slots: int) -> "RequestState":
        """A beam with one more token. Its output is shared with this one, and stays empty until a beam has won."""
        beam = copy.copy(self)
        beam.sequence = replace(self.sequence, tokens=[*self.sequence.tokens, token], slots=slots)
        beam.sampling = self.sampling.after(token)
        beam.sampling.banned = self._banned_after(beam.sequence.generated)
        return beam

    def add_cross_scores(self, scores: NDArray[np.float32]) -> None:
        self._output.cross_scores = scores

    def add_prompt_logprobs(self, start: int, logprobs: list[Logprob]) -> None:
        """After a preemption they come again from the start."""
        self._output.prompt_logprobs[start:] = logprobs

    def checkable(self, draft: list[int]) -> list[int]:
        """As much of a draft as could be sampled, and then be followed by another token."""
        ends = [index for index, token in enumerate(draft) if token in self.request.end_tokens]
        draft = draft[: ends[0]] if ends else draft
        return self.request.guide.checkable(draft) if self.request.guide and draft else draft

    def sampling_along(self, drafts: abc.Sequence[int]) -> list[SamplingState]:
        """As it is, and as it would be after each draft token."""
        states = [self.sampling]
        for count, token in enumerate(drafts, 1):
            states.append(states[-1].after(token))
            states[-1].banned = self._banned_after(self._generated + count)
        return states

    def accept(self, samples: abc.Sequence[Sample], drafts: tuple[int, ...] = ()) -> list[int]:
        """Returns the tokens that its sequence gains: those sampled, and any that are then forced.

        Sample i was drawn as if the first i draft tokens had come, so it holds only if just those have.
        """
        gained = self._accept_one(*samples[0])
        while drafts and not self.is_finished and tuple(gained) == drafts[: len(gained)]:
            gained += self._accept_one(*samples[len(gained)])
        return gained

    def count_predicted(self, accepted: int, rejected: int) -> None:
        self._output.accepted_predictions += accepted
        self._output.rejected_predictions += rejected

    def take_output(self) -> Output:
        output = self._output
        output.queue_seconds = self.queue_seconds
        output.cached_tokens = min(self.sequence.cached_tokens, len(self.request.read))
        output.reasoning_tokens = self._reply.reasoning_tokens
        output.answer_span = self._reply.answer_span
        self._output = Output(self.request)
        return output

    def _accept_one(self, token: int, logprob: Logprob | None) -> list[int]:
        if token == NO_TOKEN or any(math.isnan(each.logprob) for each in self._output.prompt_logprobs):
            raise BentobeltError(NO_LOGITS)
        if logprob and self.request.max_tokens:
            self._output.logprobs.append(logprob)
            self._output.offsets.append(self._reply.characters)
        return self._advance([token])

    def _advance(self, sampled: list[int]) -> list[int]:
        tokens = self._extend(sampled)
        if self.request.reasoning_limit and not self.is_finished and (closing := self._overdue_closing()):
            return tokens + self._extend(closing)
        return tokens

    def _overdue_closing(self) -> list[int]:
        """The tokens that end the reasoning, once it is over its budget."""
        request = self.request
        limit = request.reasoning_limit
        if limit is None or request.reader is None or not self._reply.is_reasoning:
            return []
        grace = MARKER_GRACE if request.reader.is_in_marker else 0  # the model may be ending it by itself
        if self._reply.reasoning_tokens < limit.budget + grace:
            return []
        if request.guide and not request.guide.allows(limit.closing):  # as inside a character
            return []
        return list(limit.closing)

    def _extend(self, sampled: list[int]) -> list[int]:
        room = self.request.max_tokens - self._generated
        tokens = self._follow_grammar(sampled, room)
        for count, token in enumerate(tokens[:room], 1):
            if self._append(token):
                self._finish(stopped=not (self.request.forces_end and count == room))
                return tokens[:count]
        guide = self.request.guide
        is_complete = guide is not None and guide.complete and len(tokens) <= room
        if is_complete or len(tokens) >= room:
            self._finish(stopped=is_complete)
        return tokens[:room]

    def _follow_grammar(self, sampled: list[int], room: int) -> list[int]:
        request = self.request
        if request.guide is None:
            return sampled
        request.guide.check()
        if not request.end_tokens.isdisjoint(sampled):
            return sampled
        # A token that is skipped ahead to has no logits, and so no logprob.
        return request.guide.advance(sampled, room, skip_ahead=request.top_logprobs is None)

    def _append(self, token: int) -> bool:
        """Returns whether the output stops here."""
        self._generated += 1
        self._output.tokens.append(token)
        self.sampling.record(token)
        if self._generated == self.request.min_tokens:
            self.sampling.banned = self._banned_after(self._generated)
        self._output.events += self._reply.add(token, may_stop=self._generated > self.request.min_tokens)
        return token in self.request.end_tokens or self._reply.is_over

    def _banned_after(self, generated: int) -> frozenset[int]:
        if generated < self.request.min_tokens:
            return self.request.banned_tokens | self.request.end_tokens
        return self.request.banned_tokens

    def _finish(self, stopped: bool) -> None:
        self._output.events += self._reply.close()
        self._output.stop = self._reply.stop
        self._output.finish = "stop" if stopped or self._reply.stop else "length"


def _sequence_for(request: Request, forced: list[int], adapter: LoadedAdapter, block_size: int) -> Sequence:
    can_end_early = request.end_tokens or request.stop or request.guide
    key, user = request.caller
    source = request.source
    stand_ins = [0] * source.positions(block_size) if source else []
    if source and source.rows.ndim == 1:  # for drafts to be looked up in
        stand_ins[: len(source)] = source.rows.tolist()
    return Sequence(
        tokens=[*stand_ins, *request.prompt, *forced],
        prompt_length=len(stand_ins) + len(request.prompt),
        source_length=len(stand_ins),
        images=request.images.for_scheduler() if request.images else (),
        slots=request.beams.width if request.beams else 1,
        max_tokens=request.max_tokens,
        min_tokens=request.min_tokens if can_end_early else request.max_tokens,
        open_ended=request.open_ended,
        caller=Caller(key, user),
        tier=Tier.BULK if request.bulk else Tier.LIVE,
        salt=request.salt + adapter.digest + (source.digest if source else b""),
        wants_prompt_logits=request.wants_prompt_logprobs,
        end_tokens=request.end_tokens,
    )
