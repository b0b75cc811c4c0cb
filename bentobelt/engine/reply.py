"""One request's tokens as the events of its reply."""

from tokenizers import Tokenizer

from bentobelt.conversation.events import Event, Reasoning, Text
from bentobelt.conversation.syntax import Stage
from bentobelt.decoding.text import Detokenizer, TokenStopFilter
from bentobelt.engine.messages import Request


class Reply:
    """Tokens are decoded, cut at a stop string, and read by the request's reader if it has one."""

    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        self.characters = 0
        self.reasoning_tokens = 0
        self._passed = 0  # characters, through the stop filter
        self._answer_start = 0
        self._end_tokens = request.end_tokens
        self._reader = request.reader
        self._marks = request.reader.marks if request.reader else {}
        self._has_answered = request.reader is None
        self._is_plain = request.reader is None and not request.stop
        context = request.prompt if request.continues_prompt else ()
        self._detokenizer = Detokenizer(tokenizer, context, keep_special=False)
        self._stop_filter = TokenStopFilter(request.stop, request.stop_specials, self._marks)

    @property
    def answer_span(self) -> range:
        """Where the answer so far lies among the decoded characters: after any reasoning, and before a stop string."""
        return range(self._answer_start, self._passed if self._has_answered else self._answer_start)

    @property
    def stop(self) -> str | None:
        """The stop string that ended it."""
        return self._stop_filter.stop

    @property
    def is_over(self) -> bool:
        return self._stop_filter.found is not None or (self._reader is not None and self._reader.is_done)

    @property
    def is_reasoning(self) -> bool:
        return self._reader is not None and self._reader.stage is Stage.REASONING

    def add(self, token: int, may_stop: bool) -> list[Event]:
        if self._is_plain:
            return self._add_plain(token)
        if self.is_reasoning:
            self.reasoning_tokens += 1
        text = self._decode(token)
        self.characters += len(text)
        if may_stop and not self._is_before_answer(text):
            return self._read(self._stop_filter.add_token(token, text))
        return self._read(self._stop_filter.flush() + text)

    def close(self) -> list[Event]:
        text = ""
        if not self.is_over:
            text = self._stop_filter.add(self._detokenizer.flush()) + self._stop_filter.flush()
        return self._read(text, last=True)

    def _add_plain(self, token: int) -> list[Event]:
        """As most are, and the host's time for each token is what limits a GPU."""
        text = self._decode(token)
        self.characters += len(text)
        self._passed += len(text)
        return [Text(text)] if text else []

    def _decode(self, token: int) -> str:
        if token in self._end_tokens:
            return ""
        if token in self._marks:
            return self._detokenizer.interrupt() + self._marks[token]
        return self._detokenizer.add(token)

    def _is_before_answer(self, text: str) -> bool:
        """Stop strings are meant for the answer, and not for reasoning or the white space after it."""
        if self._reader is None:
            return False
        return self._reader.stage is Stage.REASONING or (self._reader.stage is Stage.ANSWER and text.isspace())

    def _read(self, text: str, last: bool = False) -> list[Event]:
        self._passed += len(text)
        if self._reader is None:
            return [Text(text)] if text else []
        events = self._reader.add(text, last)
        if not self._has_answered:
            self._has_answered = not all(isinstance(event, Reasoning) for event in events)
        if not self._has_answered:
            self._answer_start = self._passed - self._reader.unread_length
        return events
