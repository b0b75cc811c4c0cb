"""Log probabilities in a reply: which tokens have them, where those are in the text, and their two shapes."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from bentobelt.engine.messages import Output, Request

if TYPE_CHECKING:
    from bentobelt.decoding.sampling import Logprob

Json = dict[str, Any]


class Scored(NamedTuple):
    token: int
    score: "Logprob | None"  # nothing comes before a prompt's first token, so it has none
    offset: int  # where its text starts


class ShownTokens:
    """Holds a token's score back until its text is sent, and drops it if that never is.

    `keep_end_token` is for a scored prompt. Evaluation harnesses ask for one token more, and cut the last score off.
    """

    def __init__(self, request: Request, start: int = 0, keep_end_token: bool = False) -> None:
        self._request = request
        self._start = start
        self._keep_end_token = keep_end_token
        self._text_end = start
        self._held: list[Scored] = []

    def add(self, output: Output) -> list[Scored]:
        self._text_end += len(output.text)
        for score, offset in zip(output.logprobs, output.offsets, strict=False):
            self._held.append(Scored(score.token, score, self._start + offset))
        held = self._held
        may_be_cut = output.finish == "stop" or (self._request.stop and not output.finish)
        shown = [each for each in held if each.offset < self._text_end] if may_be_cut else held
        self._held = held[len(shown) :]
        if self._keep_end_token and self._held and output.finish and held[-1].token in self._request.end_tokens:
            shown.append(held[-1]._replace(offset=self._text_end))
        return shown


class Spelling:
    """Writes one request's scores. It remembers its tokens' texts, since most of them come again and again."""

    def __init__(self, token_bytes: Callable[[int], bytes]) -> None:
        self._bytes = functools.lru_cache(4096)(token_bytes)

    def for_completion(self, tokens: Sequence[Scored]) -> Json:
        return {
            "tokens": [self._text(each.token) for each in tokens],
            "token_logprobs": [each.score.logprob if each.score else None for each in tokens],
            "top_logprobs": [self._alternatives(each.score) if each.score else None for each in tokens],
            "text_offset": [each.offset for each in tokens],
        }

    def for_chat(self, tokens: Sequence[Scored]) -> Json:
        content = []
        for _, score, _ in tokens:
            if score:
                top = [self._entry(token, logprob) for token, logprob in score.top]
                content.append(self._entry(score.token, score.logprob) | {"top_logprobs": top})
        return {"content": content, "refusal": None}

    def _alternatives(self, score: "Logprob") -> dict[str, float]:
        """Likeliest first, and with the token itself. Of two that are spelled alike, the likelier stays."""
        alternatives: dict[str, float] = {}
        for token, logprob in [*score.top, (score.token, score.logprob)]:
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
