"""Learning what frames a model's reasoning."""

import re
from collections.abc import Iterable
from dataclasses import replace

from bentobelt.conversation.learning import samples
from bentobelt.conversation.learning.samples import ANSWER, ARGUMENTS, THOUGHT, Sampler, shared_start
from bentobelt.conversation.messages import Json, Message
from bentobelt.conversation.spelling import REASONING_FIELDS
from bentobelt.conversation.syntax import TAG, Frame

CLOSING_TAG = re.compile(r"</[\w:|]*think(?:ing)?>|\[/THINK\]")


def find_field(sampler: Sampler) -> Sampler:
    """The sampler that gives reasoning where the template looks for it, if it does."""
    for field in REASONING_FIELDS:
        candidate = replace(sampler, spelling=replace(sampler.spelling, reasoning_field=field))
        if reasoned(candidate):
            return candidate
    return sampler


def reasoned(sampler: Sampler) -> str:
    """A turn with reasoning, or nothing. Some templates write it only before calls."""
    for turn in (Message("assistant", ANSWER, THOUGHT), samples.calling(ARGUMENTS, reasoning=THOUGHT)):
        text = sampler.after_question(turn)
        is_dumped = re.search(r"""["']type["']: ?["']thinking""", text)  # by a template that knows no parts
        if THOUGHT in text and not is_dumped:
            return text
    return ""


def from_response_template(template: Json | None) -> Frame | None:
    """Where a model declares how its replies are parsed, and does so with plain texts."""
    fields = (template or {}).get("fields") or {}
    for name in REASONING_FIELDS[:-1]:
        opening = fields.get(name, {}).get("open")
        closing = fields.get(name, {}).get("close")
        if isinstance(opening, str) and isinstance(closing, str) and opening.strip() and closing.strip():
            return Frame(opening.strip(), closing.strip())
    return None


def from_samples(sampler: Sampler, header: str) -> Frame | None:
    before, thought, after = reasoned(sampler).partition(THOUGHT)
    if not thought:
        return None
    opening = before.removeprefix(shared_start(before, header)).strip()
    if not opening:  # the prompt opens it, or every turn does
        opening = sampler.after_question().removeprefix(header).strip()
    if not opening or after.lstrip().startswith(opening):  # and this prompt has closed it again
        opening = _last_tag(header)
    header = header.rstrip().removesuffix(opening)
    closing = _closing(re.split(f"{ANSWER}|{samples.NAMES[0]}", after)[0], _last_tag(header))
    return Frame(opening, closing) if opening and closing else None


def from_tags(sources: Iterable[str]) -> Frame | None:
    """For a template that never writes reasoning: the customary tags, if it or the vocabulary has them."""
    for source in sources:
        if closing := CLOSING_TAG.search(source):
            return Frame(closing[0].replace("/", "", 1), closing[0])
    return None


def _last_tag(text: str) -> str:
    """With what follows it."""
    tags = list(TAG.finditer(text))
    return text[tags[-1].start() :].strip() if tags else ""


def _closing(gap: str, role: str) -> str:
    """The part of the gap before the answer that closes the reasoning. With channels, it names the role again."""
    if role and role in gap:
        return gap[: gap.rindex(role) + len(role)].strip()
    tag = TAG.search(gap)
    return (gap[: tag.end()] if tag else gap).strip()
