"""One request on its way through the engine: what it has said so far, and whether it is done."""

import math

from tokenizers import Tokenizer

from adaptive_batching.tokens.sequence import Caller, Sequence, Tier
from bentobelt.decoding.sampling import Logprob, SamplingState
from bentobelt.decoding.text import Detokenizer, TokenStopFilter
from bentobelt.engine.messages import Output, Request
from bentobelt.errors import BentobeltError
from bentobelt.kernels.interface import NO_TOKEN


class RequestState:
    """It turns sampled tokens into output. It only reads its sequence: the scheduler's `commit` writes that."""

    def __init__(self, request: Request, tokenizer: Tokenizer, now: float) -> None:
        self.request = request
        self.arrived = now
        self.last_token_time: float | None = None
        self.sampling = SamplingState(request.sampling, request.prompt)
        self._generated = 0
        self._characters = 0
        self._output = Output(request)  # not yet handed out
        context = request.prompt if request.continues_prompt else ()
        self._detokenizer = Detokenizer(tokenizer, context, request.keep_special)
        hidden_specials = {} if request.keep_special else request.stop_specials
        self._stop_filter = TokenStopFilter(request.stop, hidden_specials)
        self._ban_tokens()
        # A grammar may force the output's first tokens, or all of them.
        forced = [] if request.wants_prompt_logprobs else self._extend([])
        self.sequence = _sequence_for(request, forced)

    @property
    def is_finished(self) -> bool:
        return self._output.finish is not None

    @property
    def needs_prompt_logprobs(self) -> bool:
        return self.sequence.needs_prompt_logits

    def add_prompt_logprobs(self, start: int, logprobs: list[Logprob]) -> None:
        """After a preemption they come again from the start."""
        self._output.prompt_logprobs[start:] = logprobs

    def accept(self, token: int, logprob: Logprob | None) -> list[int]:
        """Returns the tokens that its sequence gains: mostly this one, and any that its grammar then forces."""
        if token == NO_TOKEN or any(math.isnan(each.logprob) for each in self._output.prompt_logprobs):
            raise BentobeltError("the model gave no usable logits: they hold NaN or infinity, or all are ruled out")
        if logprob and self.request.max_tokens:
            self._output.logprobs.append(logprob)
        return self._extend([token])

    def take_output(self) -> Output:
        output = self._output
        output.cached_tokens = self.sequence.cached_tokens
        self._output = Output(self.request)
        return output

    def _extend(self, sampled: list[int]) -> list[int]:
        room = self.request.max_tokens - self._generated
        tokens = self._follow_grammar(sampled, room)
        for count, token in enumerate(tokens[:room], 1):
            if self._append(token):
                self._finish(stopped=True)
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
        self._output.offsets.append(self._characters)
        self.sampling.record(token)
        if self._generated == self.request.min_tokens:
            self._ban_tokens()
        is_end = token in self.request.end_tokens
        text = "" if is_end else self._detokenizer.add(token)
        self._characters += len(text)
        if self._generated > self.request.min_tokens:
            text = self._stop_filter.add_token(token, text)
        self._output.text += text
        return is_end or self._stop_filter.stopped

    def _ban_tokens(self) -> None:
        banned = self.request.banned_tokens
        if self._generated < self.request.min_tokens:
            banned |= self.request.end_tokens
        self.sampling.banned = banned

    def _finish(self, stopped: bool) -> None:
        stop_filter = self._stop_filter
        if not stop_filter.stopped:
            self._output.text += stop_filter.add(self._detokenizer.flush()) + stop_filter.flush()
        self._output.finish = "stop" if stopped or stop_filter.stopped else "length"


def _sequence_for(request: Request, forced: list[int]) -> Sequence:
    can_end_early = request.end_tokens or request.stop or request.guide
    key, user = request.caller
    return Sequence(
        tokens=[*request.prompt, *forced],
        prompt_length=len(request.prompt),
        max_tokens=request.max_tokens,
        min_tokens=request.min_tokens if can_end_early else request.max_tokens,
        open_ended=request.open_ended,
        caller=Caller(key, user),
        tier=Tier.BULK if request.bulk else Tier.LIVE,
        salt=request.salt,
        wants_prompt_logits=request.wants_prompt_logprobs,
    )
