"""Tool calls: how a model writes them, and finding that out from its chat template."""

import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

Json = dict[str, Any]
Render = Callable[[list[Json], list[Json]], str]  # from messages and tools to a prompt


class WrittenCall(NamedTuple):
    name: str
    arguments: Json


@dataclass(frozen=True)
class CallSyntax:
    """Calls are written: opening NAME middle JSON (between NAME middle JSON)* closing."""

    opening: str
    middle: str
    closing: str
    between: str | None  # None if a turn holds one call only

    @property
    def trigger(self) -> str:
        """The text after which a call is sure to follow: the opening's first tag, if it has one."""
        tag = re.match(r"<[^>]*>|\[[A-Z_]+\]", self.opening)
        return tag[0] if tag else self.opening

    def write(self, calls: Sequence[WrittenCall]) -> str:
        written = (f"{name}{self.middle}{json.dumps(arguments, ensure_ascii=False)}" for name, arguments in calls)
        return self.opening + (self.between or "").join(written) + self.closing


GENERIC = CallSyntax(
    opening='<tool_call>{"name": "',
    middle='", "arguments": ',
    closing="}</tool_call>",
    between='}</tool_call>\n<tool_call>{"name": "',
)

# In words that no template has of its own.
SAMPLE = WrittenCall("zebra_quartz", {"vexing": "jumble"})
SAMPLE_PROSE = "\u00a7"
SAMPLE_SCHEMA = {
    "type": "object",
    "properties": {"vexing": {"type": "string", "description": "x"}},
    "required": ["vexing"],
}


def discover(render: Render) -> CallSyntax | None:
    """Read the syntax off a chat template by having it write sample calls. None if it has no tools, or no JSON."""
    call = {"type": "function", "id": "c00000000", "function": {"name": SAMPLE.name, "arguments": SAMPLE.arguments}}
    with_prose = _sample_chat(render, {"content": SAMPLE_PROSE})
    with_one_call = _sample_chat(render, {"tool_calls": [call]})
    with_two_calls = _sample_chat(render, {"tool_calls": [call, call]})
    if SAMPLE.name not in with_prose:  # the template does not list the tools
        return None

    # The call is what differs from the chat with prose.
    start = _shared_start(with_prose, with_one_call)
    end = len(with_one_call) - _shared_start(with_prose[::-1], with_one_call[::-1])
    match _split_at_calls(with_one_call[start:end].strip()):
        case [opening, middle, closing] if opening:
            return CallSyntax(opening, middle, closing, between=_between(with_two_calls[start:]))
    return None


def _sample_chat(render: Render, reply: Json) -> str:
    """Empty if the template refuses the reply."""
    function = {"name": SAMPLE.name, "description": "x", "parameters": SAMPLE_SCHEMA}
    messages = [{"role": "user", "content": "x"}, {"role": "assistant", "content": "", **reply}]
    try:
        return render(messages, [{"type": "function", "function": function}])
    except Exception:
        return ""


def _shared_start(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))


def _split_at_calls(text: str) -> list[str]:
    """What is left around each sample call's name and arguments."""
    pattern = f"{SAMPLE.name}(.+?){re.escape(json.dumps(SAMPLE.arguments))}"
    return re.split(pattern, text, flags=re.DOTALL)


def _between(two_calls: str) -> str | None:
    match _split_at_calls(two_calls):
        case [_opening, _middle, between, _second_middle, _closing] if between:
            return between
    return None
