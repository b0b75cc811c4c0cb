"""Preparing one turn of a conversation: its prompt, the grammar that holds it, and the reader that takes it apart."""

import functools
from collections.abc import Callable, Collection
from dataclasses import replace

from bentobelt.conversation.grammars.loosening import ANY_OBJECT, Loosener
from bentobelt.conversation.grammars.turn import turn_grammar
from bentobelt.conversation.images import Placeholder
from bentobelt.conversation.markers import Markers, starts_with_mark
from bentobelt.conversation.messages import Conversation, Ending
from bentobelt.conversation.reading.turn import TurnCues, TurnReader
from bentobelt.conversation.syntax import Demands, Frame, Stage
from bentobelt.conversation.template import ChatTemplate, Prompt, Source
from bentobelt.decoding.grammar import GuideRecipe
from bentobelt.engine.messages import ReasoningLimit
from bentobelt.errors import InvalidRequest
from bentobelt.generation.formats import Formats, closed_schema, format_grammar, format_rule
from bentobelt.generation.options import Options
from bentobelt.loading.tokenizer import PreparedTokenizer
from bentobelt.textfiles import is_text

NewReader = Callable[[], TurnReader]  # for each choice


class Chat:
    """What is known of how one model converses. Any thread may use it."""

    def __init__(
        self,
        tokenizer: PreparedTokenizer,
        formats: Formats,
        end_tokens: Collection[int],
        shields: bool,
        placeholder: Placeholder | None = None,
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
        self.template = ChatTemplate(source, self.tokenizer, self.markers, end_tokens, shields, placeholder)
        self.loosener = Loosener(self.template.with_tools.syntax.calls.arguments, self.markers, self._problem)

    @property
    def end_tokens(self) -> set[int]:
        """Those that the template ends a turn with, and that the model's files fail to name."""
        learned = (self.template.plain, self.template.with_tools)
        return {each.end_token for each in learned if each.end_token is not None}

    def encode(self, shielded: str) -> list[int]:
        if not is_text(shielded):
            raise InvalidRequest("messages is not valid Unicode", "messages")
        return self.template.shield.encode(shielded)

    def tokens_of(self, form: str) -> list[int]:
        """In the middle of a text, where a tokenizer puts no space before it."""
        lead, whole = self.tokenizer.encode_batch(["a", "a" + self.markers.spell(form)], add_special_tokens=False)
        tokens: list[int] = whole.ids[len(lead.ids) :]
        return tokens

    def _problem(self, grammar: str, lenient: bool) -> str:
        return self.formats.grammars.problem(grammar, lenient)


class Turn:
    """Its prompt has been written. `options` say how it is to be generated."""

    def __init__(self, chat: Chat, conversation: Conversation, prompt: Prompt, options: Options) -> None:
        self._chat = chat
        self._conversation = conversation
        self._prompt = prompt
        self._options = options
        self._syntax = prompt.learned.syntax
        choice = conversation.tool_choice
        tools = [chat.loosener.enforceable(tool) for tool in conversation.callable_tools]
        self._demands = Demands(prompt.stage, tools, choice.mode == "required", choice.parallel, format_rule(options))
        self._is_bare_text = not (tools or self._syntax.reasoning or any(self._syntax.text))
        self._grammar = format_grammar(options) if self._is_bare_text else self._turn_grammar()

    def reasoning_limit(self) -> ReasoningLimit | None:
        budget = self._prompt.reasoning_budget
        if budget is None or self._syntax.reasoning is None:
            return None
        return ReasoningLimit(budget, self._reasoning_closing(self._syntax.reasoning))

    def guide_recipe(self) -> GuideRecipe | None:
        if self._grammar is None:
            return None
        schema = closed_schema(self._options)
        return GuideRecipe(
            self._grammar,
            lenient=not self._is_bare_text,
            closed_schema=schema,
            ways_to_json=() if schema is None else self._ways_to_text(),
            written=self._chat.formats.grammars.tokens.tokenize_bytes(self._continued_text().encode()),
        )

    def readers(self) -> NewReader | None:
        if self._is_bare_text:
            return None
        return functools.partial(TurnReader, TurnCues(self._syntax, self._demands), self._chat.markers)

    def _turn_grammar(self) -> str | None:
        demands = self._demands
        if demands.format is None and not demands.tools:
            return None
        grammars = self._chat.formats.grammars
        if alone := format_grammar(self._options):
            grammars.guide(GuideRecipe(alone))  # what is wrong with it is said of it alone, and not leniently
        grammar = turn_grammar(self._syntax, self._chat.markers, demands)
        if grammars.compiles(grammar):
            return grammar
        # Each part compiles alone, so together they are too large.
        tools = [tool if tool.strict else replace(tool, parameters=ANY_OBJECT) for tool in demands.tools]
        self._demands = replace(demands, tools=tools)
        return turn_grammar(self._syntax, self._chat.markers, self._demands)

    def _continued_text(self) -> str:
        """A format takes it in, if it can begin so."""
        is_continued = self._conversation.ending is Ending.CONTINUED and self._prompt.stage is Stage.TEXT
        return self._conversation.messages[-1].text if is_continued and self._demands.format else ""

    def _ways_to_text(self) -> list[list[int]]:
        ways = []
        if self._syntax.reasoning:
            ways.append(self._reasoning_closing(self._syntax.reasoning))
        if starts_with_mark(self._syntax.text.opening):
            ways.append(self._chat.tokens_of(self._syntax.text.opening))
        return ways

    def _reasoning_closing(self, reasoning: Frame) -> list[int]:
        return self._chat.tokens_of("\n" + reasoning.closing)
