"""Log probabilities in a reply: which tokens have them, where those are in the text, and their two shapes."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from bentobelt.engine.messages import Output, Request

if TYPE_CHECKING:
    from bentobelt.decoding.logprobs import Logprob

Json = dict[str, Any]
CACHED_TOKENS = 4096


class PlacedToken(NamedTuple):
    token: int
    logprob: "Logprob | None"  # nothing comes before a prompt's first token, so it has none
    offset: int  # where its text starts


class ShownTokens:
    """Holds a token's logprob back until its text is sent, and drops it if that never is, or is reasoning.

    `keep_end_token` is for an echoed prompt. Evaluation harnesses ask for one token more, and cut the last one off.
    """

    def __init__(self, request: Request, start: int = 0, keep_end_token: bool = False) -> None:
        self._request = request
        self._start = start
        self._keep_end_token = keep_end_token
        self._held: list[PlacedToken] = []

    def add(self, output: Output) -> list[PlacedToken]:
        text_start = self._start + output.answer_span.start
        text_end = self._start + output.answer_span.stop
        for logprob, offset in zip(output.logprobs, output.offsets, strict=True):
            self._held.append(PlacedToken(logprob.token, logprob, self._start + offset))
        self._held = [each for each in self._held if each.offset >= text_start]
        shown = self._held
        if self._may_be_cut(output):
            shown = [each for each in self._held if each.offset < text_end]
        self._held = self._held[len(shown) :]
        if self._keep_end_token and output.finish and self._held:
            last = self._held[-1]
            if last.token in self._request.end_tokens:
                shown.append(last._replace(offset=text_end))
        return shown

    def _may_be_cut(self, output: Output) -> bool:
        """Whether the text may lack, for now or for good, what its last tokens spell."""
        if self._request.reader and not output.answer_span:  # they may be reasoning
            return True
        if output.finish:
            return output.finish == "stop"
        return bool(self._request.stop)


class LogprobWriter:
    """Writes one request's logprobs. It remembers its tokens' texts, since most of them come again and again."""

    def __init__(self, token_bytes: Callable[[int], bytes]) -> None:
        self._bytes = functools.lru_cache(CACHED_TOKENS)(token_bytes)

    def for_completion(self, tokens: Sequence[PlacedToken]) -> Json:
        logprobs = [each.logprob for each in tokens]
        return {
            "tokens": [self._text(each.token) for each in tokens],
            "token_logprobs": [each.logprob if each else None for each in logprobs],
            "top_logprobs": [self._alternatives(each) if each else None for each in logprobs],
            "text_offset": [each.offset for each in tokens],
        }

    def for_chat(self, tokens: Sequence[PlacedToken]) -> Json:
        content = [self._chat_entry(each.logprob) for each in tokens if each.logprob]
        return {"content": content, "refusal": None}

    def _chat_entry(self, chosen: "Logprob") -> Json:
        top = [self._entry(token, logprob) for token, logprob in chosen.top]
        return self._entry(chosen.token, chosen.logprob) | {"top_logprobs": top}

    def _alternatives(self, chosen: "Logprob") -> dict[str, float]:
        """Likeliest first, and with the token itself. Of two that are spelled alike, the likelier stays."""
        alternatives: dict[str, float] = {}
        for token, logprob in [*chosen.top, (chosen.token, chosen.logprob)]:
            alternatives.setdefault(self._text(token), logprob)
        return alternatives

    def _entry(self, token: int, logprob: float) -> Json:
        return {"token": self._text(token), "logprob": logprob, "bytes": list(self._bytes(token))}

    def _text(self, token: int) -> str:
        raw = self._bytes(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
