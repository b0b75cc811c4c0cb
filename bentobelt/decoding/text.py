"""Turning tokens into text as they come."""

from collections.abc import Mapping, Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

CONTEXT_TOKENS = 4  # enough to tell whether a space comes before the next
# Lone surrogates, which no decoded text holds, stand for tokens: those that stop strings spell, and a syntax's markers.
STOP_MARKS = range(0xD800, 0xDC00)
MARKS = range(0xDC00, 0xE000)


class Detokenizer:
    """Gives whole characters only. `context` is the text's tokens so far, if it continues one."""

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int], keep_special: bool) -> None:
        self._tokenizer = tokenizer
        self._skip_special = not keep_special
        tail = list(context[-CONTEXT_TOKENS:])
        if tokenizer.decode(tail).endswith("\ufffd"):  # the context ends inside a character
            tail = []
        self._stream = DecodeStream(tail, self._skip_special)
        self._held: list[int] = []

    def add(self, token: int) -> str:
        self._held.append(token)
        try:
            text: str | None = self._stream.step(self._tokenizer, token)
        except Exception:  # the token changed text already given out, as one after invalid UTF-8 can
            self._stream = DecodeStream([], self._skip_special)
            return self.flush()
        if text:
            self._held.clear()
        return text or ""

    def interrupt(self) -> str:
        """For a token that is not decoded. Returns what was held. A space that the next token starts with is kept."""
        text = self.flush()
        self._stream = DecodeStream(self._tokenizer.encode("a", add_special_tokens=False).ids, self._skip_special)
        return text

    def flush(self) -> str:
        """What is left at the end: part of a character becomes U+FFFD."""
        if not self._held:
            return ""
        text = str(self._tokenizer.decode(self._held, self._skip_special))
        self._held = []
        return text


class StopFilter:
    """Passes text on up to the first stop string, holding back whatever could be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found: str | None = None  # the stop string that ended the text

    def add(self, text: str) -> str:
        text = self._held + text
        present = [stop for stop in self._stops if stop in text]
        if present:
            self.found = min(present, key=text.index)
            end = text.index(self.found)
            self._held = ""
        else:
            end = min((_partial_stop_start(text, stop) for stop in self._stops), default=len(text))
            self._held = text[end:]
        return text[:end]

    def flush(self) -> str:
        held = self._held
        self._held = ""
        return held


class TokenStopFilter(StopFilter):
    """Also stops at strings that spell out one of the `specials`, though such a token adds no text.

    Those among `marks` are in the text already. Any other goes through the filter as a mark, and is taken out again.
    """

    def __init__(self, stops: Sequence[str], specials: Mapping[int, str], marks: Mapping[int, str]) -> None:
        unmarked = [token for token in specials if token not in marks]
        self._own_marks = {token: chr(code) for token, code in zip(unmarked, STOP_MARKS, strict=False)}
        self._delete_marks = {ord(mark): None for mark in self._own_marks.values()}  # for str.translate
        self._spellings = {stop: stop for stop in stops}
        longest_first = sorted(specials, key=lambda token: len(specials[token]), reverse=True)
        for stop in stops:
            marked = stop
            for token in longest_first:
                marked = marked.replace(
                    specials[token], marks.get(token) or self._own_marks.get(token, specials[token])
                )
            self._spellings[marked] = stop
        super().__init__(list(self._spellings))

    @property
    def stop(self) -> str | None:
        """What was found, as the caller spelled it."""
        return None if self.found is None else self._spellings[self.found]

    def add_token(self, token: int, text: str) -> str:
        return self.add(text + self._own_marks.get(token, ""))

    def add(self, text: str) -> str:
        return super().add(text).translate(self._delete_marks)

    def flush(self) -> str:
        return super().flush().translate(self._delete_marks)


def _partial_stop_start(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
