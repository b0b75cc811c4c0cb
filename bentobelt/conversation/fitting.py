"""Finding the fewest repairs with which a template writes all of a conversation.

The trials are on a skeleton: the same roles and calls, with a numbered word in place of each text.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from bentobelt.conversation.learning.samples import FIRST_KEY, NAMES
from bentobelt.conversation.messages import Call, Message, Role
from bentobelt.conversation.repairs import REPAIRS, Messages, Repair, tools_as_text

CACHED_SKELETONS = 64
WORD = re.compile(r"zqword[0-9]+x")


class Bone(NamedTuple):
    """A message without its texts. Its ids go by position, so conversations of one shape have the same bones."""

    role: Role
    has_text: bool
    has_reasoning: bool
    call_ids: tuple[str, ...]
    call_id: str | None
    has_name: bool


class Fitter:
    """`render` takes messages, and whether a new turn is to follow. What it writes must also have the `listing`."""

    def __init__(self, render: Callable[[Messages, bool], str], listing: str = "") -> None:
        self._render = render
        self._listing = listing
        self._repairs = functools.lru_cache(CACHED_SKELETONS)(self._find_repairs)

    def fit(self, messages: Messages, new_turn: bool) -> Messages:
        return _repaired(messages, self._repairs(tuple(map(_bone, messages)), new_turn))

    def _find_repairs(self, bones: tuple[Bone, ...], new_turn: bool) -> Sequence[Repair]:
        """If none will do, none are made, and the template's own complaint reaches the caller."""
        skeleton, words = _skeleton(bones)

        def is_whole(messages: Messages) -> bool:
            try:
                prompt = self._render(messages, new_turn)
            except Exception:
                return False
            return self._listing in prompt and words <= set(WORD.findall(prompt))

        if is_whole(skeleton):
            return ()
        for repairs in (REPAIRS, (tools_as_text, *REPAIRS)):
            if is_whole(_repaired(skeleton, repairs)):
                return _fewest(repairs, skeleton, is_whole)
        return ()


def _fewest(enough: Sequence[Repair], skeleton: Messages, is_whole: Callable[[Messages], bool]) -> Sequence[Repair]:
    needed = list(enough)
    best = _repaired(skeleton, needed)
    for repair in enough:
        fewer = [each for each in needed if each is not repair]
        messages = _repaired(skeleton, fewer)
        if messages == best or is_whole(messages):
            needed = fewer
            best = messages
    return needed


def _repaired(messages: Messages, repairs: Sequence[Repair]) -> Messages:
    for repair in repairs:
        messages = repair(messages)
    return messages


def _bone(message: Message) -> Bone:
    call_ids = tuple(call.id for call in message.calls)
    return Bone(
        message.role, bool(message.text), bool(message.reasoning), call_ids, message.call_id, bool(message.name)
    )


def _skeleton(bones: Sequence[Bone]) -> tuple[Messages, set[str]]:
    """With the words that the prompt must have. Reasoning is not among them: most templates omit it."""
    words: set[str] = set()

    def word() -> str:
        new = f"zqword{len(words)}x"
        words.add(new)
        return new

    messages = []
    for bone in bones:
        message = Message(
            bone.role,
            text=word() if bone.has_text else "",
            reasoning="x" if bone.has_reasoning else "",
            calls=tuple(Call(call_id, NAMES[0], {FIRST_KEY: word()}) for call_id in bone.call_ids),
            call_id=bone.call_id,
            name=NAMES[0] if bone.has_name else None,
        )
        messages.append(message)
    return messages, words
