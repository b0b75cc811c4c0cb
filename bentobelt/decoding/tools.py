"""Tool calls: how a model writes them, a grammar that holds it to that, and reading them back as they stream."""

import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from bentobelt.decoding.text import StopFilter

Json = dict[str, Any]
Render = Callable[[list[Json], list[Json]], str]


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

    def write(self, calls: list[tuple[str, Json]]) -> str:
        written = (f"{name}{self.middle}{json.dumps(arguments, ensure_ascii=False)}" for name, arguments in calls)
        return self.opening + (self.between or "").join(written) + self.closing


GENERIC = CallSyntax(
    '<tool_call>{"name": "', '", "arguments": ', "}</tool_call>", '}</tool_call>\n<tool_call>{"name": "'
)


def discover(render: Render) -> CallSyntax | None:
    """Read the syntax off a chat template by having it write sample calls. None if it has no tools, or no JSON."""
    name, arguments = "zebra_quartz", {"vexing": "jumble"}
    schema = {
        "type": "object",
        "properties": {"vexing": {"type": "string", "description": "x"}},
        "required": ["vexing"],
    }
    tools = [{"type": "function", "function": {"name": name, "description": "x", "parameters": schema}}]
    call = {"type": "function", "id": "c00000000", "function": {"name": name, "arguments": arguments}}

    def turn(**message: Any) -> str:
        try:
            return render([{"role": "user", "content": "x"}, {"role": "assistant", "content": "", **message}], tools)
        except Exception:
            return ""

    plain, one, two = turn(content="\u00a7"), turn(tool_calls=[call]), turn(tool_calls=[call, call])
    start, end = len(os.path.commonprefix([plain, one])), len(os.path.commonprefix([plain[::-1], one[::-1]]))
    pattern = f"{name}(.+?){re.escape(json.dumps(arguments))}"
    parts = re.split(pattern, one[start : len(one) - end].strip(), flags=re.DOTALL)
    if name not in plain or len(parts) != 3 or not parts[0]:
        return None
    twice = re.split(pattern, two[start:], flags=re.DOTALL)
    return CallSyntax(parts[0], parts[1], parts[2], twice[2] if len(twice) == 5 and twice[2] else None)


def call_grammar(
    syntax: CallSyntax, rules: Mapping[str, str], special: Mapping[str, int], *, several: bool, otherwise: str | None
) -> str:
    """Lark for calls to these tools, each with the rule for its arguments.

    `special` are the tokens that text does not match. `otherwise` is what may come instead of calls: a rule,
    or "" for prose, which calls may also follow.
    """
    splitter = re.compile(
        "(" + "|".join(map(re.escape, sorted(special, key=len, reverse=True))) + ")" if special else "(?!)"
    )

    def literal(text: str) -> str:
        parts = filter(None, splitter.split(text))
        return " ".join(
            f"<[{special[part]}]>" if part in special else json.dumps(part, ensure_ascii=False) for part in parts
        )

    more = f"({literal(syntax.between)} call)*" if several and syntax.between else ""
    lines = [f"calls: {literal(syntax.opening[len(syntax.trigger) :])} call {more} {literal(syntax.closing)}"]
    lines += [
        "call: " + " | ".join(f"{literal(name + syntax.middle)} arguments{index}" for index, name in enumerate(rules))
    ]
    lines += [f"arguments{index}: {rule}" for index, rule in enumerate(rules.values())]
    trigger = literal(syntax.trigger)
    if otherwise is None:
        return "\n".join([f"start: {trigger} calls", *lines])
    if otherwise:
        return "\n".join([f"start: {trigger} calls | answer", f"answer: {otherwise}", *lines])
    marks = "".join(f" | <[{token}]>" for text, token in special.items() if "think" in text)
    head = f"head: {trigger}" if syntax.trigger in special else f"head[lazy]: PROSE {trigger}"
    return "\n".join(
        [
            f"start: (PROSE{marks})* (head calls)?"
            if marks or syntax.trigger in special
            else "start: PROSE | head calls",
            head,
            "PROSE: /(.|\\n)*/",
            *lines,
        ]
    )


@dataclass(frozen=True)
class CallPiece:
    """Part of call number `index`. Its first part has the name."""

    index: int
    name: str | None
    arguments: str


class CallReader:
    """Splits text that follows `call_grammar` into content and calls, however it is cut into pieces."""

    def __init__(self, syntax: CallSyntax, after_prose: bool) -> None:
        self._syntax, self._after_prose = syntax, after_prose
        self._prose: StopFilter | None = StopFilter([syntax.trigger])
        self._only_prose = False
        self._pending, self._lead = "", syntax.opening
        self._depth, self._in_string, self._escaped, self.in_arguments = 0, False, False, False
        self.calls = 0

    def add(self, text: str, last: bool = False) -> list[str | CallPiece]:
        pieces: list[str | CallPiece] = []
        if self._only_prose:
            return [text] if text else []
        if self._prose:
            content = self._prose.add(text)
            if content and not self._after_prose:
                self._only_prose = True
                return [content + self._prose.flush() + self._prose.rest]
            content += self._prose.flush() if last else ""
            pieces += [content] if content else []
            if not self._prose.stopped:
                return pieces
            text, self._prose = self._prose.rest, None
        self._pending += text
        while piece := self._arguments() if self.in_arguments else self._name():
            pieces.append(piece)
        return pieces

    def _name(self) -> CallPiece | None:
        name, found, rest = self._pending[len(self._lead) :].partition(self._syntax.middle)
        if not found or not self._pending.startswith(self._lead):
            return None
        self._pending, self._lead, self.in_arguments = rest, self._syntax.between or "\0", True
        self.calls += 1
        return CallPiece(self.calls - 1, name, "")

    def _arguments(self) -> CallPiece | None:
        taken = 0
        while taken < len(self._pending) and self.in_arguments:
            char, taken = self._pending[taken], taken + 1
            if self._in_string:
                self._in_string, self._escaped = self._escaped or char != '"', not self._escaped and char == "\\"
            else:
                self._in_string = char == '"'
                self._depth += (char in "{[") - (char in "}]")
                self.in_arguments = self._depth > 0
        arguments, self._pending = self._pending[:taken], self._pending[taken:]
        return CallPiece(self.calls - 1, None, arguments) if arguments else None
