"""Preparing one turn of a conversation: its prompt, the grammar that holds it, and the reader that takes it apart."""

import functools
from collections.abc import Callable, Collection

from bentobelt.conversation.grammars.loosening import ANY_OBJECT, Loosener
from bentobelt.conversation.grammars.turn import Demands, turn_grammar
from bentobelt.conversation.markers import Markers
from bentobelt.conversation.messages import Conversation, Ending, Tool
from bentobelt.conversation.reading.turn import TurnCues, TurnReader
from bentobelt.conversation.syntax import Stage
from bentobelt.conversation.template import ChatTemplate, Source
from bentobelt.decoding.grammar import Guide
from bentobelt.engine.messages import ReasoningLimit
from bentobelt.errors import InvalidRequest
from bentobelt.generation.formats import Formats, NewGuide, format_grammar, format_rule
from bentobelt.generation.options import Options
from bentobelt.models.tokenizer import PreparedTokenizer
from bentobelt.textfiles import is_text

NewReader = Callable[[], TurnReader]  # for each choice


class Chat:
    """What is known of how one model converses. Any thread may use it."""

    def __init__(
        self, tokenizer: PreparedTokenizer, formats: Formats, end_tokens: Collection[int], shields: bool
    ) -> None:
        self.formats = formats
        self.tokenizer = tokenizer.backend
        config = tokenizer.config
        added = self.tokenizer.get_added_tokens_decoder()
        special = {number for number, token in added.items() if token.special}
        markers = {
            token.content: number
            for number, token in added.items()
            if token.special or number in end_tokens or formats.is_marker(number)
        }
        self.markers = Markers(markers, special)
        reserved = {"messages", "conversations", *config.template_arguments, *config.special_tokens}
        source = Source(tokenizer.render_chat, list(config.templates.values()), reserved, config.response_template)
        self.template = ChatTemplate(source, self.tokenizer, self.markers, end_tokens, shields)
        self.loosener = Loosener(self.template.with_tools.syntax.calls.arguments, self.markers, self._problem)
        self.plain_cues = TurnCues(self.template.plain.syntax, {}, parallel=False, after_text=False)

    @property
    def end_tokens(self) -> set[int]:
        """Those that the template ends a turn with, and that the model's files fail to name."""
        learned = (self.template.plain, self.template.with_tools)
        return {each.end_token for each in learned if each.end_token is not None}

    def _problem(self, grammar: str, lenient: bool) -> str:
        return self.formats.grammars.problem(grammar, lenient)


class Turn:
    def __init__(self, chat: Chat, conversation: Conversation) -> None:
        self._chat = chat
        self._conversation = conversation
        self._prompt = chat.template.write(conversation)
        self._syntax = self._prompt.learned.syntax
        if not is_text(self._prompt.text):
            raise InvalidRequest("messages is not valid Unicode", "messages")
        self.tokens = chat.template.shield.encode(self._prompt.text)

    def reasoning_limit(self) -> ReasoningLimit | None:
        budget = self._prompt.reasoning_budget
        if budget is None or self._syntax.reasoning is None:
            return None
        return ReasoningLimit(budget, self._tokens_of("\n" + self._syntax.reasoning.closing))

    def guides(self, options: Options) -> NewGuide | None:
        formats = self._chat.formats
        grammar = format_grammar(options)
        if grammar is None and not self._tools:
            return None
        closer = formats.closer(options)
        if self._has_structure:
            if grammar is not None:
                formats.grammars.guide(grammar)  # what is wrong with it is said of it alone, and not leniently
            grammar = self._turn_grammar(format_rule(options))
        if closer and self._syntax.reasoning:
            closer = closer.after_reasoning(self._tokens_of(f"\n{self._syntax.reasoning.closing}"))
        written = self._continued_tokens() if format_grammar(options) else []

        def new_guide() -> Guide:
            guide = formats.grammars.guide(grammar or "", closer, lenient=self._has_structure)
            guide.start_after(written)
            return guide

        return new_guide

    def readers(self, options: Options) -> NewReader | None:
        if not self._has_structure:
            return None
        cues = self._chat.plain_cues
        if self._tools:
            schemas = {tool.name: tool.parameters for tool in self._tools}
            parallel = self._conversation.tool_choice.parallel
            cues = TurnCues(self._syntax, schemas, parallel, after_text=options.json_schema is None)
        return functools.partial(TurnReader, cues, self._chat.markers, self._prompt.stage)

    @property
    def _has_structure(self) -> bool:
        """Whether the turn may be more than bare text."""
        return bool(self._conversation.callable_tools or self._syntax.reasoning or any(self._syntax.text))

    @functools.cached_property
    def _tools(self) -> list[Tool]:
        """Those that may be called, each with the schema that is enforced."""
        return [self._chat.loosener.enforceable(tool) for tool in self._conversation.callable_tools]

    def _turn_grammar(self, format_body: str | None) -> str:
        choice = self._conversation.tool_choice
        demands = Demands(self._prompt.stage, self._tools, choice.mode == "required", choice.parallel, format_body)
        grammar = turn_grammar(self._syntax, self._chat.markers, demands)
        if not self._tools or self._chat.formats.grammars.compiles(grammar):
            return grammar
        # Each tool compiles alone, so together they are too large.
        self._tools = [tool if tool.strict else Tool(tool.name, "", ANY_OBJECT) for tool in self._tools]
        demands = Demands(demands.stage, self._tools, demands.must_call, demands.parallel, format_body)
        return turn_grammar(self._syntax, self._chat.markers, demands)

    def _continued_tokens(self) -> list[int]:
        """A format takes in the text that is continued, if it can begin so."""
        if self._conversation.ending is not Ending.CONTINUED or self._prompt.stage is not Stage.TEXT:
            return []
        return self._chat.formats.grammars.tokens.tokenize_bytes(self._conversation.messages[-1].text.encode())

    def _tokens_of(self, marked: str) -> list[int]:
        tokens: list[int] = self._chat.tokenizer.encode(self._chat.markers.spell(marked), add_special_tokens=False).ids
        return tokens
