"""Turning tokens into text as they come."""

from collections.abc import Mapping, Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

CONTEXT = 4  # tokens enough to tell whether a space comes before the next


class Detokenizer:
    """Gives whole characters only. `context` is the text's tokens so far, if it continues one."""

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int], keep_special: bool) -> None:
        self._tokenizer, self._skip = tokenizer, not keep_special
        tail = list(context[-CONTEXT:])
        if tokenizer.decode(tail).endswith("\ufffd"):
            tail = []
        self._stream = DecodeStream(tail, self._skip)
        self._held: list[int] = []

    def add(self, token: int) -> str:
        self._held.append(token)
        try:
            text: str | None = self._stream.step(self._tokenizer, token)
        except Exception:  # the token changed text already given out, as one after invalid UTF-8 can
            self._stream = DecodeStream([], self._skip)
            return self.flush()
        if text:
            self._held.clear()
        return text or ""

    def flush(self) -> str:
        """What is left at the end: part of a character becomes U+FFFD."""
        held, self._held = self._held, []
        return str(self._tokenizer.decode(held, self._skip)) if held else ""


class StopFilter:
    """Passes text on up to the first stop string, holding back whatever could be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False
        self.rest = ""  # from the stop string on

    def add(self, text: str) -> str:
        text = self._held + text
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self._held, self.rest = True, "", text[min(found) :]
            return text[: min(found)]
        safe = min((_partial(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


class TokenStopFilter(StopFilter):
    """Also stops at strings that spell out a special token, though such a token adds nothing to the text.

    It goes through the filter as a lone surrogate, which no decoded text holds, and is taken out again.
    """

    def __init__(self, stops: Sequence[str], specials: Mapping[int, str]) -> None:
        longest_first = sorted(specials, key=lambda token: -len(specials[token]))
        self._marks = dict(zip(longest_first, map(chr, range(0xD800, 0xE000)), strict=False))
        self._unmark = dict.fromkeys(map(ord, self._marks.values()))
        marked = list(stops)
        for token, mark in self._marks.items():
            marked = [stop.replace(specials[token], mark) for stop in marked]
        super().__init__(list(dict.fromkeys([*stops, *marked])))

    def add_token(self, token: int, text: str) -> str:
        return self.add(text + self._marks.get(token, ""))

    def add(self, text: str) -> str:
        return super().add(text).translate(self._unmark)

    def flush(self) -> str:
        return super().flush().translate(self._unmark)


def _partial(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
