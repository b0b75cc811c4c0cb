"""The grammar of a whole turn: any reasoning, then text or calls."""

import re

from bentobelt.conversation.grammars.arguments import arguments_rule
from bentobelt.conversation.grammars.rules import ANY_TEXT, SPACE, Rules
from bentobelt.conversation.markers import MARK, Markers, starts_with_mark
from bentobelt.conversation.syntax import NAME, Demands, Frame, Stage, Syntax, trigger

JSON_LEXEME = re.compile(r'("[^"]*"|[:,] ?|[{}\[\]])')


def turn_grammar(syntax: Syntax, markers: Markers, demands: Demands) -> str:
    rules = Rules(markers)
    return rules.grammar(_TurnRules(rules, syntax, demands).turn())


class _TurnRules:
    def __init__(self, rules: Rules, syntax: Syntax, demands: Demands) -> None:
        self._rules = rules
        self._syntax = syntax
        self._demands = demands
        self._space = rules.lexeme(SPACE)
        self._is_in_text = demands.stage is Stage.TEXT
        self._text_opening = "" if self._is_in_text else syntax.text.opening
        self._has_prose = demands.format is None and not demands.must_call
        self._starts_with_prose = self._has_prose and not self._text_opening.strip()
        self._arguments = {tool.name: arguments_rule(rules, syntax.calls.arguments, tool) for tool in demands.tools}

    def turn(self) -> str:
        answer = self._answer()
        reasoning = self._syntax.reasoning
        stage = self._demands.stage
        if reasoning is None or stage is Stage.TEXT:
            return answer
        rest = f"{self._rules.until(reasoning.closing)} {self._space} {answer}"
        if stage is Stage.REASONING:  # which a model may leave at once, by a marker that opens its answer
            return self._rules.rule(rest, *self._answers_by_marker())
        if stage is Stage.ANSWER:
            alternatives = [f"{self._space} {answer}"]
        else:
            alternatives = [answer, f"{self._reasoning_opening(reasoning)} {rest}"]
        if re.fullmatch(MARK, reasoning.closing):  # which is how some models say that they will not reason
            alternatives.append(f"{self._rules.literal(reasoning.closing)} {self._space} {answer}")
        return self._rules.rule(*alternatives)

    def _reasoning_opening(self, reasoning: Frame) -> str:
        """White space may lead to it only where it may lead to an answer too, or a blank line would force reasoning."""
        if not self._starts_with_prose:
            return f"{self._space_before(self._text_opening)} {self._rules.literal(reasoning.opening)}"
        is_swallowed = not starts_with_mark(reasoning.opening)  # by the prose, unless it is lazy
        return self._rules.literal(reasoning.opening, before=SPACE, lazy=is_swallowed)

    def _answer(self) -> str:
        alternatives = [] if self._demands.must_call else [self._text()]
        if self._arguments and not self._starts_with_prose:
            calls = self._syntax.calls
            openings = calls.after_text if self._is_in_text and calls.after_text else calls.openings
            alternatives += [self._calls(self._first_call(opening)) for opening in openings]
        return self._rules.rule(*alternatives)

    def _answers_by_marker(self) -> list[str]:
        answers = []
        if starts_with_mark(self._text_opening) and not self._demands.must_call:
            answers.append(self._text())
        if self._arguments:
            openings = [each for each in self._syntax.calls.openings if starts_with_mark(each.lstrip())]
            answers += [self._calls(self._first_call(opening)) for opening in openings]
        return answers

    def _text(self) -> str:
        text = self._prose() if self._demands.format is None else self._rules.rule(self._demands.format)
        return f"{self._spaced(self._text_opening)} {text}"

    def _spaced(self, form: str) -> str:
        return f"{self._space_before(form)} {self._rules.literal(form.lstrip())}"

    def _space_before(self, form: str) -> str:
        return self._space if form[:1].isspace() else ""

    def _prose(self) -> str:
        """And any calls after it."""
        rules = self._rules
        prose = rules.new_name()
        closing = self._syntax.text.closing
        alternatives = [rules.free_text()]
        if re.search(MARK, closing):
            alternatives.append(rules.until(closing))
        if self._arguments:
            alternatives += [self._calls_after_prose(form.lstrip(), prose) for form in self._syntax.calls.after_text]
        rules.define(prose, " | ".join(alternatives))
        return prose

    def _first_call(self, opening: str) -> str:
        may_be_json = self._demands.format is not None and opening.lstrip().startswith(("{", "["))
        if not may_be_json or trigger(opening.lstrip()):
            return f"{self._space_before(opening)} {self._any_call(opening.lstrip())}"
        # In JSON's own lexemes, or the lexer would take every `{"` for a call, and no answer could be written.
        alternatives = []
        for name, arguments in self._arguments.items():
            lexemes = filter(None, JSON_LEXEME.split(opening.replace(NAME, name)))
            alternatives.append(" ".join([*map(self._spaced, lexemes), arguments]))
        return self._rules.rule(*alternatives)

    def _calls_after_prose(self, opening: str, prose: str) -> str:
        """With no trigger, what starts like a call is only more prose, unless a tool's name follows."""
        rules = self._rules
        if start := trigger(opening):
            return f"{rules.until(start)} {self._calls(self._any_call(opening.removeprefix(start)))}"
        start = opening.partition(NAME)[0]
        calls = self._calls(self._any_call(opening.removeprefix(start), beside_prose=True))
        return f"{rules.until(start)} {rules.rule(calls, prose)}" if start else calls

    def _any_call(self, opening: str, beside_prose: bool = False) -> str:
        """Prose would swallow an opening that has no marker, unless that is lazy."""
        rules = self._rules
        lazy = beside_prose and not re.search(MARK, opening)
        calls = [
            f"{rules.literal(opening.replace(NAME, name), lazy=lazy)} {arguments}"
            for name, arguments in self._arguments.items()
        ]
        return rules.rule(*calls)

    def _calls(self, first: str) -> str:
        """White space may follow the last, or a model that ends a line would be forced into another call.

        In the generic syntax anything may follow, since a model that it is new to goes on talking. Its reader stops.
        """
        rules = self._rules
        syntax = self._syntax.calls
        if syntax.between is None or not self._demands.parallel:
            return f"{first} {rules.literal(syntax.closing)}"
        later = self._any_call(syntax.between, beside_prose=syntax.is_generic)
        closing = rules.literal(syntax.closing, after=ANY_TEXT if syntax.is_generic else SPACE)
        return f"{first} {later}* {closing}"
