"""Rearranging messages for a template that would refuse them, or drop some of their text.

No repair loses text. Which ones a conversation needs is found by trial: see `fitting`.
"""

import hashlib
import itertools
import json
from collections.abc import Callable, Sequence
from dataclasses import replace

from bentobelt.conversation.messages import Call, Message

Messages = list[Message]
Repair = Callable[[Messages], Messages]

NOTHING = " "  # as a message's text
# Without it, a small model makes the same call again and again.
AFTER_RESULTS = "\nUse this result to answer me in plain words, unless you need another tool."


def link_results(messages: Sequence[Message]) -> Messages:
    """Gives calls ids that every template takes, and results their calls' ids, names and order."""
    ids = (_call_id(number) for number in itertools.count())
    linked: Messages = []
    unanswered: list[tuple[str, Call]] = []  # each with the id that the caller gave it
    for is_result, run in itertools.groupby(messages, lambda message: message.role == "tool"):
        if is_result:
            order = [call.id for _, call in unanswered]
            results = [_linked(result, unanswered, next(ids)) for result in run]
            places = {call_id: place for place, call_id in enumerate(order)}
            linked += sorted(results, key=lambda result: places.get(result.call_id or "", len(places)))
            continue
        for message in run:
            if message.calls:
                unanswered = [(call.id, replace(call, id=next(ids))) for call in message.calls]
                message = replace(message, calls=tuple(call for _, call in unanswered))
            linked.append(message)
    return linked


def _call_id(number: int) -> str:
    """Mistral's templates take nine letters or digits. By position, a prompt's start stays the same as it grows."""
    return hashlib.sha256(str(number).encode()).hexdigest()[:9]


def _linked(result: Message, unanswered: list[tuple[str, Call]], spare_id: str) -> Message:
    """Takes its call out of `unanswered`."""
    for index, (given_id, call) in enumerate(unanswered):
        if result.call_id in (given_id, None):
            del unanswered[index]
            return replace(result, call_id=call.id, name=call.name)
    return replace(result, call_id=spare_id)


def tools_as_text(messages: Messages) -> Messages:
    """In the generic syntax."""
    repaired = []
    for is_result, group in itertools.groupby(messages, lambda message: message.role == "tool"):
        run = list(group)
        if is_result:
            repaired.append(Message("user", "\n".join([*map(_as_result, run), AFTER_RESULTS])))
            continue
        for message in run:
            calls = "\n".join(map(_written, message.calls))
            repaired.append(replace(message, text="\n".join(filter(None, (message.text, calls))), calls=()))
    return repaired


def _written(call: Call) -> str:
    return f"<tool_call>{json.dumps({'name': call.name, 'arguments': call.arguments}, ensure_ascii=False)}</tool_call>"


def _as_result(result: Message) -> str:
    """With no tags around it, which a small model would copy."""
    return f"Result of {result.name or 'a tool'}: {result.text}"


def stray_results_as_user(messages: Messages) -> Messages:
    """A result is stray unless only other results stand between it and its call."""
    repaired = []
    open_ids: set[str] = set()
    for message in messages:
        if message.role == "tool" and message.call_id not in open_ids:
            message = Message("user", _as_result(message))
        if message.role != "tool":
            open_ids = {call.id for call in message.calls}
        repaired.append(message)
    return repaired


def text_before_calls(messages: Messages) -> Messages:
    repaired = []
    for message in messages:
        if message.calls and message.text:
            repaired += [Message("assistant", message.text), replace(message, text="")]
        else:
            repaired.append(message)
    return repaired


def one_call_each(messages: Messages) -> Messages:
    """Parallel calls become one turn each, with its result after it."""
    repaired: Messages = []
    later: list[Call] = []
    for message in messages:
        while later and message.call_id != _last_call_id(repaired):
            repaired.append(Message("assistant", calls=(later.pop(0),)))
        if message.calls:
            later = list(message.calls[1:])
            message = replace(message, calls=message.calls[:1])
        repaired.append(message)
    return repaired + [Message("assistant", calls=(call,)) for call in later]


def _last_call_id(messages: Messages) -> str:
    """The id of the call that the messages end with, if they do."""
    return messages[-1].calls[0].id if messages[-1].calls else ""


def one_system_message(messages: Messages) -> Messages:
    leading, rest = _split_system(messages)
    if len(leading) < 2:
        return messages
    return [Message("system", _joined(*(message.text for message in leading))), *rest]


def later_system_as_user(messages: Messages) -> Messages:
    leading, rest = _split_system(messages)
    return leading + [replace(each, role="user") if each.role == "system" else each for each in rest]


def system_in_user(messages: Messages) -> Messages:
    leading, rest = _split_system(messages)
    if not leading:
        return messages
    texts = [message.text for message in leading]
    if rest and rest[0].role == "user":
        return [replace(rest[0], text=_joined(*texts, rest[0].text)), *rest[1:]]
    return [Message("user", _joined(*texts)), *rest]


def alternate(messages: Messages) -> Messages:
    """The user speaks first, and then each side in turn. Neighbours are joined, or parted by an empty message."""
    repaired, rest = _split_system(messages)
    for message in rest:
        previous = repaired[-1] if repaired else Message("system")
        if message.role == previous.role != "tool" and not (message.calls or previous.calls):
            text = _joined(previous.text, message.text)
            repaired[-1] = replace(previous, text=text, reasoning=_joined(previous.reasoning, message.reasoning))
            continue
        if message.role == "assistant" and previous.role in ("system", "assistant") and not previous.calls:
            repaired.append(Message("user", NOTHING))
        elif message.role == "user" and (previous.role == "tool" or previous.calls):
            repaired.append(Message("assistant", NOTHING))
        repaired.append(message)
    return repaired


def without_blanks(messages: Messages) -> Messages:
    """Some templates refuse a message that has neither text nor calls."""
    return [each if each.text or each.calls else replace(each, text=NOTHING) for each in messages]


def _split_system(messages: Messages) -> tuple[Messages, Messages]:
    leading = list(itertools.takewhile(lambda message: message.role == "system", messages))
    return leading, messages[len(leading) :]


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


# In the order in which they are made, which is also that in which we try to do without them.
REPAIRS: tuple[Repair, ...] = (
    stray_results_as_user,
    system_in_user,
    one_call_each,
    text_before_calls,
    one_system_message,
    later_system_as_user,
    alternate,
    without_blanks,
)
