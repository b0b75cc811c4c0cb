"""Learning a whole turn's syntax, and how the template wants its messages."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from bentobelt.conversation.learning import reasoning, samples
from bentobelt.conversation.learning.calls import Unlearnable, learn_calls
from bentobelt.conversation.learning.samples import ANSWER, ARGUMENTS, VALUE, Sampler, shared_start
from bentobelt.conversation.markers import starts_with_mark
from bentobelt.conversation.messages import Message
from bentobelt.conversation.spelling import Spelling
from bentobelt.conversation.syntax import Frame, Syntax, generic_calls

PLAIN = Message("assistant", ANSWER)


@dataclass(frozen=True)
class Learned:
    syntax: Syntax
    spelling: Spelling
    why_generic: str | None  # ends a sentence that begins "the template"
    lists_tools: bool
    reads_effort: bool
    end_token: int | None  # that ends the template's turns, if it is none of the model's own


def learn(sampler: Sampler, declared: Frame | None, sources: Sequence[str]) -> Learned:
    """`declared` frames reasoning by the model's own account. `sources` are its templates and added tokens."""
    sampler = reasoning.find_field(_find_spelling(sampler))
    markers = sampler.markers
    header = _header(sampler)
    thought = reasoning.from_samples(sampler, header)
    if thought is None and (spelled := declared or reasoning.from_tags(sources)):
        thought = Frame(*map(markers.mark, spelled))
    if thought:
        header = re.sub(_empty(thought) + r"\s*\Z", "", header) if thought.opening in header else header

    def turn(message: Message) -> str:
        whole = sampler.after_question(message)
        text = sampler.until_end(whole.removeprefix(shared_start(whole, header)))
        return re.sub(r"\A" + _empty(thought), "", text) if thought else text

    opening, answer, closing = turn(PLAIN).partition(ANSWER)
    text = Frame(opening, closing.strip()) if answer else Frame()
    end_token = None
    never_ends = not set(sampler.ends) & set(sampler.after_question(PLAIN).partition(ANSWER)[2])
    if never_ends and not opening.strip() and starts_with_mark(text.closing):
        end_token = markers.token(text.closing[0])
        sampler = replace(sampler, ends={*sampler.ends, text.closing[0]})
        text = Frame(opening)

    why_generic = None
    try:
        calls = learn_calls(turn, text, markers)
        _check_results(sampler)
    except Unlearnable as reason:
        calls = generic_calls(markers)
        why_generic = str(reason)
    return Learned(
        Syntax(header, thought, text, calls),
        sampler.spelling,
        why_generic,
        lists_tools=samples.PURPOSE in sampler.whole(),
        reads_effort=sampler.whole(reasoning_effort="low") != sampler.whole(reasoning_effort="high"),
        end_token=end_token,
    )


def _find_spelling(sampler: Sampler) -> Sampler:
    for spelling in (Spelling(), Spelling(needs_reasoning=True), Spelling(content_as_parts=True)):
        if ANSWER in replace(sampler, spelling=spelling).after_question(PLAIN):
            sampler = replace(sampler, spelling=spelling)
            break
    call = sampler.whole(samples.calling(ARGUMENTS))
    if VALUE not in call or repr(ARGUMENTS) in call:
        return replace(sampler, spelling=replace(sampler.spelling, arguments_as_text=True))
    return sampler


def _header(sampler: Sampler) -> str:
    """What follows a question in every prompt and every turn."""
    prompt = sampler.after_question()
    others = [
        sampler.after_question(**samples.switches(False)),
        sampler.after_question(PLAIN),
        sampler.after_question(samples.calling(ARGUMENTS)),
        reasoning.reasoned(sampler),
    ]
    return shared_start(prompt, *(other for other in others if shared_start(prompt, other)))


def _empty(thought: Frame) -> str:
    """A pattern for what templates write in place of reasoning: both of its markers, or only one."""
    opening, closing = map(re.escape, thought)
    return rf"\s*(?:{opening}\s*{closing}|{opening}|{closing})"


def _check_results(sampler: Sampler) -> None:
    result = Message("tool", samples.RESULT, call_id=samples.IDS[0], name=samples.NAMES[0])
    if samples.RESULT not in sampler.whole(samples.calling(ARGUMENTS), result, add_generation_prompt=True):
        raise Unlearnable("does not write the results of calls")
