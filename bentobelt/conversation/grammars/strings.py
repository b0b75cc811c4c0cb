"""What a schema asks of a string, for one that is written raw and not as JSON."""

import re

from llguidance import regex_to_lark

from bentobelt.conversation.grammars.rules import ANY_TEXT, Rules, terms
from bentobelt.conversation.markers import MARK, starts_with_mark
from bentobelt.conversation.messages import Json
from bentobelt.conversation.schemas import Unenforceable
from bentobelt.conversation.syntax import split_closing
from bentobelt.decoding.lark import quoted

_DAY = "(0[1-9]|1[0-9]|2[0-8])"
_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_DATE = f"([0-9]{{4}}-((0[1-9]|1[0-2])-{_DAY}|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|{_LEAP_YEAR}-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_URI_PART = "([A-Za-z0-9._~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})*"
_HEX = "[0-9A-Fa-f]"
# Each allows only valid texts, though not every one.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": "P([0-9]+[YMWD]|([0-9]+D)?T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S))",
    "email": rf"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "|".join(
        [
            f"({_HEX}{{1,4}}:){{7}}{_HEX}{{1,4}}",
            f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,3}})?::({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,2}})?",
        ]
    ),
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*:{_URI_PART}(#{_URI_PART})?",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}


def raw_string(rules: Rules, branch: Json, closing: str, strict: bool, not_starting: str = "") -> str:
    """A string with no escapes, up to the closing. It begins with none of the characters in `not_starting`.

    It must not hold the closing's tag. To say so by a negation costs llguidance too much where it also has to count.
    """
    space, tag, rest = split_closing(closing)
    without = [f"{quoted(char)} {ANY_TEXT}" for char in not_starting]
    demands = constraints(branch, strict)
    if not demands:
        return rules.until(tag + rest, without)
    if starts_with_mark(tag):
        return rules.literal(closing, before=_all_of(demands, without))
    if branch.keys().isdisjoint(("const", "format", "pattern")):
        run, marks = re.split(f"(?={MARK}|\\Z)", tag + rest, maxsplit=1)
        end = f"{quoted(space)}? {terms(run)}" if space else terms(run)
        if min_length := int(branch.get("minLength", 0)):
            without.append(f"/(?s:.{{0,{min_length - 1}}})/ {end} {ANY_TEXT}")
        return f"{rules.lexeme(_all_of([f'({demands[0]} {end})'], without), lazy=True)} {rules.literal(marks)}"
    spelled = "".join(demands)
    if tag[0] in spelled or not re.search(r"\{[0-9]", spelled):
        without.append(f"{ANY_TEXT} {terms(re.split(MARK, tag)[0])} {ANY_TEXT}")
    else:  # it counts, so it goes without the tag's first character
        demands.append(f"/[^\\x{{{ord(tag[0]):x}}}]*/")
    return rules.literal(closing, before=_all_of(demands, without))


def _all_of(demands: list[str], without: list[str]) -> str:
    return "(" + " & ".join([*demands, *(f"~({pattern})" for pattern in without)]) + ")"


def constraints(branch: Json, strict: bool) -> list[str]:
    """Terms of a lexeme, all of which the whole string must match."""
    if "const" in branch:
        return [quoted(branch["const"])]
    patterns = []
    if "minLength" in branch or "maxLength" in branch:
        patterns.append(f"(?s:.{{{int(branch.get('minLength', 0))},{_bound(branch.get('maxLength'))}}})")
    if "pattern" in branch:
        patterns.append(_searching(branch["pattern"]))
    if branch.get("format") in FORMATS:
        patterns.append(FORMATS[branch["format"]])
    elif "format" in branch and strict:
        raise Unenforceable("format")
    return [f"/{regex_to_lark(pattern, 'dw')}/" for pattern in patterns]


def _bound(length: float | None) -> str:
    return "" if length is None else str(int(length))


def _searching(pattern: str) -> str:
    """A schema's pattern may match anywhere, unless it is anchored. Each of its alternatives has its own anchors."""
    whole = []
    for alternative in _alternatives(pattern):
        is_anchored_at_end = alternative.replace("\\\\", "").replace("\\$", "").endswith("$")
        start = "" if alternative.startswith("^") else "(?s:.*)"
        end = "" if is_anchored_at_end else "(?s:.*)"
        core = alternative[:-1] if is_anchored_at_end else alternative
        whole.append(f"{start}({core.removeprefix('^')}){end}")
    return "|".join(whole)


def _alternatives(pattern: str) -> list[str]:
    alternatives = [""]
    depth = 0
    for part in re.findall(r"\\.|\[(?:\\.|[^\]\\])*\]|.", pattern, re.DOTALL):
        depth += {"(": 1, ")": -1}.get(part, 0)
        if part == "|" and depth == 0:
            alternatives.append("")
        else:
            alternatives[-1] += part
    return alternatives
