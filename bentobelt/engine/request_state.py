"""One request on its way through the engine: what it has said so far, and whether it is done."""

from tokenizers import Tokenizer

from adaptive_batching.tokens.sequence import Sequence
from bentobelt.decoding.sampling import SamplingState
from bentobelt.decoding.text import Detokenizer, TokenStopFilter
from bentobelt.engine.messages import Output, Request


class RequestState:
    def __init__(self, request: Request, tokenizer: Tokenizer, now: float) -> None:
        self.request, self.arrived = request, now
        self.sequence = Sequence(
            list(request.prompt),
            request.max_tokens,
            least=request.min_tokens if request.end_tokens or request.stop or request.guide else request.max_tokens,
            open_ended=request.open_ended,
            caller=request.caller,
            bulk=request.bulk,
            salt=request.salt,
            scoring=request.wants_prompt_logprobs,
        )
        self.sampler = SamplingState(request.sampling, request.prompt)
        self.sampler.banned = (
            request.banned_tokens | request.end_tokens if request.min_tokens else request.banned_tokens
        )
        self.output = Output(request)  # not yet handed out
        self.last_output: float | None = None
        self._text = Detokenizer(tokenizer, request.prompt if request.continues_prompt else (), request.keep_special)
        self._stops = TokenStopFilter(request.stop, {} if request.keep_special else request.stop_specials)
        self._characters = 0

    def extend(self, drawn: list[int]) -> None:
        """Append the drawn token, if there is one, and all that the grammar then forces."""
        request, guide = self.request, self.request.guide
        room, tokens = request.max_tokens - self.sequence.generated, drawn
        if guide:
            guide.check()
            if request.end_tokens.isdisjoint(drawn):  # a forced token has no logits, so no logprob
                tokens = guide.advance(drawn, room, skip_ahead=request.top_logprobs is None)
        for token in tokens[:room]:
            if self._append(token):
                return self._finish(stopped=True)
        complete = guide is not None and guide.complete and len(tokens) <= room
        if complete or len(tokens) >= room:
            self._finish(stopped=complete)

    def take_output(self) -> Output:
        output, self.output = self.output, Output(self.request)
        output.cached_tokens = self.sequence.cached
        return output

    def _append(self, token: int) -> bool:
        """Returns whether the output stops here."""
        self.sequence.tokens.append(token)
        self.output.tokens.append(token)
        self.output.offsets.append(self._characters)
        self.sampler.record(token)
        request = self.request
        if self.sequence.generated >= request.min_tokens:
            self.sampler.banned = request.banned_tokens
        is_end = token in request.end_tokens
        text = "" if is_end else self._text.add(token)
        self._characters += len(text)
        self.output.text += self._stops.add_token(token, text) if self.sequence.generated > request.min_tokens else text
        return is_end or self._stops.stopped

    def _finish(self, stopped: bool) -> None:
        if not self._stops.stopped:
            self.output.text += self._stops.add(self._text.flush()) + self._stops.flush()
        self.output.finish = "stop" if stopped or self._stops.stopped else "length"
