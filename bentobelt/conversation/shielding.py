"""Keeping callers' text from being read as control tokens.

Before the template sees a text, a secret number is put after each character that could start such a token. A token
in the prompt that the number interrupts was therefore spelled by a caller, and is encoded as ordinary text.
"""

import bisect
import itertools
import re
import secrets
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from tokenizers import Tokenizer

from bentobelt.conversation.markers import any_of
from bentobelt.conversation.messages import Message, Tool


class Shield:
    """`control` tokens are by their spellings. The system and the assistant may write the tags in `allowed`."""

    def __init__(self, tokenizer: Tokenizer, control: Mapping[str, int], allowed: Collection[str]) -> None:
        self._tokenizer = tokenizer
        self._control = frozenset(control.values())
        self._secret = str(10**19 + secrets.randbelow(10**19))  # digits pass through every filter of a template
        heads = {spelling[:-1] if spelling[0].isalnum() else spelling[0] for spelling in control if len(spelling) > 1}
        head = f"(?P<head>{any_of(heads)})"
        self._anywhere = re.compile(head)
        self._outside_allowed = re.compile(f"{any_of(allowed)}|{head}")

    def message(self, message: Message) -> Message:
        pattern = self._outside_allowed if message.role in ("system", "assistant") else self._anywhere
        calls = [
            replace(call, name=self.data(call.name), arguments=self.data(call.arguments)) for call in message.calls
        ]
        return replace(
            message,
            text=pattern.sub(self._interrupted, message.text),
            reasoning=self.data(message.reasoning),
            calls=tuple(calls),
            name=self.data(message.name),
        )

    def tool(self, tool: Tool) -> Tool:
        return replace(tool, description=self.data(tool.description), parameters=self.data(tool.parameters))

    def data(self, data: Any) -> Any:
        if isinstance(data, str):
            return self._anywhere.sub(self._interrupted, data)
        if isinstance(data, list):
            return [self.data(each) for each in data]
        if isinstance(data, dict):
            return {self.data(key): self.data(value) for key, value in data.items()}
        return data

    def plain(self, shielded: str) -> str:
        return shielded.replace(self._secret, "")

    def encode(self, shielded: str) -> list[int]:
        """Where no caller has spelled a control token, these are the tokenizer's own tokens for the plain text."""
        pieces = shielded.split(self._secret)
        text = "".join(pieces)
        if len(pieces) == 1:
            return self._tokens([text])[0]
        (encoding,) = self._tokenizer.encode_batch([text], add_special_tokens=False)  # without the GIL
        interruptions = list(itertools.accumulate(map(len, pieces[:-1])))
        tokens: list[int] = encoding.ids
        offsets = encoding.offsets
        cuts = []
        for index, token in enumerate(tokens):
            if token in self._control:
                start, end = offsets[index]
                cuts += interruptions[
                    bisect.bisect_right(interruptions, start) : bisect.bisect_left(interruptions, end)
                ]
        return self._encode_apart(text, cuts) if cuts else tokens

    def _encode_apart(self, text: str, cuts: list[int]) -> list[int]:
        """Some tokenizers put a space before a text, so each later piece is encoded behind a newline."""
        first, *later = [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]
        newline, tokens, *led = self._tokens(["\n", first, *("\n" + piece for piece in later)])
        for piece, piece_tokens in zip(later, led, strict=True):
            if piece_tokens[: len(newline)] == newline:
                tokens += piece_tokens[len(newline) :]
            else:  # the newline has merged with it
                tokens += self._tokens([piece])[0]
        return tokens

    def _tokens(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    def _interrupted(self, match: re.Match[str]) -> str:
        return match[0] + self._secret if match["head"] else match[0]
