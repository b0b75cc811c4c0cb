"""Drafts by suffix match: where the latest tokens have stood before, what followed them there may follow again.

Tokens are kept as the characters of a string, so that searching is `str.rfind`, and needs no index.
"""

import bisect
import sys
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from adaptive_batching.tokens.drafts import MAX_DRAFT
from bentobelt.engine.speculation.chances import Chances
from bentobelt.engine.speculation.drafts import Draft, Source

LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16)  # a match is of the kind of the longest of these that it reaches
MAX_MATCH = LENGTHS[-1]
END = chr(sys.maxunicode)  # of one output among others. No vocabulary is so large
MAX_SEARCHED = 2**16  # the latest tokens of a text
MAX_KEPT = 2**20  # tokens of earlier outputs, for all callers together
MAX_CALLERS = 4096
MAX_DETOUR = 24  # tokens that an edit may skip, and still be taken to go on copying from the same place
COPYING = 4  # a match of this length is no accident


class Match(NamedTuple):
    length: int
    stop: int  # where what followed it starts


def as_text(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))


class EarlierOutputs:
    """The latest outputs under each salt. Like the prefix cache, they serve no request with another."""

    def __init__(self) -> None:
        self._texts: OrderedDict[bytes, str] = OrderedDict()  # least recently added to first
        self._size = 0

    def under(self, salt: bytes) -> str:
        return self._texts.get(salt, "")

    def add(self, salt: bytes, tokens: Sequence[int], prompt_length: int) -> None:
        """With the end of its prompt, by which its start is found."""
        before = self._texts.pop(salt, "")
        text = before + as_text(tokens[max(0, prompt_length - MAX_MATCH) :]) + END
        self._texts[salt] = text[-MAX_SEARCHED:]
        self._size += len(self._texts[salt]) - len(before)
        while self._size > MAX_KEPT or len(self._texts) > MAX_CALLERS:
            _, dropped = self._texts.popitem(last=False)
            self._size -= len(dropped)


class SuffixDrafter:
    """For one sequence."""

    def __init__(self, prompt: Sequence[int], prediction: Sequence[int], chances: Chances) -> None:
        self._chances = chances
        self._text = ""
        self._length = 0  # of the sequence, when `_text` was brought up to date
        self._prediction = as_text([*prompt[-MAX_MATCH:], *prediction]) if prediction else ""
        self._places = dict.fromkeys(Source, 0)  # where it last copied from, in each

    def drafts(self, tokens: Sequence[int], earlier_outputs: str, min_chance: float) -> list[Draft]:
        """One from each source that has a match. Each goes on while its tokens have `min_chance`."""
        self._text = (self._text + as_text(tokens[self._length :]))[-MAX_SEARCHED:]
        self._length = len(tokens)
        texts = {
            Source.PREDICTION: self._prediction,
            Source.OWN_TEXT: self._text,
            Source.EARLIER_OUTPUTS: earlier_outputs,
        }
        drafts = []
        for source, text in texts.items():
            if match := self._find(source, text):
                drafts.append(self._draft(source, text, match, min_chance))
        return drafts

    def _find(self, source: Source, text: str) -> Match | None:
        """The longest match: the next after the place that it was copying from, or else the latest."""
        suffix = self._text[-MAX_MATCH:]
        match = _longest_match(text, suffix)
        if match is None:
            return None
        place = self._places[source]
        matched = suffix[-match.length :]
        nearby = text.find(matched, max(0, place - match.length), min(place + MAX_DRAFT + MAX_DETOUR, len(text) - 1))
        if place and nearby >= 0:
            match = Match(match.length, nearby + match.length)
        if match.length >= COPYING:
            self._places[source] = match.stop
        return match

    def _draft(self, source: Source, text: str, match: Match, min_chance: float) -> Draft:
        following = text[match.stop : match.stop + MAX_DRAFT].partition(END)[0]
        if source is Source.OWN_TEXT:  # a match that runs up to the present is a loop
            following = (following * MAX_DRAFT)[:MAX_DRAFT]
        draft = Draft(source)
        for length, char in enumerate(following, match.length):
            reached = LENGTHS[bisect.bisect_right(LENGTHS, length) - 1]
            kind = (source, reached)
            draft.add(ord(char), kind, self._chances.of(kind, belief=reached / (reached + 3)))
            if draft.last_chance < min_chance:
                break
        return draft


def _longest_match(text: str, suffix: str) -> Match | None:
    """Of an end of `suffix`, and the latest such. Something must follow it."""
    match = None
    length = 0
    stop = len(text) - 1
    while length < len(suffix):
        start = text.rfind(suffix[-length - 1 :], 0, stop)
        if start < 0:
            break
        length += 1
        stop = start + length
        match = Match(length, stop)
    return match
